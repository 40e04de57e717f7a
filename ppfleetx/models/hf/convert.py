"""Writing a model as a folder that transformers loads, an adapter as one that PEFT does, or a state dict for Paddle."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from ppfleetx.checkpoint import is_checkpoint, open_checkpoint
from ppfleetx.checkpoint.pdparams import write_arrays
from ppfleetx.checkpoint.tensorfile import header_bytes
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.distributed.slices import Box, Shape, TensorSource
from ppfleetx.errors import CheckpointError, RunError, UserError
from ppfleetx.fileio import atomic_write, require_path, staged_files
from ppfleetx.log import notice
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.hf import peft
from ppfleetx.models.hf.adapters import open_model, peft_files
from ppfleetx.models.hf.base_model import whole_weights
from ppfleetx.models.hf.config_json import token_ids
from ppfleetx.models.hf.loading import with_tokenizer
from ppfleetx.models.hf.pretrained import config_file
from ppfleetx.models.hf.weight_names import their_shapes, their_tensors

_STORED = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}


def convert_to_hf(source: str, destination: str | os.PathLike[str], dtype: str = "auto") -> str:
    """Returns the type written. `auto` is the one that the model was published in if that loses nothing."""
    folder = _empty_folder(destination)
    pretrained = open_model(source)
    spec, tokenizer = pretrained.spec, pretrained.tokenizer
    if isinstance(spec, LanguageSpec):
        spec = with_tokenizer(spec, tokenizer)
    if reason := spec.why_unconvertible():
        raise CheckpointError(f"{source} {reason}")
    table, weights = spec.weight_map(), pretrained.weights()
    if dtype == "auto":
        dtype = spec.carried.get("dtype") or spec.carried.get("torch_dtype") or "float32"
        if dtype not in list(_STORED) or not _fits(their_tensors(table, weights), dtype):
            dtype = "float32"

    files = {"config.json": config_file(spec, dtype=dtype, torch_dtype=dtype), **pretrained.side_files}
    files |= {} if tokenizer is None else tokenizer.files()
    if isinstance(spec, LanguageSpec):
        files |= _ending_as_trained(files, spec, tokenizer)
    with _writing(folder, files, last="config.json") as staging:
        write_weights(staging / "model.safetensors", their_shapes(table), their_tensors(table, weights), dtype)
    return dtype


def _ending_as_trained(files: Mapping[str, bytes], spec: LanguageSpec, tokenizer: Tokenizer | None) -> dict[str, bytes]:
    """The configs that lack an end token. transformers stops only at theirs, and a base model's know no chat."""
    ends = (*spec.eos_ids, None if tokenizer is None else tokenizer.turn_end_id)
    ends = tuple(end for end in ends if end is not None and end < spec.vocab_size)
    changed = {}
    for name in files.keys() & {"config.json", "generation_config.json"}:
        settings = json.loads(files[name])
        known = token_ids(settings.get("eos_token_id"))
        # Beside a generation_config.json, config.json need name only the main one.
        is_second = name == "config.json" and "generation_config.json" in files
        needed = [end for end in ends if not is_second or (tokenizer and end == tokenizer.eos_id)]
        if set(needed) - set(known):
            both = list(dict.fromkeys((*known, *needed)))
            settings["eos_token_id"] = both[0] if len(both) == 1 else both
            changed[name] = json.dumps(settings, indent=2, sort_keys=True).encode() + b"\n"
    return changed


def convert_to_peft(source: str, destination: str | os.PathLike[str], dtype: str = "auto") -> str:
    """A run's adapter alone. Returns the type written, which for `auto` is float32."""
    folder, dtype = _empty_folder(destination), "float32" if dtype == "auto" else dtype
    files, tensors = peft_files(source)
    with _writing(folder, files, last=peft.CONFIG) as staging:
        write_weights(
            staging / peft.WEIGHTS, {name: one.shape for name, one in tensors.items()}, tensors.items(), dtype
        )
    return dtype


def _empty_folder(destination: str | os.PathLike[str]) -> Path:
    require_path(destination, "The destination", writing=True)
    folder = Path(destination).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{destination} exists and is not an empty folder. Name another, or remove it.")
    return folder


@contextlib.contextmanager
def _writing(folder: Path, files: Mapping[str, bytes], last: str) -> Iterator[Path]:
    staging = None
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with staged_files(folder, ".convert-", last=last) as staging:
            for name, content in files.items():
                (staging / name).write_bytes(content)
            yield staging
    except OSError as error:
        kind = RunError if staging else UserError
        raise kind(f"{folder} cannot be written: {error.strerror}. Name another folder.") from None


def write_weights(path: Path, shapes: dict[str, Shape], tensors: Iterable[tuple[str, np.ndarray]], dtype: str) -> None:
    """One tensor is in memory at a time."""
    with path.open("wb") as file:
        file.write(header_bytes({name: (_STORED[dtype], shape) for name, shape in shapes.items()}, format="pt"))
        for name, array in tensors:
            file.write(_narrow_checked(name, array, dtype).data)


def convert_to_pdparams(source: str, destination: str | os.PathLike[str], dtype: str = "auto") -> str:
    """The state dict of `module.model`, for any module. Returns the type that its float32 tensors are written in."""
    require_path(destination, "The destination", writing=True)
    file = Path(destination).expanduser().resolve()
    if file.exists():
        raise UserError(f"{destination} exists. Name a new file, such as model.pdparams, or remove it.")
    weights, names = _state_dict(source)
    dtype = "float32" if dtype == "auto" else dtype

    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        for name, saved in names.items():
            array = weights.read(saved, Box.whole(weights.shapes()[saved]))
            narrowed = _narrow_checked(name, array, dtype) if array.dtype == np.float32 else array
            yield name, np.asarray(narrowed, order="C")

    opened = None
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(file) as opened:
            write_arrays(opened, arrays())
    except OSError as error:
        kind = RunError if opened else UserError
        raise kind(f"{file} cannot be written: {error.strerror}. Name another place.") from None
    return dtype


def _state_dict(source: str) -> tuple[TensorSource, dict[str, str]]:
    """The weights, and for each name in the state dict the one that they have it under."""
    if is_checkpoint(source):
        checkpoint = open_checkpoint(source)
        weights, tied = checkpoint.weights(), checkpoint.meta().get("tied", {})
        if "base" in checkpoint.meta():
            weights = whole_weights(checkpoint, weights, open_model(str(checkpoint.path)).spec)
    else:
        pretrained = open_model(source)
        is_tied = isinstance(pretrained.spec, LanguageSpec) and pretrained.spec.tie_word_embeddings
        weights, tied = pretrained.weights(), {"head.weight": "embeddings.tokens.weight"} if is_tied else {}
    saved = weights.shapes()
    if part := next((name for name in saved if "@" in name), None):
        raise CheckpointError(
            f"{source} holds {part}, one rank's part of a weight, and does not say how the parts join. "
            "Set that parameter's `split_axis` in the module."
        )
    if outside := [name for name in saved if ":" in name]:
        notice(f"These lie outside module.model, and are left out: {', '.join(outside)}.")
    names = {name: name for name in saved if ":" not in name}
    return weights, names | {name: first for name, first in tied.items() if first in saved}


def _narrow_checked(name: str, array: np.ndarray, dtype: str) -> np.ndarray:
    narrowed = _narrow(array, dtype)
    if dtype == "float16" and (np.isinf(narrowed) & np.isfinite(array)).any():
        raise UserError(f"{name} has values beyond the range of float16. Use --dtype bfloat16 or float32.")
    return narrowed


def _narrow(array: np.ndarray, dtype: str) -> np.ndarray:
    """Rounds to the nearest, ties to even. Bfloat16 comes back as its bits."""
    array = array.astype("<f4", copy=False)
    if dtype != "bfloat16":
        with np.errstate(over="ignore"):
            return array.astype(dtype, copy=False)
    bits = array.view("<u4")
    rounded = np.where(np.isnan(array), bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1))
    return (rounded >> 16).astype("<u2")


def _fits(tensors: Iterable[tuple[str, np.ndarray]], dtype: str) -> bool:
    if dtype == "bfloat16":
        return not any((array.astype("<f4", copy=False).view("<u4") & 0xFFFF).any() for _, array in tensors)
    return dtype == "float32" or all(np.array_equal(_narrow(array, dtype), array) for _, array in tensors)
