"""The base of every group of config keys."""

from __future__ import annotations

from typing import Any, ClassVar, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

from ppfleetx.config.yaml_io import read_number


class Section(BaseModel):
    """A group of keys. An unknown key is an error, and a field's docstring is its entry in the reference."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, protected_namespaces=(), use_attribute_docstrings=True, defer_build=True
    )

    without_effect: ClassVar[dict[str, str]] = {}
    """PaddleFleetX keys that are accepted with a warning, each with the reason why it does nothing."""

    @field_validator("*", mode="before")
    @classmethod
    def _read_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        return _with_numbers(value, types_in(cls.model_fields[info.field_name or ""].annotation))


def types_in(annotation: Any) -> set[type]:
    """The plain types that an annotation is made of: `list[int] | None` has `int` and `NoneType`."""
    arguments = get_args(annotation)
    if not arguments:
        return {annotation} if isinstance(annotation, type) else set()
    if get_origin(annotation) is Literal:
        return {type(choice) for choice in arguments}
    return set().union(*map(types_in, arguments))


def _with_numbers(value: Any, types: set[type]) -> Any:
    if not types & {int, float}:
        return value
    if isinstance(value, list):
        return [_with_numbers(item, types) for item in value]
    if isinstance(value, bool) and bool not in types:  # Pydantic would read `max_steps: yes` as 1.
        raise ValueError("must have quotes around words such as yes and no" if str in types else "must be a number")
    if isinstance(value, str) and str not in types and (number := read_number(value.strip())) is not None:
        return number
    return value
