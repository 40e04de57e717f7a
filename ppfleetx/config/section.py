"""The base of every group of config keys."""

from __future__ import annotations

from typing import Any, ClassVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator


class Section(BaseModel):
    """A group of keys. An unknown key is an error, and a field's docstring is its entry in the reference."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, protected_namespaces=(), use_attribute_docstrings=True, defer_build=True
    )

    without_effect: ClassVar[dict[str, str]] = {}
    """PaddleFleetX keys that are accepted with one notice, each with the reason why it does nothing."""

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_a_switch_as_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        # Pydantic would read `max_steps: yes` as 1.
        if isinstance(value, bool):
            kinds = _kinds(cls.model_fields[info.field_name or ""].annotation)
            if bool not in kinds and kinds & {int, float}:
                raise ValueError("must be a number")
        return value


def _kinds(annotation: Any) -> set[Any]:
    arguments = get_args(annotation)
    if not arguments:
        return {annotation} if isinstance(annotation, type) else set()
    return set().union(*map(_kinds, arguments))
