"""Remembering which values of a resolved config follow from others.

Resolving it again works them out anew, so that a changed key, or another number of ranks, takes effect. An AttrDict
marks them until they are assigned. In a file they are listed with their values under `_derived_`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ppfleetx.config.attrdict import AttrDict, plain
from ppfleetx.config.messages import as_mapping
from ppfleetx.config.schema import Config

DERIVED = "_derived_"


def value_at(config: Any, key: str) -> Any:
    """The value at a dotted key, or None."""
    for part in key.split("."):
        config = config.get(part) if isinstance(config, Mapping) else None
    return config


def is_derived(config: Mapping[str, Any], key: str) -> bool:
    """Whether `resolve` filled in this dotted key, which the user did not write."""
    section, _, name = key.rpartition(".")
    return name in value_at(config, section)._derived


def set_derived(config: Config, key: str, value: Any) -> None:
    section, _, name = key.rpartition(".")
    values = value_at(config, section)
    values[name] = value
    values._derived.add(name)


def derive_if_unset(config: Config, key: str, value: Any) -> None:
    if value_at(config, key) is None:
        set_derived(config, key, value)


def listing_derived(config: Mapping[str, Any]) -> dict[str, Any]:
    """A plain copy that lists what the config's AttrDicts have marked as derived."""
    values: dict[str, Any] = plain(config)
    if marked := dict(_marked(config, "")):
        values[DERIVED] = marked
    return values


def forget_derived(config: dict[str, Any]) -> None:
    """Remove the list, and the values that are still as it has them."""
    for key, derived in as_mapping(config.pop(DERIVED, None), DERIVED).items():
        section, _, name = str(key).rpartition(".")
        values = value_at(config, section)
        if isinstance(values, dict) and name in values and values[name] == derived:
            del values[name]


def pin_global_batch(config: dict[str, Any]) -> None:
    """In a resolved config, make the global batch the written size, and what depends on the ranks derived."""
    config[DERIVED].pop("Global.global_batch_size", None)
    for key in ("Global.local_batch_size", "Distributed.dp_degree", "Data.Train.sampler.batch_size"):
        if (value := value_at(config, key)) is not None:
            config[DERIVED].setdefault(key, value)


def _marked(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(values, AttrDict) and name in values._derived:
            yield f"{prefix}{name}", value
        elif isinstance(value, Mapping):
            yield from _marked(value, f"{prefix}{name}.")
