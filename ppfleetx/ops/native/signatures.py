"""The C interface of the kernels, for ctypes."""

from __future__ import annotations

from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_double, c_int64, c_void_p
from typing import Any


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
    "finish_linear": "ii ppi aa",
    "activate_all": "i ai a",
    "unfinish_linear": "ii aai api",
    "thin_linear": "iii aai pi aa",
    "refresh_cast": "ippi",
    "scale_add": "id aaa",
    "dropout": "ia di a",
    "swiglu": "ii aa",
    "swiglu_backward": "ii aaa",
    "norm": "ii aa ppdi ppa",
    "norm_backward": "ii appi aa aa pi pi",
    "embedding_backward": "ii pap",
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
}
SIGNATURES = {name: [_TYPES[code] for code in codes.replace(" ", "")] for name, codes in _ARGUMENTS.items()}
