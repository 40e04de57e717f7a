"""Evaluate a checkpoint or pretrained weights on `Data.Eval`."""

from __future__ import annotations

import argparse

from ppfleetx.cli.launch.job import add_job_arguments, loaded_engine, run_job

add_arguments = add_job_arguments


def run(args: argparse.Namespace) -> int:
    return run_job(args, lambda config: loaded_engine(config, "eval").evaluate())
