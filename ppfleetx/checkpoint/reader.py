"""Reading a checkpoint, in any layout."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ppfleetx.checkpoint import folder, state
from ppfleetx.checkpoint.files import CheckedFile, Damaged, reading
from ppfleetx.checkpoint.manifest import LearnerRecord, TensorRecord, read_manifest, slice_key
from ppfleetx.checkpoint.tensorfile import STORED_TYPES, TensorFile, check_region, read_type
from ppfleetx.distributed.slices import Box, Shape, TensorSource
from ppfleetx.errors import CheckpointError
from ppfleetx.log import logger


class Checkpoint:
    """One checkpoint. Opening it checks the manifest and each file's size; bytes are checked before they are used."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._manifest = manifest = read_manifest(path)
        self.step = manifest.step
        self.epoch = manifest.epoch
        self.config = manifest.config
        self.architecture = manifest.architecture
        self._files = {
            name: CheckedFile(path / name, record.size, record.crc32, manifest.block_bytes)
            for name, record in manifest.files.items()
        }
        self._tensor_files: dict[str, TensorFile] = {}
        # Others read the module's files by their path, so those cannot be checked on the way.
        for name, file in self._files.items():
            file.check_size()
            if not folder.is_reserved_file(name):
                file.check(0, file.size)

    def weights(self, learner: str = "main") -> TensorSource:
        return _SlicedSource(self.path, self._learner(learner).weights, self._tensor_file)

    def optimizer(self, learner: str = "main") -> TensorSource:
        """The optimizer's state, by "NAME/slot"."""
        return _SlicedSource(self.path, self._learner(learner).optimizer, self._tensor_file)

    def meta(self, learner: str = "main") -> dict[str, Any]:
        return dict(self._learner(learner).meta)

    def state(self) -> dict[str, Any]:
        file = self._file(state.STATE_JSON)
        file.check(0, file.size)
        with reading(file.path) as opened:
            text = opened.read()
        try:
            return dict(state.decode(json.loads(text), self._state_array))
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise Damaged(f"{file.path} cannot be read: {error!r}.") from None

    def verify(self, rank: int = 0, ranks: int = 1, *, optimizer: bool = True) -> None:
        """Check the checksums. Several ranks each take an equal part of the bytes."""
        files = [file for name, file in self._files.items() if optimizer or ".optimizer." not in name]
        total = sum(file.size for file in files)
        start, stop = total * rank // ranks, total * (rank + 1) // ranks
        for file in files:
            if start < file.size and stop > 0:
                file.check(max(start, 0), min(stop, file.size))
            start, stop = start - file.size, stop - file.size

    def trust(self) -> None:
        """Check no more, as every rank's part of `verify` has passed."""
        for file in self._files.values():
            file.trust()

    def _learner(self, name: str) -> LearnerRecord:
        learners = self._manifest.learners
        if name not in learners:
            raise CheckpointError(f"{self.path} has no learner {name!r}, only: {', '.join(learners)}.")
        return learners[name]

    def _file(self, name: str) -> CheckedFile:
        if name not in self._files:
            raise Damaged(f"The manifest of {self.path} does not list {name}.")
        return self._files[name]

    def _tensor_file(self, name: str) -> TensorFile:
        if name not in self._tensor_files:
            file = self._file(name)
            self._tensor_files[name] = TensorFile(file.path, file.check)
        return self._tensor_files[name]

    def _state_array(self, key: str) -> np.ndarray:
        file = self._tensor_file(state.STATE_ARRAYS)
        stored = file.tensors[key]
        array = np.empty(stored.shape, STORED_TYPES[stored.dtype])
        file.read_into(array, key, Box.whole(stored.shape))
        return array


class _SlicedSource:
    """Joins a region from the saved slices that overlap it, and opens no other file."""

    def __init__(self, path: Path, tensors: dict[str, TensorRecord], open_file: Callable[[str], TensorFile]) -> None:
        self._path = path
        self._tensors = tensors
        self._shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self._open_file = open_file

    def shapes(self) -> Mapping[str, Shape]:
        return self._shapes

    def read(self, name: str, box: Box) -> np.ndarray:
        if name not in self._tensors:
            raise CheckpointError(f"{self._path} has no tensor named {name}.")
        tensor = self._tensors[name]
        check_region(f"{self._path}: {name}", box, self._shapes[name])
        array = np.empty(box.shape, read_type(tensor.dtype))
        for piece in tensor.slices:
            saved = piece.box
            if (shared := saved.overlap(box)) is None:
                continue
            file = self._open_file(piece.file)
            key = slice_key(name, saved, tensor.shape)
            stored = file.tensors.get(key)
            if stored is None or (stored.dtype, stored.shape) != (tensor.dtype, saved.shape):
                raise Damaged(f"{file.path} does not hold {key} as the manifest describes it.")
            file.read_into(shared.within(box).cut(array), key, shared.within(saved))
        return array


def open_found(found: folder.Found) -> Checkpoint:
    checkpoint = Checkpoint(found.path)
    if checkpoint.step != found.step:
        raise Damaged(f"{found.path} holds step {checkpoint.step}, which is not what its name says.")
    return checkpoint


def nothing_whole(run: Path, problems: list[str]) -> CheckpointError:
    return CheckpointError(
        "\n  ".join([f"Every checkpoint in {run} is damaged:", *problems])
        + "\nRestore one from a copy. To start again, choose another Engine.save_load.output_dir."
    )


def is_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether this is one of our checkpoints, or a run's folder with one, whole or not."""
    path = Path(os.path.expanduser(path))
    if not os.path.isdir(path):
        return False
    return folder.looks_like_checkpoint(path) or bool(folder.find_checkpoints(path) or folder.find_unusable(path))


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """A checkpoint, or the newest in a run's folder whose weights are whole. Changes nothing on disk."""
    path = Path(os.path.expanduser(path))
    if folder.looks_like_checkpoint(path):
        try:
            return Checkpoint(path)
        except Damaged as error:
            raise Damaged(f"{error} Restore the checkpoint from a copy, or name another.") from None
    problems: list[str] = []
    for found in folder.find_checkpoints(path):
        try:
            checkpoint = open_found(found)
            checkpoint.verify(optimizer=False)
        except Damaged as error:
            problems.append(str(error))
            continue
        for problem in problems:
            logger.warning("%s Using %s.", problem, found.path)
        return checkpoint
    problems += map(str, folder.find_unusable(path))
    if problems:
        raise nothing_whole(path, problems)
    what = "holds no checkpoint" if path.is_dir() else "is not a folder" if path.exists() else "does not exist"
    raise CheckpointError(f"{path} {what}. Name a run's output_dir, or one of its epoch_E_step_N folders.")
