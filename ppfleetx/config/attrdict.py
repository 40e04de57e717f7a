"""The form that a config has at run time."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from typing import Any


class AttrDict(dict[str, Any]):
    """A dictionary whose keys are also attributes. Dictionaries put into it become AttrDicts too."""

    _derived: set[str]
    """The keys that `resolve` worked out from others, and that have not been assigned since."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        vars(self)["_derived"] = set()
        self.update(*args, **kwargs)

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(f"The config has no key {key!r} here, only: {', '.join(map(str, self))}.") from None

    def __setattr__(self, key: str, value: Any) -> None:
        self[key] = value

    def __delattr__(self, key: str) -> None:
        if key not in self:
            raise AttributeError(key)
        del self[key]

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, _wrapped(value))
        self._derived.discard(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),), {"_derived": set(self._derived)}

    def update(self, *args: Any, **kwargs: Any) -> None:
        for key, value in dict(*args, **kwargs).items():
            self[key] = value

    def __ior__(self, other: Any) -> AttrDict:  # type: ignore[override,misc]
        self.update(other)
        return self

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def copy(self) -> AttrDict:
        return copy.copy(self)

    def to_dict(self) -> dict[str, Any]:
        """A deep copy made of plain dictionaries and lists."""
        return {key: plain(value) for key, value in self.items()}


def plain(value: Any) -> Any:
    """Copy mappings and lists all the way down, with paths and NumPy's numbers as plain values."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return value.item()
    return value


def copied(value: Any) -> Any:
    """Copy AttrDicts and lists all the way down. Unlike `deepcopy`, leave a user's objects in them alone."""
    if isinstance(value, AttrDict):
        result = type(value)()
        dict.update(result, zip(value, map(copied, value.values()), strict=True))
        result._derived.update(value._derived)
        return result
    return list(map(copied, value)) if type(value) is list else value


def is_unchanged(value: Any, earlier: Any) -> bool:
    """Since `earlier` was `copied` from it. For `==`, 1 is 1.0 and True, and a user's array has no answer."""
    if isinstance(value, AttrDict) and isinstance(earlier, AttrDict):
        has_same_keys = list(value) == list(earlier) and value._derived == earlier._derived
        return has_same_keys and all(map(is_unchanged, value.values(), earlier.values()))
    if type(value) is type(earlier) is list:
        return len(value) == len(earlier) and all(map(is_unchanged, value, earlier))
    return value is earlier


def _wrapped(value: Any) -> Any:
    if type(value) is dict:
        return AttrDict(value)
    if type(value) is list and any(type(item) in (dict, list) for item in value):
        return [_wrapped(item) for item in value]
    return value
