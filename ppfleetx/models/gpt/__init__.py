"""GPT's `Model` keys. This file does not import Paddle."""

from ppfleetx.config.schema.model import ExpertKeys as Keys

__all__ = ["Keys"]
