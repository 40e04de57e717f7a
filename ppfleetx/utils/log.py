"""PaddleFleetX's path to the logger."""

from ppfleetx.log import logger

__all__ = ["logger"]
