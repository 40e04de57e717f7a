"""Reading a checkpoint, in any layout."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ppfleetx.checkpoint import folder, state
from ppfleetx.checkpoint.files import CheckedFile, Damaged, reading
from ppfleetx.checkpoint.lock import ReadLock
from ppfleetx.checkpoint.manifest import PARTS, LearnerRecord, Part, TensorRecord, read_manifest, slice_key
from ppfleetx.checkpoint.tensorfile import STORED_TYPES, TensorFile, all_finite, check_region, read_type
from ppfleetx.distributed.slices import Box, Shape, TensorSource
from ppfleetx.errors import CheckpointError
from ppfleetx.fileio import require_path
from ppfleetx.log import logger

Trained = Mapping[str, Collection[str]]
"""For each learner, the weights that its optimizer updates. A checkpoint itself knows only those that have moments."""


class Checkpoint:
    """One checkpoint. Opening it checks the manifest and each file's size; bytes are checked before they are used."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = ReadLock(path)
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

    def weights(self, learner: str = "main", trained: Collection[str] = ()) -> TensorSource:
        finite = self._must_be_finite(learner, "weights", trained)
        return _SlicedSource(self.path, self._learner(learner).weights, self._tensor_file, finite)

    def optimizer(self, learner: str = "main") -> TensorSource:
        """The optimizer's state, by "NAME/slot"."""
        finite = self._must_be_finite(learner, "optimizer")
        return _SlicedSource(self.path, self._learner(learner).optimizer, self._tensor_file, finite)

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

    def verify(self, rank: int = 0, ranks: int = 1, *, optimizer: bool = True, trained: Trained | None = None) -> None:
        """Check the checksums, and that training left finite values. Several ranks take equal parts of the bytes."""
        files = {name: file for name, file in self._files.items() if optimizer or ".optimizer." not in name}
        total = sum(file.size for file in files.values())
        start, stop = total * rank // ranks, total * (rank + 1) // ranks
        finite = self._finite_slices(trained or {})
        for name, file in files.items():
            if start < file.size and stop > 0:
                # First, as it checks each block just before reading it, and so takes it from the disk only once.
                for key, tensor in finite[name].items():
                    stored = self._tensor_file(name)
                    if key in stored.tensors and not stored.is_finite(key, start, stop):
                        raise _not_finite(self.path, tensor)
                file.check(max(start, 0), min(stop, file.size))
            start, stop = start - file.size, stop - file.size

    def trust(self) -> None:
        """Check no more, as every rank's part of `verify` has passed."""
        for file in self._files.values():
            file.trust()

    def _must_be_finite(self, learner: str, part: Part, trained: Collection[str] = ()) -> set[str]:
        """Buffers and frozen weights may hold any value, such as a mask's infinities."""
        slots = self._learner(learner).optimizer
        return set(slots) if part == "optimizer" else {*trained, *(key.rpartition("/")[0] for key in slots)}

    def _finite_slices(self, trained: Trained) -> defaultdict[str, dict[str, str]]:
        """By file and key, the name of each slice's tensor."""
        found: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for learner, record in self._manifest.learners.items():
            for part in PARTS:
                names = self._must_be_finite(learner, part, trained.get(learner, ()))
                for name, tensor in getattr(record, part).items():
                    for piece in tensor.slices if name in names else ():
                        found[piece.file][slice_key(name, piece.box, tensor.shape)] = name
        return found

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

    def __init__(
        self, path: Path, tensors: dict[str, TensorRecord], open_file: Callable[[str], TensorFile], finite: set[str]
    ) -> None:
        self._path = path
        self._tensors = tensors
        self._shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self._open_file = open_file
        self._finite = finite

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
        if name in self._finite and not all_finite(array):
            raise Damaged(f"{_not_finite(self._path, name)} Name an earlier checkpoint.")
        return array


def _not_finite(path: Path, name: str) -> Damaged:
    return Damaged(f"{path} is damaged: {name} holds values that are not finite.")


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
    require_path(path, "The checkpoint")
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
            if not os.path.lexists(found.path):  # A live run has removed it, and so has a newer one.
                return open_checkpoint(path)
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
