"""Compare a config's layout with one process.

Takes a few training steps both ways, without dropout, and prints each step's loss, gradient norm and largest weight
difference. On a mismatch it names the first parameter that departs, and exits with 1. It leaves the run's folder alone.
"""

from __future__ import annotations

import argparse

from ppfleetx.cli.launch.job import add_job_arguments, config_of_ranks, run_job
from ppfleetx.config import Config
from ppfleetx.config.resolving import launched_ranks
from ppfleetx.errors import UserError
from ppfleetx.verification.settings import default_tolerance, for_comparison


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="how many steps to compare (default 3)")
    parser.add_argument("--shrink", action="store_true", help="use a smaller model and batch in the same layout")
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="T",
        help="the relative difference allowed (default 1e-4; 5e-3 in float16, 2e-2 in bfloat16)",
    )


def run(args: argparse.Namespace) -> int:
    if args.steps < 1:
        raise UserError(f"--steps is {args.steps}. It must be at least 1.")
    if args.tolerance is not None and not 0 < args.tolerance < 1:
        raise UserError(f"--tolerance is {args.tolerance}. It is a relative difference between 0 and 1, such as 1e-3.")
    if args.max_restarts:
        raise UserError("verify saves nothing to restart from. Drop --max-restarts.")
    if launched_ranks() == 1:
        if (args.nproc or 1) == 1:
            raise UserError("verify compares several ranks with one process. Pass --nproc N, or use Paddle's launcher.")
        # A config that cannot be shrunk is refused before any rank starts.
        for_comparison(config_of_ranks(args, args.nproc), args.shrink, args.nproc)

    def compare(config: Config) -> None:
        from ppfleetx.verification.distributed import verify

        verify(for_comparison(config, args.shrink), args.steps, args.tolerance or default_tolerance(config))

    return run_job(args, compare)
