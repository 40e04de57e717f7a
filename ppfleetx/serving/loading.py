"""From the name of a model, in any of its saved forms, to a generator."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ppfleetx import device as devices
from ppfleetx import ops
from ppfleetx.checkpoint import is_checkpoint
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import ConfigError
from ppfleetx.export.folder import MANIFEST, Export
from ppfleetx.export.inference import ExportedDecoder
from ppfleetx.generation import Generator
from ppfleetx.generation.decoder import PackedDecoder
from ppfleetx.models.common import native_decoder
from ppfleetx.models.hf.loading import fill, open_language_model, read_packed


def load_generator(
    model: str | Path,
    *,
    tokenizer: str | Path | None = None,
    device: str = "auto",
    dtype: str = "float32",
    max_batch_size: int = 32,
    quantize: str | None = None,
    prefix_cache_gb: float = 0.0,
) -> Generator:
    """`model` is a run folder, a checkpoint, an export, a Hugging Face folder or a hub name.

    `tokenizer` is for a model that was saved without one. `quantize="int8"` keeps the matrices in 8 bits, on CPU.
    """
    if quantize not in (None, "int8"):
        raise ConfigError(f"quantize is {quantize!r}. Use int8, or leave it out.")
    if quantize and dtype != "float32":
        raise ConfigError(f"8-bit weights compute in float32. Leave out either quantize or the dtype {dtype}.")
    devices.prepare_process()
    devices.select(device)
    given = None if tokenizer is None else Tokenizer.load(str(tokenizer))
    options: dict[str, Any] = {"dtype": dtype, "max_batch_size": max_batch_size, "prefix_cache_gb": prefix_cache_gb}
    folder = Path(model).expanduser()
    # A run folder means its newest checkpoint, which may be later than its export.
    if (folder / MANIFEST).is_file() or ((folder / "export" / MANIFEST).is_file() and not is_checkpoint(folder)):
        if quantize or dtype != "float32":
            wanted = quantize or dtype
            raise ConfigError(f"An export runs in float32. For {wanted}, name the checkpoint that it was made from.")
        export = Export.find(folder)
        return Generator(ExportedDecoder(export), given or Tokenizer.find(export.path), **options)
    ops.check_precision(dtype)
    empty, weights, own = open_language_model(str(model))
    if (obstacle := native_decoder.obstacle(empty, dtype)) is None:
        packed = read_packed(empty, weights, dtype, quantize or dtype)
        return Generator(PackedDecoder(empty, dtype, packed), given or own, **options)
    if quantize:
        raise ConfigError(f"{model} cannot run with 8-bit weights: {obstacle}. Leave out quantize.")
    return Generator(fill(empty, weights, dtype), given or own, **options)
