"""Evaluate a checkpoint or pretrained weights on `Data.Eval`."""

from __future__ import annotations

import argparse

from ppfleetx.cli.launch.job import add_job_arguments, loaded_engine, run_job
from ppfleetx.cli.launch.nodes import add_node_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    add_node_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return run_job(args, lambda config: loaded_engine(config, "eval").evaluate())
