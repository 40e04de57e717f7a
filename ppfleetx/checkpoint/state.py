"""Users' own state as strict JSON and arrays, so that loading it runs no code.

What JSON lacks is written as `{"$type": ..., "value": ...}`, and comes back as the type that it had.
"""

from __future__ import annotations

import base64
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle

from ppfleetx.checkpoint.tensorfile import dtype_name
from ppfleetx.errors import ModuleError

STATE_JSON = "state.json"
STATE_ARRAYS = "state.safetensors"
_TYPE = "$type"
_MAX_DEPTH = 64


def encode(state: Any, arrays: dict[str, np.ndarray], where: str = "state", depth: int = 0) -> Any:
    """The JSON form of `state`. Its arrays are added to `arrays`, without a copy."""

    def inner(value: Any, key: Any) -> Any:
        return encode(value, arrays, f"{where}[{key!r}]", depth + 1)

    def stored(kind: str, array: np.ndarray) -> dict[str, Any]:
        if dtype_name(array.dtype) is None:
            raise ModuleError(f"Cannot save {where}, an array of type {array.dtype}. Make it numbers, or a list.")
        key = str(len(arrays))
        arrays[key] = array
        return _typed(kind, key)

    if depth > _MAX_DEPTH:
        raise ModuleError(f"Cannot save {where[:80]}...: it contains itself, or nests over {_MAX_DEPTH} deep.")
    if isinstance(state, paddle.Tensor):
        # NumPy has no bfloat16, and float32 holds each of its values.
        if state.dtype == paddle.bfloat16:
            return stored("bfloat16_tensor", state.astype("float32").numpy())
        return stored("tensor", state.numpy())
    if isinstance(state, np.ndarray):
        return stored("array", state)
    if isinstance(state, np.number | np.bool_):
        return stored("scalar", np.asarray(state))
    if isinstance(state, float) and not math.isfinite(state):
        return _typed("float", repr(state))
    if state is None or isinstance(state, bool | int | float | str):
        return state
    if isinstance(state, bytes):
        return _typed("bytes", base64.b64encode(state).decode())
    if isinstance(state, Mapping):
        if _TYPE not in state and all(isinstance(key, str) for key in state):
            return {key: inner(value, key) for key, value in state.items()}
        return _typed("dict", [[inner(key, key), inner(value, key)] for key, value in state.items()])
    if isinstance(state, list | tuple | set):
        items = [inner(value, index) for index, value in enumerate(state)]
        return items if isinstance(state, list) else _typed("set" if isinstance(state, set) else "tuple", items)
    raise ModuleError(
        f"Cannot save {where}, a {type(state).__name__}: checkpoints hold no pickles. "
        "Use numbers, text, bytes, lists, tuples, sets, dictionaries, arrays and tensors."
    )


def _typed(kind: str, value: Any) -> dict[str, Any]:
    return {_TYPE: kind, "value": value}


def decode(encoded: Any, array: Callable[[str], np.ndarray]) -> Any:
    if isinstance(encoded, list):
        return [decode(item, array) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    if _TYPE not in encoded:
        return {key: decode(value, array) for key, value in encoded.items()}
    builders: dict[str, Callable[[Any], Any]] = {
        "float": float,
        "bytes": base64.b64decode,
        "tuple": tuple,
        "set": set,
        "dict": dict,
        "array": array,
        "scalar": lambda key: array(key)[()],
        "tensor": lambda key: paddle.to_tensor(array(key)),
        "bfloat16_tensor": lambda key: paddle.to_tensor(array(key)).astype("bfloat16"),
    }
    return builders[encoded[_TYPE]](decode(encoded["value"], array))
