"""Reading, checking and completing configs. Nothing here imports Paddle."""

from ppfleetx.config.attrdict import AttrDict
from ppfleetx.config.naming import construct, load_named

__all__ = ["AttrDict", "construct", "load_named"]
