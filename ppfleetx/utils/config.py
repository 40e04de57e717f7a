"""PaddleFleetX's path to `ppfleetx.config`."""

from __future__ import annotations

import argparse

from ppfleetx.cli.arguments import add_config_arguments
from ppfleetx.config import AttrDict, get_config
from ppfleetx.config.loading import print_config

__all__ = ["AttrDict", "get_auto_config", "get_config", "parse_args", "print_config"]

get_auto_config = get_config


def parse_args() -> argparse.Namespace:
    """Read `-c` and `-o` from the command line, as `config` and `override`."""
    parser = argparse.ArgumentParser()
    add_config_arguments(parser)
    return parser.parse_args()
