"""From the name of a model, in any of its saved forms, to a generator."""

from __future__ import annotations

from pathlib import Path

from ppfleetx import device as devices
from ppfleetx.checkpoint import is_checkpoint
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import ConfigError
from ppfleetx.export.folder import MANIFEST, Export
from ppfleetx.export.inference import ExportedDecoder
from ppfleetx.generation import Generator
from ppfleetx.models.hf.loading import load_language_model


def load_generator(
    model: str | Path,
    *,
    tokenizer: str | Path | None = None,
    device: str = "auto",
    dtype: str = "float32",
    max_batch_size: int = 32,
) -> Generator:
    """`model` is a run folder, a checkpoint, an export, a Hugging Face folder or a hub name.

    `tokenizer` is for a model that was saved without one.
    """
    devices.prepare_process()
    devices.select(device)
    given = None if tokenizer is None else Tokenizer.load(str(tokenizer))
    folder = Path(model).expanduser()
    # A run folder means its newest checkpoint, which may be later than its export.
    if (folder / MANIFEST).is_file() or ((folder / "export" / MANIFEST).is_file() and not is_checkpoint(folder)):
        if dtype != "float32":
            raise ConfigError(f"An export runs in float32. For {dtype}, name the checkpoint that it was made from.")
        export = Export.find(folder)
        decoder = ExportedDecoder(export)
        return Generator(decoder, given or Tokenizer.find(export.path), max_batch_size=max_batch_size)
    language_model, own = load_language_model(str(model), dtype)
    return Generator(language_model, given or own, dtype=dtype, max_batch_size=max_batch_size)
