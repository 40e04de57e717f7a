"""Reading what `paddle.save` wrote, without running anything that the file names."""

from __future__ import annotations

import collections
import mmap
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from ppfleetx.errors import CheckpointError

# Paddle stores bfloat16 as 16-bit integers.
_DTYPES = ("f2", "f4", "f8", "u2")
_LARGE = 4096


class _Dtype:
    """Stands in for NumPy's, whose state could declare that raw bytes are pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        if code not in _DTYPES:
            raise pickle.UnpicklingError(f"it holds an array of type {code}, which is no weight")
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = (">" if state[1] == ">" else "<") + self.code[-2:]


class _Array:
    values: np.ndarray

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.values = np.frombuffer(data, dtype.code).reshape(shape, order="F" if fortran else "C")


def _from_buffer(data: Any, dtype: _Dtype, shape: tuple[int, ...], order: str) -> _Array:
    array = _Array()
    array.__setstate__((shape, dtype, order == "F", data))
    return array


_ALLOWED: dict[str, Any] = {
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "numpy.ndarray": _Array,
    "numpy.dtype": _Dtype,
    "collections.OrderedDict": collections.OrderedDict,
    "builtins.tuple": tuple,
    "__builtin__.tuple": tuple,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
}


class _Mapped:
    """A file whose long reads are views, so that a weight takes memory only where it is used."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.readline = self._map.readline

    def read(self, size: int) -> Any:
        if size < _LARGE:
            return self._map.read(size)
        start = self._map.tell()
        self._map.seek(start + size)
        return memoryview(self._map)[start : start + size]


# The unpickler written in Python, because the one in C copies what it reads.
class _ArraysOnly(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = _ALLOWED.get(f"{module.replace('numpy._core', 'numpy.core')}.{name}")
        if allowed is None:
            raise pickle.UnpicklingError(f"it calls for {module}.{name}, and only arrays are read")
        # A new function each time, since a pickle can set attributes on whatever it is given.
        return lambda *arguments: allowed(*arguments)


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a saved state dict, in their stored type."""
    try:
        saved = _ArraysOnly(_Mapped(path)).load()
        arrays = {}
        for name, value in saved.items():
            array = value[-1] if isinstance(value, tuple) else value  # A tensor is saved as its name and its values.
            if isinstance(array, _Array):
                arrays[str(name)] = array.values
        for name, parts in saved.get("UnpackBigParamInfor@@", {}).items():
            arrays[name] = np.concatenate([arrays.pop(part) for part in parts["slices"]]).reshape(parts["OriginShape"])
    except Exception as error:  # A damaged pickle can raise anything.
        reason = error if isinstance(error, pickle.UnpicklingError | OSError) else "it is damaged or cut short"
        raise CheckpointError(f"{path} cannot be read as weights: {reason}.") from None
    return arrays


def as_float32(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "u":
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32)
