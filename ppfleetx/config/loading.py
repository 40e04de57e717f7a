"""A config from a file, and back to one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from ppfleetx import log
from ppfleetx.config.derived import DERIVED, listing_derived, pin_global_batch
from ppfleetx.config.files import WrittenConfig, dotted, read_config
from ppfleetx.config.messages import usual_place
from ppfleetx.config.resolving import Resolver
from ppfleetx.config.schema import Config
from ppfleetx.config.yaml_io import format_yaml
from ppfleetx.errors import ConfigError, nearest

_DERIVED_COMMENT = "# These follow from other keys and the ranks. Each is worked out anew unless you change it above.\n"


def get_config(
    fname: str | os.PathLike[str],
    overrides: Iterable[str] | None = None,
    show: bool = False,
    *,
    world_size: int | None = None,
    one_process: bool = False,
) -> Config:
    """Read a file or a shipped recipe, apply `KEY=VALUE` overrides, and `resolve` the result."""
    written = read_config(fname, [overrides] if isinstance(overrides, str) else overrides or ())
    _keep_what_was_written_later(written)
    resolver = Resolver(written.values)
    try:
        config = resolver.resolve(world_size, one_process)
    except ConfigError as error:
        raise ConfigError(written.located(str(error))) from None
    _refuse_unmarked_additions(written, resolver.unchecked)
    if show:
        print_config(config)
    return config


def dump(config: Mapping[str, Any]) -> str:
    """YAML that reproduces a resolved config's run. On another number of ranks it keeps the global batch."""
    values = listing_derived(config)
    if DERIVED not in values:
        return format_yaml(values)
    pin_global_batch(values)
    # Whoever edits the optimizer's name in the file expects the weight decay that stands beside it.
    derived = {key: value for key, value in values.pop(DERIVED).items() if key.rpartition(".")[0] != "Optimizer"}
    return format_yaml(values) + _DERIVED_COMMENT + format_yaml({DERIVED: dict(sorted(derived.items()))})


def print_config(config: Mapping[str, Any]) -> None:
    log.report(format_yaml(config).rstrip())


def _keep_what_was_written_later(written: WrittenConfig) -> None:
    """An override, or a file over a run's config.yaml, may give a key the very value that was derived for it."""
    derived = written.values.get(DERIVED)
    for key in list(derived) if isinstance(derived, dict) else ():
        location = written.locations.get(tuple(str(key).split(".")))
        if location and location.source != written.locations[DERIVED, key].source:
            del written.values[DERIVED][key]


def _refuse_unmarked_additions(written: WrittenConfig, unchecked: set[str]) -> None:
    """No schema guards the user's own keys, so a misspelt override of one would do nothing."""
    for path, siblings in written.created.items():
        if any(dotted(path[:length]) in unchecked for length in range(1, len(path) + 1)):
            match = nearest(path[-1], siblings) or usual_place(path[-1])
            hint = f"Did you mean {match}? To add it" if match else "To add it"
            raise ConfigError(
                f"{written.locations[path]}: {dotted(path)} is not in the config. {hint}, write -o +KEY=VALUE."
            )
