"""Rewrite the key tables at the end of config.md from the schemas: `make docs`."""

from __future__ import annotations

import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ppfleetx.config import modules
from ppfleetx.config.messages import inner_schema
from ppfleetx.config.resolving import FIXED_SECTIONS, SECTIONS
from ppfleetx.config.schema import data, model, optimizer, serving

PAGE = Path(__file__).with_name("config.md")
MARKER = "<!-- `make docs` writes everything below from the schemas in ppfleetx/config. -->\n"
TYPE_NAMES = {int: "integer", float: "number", bool: "switch", str: "text", dict: "mapping", list: "list"}


def page() -> str:
    introduction = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    return introduction + MARKER + "".join(f"\n{block}\n" for name in SECTIONS for block in section(name))


def section(name: str) -> Iterator[str]:
    yield f"## {name}"
    if name == "Model":
        yield from choices(
            "Model.module", {name: entry.schema for name, entry in modules.MODULES.items()}, model.ModelKeys
        )
    elif name == "Data":
        yield "`Train`, `Eval` and `Test` each hold a `dataset`, and may hold a `sampler` and a `loader`."
        yield from choices("dataset.name", data.DATASETS)
        for part, schema in (("sampler", data.SamplerKeys), ("loader", data.LoaderKeys)):
            yield f"### `{part}`"
            yield table(schema)
    elif name == "Optimizer":
        yield "Without this section, the module's `configure_optimizers` or the engine's argument gives the optimizer."
        yield from choices("Optimizer.name", optimizer.OPTIMIZERS, optimizer.OptimizerKeys)
        yield "## Optimizer.lr"
        schedules = {"null": optimizer.ConstantKeys, **optimizer.SCHEDULES}
        yield from choices("Optimizer.lr.name", schedules, optimizer.ScheduleKeys)
    else:
        schema = {**FIXED_SECTIONS, "Offline_Eval": serving.OfflineEvalKeys}[name]
        yield from summary(schema)
        yield table(schema)


def choices(key: str, schemas: Mapping[str, type[BaseModel]], common: type[BaseModel] | None = None) -> Iterator[str]:
    """The keys that all choices share, then each choice's own."""
    if common:
        yield table(common)
    shared = {*common.model_fields, *getattr(common, "without_effect", ())} if common else {"name"}
    for schema in dict.fromkeys(schemas.values()):
        # A module that builds on another lists only what it adds.
        bases = [base for base in schema.__mro__[1:] if base in schemas.values() and key == "Model.module"]
        names = ", ".join(f"`{name}`" for name, other in schemas.items() if other is schema)
        yield f"### `{key}`: {names}"
        yield from summary(schema)
        if bases:
            yield f"It also takes the keys of `{next(name for name in schemas if schemas[name] is bases[0])}`."
        inherited = {name for base in bases for name in (*base.model_fields, *base.without_effect)}
        yield table(schema, leave_out=shared | inherited)


def summary(schema: type[BaseModel]) -> list[str]:
    return [" ".join(schema.__doc__.split())] if schema.__doc__ else []


def table(schema: type[BaseModel], leave_out: Any = ()) -> str:
    lines = [("Key", "Type", "Default", "Meaning"), ("---",) * 4, *rows(schema, "", leave_out)]
    return "\n".join(
        "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def rows(schema: type[BaseModel], prefix: str, leave_out: Any = ()) -> Iterator[tuple[str, ...]]:
    for name, field in schema.model_fields.items():
        if name in leave_out:
            continue
        if inner := inner_schema(field.annotation):
            if meaning := field.description or "".join(summary(inner)):
                yield f"`{prefix}{name}`", "mapping", "", meaning
            if not issubclass(inner, model.ModelKeys):  # A further model has the keys that are listed above.
                yield from rows(inner, f"{prefix}{name}.")
        else:
            yield f"`{prefix}{name}`", type_name(field.annotation), default(field), field.description or ""
    for name, reason in getattr(schema, "without_effect", {}).items():
        if name not in leave_out:
            yield f"`{prefix}{name}`", "", "", f"No effect: {reason}."


def type_name(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return type_name(arguments[0])
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin in (Union, types.UnionType):
        return " or ".join(dict.fromkeys(type_name(choice) for choice in arguments if choice is not type(None)))
    return TYPE_NAMES.get(origin or annotation, "")


def default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "" if value is None else f"`{yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]}`"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
