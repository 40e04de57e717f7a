"""Finds, builds if need be, and loads the kernels for this processor, with their C interface for ctypes."""

from __future__ import annotations

import ctypes
import functools
import os
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_double, c_int64, c_void_p
from pathlib import Path
from typing import Any

from ppfleetx import device, log
from ppfleetx import paddle_private as private
from ppfleetx.errors import ConfigError, RunError
from ppfleetx.fileio import locked
from ppfleetx.ops.native import build


class Array(Structure):
    _fields_ = (("data", c_void_p), ("bfloat16", c_int64))


class Heads(Structure):
    _fields_ = (("values", Array), *((f"{axis}_stride", c_int64) for axis in ("batch", "token", "head")))


class Attention(Structure):
    _fields_ = (
        *((name, c_int64) for name in ("batch", "queries", "keys", "heads", "kv_heads", "dim")),
        *((name, Heads) for name in ("q", "k", "v", "out")),
        ("log_sums", c_void_p),
        ("starts", c_void_p),
        ("causal", c_int64),
        ("cos", c_void_p),
        ("sin", c_void_p),
        ("angle_batch_stride", c_int64),
        ("scale", c_double),
        ("dropout", c_double),
        ("seed", c_int64),
        ("bfloat16", c_int64),
        ("ends", c_void_p),
    )


Finder = CFUNCTYPE(c_void_p, c_char_p)

_TYPES: dict[str, Any] = {
    "i": c_int64,
    "d": c_double,
    "p": c_void_p,
    "a": Array,
    "H": POINTER(Heads),
    "A": POINTER(Attention),
    "F": Finder,
}
_ARGUMENTS = {
    "start": "F",
    "set_threads": "i",
    "multiply": "iii aii aii pii",
    "linear": "iii aai pi aa",
    "activate_all": "i ai a",
    "unfinish_linear": "ii aai api",
    "thin_linear": "iii aai pi aa",
    "refresh_cast": "ippi",
    "scale_add": "id aaa",
    "dropout": "ia di a",
    "glu": "iii aa",
    "glu_backward": "iii aaa",
    "norm_heads": "iiiid app a",
    "norm_heads_backward": "iiiid app aa pi pi",
    "norm": "ii aa ppdi ppa",
    "norm_backward": "ii appi aa aa pi pi",
    "embedding_backward": "ii pap",
    "grouped_linear": "ipi ii aai pi aa",
    "grouped_weight_gradient": "ip ii aa pi",
    "sum_rows": "ii ppp aa",
    "dot_rows": "ii apa p",
    "softmax_rows": "ii pip a ppp",
    "softmax_gradient": "ii aip pppp p",
    "scale_rows": "ii apa",
    "add_squares": "iap",
    "adamw": "i pppp dddddddd",
    "attention": "A",
    "attention_backward": "A HHHH",
    "thin_attention": "A",
    "cached_attention": "A HH",
    "rotary": "iiii H ppid a",
    "packed_sizes": "pp",
    "pack_matrix": "p ai ppi",
    "decoder_pass": "p pi pp pi p",
    "pick_tokens": "pi pi",
}
SIGNATURES = {name: [_TYPES[code] for code in codes.replace(" ", "")] for name, codes in _ARGUMENTS.items()}


_OUT_OF_MEMORY = 1
_problems: list[str] = []


def _raise_on_failure(status: int, function: Any, _arguments: Any) -> None:
    if status == _OUT_OF_MEMORY:
        raise MemoryError(f"the {function.__name__} kernel could not allocate its working memory")
    if status:
        raise RunError(f"oneDNN failed in the {function.__name__} kernel. PPFLEETX_KERNELS=off runs without it.")


def _folders() -> list[Path]:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [build.SOURCES, Path(cache) / "ppfleetx"]


def _find_or_build(variants: list[str]) -> Path:
    """The best variant that is built or can be. An install with an old compiler may lack the first."""
    failure: Exception | None = None
    for variant in variants:
        paths = [folder / build.file_name(variant) for folder in _folders()]
        if found := next((path for path in paths if os.path.exists(path)), None):
            return found
        if failure is None:
            folder = next((path.parent for path in paths if os.access(path.parent, os.W_OK)), paths[-1].parent)
            try:
                with locked(folder):  # One rank builds, and the others wait.
                    return build.build(variant, folder)
            except (build.BuildError, OSError) as error:
                failure = error
    raise build.BuildError(failure)


def _find_in_paddle(name: bytes) -> int | None:
    """Searches as the loader did for Paddle's oneDNN, so that both use one OpenMP runtime."""
    for scope in (None, private.core_library):
        if function := getattr(ctypes.CDLL(scope), name.decode(), None):
            return ctypes.cast(function, ctypes.c_void_p).value
    return None


def load(variants: list[str]) -> ctypes.CDLL:
    if not _find_in_paddle(b"dnnl_matmul_primitive_desc_create"):
        raise build.BuildError("this build of Paddle has no oneDNN 3")
    library = ctypes.CDLL(str(_find_or_build(variants)))
    for name, types in SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.errcheck = types, _raise_on_failure
    library.start(Finder(_find_in_paddle))
    library.set_threads(device.threads())
    os.register_at_fork(after_in_child=lambda: library.set_threads(1))
    return library


def why_no_kernels() -> str:
    return _problems[-1] if _problems else "PPFLEETX_KERNELS is off"


@functools.cache
def kernels() -> Any:
    """The loaded library; or None, after saying why, where it cannot be had."""
    variants = build.supported_variants()
    choice = os.environ.get("PPFLEETX_KERNELS") or "auto"
    if choice == "off":
        return None
    if choice not in ("auto", *variants):
        raise ConfigError(f"PPFLEETX_KERNELS is {choice!r}. This processor takes: auto, off, {', '.join(variants)}.")
    try:
        return load(variants if choice == "auto" else [choice])
    except (build.BuildError, OSError, RunError) as error:
        _problems.append(str(error))
        log.notice(
            f"The fast CPU kernels are unavailable: {error}. Paddle's own ops will run instead: several times slower, "
            "with no gain from bfloat16, and with attention's memory growing as the square of the length."
        )
        return None
