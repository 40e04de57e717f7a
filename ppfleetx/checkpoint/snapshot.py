"""What a run hands over to be saved, and this rank's share of it, laid out as files."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ppfleetx import __version__
from ppfleetx.checkpoint import files, state
from ppfleetx.checkpoint.compare import plain
from ppfleetx.checkpoint.folder import LABEL, is_reserved_file
from ppfleetx.checkpoint.manifest import (
    PARTS,
    Description,
    LearnerRecord,
    SliceRecord,
    TensorRecord,
    is_plain_name,
    slice_key,
)
from ppfleetx.checkpoint.tensorfile import all_finite, dtype_name
from ppfleetx.distributed.slices import LocalTensor
from ppfleetx.distributed.topology import Axis
from ppfleetx.errors import ModuleError


@dataclass
class LearnerState:
    """One model and its optimizer: only the slices of which this rank is the primary holder."""

    weights: dict[str, LocalTensor]
    optimizer: dict[str, LocalTensor] = field(default_factory=dict)
    """By "NAME/slot"."""
    meta: dict[str, Any] = field(default_factory=dict)
    trained: Collection[str] = ()
    """The weights that the optimizer updates. Like its state, they are saved only if they are finite."""


@dataclass
class Snapshot:
    """A run at the end of a step. Apart from the learners' tensors, it is rank 0's that is kept."""

    step: int
    epoch: int
    learners: dict[str, LearnerState]
    state: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    architecture: dict[str, Any] | None = None
    files: Mapping[str, bytes] = field(default_factory=dict)
    metric: float | None = None
    """The evaluation's value of `Engine.monitor.metric`, for `keep_best`."""
    label: str | None = None
    """A name `epoch_E_step_N` whose N is not `step`. It counts as a tag."""


class Share:
    """The files that one rank writes. Its arrays may be views of live memory; the rest is copied."""

    def __init__(self, snapshot: Snapshot, tag: str | None, world: Axis) -> None:
        self.tensor_files: dict[str, dict[str, np.ndarray]] = {}
        self.byte_files: dict[str, bytes] = {}
        self.copies: set[tuple[str, str]] = set()
        """The file and key of each array that is not live."""
        self._finite: list[tuple[str, str, str]] = []
        """The file, key and tensor of each slice that must be finite."""
        self.learners = {
            name: self._add_learner(name, learner, world.rank) for name, learner in snapshot.learners.items()
        }
        metric = snapshot.metric
        self.description = Description(
            written_by=f"ppfleetx {__version__}",
            step=int(snapshot.step),
            epoch=int(snapshot.epoch),
            tag=tag,
            metric=float(metric) if metric is not None and math.isfinite(metric) else None,
            world_size=world.size,
            config=plain(snapshot.config),
            architecture=plain(snapshot.architecture),
            block_bytes=files.BLOCK_BYTES,
        )
        if world.rank == 0:
            self._add_state(snapshot.state)
            self._add_module_files(snapshot.files)
            if snapshot.label:
                self.byte_files[LABEL] = snapshot.label.encode()

    def not_finite(self) -> str | None:
        """The first trained weight or optimizer moment that is not."""
        return next((name for file, key, name in self._finite if not all_finite(self.tensor_files[file][key])), None)

    def _add_learner(self, learner: str, held: LearnerState, rank: int) -> LearnerRecord:
        if not (learner.isascii() and learner.replace("-", "_").isidentifier()):
            raise ModuleError(f"Cannot save the learner {learner!r}: name it with letters, digits, - and _.")
        parts = {
            part: {
                name: self._add_tensor(
                    f"{learner}.{part}.{rank:05}.safetensors", name, local, part == "optimizer" or name in held.trained
                )
                for name, local in getattr(held, part).items()
            }
            for part in PARTS
        }
        return LearnerRecord(meta=plain(held.meta), **parts)

    def _add_tensor(self, file: str, name: str, local: LocalTensor, finite: bool) -> TensorRecord:
        dtype = dtype_name(local.array.dtype)
        if dtype is None:
            raise ModuleError(f"Cannot save {name}: safetensors has no type {local.array.dtype}.")
        shape = _integers(local.slicing.global_shape)
        slices = []
        for box, view in local.slicing.views(local.array):
            arrays = self.tensor_files.setdefault(file, {})
            key = slice_key(name, box, shape)
            if key in arrays or key == "__metadata__":
                raise ModuleError(f"Cannot save {name}: the name {key} is taken in its file. Rename it.")
            arrays[key] = view
            if not local.live:
                self.copies.add((file, key))
            if finite:
                self._finite.append((file, key, name))
            slices.append(SliceRecord(file=file, offset=_integers(box.offset), shape=_integers(box.shape)))
        return TensorRecord(dtype=dtype, shape=shape, slices=slices)

    def _add_state(self, values: dict[str, Any]) -> None:
        arrays: dict[str, np.ndarray] = {}
        self.byte_files[state.STATE_JSON] = json.dumps(state.encode(values, arrays), allow_nan=False).encode()
        if arrays:
            self.tensor_files[state.STATE_ARRAYS] = arrays

    def _add_module_files(self, contents: Mapping[str, bytes]) -> None:
        for name, content in contents.items():
            if not isinstance(name, str) or not is_plain_name(name) or is_reserved_file(name):
                raise ModuleError(f"checkpoint_files names {name!r}, which is a path or a reserved name. Rename it.")
            if not isinstance(content, bytes | bytearray):
                raise ModuleError(f"checkpoint_files gives a {type(content).__name__} for {name}. Give bytes.")
            self.byte_files[name] = bytes(content)


def _integers(numbers: tuple[int, ...]) -> list[int]:
    return [int(number) for number in numbers]
