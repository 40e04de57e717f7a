"""Finding and calling the classes and functions that a config names."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from ppfleetx.errors import ConfigError, suggestion

T = TypeVar("T")

OWN_CODE_HINT = "Name your own as package.module:Name or path/file.py:Name."


def is_users_own(name: object) -> bool:
    """Whether a name points at the user's code, and not at a built-in."""
    return callable(name) or (isinstance(name, str) and ":" in name)


def load_named(name: Any, builtins: Mapping[str, Any], key: str) -> Any:
    """Return the built-in, `package.module:Name` or `path/file.py:Name` that the config gives at `key`."""
    if callable(name):
        return name
    if not isinstance(name, str) or not name:
        raise ConfigError(f"{key} must be a name, not {name!r}. {OWN_CODE_HINT}")
    if name in builtins:
        return builtins[name]
    if ":" not in name:
        hint = f"{suggestion(name, builtins)} " if builtins else ""
        raise ConfigError(f"{key}: there is no built-in {name}. {hint}{OWN_CODE_HINT}")

    place, _, attributes = name.rpartition(":")
    found: Any = _import_file(place, key) if place.endswith(".py") else _import_module(place, key)
    for attribute in attributes.split("."):
        if not hasattr(found, attribute):
            offered = [entry for entry, value in vars(found).items() if callable(value) and not entry.startswith("_")]
            raise ConfigError(f"{key}: {place} defines no {attributes}. {suggestion(attribute, offered)}")
        found = getattr(found, attribute)
    return found


def construct(factory: Callable[..., T], arguments: Mapping[str, Any], key: str) -> T:
    """Call `factory` with the keys that the config gives at `key`."""
    try:
        parameters = inspect.signature(factory).parameters.values()
    except (TypeError, ValueError):  # Written in C, without a signature.
        return factory(**arguments)
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    title = getattr(factory, "__name__", type(factory).__name__)
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for argument in arguments:
            if argument not in named:
                raise ConfigError(f"{key}.{argument} is not an argument of {title}. {suggestion(argument, named)}")
    missing = [f"{key}.{name}" for name, p in named.items() if p.default is p.empty and name not in arguments]
    if missing:
        raise ConfigError(f"{title} needs {' and '.join(missing)}, which the config does not set.")
    return factory(**arguments)


def _import_module(name: str, key: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ConfigError(f"{key}: {name!r} is neither a module nor a .py file. {OWN_CODE_HINT}")
    # `python -m ppfleetx` searches the working directory, so `ppfleetx` must too.
    _search_also(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{name}.".startswith(f"{error.name}."):
            raise  # The user's module was found, and one of its own imports failed.
        raise ConfigError(
            f"{key}: there is no module {name} in the working directory or among the installed packages. "
            "Install it, or name its file as path/file.py:Name."
        ) from None


def _import_file(place: str, key: str) -> ModuleType:
    path = Path(place).expanduser().resolve()
    if not path.is_file():
        raise ConfigError(f"{key}: there is no file {path}. Paths are relative to the working directory.")
    _search_also(str(path.parent))  # For the files beside it.

    # Under its plain name where that is free, so that `import file` elsewhere gives the same classes.
    name = path.stem
    if not name.isidentifier() or _file_of_module(name) != path:
        name = f"_ppfleetx_user_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _file_of_module(name: str) -> Path | None:
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
    else:
        spec = importlib.util.find_spec(name)
        file = spec.origin if spec else None
    return Path(file).resolve() if file else None


def _search_also(folder: str) -> None:
    # Last, so that a user's file never hides an installed package.
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
