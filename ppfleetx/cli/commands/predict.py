"""Write the outputs for `Data.Test` to predictions.jsonl."""

from __future__ import annotations

import argparse

from ppfleetx.cli.launch.job import add_job_arguments, run_job
from ppfleetx.config import Config

add_arguments = add_job_arguments


def run(args: argparse.Namespace) -> int:
    return run_job(args, _predict)


def _predict(config: Config) -> None:
    from ppfleetx.core import EagerEngine
    from ppfleetx.models import build_module

    engine = EagerEngine(config, build_module(config), mode="predict")
    engine.load()
    engine.predict(collect=False)
