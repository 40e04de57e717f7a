"""Write a checkpoint of any layout as one inference model, and print its folder."""

from __future__ import annotations

import argparse

from ppfleetx.cli.launch.job import add_job_arguments, run_in_one_process
from ppfleetx.config import Config
from ppfleetx.log import report

add_arguments = add_job_arguments


def run(args: argparse.Namespace) -> int:
    return run_in_one_process(args, _export)


def _export(config: Config) -> None:
    from ppfleetx.core import EagerEngine
    from ppfleetx.models import build_module

    engine = EagerEngine(config, build_module(config), mode="export")
    engine.load()
    report(str(engine.export()))
