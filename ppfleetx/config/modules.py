"""The modules and the families of models by name, and checking the `Model` section against theirs.

Built-ins are listed by their places, so that their keys are checked without Paddle. A user's class is imported last.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import re
import sys
from collections.abc import Mapping, MutableMapping
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError, create_model

from ppfleetx.config.attrdict import plain
from ppfleetx.config.ineffective import notice_idle_in_module
from ppfleetx.config.messages import as_mapping, check, inner_schema, schema_named, unknown_key
from ppfleetx.config.naming import OWN_CODE_HINT, is_users_own, load_named
from ppfleetx.config.schema import Config
from ppfleetx.config.schema.encoders import MaskedLMKeys, SequenceClassificationKeys
from ppfleetx.config.schema.model import ClassifierKeys, LanguageKeys, OwnModelKeys
from ppfleetx.config.schema.posttrain import DistillKeys, DPOKeys, GRPOKeys, PPOKeys, RewardModelKeys
from ppfleetx.errors import ConfigError, nearest, suggestion

Schema = type[BaseModel]


class BuiltIn(NamedTuple):
    place: str
    schema: Schema
    """The class's `config_schema`."""


MODULES = {
    "CausalLMModule": BuiltIn("models.tasks.language_modeling", LanguageKeys),
    "GPTModule": BuiltIn("models.tasks.language_modeling", LanguageKeys),
    "GPTGenerationModule": BuiltIn("models.tasks.text_generation", LanguageKeys),
    "GPTEvalModule": BuiltIn("models.tasks.offline_eval", LanguageKeys),
    "GeneralClsModule": BuiltIn("models.tasks.image_classification", ClassifierKeys),
    "MaskedLMModule": BuiltIn("models.tasks.masked_lm", MaskedLMKeys),
    "ErnieModule": BuiltIn("models.tasks.masked_lm", MaskedLMKeys),
    "SequenceClassificationModule": BuiltIn("models.tasks.sequence_classification", SequenceClassificationKeys),
    "ErnieSeqClsModule": BuiltIn("models.tasks.sequence_classification", SequenceClassificationKeys),
    "GPTFinetuneModule": BuiltIn("models.tasks.sequence_classification", SequenceClassificationKeys),
    "DistillModule": BuiltIn("posttrain.distill", DistillKeys),
    "DPOModule": BuiltIn("posttrain.preference", DPOKeys),
    "RewardModule": BuiltIn("posttrain.preference", RewardModelKeys),
    "GRPOModule": BuiltIn("posttrain.rl", GRPOKeys),
    "PPOModule": BuiltIn("posttrain.rl", PPOKeys),
}
# Places under ppfleetx.models. A family that adds `Model` keys has them as `Keys` in its folder's __init__.py.
FAMILIES = {
    "BERT": "bert.model:BERT",
    "ERNIE": "bert.model:ERNIE",
    "Ernie": "bert.model:ERNIE",
    "GPT": "gpt.model:GPT",
    "GPT-cn": "gpt.model:GPT",
    "Llama": "llama.model:Llama",
    "Mistral": "mistral.model:Mistral",
    "Qwen2": "qwen.model:Qwen2",
    "Qwen3": "qwen.model:Qwen3",
    "Mixtral": "mixtral.model:Mixtral",
    "Qwen3-MoE": "qwen3_moe.model:Qwen3Moe",
    "Ernie4.5": "ernie4_5.model:Ernie45",
    "Ernie4.5-MoE": "ernie4_5_moe.model:Ernie45Moe",
    "Gemma3": "gemma3.model:Gemma3",
    "SmolVLM": "smolvlm.model:SmolVLM",
    "ViT": "vit.model:ViTSpec",
}
OWN_FAMILIES: dict[str, Any] = {}
"""Those that `register_family` was given."""
FAMILIES_VARIABLE = "PPFLEETX_FAMILIES"

_OWN_MODULE = "Write it as a module of your own, and name it as path/file.py:Class."
REFUSED_MODULES: dict[str, str] = {
    "ImagenModule": f"Imagen is not implemented. {_OWN_MODULE}",
    "MOCOModule": f"MoCo is not implemented. {_OWN_MODULE}",
    "MOCOClsModule": f"MoCo is not implemented. {_OWN_MODULE}",
}


def has_own_module(config: Mapping[str, Any]) -> bool:
    """Without a name, the module is one that the user's script builds."""
    name = config["Model"].get("module")
    return name is None or is_users_own(name)


def load_module(name: Any) -> Any:
    is_built_in = isinstance(name, str) and name in MODULES
    return load_named(f"ppfleetx.{MODULES[name].place}:{name}" if is_built_in else name, {}, "Model.module")


# Families


def own_families() -> dict[str, Any]:
    """Those that a script registered, and those that the environment names for commands without a config."""
    places = filter(None, os.environ.get(FAMILIES_VARIABLE, "").split(","))
    listed = (load_named(place.strip(), {}, FAMILIES_VARIABLE) for place in places)
    return {getattr(family, "name", ""): family for family in listed} | OWN_FAMILIES


def check_family_name(name: Any, key: str) -> None:
    if name not in (known := [*FAMILIES, *own_families()]):
        raise ConfigError(f"{key}: there is no family {name}. {suggestion(name, known)} {OWN_CODE_HINT}")


def _family_schema(name: Any, key: str) -> Schema | None:
    if is_users_own(name):
        return getattr(load_named(name, {}, key), "config_schema", None)
    check_family_name(name, key)
    if name in FAMILIES:
        return getattr(importlib.import_module(f"ppfleetx.models.{FAMILIES[name].partition('.')[0]}"), "Keys", None)
    return getattr(own_families()[name], "config_schema", None)


def _with_families(schema: Schema, values: Mapping[str, Any], key: str, outer: Any = None) -> Schema:
    """Add the named family's keys, also in a teacher's section. Without a name, `pretrained` may be of any family."""
    if not issubclass(schema, LanguageKeys):
        return schema
    name = values.get("name")
    names = [name] if name is not None else [*filter(None, [outer]), *FAMILIES, *own_families()]
    added = [found for each in names if (found := _family_schema(each, f"{key}.name"))]
    sections = (
        (role, _with_families(inner, values[role], f"{key}.{role}", name))
        for role, field in schema.model_fields.items()
        if isinstance(values.get(role), Mapping) and (inner := inner_schema(field.annotation)) is LanguageKeys
    )
    return _joined(schema, tuple(dict.fromkeys(added)), tuple(sections))


@functools.cache
def _joined(schema: Schema, added: tuple[Schema, ...], sections: tuple[tuple[str, Schema], ...]) -> Schema:
    bases = sorted(added, key=lambda base: -len(base.__mro__))  # A class must come before its parent.
    fields: dict[str, Any] = {role: (inner | None, None) for role, inner in sections}
    return create_model(schema.__name__, __base__=(schema, *bases), **fields) if added or sections else schema


def _names_own_family(values: Mapping[str, Any]) -> bool:
    return any(isinstance(part, Mapping) and is_users_own(part.get("name")) for part in (values, *values.values()))


# Modules


def first_schema(values: Mapping[str, Any]) -> Schema:
    """What `Model` can be checked against before any code that it names is imported."""
    name = values.get("module")
    if isinstance(name, str) and name in REFUSED_MODULES:
        raise ConfigError(f"Model.module: {name} is not available. {REFUSED_MODULES[name]}")
    if name is None:
        for key, value in values.items():
            if isinstance(value, str) and (value in MODULES or is_users_own(value)) and nearest(key, ["module"]):
                raise unknown_key("Model", key, ["module"])
        return OwnModelKeys
    schema = schema_named(name, {each: entry.schema for each, entry in MODULES.items()}, OwnModelKeys, "Model.module")
    return OwnModelKeys if _names_own_family(values) else _with_families(schema, values, "Model")


def check_named_module(config: Config) -> set[str]:
    """The last step of resolving. Returns the keys that a schema of the user's has checked since the first."""
    values, name = config.Model, config.Model.get("module", "")
    if has_own_module(config):
        if _is_in_running_script(name):  # Importing it would run it again. The module checks itself when it is built.
            return set()
        try:
            module = load_module(name)
        except ConfigError:  # A config may be read where its code is not. Building the module reports it.
            return set()
        return {f"Model.{key}" for key in check_module_config(module, config)}
    schema, checked = MODULES[name].schema, set()
    if _names_own_family(values):
        config["Model"] = check(_with_families(schema, values, "Model"), values, "Model").model_dump(exclude_unset=True)
        checked = {f"Model.{key}" for key in values}
    _check_beside_others(name, config, object)
    return checked


def check_module_config(module: Any, config: Any) -> set[str]:
    """Check `Model` against a class's schema, and put in the defaults that the user declared. Returns its keys."""
    schema = getattr(module, "config_schema", None) if isinstance(module, type) else None
    if schema is None or not isinstance(config, MutableMapping):
        return set()
    if config.get("Model") is None:
        config["Model"] = {}
    name = next((base.__name__ for base in module.__mro__ if is_library(base) and base.__name__ in MODULES), None)
    try:
        keys = module_keys(module, config["Model"])
    except ConfigError as error:
        if name is None or schema is not MODULES[name].schema or not _is_left_to(module, error.__context__):
            raise
        _check_beside_others(name, config, module)
        return set()
    inherited = MODULES[name].schema.model_fields if name else {}
    for key, value in keys.model_dump(exclude={"module"}).items():
        field = schema.model_fields.get(key)
        is_declared = field and (key not in inherited or field.default != inherited[key].default)
        if is_declared or (key in keys.model_fields_set and not isinstance(value, dict)):
            config["Model"][key] = value
    if name is not None:
        _check_beside_others(name, config, module)
    return set(type(keys).model_fields)


def module_keys(module: Any, values: Any) -> Any:
    """`Model` as an instance of the class's schema. A class that inherits its schema may have further keys."""
    schema, is_strict = module.config_schema, "config_schema" in vars(module) and not is_library(module)
    for_the_engine = {"module", *(OwnModelKeys.model_fields.keys() - schema.model_fields.keys())}
    values = {key: value for key, value in as_mapping(plain(values), "Model").items() if key not in for_the_engine}
    if not is_strict and issubclass(schema, LanguageKeys) and not is_users_own(name := values.get("name")):
        known = [*FAMILIES, *own_families()]
        if name not in [None, *known] and not _is_misspelt(name, known, module):
            del values["name"]  # It may name a model that the subclass builds.
    schema = _with_families(schema, values, "Model")
    return check(schema, values if is_strict else _without_own_keys(schema, values, module), "Model")


def reads(module: type, name: Any) -> bool:
    """Whether the user's part of a class uses this name."""
    return any(name in _words(base) for base in module.__mro__ if not is_library(base))


def _is_left_to(module: type, fault: BaseException | None) -> bool:
    """A subclass may fill in a parent's key that it uses, or give it values of its own, as in `process_configs`."""
    return isinstance(fault, ValidationError) and all(
        found["loc"] and reads(module, found["loc"][-1]) for found in fault.errors()
    )


def _is_in_running_script(name: Any) -> bool:
    place, script = str(name).rpartition(":")[0], getattr(sys.modules["__main__"], "__file__", None)
    file = place if place.endswith(".py") else f"{place.replace('.', os.sep)}.py"
    return script is not None and os.path.realpath(file) == os.path.realpath(script)


def _check_beside_others(name: str, config: Any, module: type) -> None:
    """`name` is the built-in that the module is, or derives from."""
    if isinstance(config, Config):
        notice_idle_in_module(config, name, functools.partial(reads, module))


def _without_own_keys(schema: Schema, values: Mapping[str, Any], module: type) -> dict[str, Any]:
    kept = {}
    for key, value in values.items():
        if field := schema.model_fields.get(key):
            inner = inner_schema(field.annotation) if isinstance(value, Mapping) else None
            kept[key] = _without_own_keys(inner, value, module) if inner else value
        elif _is_misspelt(key, [*schema.model_fields, *getattr(schema, "without_effect", ())], module):
            kept[key] = value  # For `check` to refuse, or to warn of.
    return kept


def _is_misspelt(name: Any, known: list[str], module: type) -> bool:
    return nearest(name, known, cutoff=0.8) is not None and not reads(module, name)


@functools.cache
def _words(own: type) -> frozenset[str]:
    """Those in a class's source, and in that of the functions and classes that it names."""

    def words_in(code: Any) -> set[str]:
        with contextlib.suppress(OSError, TypeError):  # A class in a notebook has no source.
            return set(re.findall(r"\w+", inspect.getsource(code)))
        functions = filter(inspect.isfunction, vars(code).values() if isinstance(code, type) else [code])
        return set().union(*(compiled(inspect.unwrap(function).__code__) for function in functions))

    def compiled(code: Any) -> set[str]:
        if inspect.iscode(code):
            return set(code.co_names).union(*map(compiled, code.co_consts))
        return set(re.findall(r"\w+", repr(code)))

    words, around = words_in(own), getattr(sys.modules.get(own.__module__), "__dict__", {})
    scopes = [around, *(vars(around[word]) for word in words if inspect.ismodule(around.get(word)))]
    named = [
        found for scope in scopes for word in words if callable(found := scope.get(word)) and not is_library(found)
    ]
    return frozenset(words.union(*map(words_in, named)))


def is_library(code: Any) -> bool:
    """Whether a class or function is not the user's."""
    return str(getattr(code, "__module__", "")).partition(".")[0] in ("ppfleetx", "paddle", "builtins")
