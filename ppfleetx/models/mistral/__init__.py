"""Mistral's `Model` keys. This file does not import Paddle."""

from pydantic import NonNegativeInt

from ppfleetx.config.schema.section import Section


class Keys(Section):
    sliding_window: NonNegativeInt | None = None
    """The most tokens that each attends to, itself included. 0 is all. By default that of `pretrained`, else all."""
