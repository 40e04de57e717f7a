"""Write the outputs for `Data.Test` to predictions.jsonl."""

from __future__ import annotations

import argparse

from ppfleetx.cli.launch.job import add_job_arguments, loaded_engine, run_job

add_arguments = add_job_arguments


def run(args: argparse.Namespace) -> int:
    return run_job(args, lambda config: loaded_engine(config, "predict").predict(collect=False))
