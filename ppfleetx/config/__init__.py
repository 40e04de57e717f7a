"""Reading, checking and completing configs. Nothing here imports Paddle."""

from ppfleetx.config.attrdict import AttrDict
from ppfleetx.config.loading import dump, get_config
from ppfleetx.config.naming import construct, load_named
from ppfleetx.config.resolving import resolve
from ppfleetx.config.schema import Config
from ppfleetx.config.schema.section import Section

__all__ = ["AttrDict", "Config", "Section", "construct", "dump", "get_config", "load_named", "resolve"]
