"""Exports of the tiny reference models."""

import numpy as np

from ppfleetx.cli.main import main
from tests.support.runs import FIXTURES, tiny_settings, write_config


def export(folder, name, **overrides):
    config = write_config(folder / "config.yaml", tiny_settings(folder / "run", FIXTURES / name, **overrides))
    assert main(["export", "-c", config]) == 0
    return folder / "run/export"


def inputs_for(tokens):
    return [tokens, np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)]
