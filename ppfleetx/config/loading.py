"""A config from its file, the files that it builds on and overrides, and back to a file."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ppfleetx import log
from ppfleetx.config.derived import DERIVED, listing_derived, pin_global_batch
from ppfleetx.config.messages import usual_place
from ppfleetx.config.resolving import Resolver
from ppfleetx.config.schema import Config
from ppfleetx.config.yaml_io import MAX_DEPTH, KeyPath, format_yaml, key_paths, parse_yaml
from ppfleetx.errors import ConfigError, DataError, nearest
from ppfleetx.fileio import read_text, require_path

_DERIVED_COMMENT = "# These follow from other keys and the ranks. Each is worked out anew unless you change it above.\n"
MAX_CHARACTERS = 1_000_000
MAX_BASES = 32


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


@dataclass(frozen=True)
class Location:
    source: str
    line: int | None = None

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}, line {self.line}"


@dataclass
class WrittenConfig:
    values: dict[str, Any] = field(default_factory=dict)
    locations: dict[KeyPath, Location] = field(default_factory=dict)
    created: dict[KeyPath, list[str]] = field(default_factory=dict)
    """The keys that an override without `+` created, each with the keys that stood beside it."""

    def located(self, message: str) -> str:
        """Put before a message the place where the first key that it names was written."""
        present = set(key_paths(self.values))
        places = {dotted(path): location for path, location in self.locations.items() if path and path in present}
        names = re.findall(r"[\w-]+(?:\.[\w-]+)*", message)
        names = [name for index, name in enumerate(names) if "." in name or index == 0]
        found = [places[name] for name in names if name in places]
        # An override is the likelier cause when keys disagree.
        found.sort(key=lambda location: location.line is not None)
        if not found:  # A key that is missing is best shown by its section, and one with odd characters by its start.
            starts = [name for name in places if message.startswith(name) and not message[len(name) :][:1].isalnum()]
            found = [places[max(starts, key=len)]] if starts else []
        if not found:
            return message
        return f"{found[0]}: {message}{_inheritance_hint(message, places)}"


def _inheritance_hint(message: str, places: dict[str, Location]) -> str:
    """A section that was given another `name` still has the keys of the old one."""
    key, is_unknown, _ = message.partition(" is not a known key")
    section = key.rpartition(".")[0]
    renamed = places.get(f"{section}.module") or places.get(f"{section}.name")
    if not is_unknown or not renamed or key not in places or places[key].line is None:
        return ""
    sources = list(dict.fromkeys(location.source for location in places.values()))
    if renamed.line is None:
        return f" To drop the file's keys, override all of {section} with a {{mapping}}."
    if sources.index(renamed.source) > sources.index(places[key].source):
        return f" To drop the base's keys, add `_inherited_: false` at {renamed}."
    return ""


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def shipped_folder(name: str, in_checkout: str) -> Path:
    """A folder that a wheel has inside the package, and a checkout beside it."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / in_checkout


def recipes() -> dict[str, Path]:
    """The shipped recipes by name."""
    return {path.stem: path for path in sorted(shipped_folder("recipes", in_checkout="configs").rglob("*.yaml"))}


def read_config(name: str | os.PathLike[str], overrides: Iterable[str] = ()) -> WrittenConfig:
    written = _read_file(_find(os.fspath(name), Path(), ""), ())
    for override in overrides:
        _apply_override(written, override)
    return written


def _find(name: str, folder: Path, asked_at: str) -> Path:
    require_path(name, asked_at.strip() or "A config")
    path = folder / os.path.expanduser(name)
    if not os.path.exists(path) and "\\" in name:  # As written on Windows.
        path = folder / name.replace("\\", "/")
    if os.path.exists(path) and not path.is_dir():
        return path
    shipped = recipes()
    recipe = name.removesuffix(".yaml")
    if recipe in shipped:
        return shipped[recipe]
    if os.path.isdir(path):
        inside = sorted(path.glob("*.yaml"))
        raise ConfigError(
            f"{asked_at}{path} is a folder. Name a YAML file{f', such as {inside[0]}' if inside else ''}."
        )
    neighbours = [str(path.parent / file) for file in _listing(path.parent) if file.endswith((".yaml", ".yml"))]
    match = nearest(str(path), neighbours, cutoff=0.75) or nearest(Path(recipe).name, shipped, cutoff=0.75)
    hint = f"Did you mean {match}?" if match else f"The shipped recipes are {', '.join(shipped)}."
    raise ConfigError(f"{asked_at}{path} is neither a file nor a shipped recipe. {hint}")


def _listing(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (OSError, ValueError):
        return []


def _read_file(path: Path, children: tuple[Path, ...]) -> WrittenConfig:
    parsed = parse_yaml(_read_limited(path), str(path))
    if parsed.value is None:
        raise ConfigError(f"{path} is empty. `ppfleetx init DIR` writes a config to start from.")
    if not isinstance(parsed.value, dict):
        kind = "a list" if isinstance(parsed.value, list) else "plain text"
        raise ConfigError(f"{path}, line 1: a config is a mapping of sections such as `Model:`, but this is {kind}.")
    locations = {key: Location(str(path), line) for key, line in parsed.lines.items()}

    written = WrittenConfig()
    base = parsed.value.pop("_base_", None)
    if base is not None:
        asked_at = f"{locations['_base_',]}: _base_ "
        if not isinstance(base, str):
            raise ConfigError(f"{asked_at}must name one file or shipped recipe, not {base!r}.")
        base_path = _find(base, path.parent, asked_at)
        chain = (*children, path)
        if any(base_path.resolve() == earlier.resolve() for earlier in chain):
            circle = " -> ".join(map(str, (*chain, base_path)))
            raise ConfigError(f"{asked_at}goes in a circle: {circle}. Remove it, or rename the file.")
        if len(chain) > MAX_BASES:
            raise ConfigError(f"{asked_at}may be followed {MAX_BASES} times.")
        written = _read_file(base_path, chain)
    written.values = _merged(written.values, parsed.value, (), locations)
    # In the order of writing, bases first.
    written.locations = {key: place for key, place in written.locations.items() if key not in locations} | locations
    return written


def _read_limited(path: Path) -> str:
    try:
        return read_text(path, limit=MAX_CHARACTERS)
    except DataError as error:
        raise ConfigError(str(error)) from None


def _merged(base: Any, new: Any, path: KeyPath, locations: dict[KeyPath, Location]) -> Any:
    if not isinstance(new, dict):
        return new
    inherited = new.get("_inherited_", True)
    if not isinstance(inherited, bool):
        raise ConfigError(f"{locations[(*path, '_inherited_')]}: _inherited_ must be true or false, not {inherited!r}.")
    merged = dict(base) if inherited and isinstance(base, dict) else {}
    for key, value in new.items():
        if key == "_base_":
            raise ConfigError(
                f"{locations[(*path, key)]}: _base_ belongs at the top level of a file, without indentation."
            )
        if key != "_inherited_":
            merged[key] = _merged(merged.get(key), value, (*path, key), locations)
    return merged


def _apply_override(written: WrittenConfig, override: str) -> None:
    shown = log.without_credentials(override)
    location = Location(f"-o {shown if len(shown) < 100 else shown[:96] + '...'}")
    name, equals, text = override.partition("=")
    name = name.strip()
    parts = name.removeprefix("+").split(".")
    if not equals or not all(parts) or len(parts) > MAX_DEPTH:
        raise ConfigError(f"{location}: an override is KEY=VALUE, as in -o Engine.max_steps=100.")
    if {"_base_", "_inherited_"} & set(parts):
        raise ConfigError(f"{location}: _base_ and _inherited_ can only be written in a file.")
    value = _override_value(text.strip(), location)

    container: Any = written.values
    path: KeyPath = ()
    for position, part in enumerate(parts):
        key = _key_within(container, part, path, location)
        path = (*path, key)
        if isinstance(container, dict) and key not in container:
            if not name.startswith("+"):
                written.created[path] = [str(sibling) for sibling in container]
            written.locations[path] = location
            container[key] = None
        if position == len(parts) - 1:
            container[key] = value
        elif container[key] is None:
            container[key] = {}
        container = container[key]
    written.locations.update(dict.fromkeys(key_paths(value, path), location))


def _override_value(text: str, location: Location) -> Any:
    if text.startswith("#") or (" #" in text and text[0] not in "[{'\""):
        return text  # A command line has no comments.
    return parse_yaml(text, str(location), name_lines=False).value


def _key_within(container: Any, part: str, path: KeyPath, location: Location) -> Any:
    index = int(part) if re.fullmatch(r"-?[0-9]{1,18}", part) else None
    if isinstance(container, dict):
        return index if index is not None and index in container else part
    if not isinstance(container, list):
        raise ConfigError(f"{location}: {dotted(path)} is {container!r}, which has no keys.")
    if index is None or not -len(container) <= index < len(container):
        raise ConfigError(
            f"{location}: {dotted(path)} is a list of {len(container)}, counted from 0: it has no {part}."
        )
    return index % len(container)
