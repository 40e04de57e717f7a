"""State dicts in the form that `paddle.save` writes and `paddle.load` reads."""

from __future__ import annotations

import collections
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ppfleetx.data.formats.pickles import PickledArray, load_pickle, why_unreadable
from ppfleetx.distributed.slices import ArraySource, Box
from ppfleetx.errors import CheckpointError


class StoredArrays(ArraySource):
    """A `TensorSource` over what `load_arrays` gives."""

    def read(self, name: str, box: Box) -> np.ndarray:
        array = super().read(name, box)
        return as_float32(array) if array.dtype.str[1:] in ("f2", "u2") else array.copy()


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a saved state dict, in their stored type."""
    try:
        saved = load_pickle(path)
        arrays = {}
        for name, value in saved.items():
            array = value[-1] if isinstance(value, tuple) else value  # A tensor is saved as its name and its values.
            if isinstance(array, PickledArray):
                arrays[str(name)] = array.values
        for name, parts in saved.get("UnpackBigParamInfor@@", {}).items():
            arrays[name] = np.concatenate([arrays.pop(part) for part in parts["slices"]]).reshape(parts["OriginShape"])
    except Exception as error:
        raise CheckpointError(f"{path} cannot be read as weights: {why_unreadable(error)}.") from None
    if not arrays:
        raise CheckpointError(f"{path} holds no tensors at its top level. Save the model's state_dict() by itself.")
    return arrays


def whole_state_dict(path: Path, telltale: str) -> dict[str, np.ndarray] | None:
    """That of a .pdparams file, or of a PaddleFleetX checkpoint of an unsplit model, if it has the name `telltale`."""
    ranks = sorted(path.glob("mp_*_sharding_*_pp_*"))
    if any(not rank.match("mp_00_sharding_*_pp_00") for rank in ranks):
        raise CheckpointError(
            f"{path} is split by tensor or pipeline parallelism. Such a checkpoint is read only for GPT."
        )
    file = path if path.is_file() else [*ranks, path][0] / "model.pdparams"
    arrays = load_arrays(file) if file.suffix == ".pdparams" and file.is_file() else {}
    return arrays if telltale in arrays else None


def as_float32(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "u":  # Paddle stores bfloat16 as 16-bit integers.
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32)


def write_arrays(file: BinaryIO, arrays: Iterator[tuple[str, np.ndarray]]) -> None:
    """Only the arrays that are being written are in memory."""

    class StateDict:
        def __reduce__(self) -> tuple[Any, ...]:
            return collections.OrderedDict, (), None, None, arrays

    pickler = pickle.Pickler(file, protocol=4)
    pickler.fast = True  # Or it would keep every array, in case one comes again.
    pickler.dump(StateDict())
