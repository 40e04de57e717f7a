"""Running a config in one process, whatever layout it names and however the command was started."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable

from ppfleetx import log
from ppfleetx.cli import rank
from ppfleetx.config import AttrDict, get_config

_RANK_VARIABLES = ("PADDLE_TRAINERS_NUM", "PADDLE_TRAINER_ENDPOINTS", "PADDLE_LOCAL_SIZE", "PADDLE_GLOBAL_SIZE")


def run_in_one_process(args: argparse.Namespace, body: Callable[[AttrDict], None]) -> int:
    """Takes the flags of `add_job_arguments`. Under a launcher the first rank works, and the others end at once."""
    if not log.is_first_rank():
        return 0
    if (args.nproc or 1) > 1 or args.max_restarts:
        log.notice(f"`ppfleetx {args.argv[0]}` runs in one process, so --nproc and --max-restarts have no effect.")
    for name in _RANK_VARIABLES:
        os.environ.pop(name, None)
    config = get_config(args.config, args.override, world_size=1, one_process=True)
    with rank.stopping_on_sigterm():
        rank.prepare(config)
        body(config)
    return 0
