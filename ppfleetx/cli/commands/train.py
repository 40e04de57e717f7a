"""Train, or continue the run in `output_dir`."""

from __future__ import annotations

import argparse

from ppfleetx.cli.launch.job import add_job_arguments, module_of_run, run_job
from ppfleetx.cli.launch.nodes import add_node_arguments
from ppfleetx.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    add_node_arguments(parser)
    parser.add_argument(
        "--ray",
        nargs="?",
        const="",
        metavar="ADDRESS",
        help="have Ray place the ranks and servers; --nproc then counts the ranks on all nodes",
    )


def run(args: argparse.Namespace) -> int:
    return run_job(args, _train)


def _train(config: Config) -> None:
    from ppfleetx.core import EagerEngine
    from ppfleetx.planner.search import warn_if_too_large

    module = module_of_run(config, "train")
    warn_if_too_large(config, module)
    EagerEngine(config, module, mode="train").fit()
