"""An export on disk: its manifest, finding it, and replacing it whole."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from ppfleetx import __version__
from ppfleetx.errors import CheckpointError, ConfigError, RunError
from ppfleetx.textfile import read_text

MANIFEST = "export.json"
FORMAT_VERSION = 1
MODEL = "model"
DECODE = "decode"


class TensorInfo(BaseModel):
    name: str
    dtype: str
    shape: list[int]
    """-1 stands for any size."""


class LanguageInfo(BaseModel):
    vocab_size: int
    max_positions: int
    num_layers: int
    kv_heads: int
    head_dim: int
    eos_ids: list[int]


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    written_by: str = f"ppfleetx {__version__}"
    inputs: list[TensorInfo]
    outputs: list[str]
    language: LanguageInfo | None = None
    """Set if there is a decoding step."""
    generation: dict[str, Any] | None = None
    """Set if `predict` continues its input: the `Generation` section."""
    seed: int = 0
    sizes: dict[str, int] = {}
    """The bytes in each file that Paddle or onnxruntime reads."""
    tokenizer_files: list[str] = []


@dataclass(frozen=True)
class Export:
    path: Path
    manifest: Manifest

    @staticmethod
    def find(folder: Path) -> Export:
        """The export in `folder`, or in its subfolder `export`."""
        for path in (folder, folder / "export"):
            if (path / MANIFEST).is_file():
                export = Export(path, _read_manifest(path / MANIFEST))
                export._check_files()
                return export
        state = "holds no export" if folder.is_dir() else "is not a folder"
        raise CheckpointError(f"{folder} {state}. Make one with `ppfleetx export`, and name the folder that it prints.")

    def files_of(self, program: str) -> tuple[Path, Path]:
        """A program and its weights. The decoding step has none of its own if the model's fit."""
        weights = f"{program}.pdiparams" if f"{program}.pdiparams" in self.manifest.sizes else f"{MODEL}.pdiparams"
        return self.path / f"{program}.json", self.path / weights

    def _check_files(self) -> None:
        for name, size in self.manifest.sizes.items():
            path = self.path / name
            if not name.startswith(f"{MODEL}.onnx") and (not path.is_file() or path.stat().st_size != size):
                state = f"has {path.stat().st_size} bytes in place of {size}" if path.is_file() else "is missing"
                raise CheckpointError(f"{path} {state}. Copy the whole export again, or export again.")


def _read_manifest(path: Path) -> Manifest:
    try:
        content = json.loads(read_text(path))
        if content["format_version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has format version {content['format_version']}, but this ppfleetx reads up to "
                f"{FORMAT_VERSION}. Upgrade ppfleetx, or export again with this one."
            )
        return Manifest.model_validate(content)
    except (json.JSONDecodeError, ValidationError, KeyError, TypeError):
        raise CheckpointError(f"{path} is damaged, or was not written by `ppfleetx export`. Export again.") from None


def destination_of(config: Mapping[str, Any]) -> Path:
    folder = config["Export"]["output_dir"] or Path(config["Engine"]["save_load"]["output_dir"]) / "export"
    return Path(folder).expanduser()


@contextlib.contextmanager
def publishing(destination: Path) -> Iterator[Path]:
    """An empty folder that takes the place of `destination` if the block ends well. Until then the old one stands."""
    destination = destination.resolve()
    staging, retired = (destination.with_name(f".{destination.name}.{state}") for state in ("partial", "old"))
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with _locked(destination.parent):
            _finish_replacing(retired, destination)
            _require_replaceable(destination)
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            try:
                yield staging
                for path in (*staging.iterdir(), staging):
                    _flush(path)
                if destination.exists():
                    destination.rename(retired)
                staging.rename(destination)
                _flush(destination.parent)
            finally:
                _finish_replacing(retired, destination)
                shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise RunError(
            f"Cannot write the export {destination}: {error}. Mend that, or set Export.output_dir."
        ) from error


def _require_replaceable(destination: Path) -> None:
    if destination == Path.cwd():
        raise ConfigError("Export.output_dir is the working directory. An export needs a folder of its own.")
    if (destination / MANIFEST).exists():
        _read_manifest_for_replacing(destination)
    elif destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise ConfigError(f"{destination} exists and is not an export. Move it, or set Export.output_dir to another.")


def _read_manifest_for_replacing(folder: Path) -> Manifest:
    try:
        return _read_manifest(folder / MANIFEST)
    except CheckpointError:
        raise ConfigError(
            f"{folder} holds an {MANIFEST} that this ppfleetx cannot read, so it is not replaced. "
            "Remove the folder, or set Export.output_dir to another."
        ) from None


def _finish_replacing(retired: Path, destination: Path) -> None:
    """Remove the old export, keeping what its user put in it. Puts it back if the new one never arrived."""
    if not retired.exists():
        return
    if not destination.exists():
        retired.rename(destination)
        return
    if (retired / MANIFEST).exists():
        manifest = _read_manifest_for_replacing(retired)
        ours = {MANIFEST, *manifest.sizes, *manifest.tokenizer_files}
        for path in retired.iterdir():
            if path.name not in ours and not (destination / path.name).exists():
                path.rename(destination / path.name)
    shutil.rmtree(retired)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems cannot lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
