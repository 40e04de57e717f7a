"""Evaluate a checkpoint or pretrained weights on `Data.Eval`."""

from __future__ import annotations

import argparse

from ppfleetx.cli.launch.job import add_job_arguments, run_job
from ppfleetx.config import Config

add_arguments = add_job_arguments


def run(args: argparse.Namespace) -> int:
    return run_job(args, _evaluate)


def _evaluate(config: Config) -> None:
    from ppfleetx.core import EagerEngine
    from ppfleetx.models import build_module

    engine = EagerEngine(config, build_module(config), mode="eval")
    engine.load()
    engine.evaluate()
