"""Writing a model as a folder that transformers loads."""

from __future__ import annotations

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ppfleetx.errors import CheckpointError, RunError, UserError
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.hf.loading import with_tokenizer
from ppfleetx.models.hf.pretrained import Pretrained, config_file, layout_of
from ppfleetx.models.hf.weight_names import Layout, their_shapes, their_tensors

_STORED = {"float32": ("F32", 4), "bfloat16": ("BF16", 2), "float16": ("F16", 2)}


def convert_to_hf(source: str, destination: str | os.PathLike[str], dtype: str = "auto") -> str:
    """Returns the type written. `auto` is the one that the model was published in if that loses nothing."""
    folder = Path(destination).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{destination} exists and is not an empty folder. Name another, or remove it.")
    pretrained = Pretrained(source)
    spec, tokenizer = pretrained.spec, pretrained.tokenizer
    if isinstance(spec, LanguageSpec):
        spec = with_tokenizer(spec, tokenizer)
    elif spec.representation_size or not spec.class_num:
        raise CheckpointError(
            f"{source} has a representation layer or no classifier, unlike transformers' ViTForImageClassification. "
            "Only a ViT trained with Model.model.representation_size: 0 converts."
        )
    layout, weights = layout_of(spec), pretrained.weights()
    if dtype == "auto":
        dtype = spec.carried.get("dtype") or spec.carried.get("torch_dtype") or "float32"
        if dtype not in list(_STORED) or not _fits(their_tensors(layout, weights), dtype):
            dtype = "float32"

    files = {"config.json": config_file(spec, dtype=dtype, torch_dtype=dtype), **pretrained.side_files}
    files |= {} if tokenizer is None else tokenizer.files()
    contents: dict[str, Iterable[bytes | memoryview]] = {name: [data] for name, data in files.items()}
    contents["model.safetensors"] = _safetensors(layout, their_tensors(layout, weights), dtype)
    _publish(folder, contents)
    return dtype


def _publish(folder: Path, contents: dict[str, Iterable[bytes | memoryview]]) -> None:
    """The files appear only once all are whole, and config.json last."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # An existing folder may be a mount point, or someone's working directory.
        draft = Path(tempfile.mkdtemp(prefix=".convert-", dir=folder if folder.exists() else folder.parent))
    except OSError as error:
        raise UserError(f"{folder} cannot be written: {error.strerror}. Name another folder.") from None
    try:
        for name, chunks in contents.items():
            with (draft / name).open("wb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
        folder.mkdir(exist_ok=True)
        for name in sorted(contents, key="config.json".__eq__):
            (draft / name).rename(folder / name)
    except OSError as error:
        raise RunError(f"Writing {folder} failed: {error.strerror}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _safetensors(layout: Layout, tensors: Iterable[tuple[str, np.ndarray]], dtype: str) -> Iterator[bytes | memoryview]:
    """The library's writer wants the whole model in memory, and has no bfloat16 for NumPy."""
    code, size = _STORED[dtype]
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    position = 0
    for name, shape in their_shapes(layout).items():
        offsets = [position, position := position + math.prod(shape) * size]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name, array in tensors:
        narrowed = _narrow(array, dtype)
        if dtype == "float16" and (np.isinf(narrowed) & np.isfinite(array)).any():
            raise UserError(f"{name} has values beyond the range of float16. Use --dtype bfloat16 or float32.")
        yield narrowed.reshape(-1).view(np.uint8).data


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
