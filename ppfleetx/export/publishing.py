"""Putting a new export in the place of the old one, whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ppfleetx.config import Config
from ppfleetx.errors import CheckpointError, ConfigError, RunError
from ppfleetx.export.folder import MANIFEST, Manifest, read_manifest
from ppfleetx.fileio import locked, sync


def destination_of(config: Config) -> Path:
    folder = config.Export.output_dir or Path(config.Engine.save_load.output_dir) / "export"
    return Path(folder).expanduser()


@contextlib.contextmanager
def publishing(destination: Path) -> Iterator[Path]:
    """An empty folder that takes the place of `destination` if the block ends well. Until then the old one stands."""
    destination = destination.resolve()
    staging, retired = (destination.with_name(f".{destination.name}.{state}") for state in ("partial", "old"))
    try:
        with locked(destination.parent):
            _finish_replacing(retired, destination)
            _require_replaceable(destination)
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            try:
                yield staging
                for path in (*staging.iterdir(), staging):
                    sync(path)
                if destination.exists():
                    destination.rename(retired)
                staging.rename(destination)
                sync(destination.parent)
            except Exception:
                _require_space(destination.parent)
                raise
            finally:
                _finish_replacing(retired, destination)
                shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise RunError(
            f"Cannot write the export {destination}: {error.strerror or error}. Fix that, or set Export.output_dir."
        ) from error


def _require_space(folder: Path) -> None:
    """On a full disk Paddle cuts its files short without a word, and then fails to parse them."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        probe.write(os.urandom(2**20))  # Zeros may take no space.
        probe.flush()
        os.fsync(probe.fileno())


def _require_replaceable(destination: Path) -> None:
    if destination == Path.cwd():
        raise ConfigError("Export.output_dir is the working directory. An export needs a folder of its own.")
    if (destination / MANIFEST).exists():
        _read_manifest_for_replacing(destination)
    elif destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise ConfigError(f"{destination} exists and is not an export. Move it, or set Export.output_dir to another.")


def _read_manifest_for_replacing(folder: Path) -> Manifest:
    try:
        return read_manifest(folder / MANIFEST)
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
