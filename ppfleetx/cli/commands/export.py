"""Write a checkpoint of any layout as one inference model, and print its folder."""

from __future__ import annotations

import argparse

from ppfleetx.cli.launch.job import add_job_arguments, loaded_engine, run_in_one_process
from ppfleetx.log import report

add_arguments = add_job_arguments


def run(args: argparse.Namespace) -> int:
    return run_in_one_process(args, lambda config: report(str(loaded_engine(config, "export").export())))
