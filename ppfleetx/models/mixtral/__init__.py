"""Mixtral's `Model` keys. This file does not import Paddle."""

from ppfleetx.config.schema.model import ExpertKeys
from ppfleetx.models import mistral


class Keys(ExpertKeys, mistral.Keys):
    pass
