"""Reading pickles of NumPy arrays and plain values, without running anything that the file names."""

from __future__ import annotations

import collections
import mmap
import pickle
from pathlib import Path
from typing import Any

import numpy as np

_DTYPES = ("f2", "f4", "f8", "c8", "b1", "i1", "i2", "i4", "i8", "u1", "u2")
_LARGE = 4096


class _Dtype:
    """Stands in for NumPy's, whose state could declare that raw bytes are pointers."""

    def __init__(self, code: str | bytes, *_: Any) -> None:
        self.code = code.decode() if isinstance(code, bytes) else code
        if self.code not in _DTYPES:
            raise pickle.UnpicklingError(f"it holds an array of type {self.code}, which is no weight")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = (">" if state[1] in (">", b">") else "<") + self.code[-2:]


class PickledArray:
    values: np.ndarray

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.values = np.frombuffer(data, dtype.code).reshape(shape, order="F" if fortran else "C")


def _from_buffer(data: Any, dtype: _Dtype, shape: tuple[int, ...], order: str) -> PickledArray:
    array = PickledArray()
    array.__setstate__((shape, dtype, order == "F", data))
    return array


_ALLOWED: dict[str, Any] = {
    "numpy.core.multiarray._reconstruct": PickledArray,
    "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype.code).item(),
    "numpy.core.numeric._frombuffer": _from_buffer,
    "numpy.ndarray": PickledArray,
    "numpy.dtype": _Dtype,
    "collections.OrderedDict": collections.OrderedDict,
    "builtins.tuple": tuple,
    "__builtin__.tuple": tuple,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),
}


class _Mapped:
    """A file whose long reads are views, so that an array takes memory only where it is used."""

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


def load_pickle(path: Path) -> Any:
    """Each array comes as a `PickledArray`, and Python 2's strings as bytes. A damaged file can raise anything."""
    return _ArraysOnly(_Mapped(path), encoding="bytes").load()


def why_unreadable(error: Exception) -> str:
    return str(error) if isinstance(error, pickle.UnpicklingError | OSError) else "it is damaged or cut short"
