"""Checking one section against its schema, and saying in one sentence what is wrong."""

from __future__ import annotations

import os
import re
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from ppfleetx import log
from ppfleetx.config.naming import OWN_CODE_HINT, is_users_own
from ppfleetx.config.schema.engine import DistributedKeys, EngineKeys, GlobalKeys
from ppfleetx.config.schema.optimizer import AdamWKeys, ConstantKeys
from ppfleetx.config.schema.section import types_in
from ppfleetx.errors import ConfigError, nearest, suggestion
from ppfleetx.fileio import require_path

Keys = TypeVar("Keys", bound=BaseModel)

_READ_PATHS = {"path", "root", "input_dir", "image_root", "cls_label_path", "eval_path", "prefix_path", "model_dir"}
_READ_PATHS |= {"pretrained", "adapter", "tokenizer", "ckpt_dir"}
_WRITTEN_PATHS = {"output_dir", "weights_dir", "profiler_log"}
# Other trainers' names for a key. By spelling, the nearest key would be another kind of parallelism.
_SYNONYMS = {"tp_degree": "mp_degree", "sep_degree": "cp_degree"}


class _Shown(reprlib.Repr):
    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(log.without_credentials(x), level)


_shown = _Shown()
_shown.maxstring = _shown.maxother = 80
_EXPECTED = {
    "int": "an integer",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "list": "a list, such as [a, b]",
    "tuple": "a list, such as [a, b]",
    "dict": "a mapping of keys",
    "model": "a mapping of keys",
}


def check(schema: type[Keys], values: Any, key: str) -> Keys:
    """Validate what the config has at `key`. A null stands for the default."""
    values = _prepared(schema, as_mapping(values, key), key)
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise ConfigError(_message(error, values, key)) from None


def as_mapping(value: Any, key: str) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise ConfigError(f"{key} must be a mapping of keys, not {_shown.repr(value)}.{_colon_hint(value)}")
    return dict(value)


def schema_named(name: Any, builtins: Mapping[str, type[Keys]], own: type[Keys], key: str) -> type[Keys]:
    """The schema of the built-in that the config names at `key`, or `own` for the user's code."""
    if is_users_own(name):
        return own
    if not isinstance(name, str) or name not in builtins:
        raise ConfigError(f"{key}: there is no built-in {name}. {_builtin_hint(name, builtins)} {OWN_CODE_HINT}")
    return builtins[name]


def _builtin_hint(name: Any, builtins: Mapping[str, Any]) -> str:
    """By their ending alone, all modules' names are near each other, as KTOModule is to PPOModule."""
    stem, stems = str(name).removesuffix("Module"), {each.removesuffix("Module"): each for each in builtins}
    if stem == str(name):
        return suggestion(name, builtins)
    match = nearest(stem, stems, cutoff=0.8)
    return f"Did you mean {stems[match]}?" if match else f"The choices are {', '.join(sorted(builtins))}."


def unknown_key(section: str, name: Any, known: list[str]) -> ConfigError:
    key = f"{section}.{name}" if section else str(name)
    usual = usual_place(name)
    if "." in str(name):
        hint = "In a file, write each part of a dotted name as a level of its own."
    elif usual and not nearest(name, known, cutoff=0.85):
        hint = f"Did you mean {usual}?"
    else:
        hint = suggestion(_SYNONYMS.get(name, name), known)
    return ConfigError(f"{key} is not a known {'key' if section else 'section'}. {hint}")


def inner_schema(annotation: Any) -> type[BaseModel] | None:
    """The schema of a field that holds one section."""
    choices = (annotation,) if get_origin(annotation) in (None, list, dict) else get_args(annotation)
    schemas = [c for c in choices if get_origin(c) is None and isinstance(c, type) and issubclass(c, BaseModel)]
    return schemas[0] if len(schemas) == 1 else None


def usual_place(name: Any) -> str | None:
    """The full key, for the keys that are most often put into the wrong section."""
    pending: list[tuple[str, type[BaseModel]]] = [
        ("Global", GlobalKeys),
        ("Engine", EngineKeys),
        ("Distributed", DistributedKeys),
        ("Optimizer", AdamWKeys),
        ("Optimizer.lr", ConstantKeys),
    ]
    for section, schema in pending:
        for known, field in schema.model_fields.items():
            if known == name != "name":
                return f"{section}.{name}"
            if known != "ray" and (inner := inner_schema(field.annotation)):  # Its groups are named after other keys.
                pending.append((f"{section}.{known}", inner))
    return None


def _prepared(schema: type[BaseModel], values: Mapping[str, Any], key: str) -> dict[str, Any]:
    without_effect: dict[str, str] = getattr(schema, "without_effect", {})
    prepared = {}
    for name, value in values.items():
        field = schema.model_fields.get(name)
        if name in without_effect:
            if value is not None:
                log.notice_unused(f"{key}.{name}", f"{key}.{name} has no effect: {without_effect[name]}.")
        elif field is None:
            if schema.model_config.get("extra") != "allow":
                raise unknown_key(key, name, list(schema.model_fields))
            prepared[name] = value
        elif value is None:
            null_has_a_meaning = field.default is not None and type(None) in types_in(field.annotation)
            if null_has_a_meaning:
                prepared[name] = None
        elif isinstance(value, Mapping) and (inner := inner_schema(field.annotation)):
            prepared[name] = _prepared(inner, value, f"{key}.{name}")
        else:
            if name in _READ_PATHS | _WRITTEN_PATHS and _is_built_in_key(schema, name):
                require_path(value, f"{key}.{name}", writing=name in _WRITTEN_PATHS)
            is_in_home = isinstance(value, str) and value.startswith("~/")
            prepared[name] = os.path.expanduser(value) if is_in_home else value
    return prepared


def _is_built_in_key(schema: type[BaseModel], name: str) -> bool:
    """A key that the user's own code defines may well take a URL."""
    bases = (base for base in schema.__mro__ if base.__module__.startswith("ppfleetx."))
    return any(name in getattr(base, "model_fields", ()) for base in bases)


def _message(error: ValidationError, values: Mapping[str, Any], section: str) -> str:
    # A union gives one error for each of its choices. The one that went deepest into the value is the most telling.
    found = [(_written_path(problem, values), problem) for problem in error.errors()]
    first = found[0][0]
    path, problem = max(
        (entry for entry in found if entry[0][: len(first)] == first),
        key=lambda entry: (len(entry[0]), not entry[1]["type"].endswith("_type")),
    )
    key = ".".join([section, *map(str, path)])
    kind, given = problem["type"], problem["input"]
    if kind == "missing":
        return f"{key} is missing. Add it."
    if kind == "extra_forbidden":
        return f"{key} is not a known key. Remove it."
    if kind == "string_too_short":
        return f"{key} must not be empty."

    text = problem["msg"].removeprefix("Value error, ").rstrip(".")
    hint = _colon_hint(given)
    if (expected := _EXPECTED.get(kind.split("_")[0])) is not None:
        text = f"must be {expected}"
        if expected == "text" and isinstance(given, int | float):
            hint = " Put it in quotes."
    elif kind == "literal_error" and (match := nearest(given, re.findall(r"'([^']*)'", text))):
        hint = f" Did you mean {match}?"
    text = re.sub(r"^\w+ should", "must", text)
    if not text.startswith("must") or (kind == "value_error" and isinstance(given, Mapping)):
        return f"{key}: {text}."
    return f"{key} {text}, not {_shown.repr(given)}.{hint}"


def _written_path(problem: Mapping[str, Any], values: Any) -> tuple[Any, ...]:
    """An error's location without the names that pydantic gives to the choices of a union."""
    path = []
    for part in problem["loc"]:
        in_list = isinstance(values, list) and isinstance(part, int) and part < len(values)
        if in_list or (isinstance(values, Mapping) and part in values):
            values = values[part]
            path.append(part)
    return (*path, problem["loc"][-1]) if problem["type"] == "missing" else tuple(path)


def _colon_hint(value: Any) -> str:
    looks_like_a_key = isinstance(value, str) and re.match(r"[a-z_]\w+[:=\uff1a]", value)
    return " A key is followed by a colon and a space." if looks_like_a_key else ""
