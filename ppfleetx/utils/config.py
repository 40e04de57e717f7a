"""PaddleFleetX's path to `ppfleetx.config`."""

from __future__ import annotations

import argparse

from ppfleetx.config import AttrDict, get_config
from ppfleetx.config.loading import print_config

__all__ = ["AttrDict", "get_config", "parse_args", "print_config"]


def parse_args() -> argparse.Namespace:
    """Read `-c` and `-o` from the command line, as `config` and `override`."""
    parser = argparse.ArgumentParser()
    parser.add_argument("-c", "--config", required=True, help="a YAML file, or the name of a shipped recipe")
    parser.add_argument("-o", "--override", action="append", default=[], metavar="KEY=VALUE", help="change one key")
    return parser.parse_args()
