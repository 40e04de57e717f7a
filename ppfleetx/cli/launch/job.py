"""What the commands that run a config share: their flags, and running as one process, a launcher or a rank."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from ppfleetx import log
from ppfleetx.cli.arguments import add_config_arguments, at_least
from ppfleetx.cli.launch import launcher, rank, ray
from ppfleetx.cli.launch.nodes import Node
from ppfleetx.cli.launch.ray.placement import fewest_ranks
from ppfleetx.config import Config, get_config
from ppfleetx.config.resolving import launched_ranks
from ppfleetx.config.schema import limits
from ppfleetx.errors import ConfigError, UserError
from ppfleetx.log import logger

if TYPE_CHECKING:
    from ppfleetx.core import BasicModule, EagerEngine


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--nproc", type=at_least(1, limits.WORKERS), metavar="N", help="start N ranks on this machine")
    parser.add_argument(
        "--max-restarts", type=at_least(0), default=0, metavar="N", help="start again up to N times if a rank dies"
    )


def run_job(args: argparse.Namespace, body: Callable[[Config], object]) -> int:
    """Run `body` with the config on every rank, and return the exit status."""
    on_ray = getattr(args, "ray", None) is not None

    def run_here() -> None:
        config = get_config(args.config, args.override)
        if config.Distributed.ray is not None and not on_ray:
            log.notice("Distributed.ray has an effect only under `ppfleetx train --ray`.")
        rank.prepare(config)
        body(config)

    if rank.is_supervised():
        return rank.run(run_here)
    node = Node.of(args)
    if (world_size := launched_ranks()) > 1:
        if on_ray or node or args.nproc or args.max_restarts:
            flag = "--ray" if on_ray else "--nnodes" if node else "--nproc" if args.nproc else "--max-restarts"
            raise UserError(f"{flag} starts ranks itself, but a launcher has started {world_size} already. Drop one.")
        return rank.run(run_here)
    if node:
        if on_ray:
            raise UserError("--ray chooses the machines itself. Drop --nnodes.")
        if args.max_restarts:
            raise UserError("--max-restarts cannot restart other machines. Drop it, and let the scheduler do that.")
        config = config_of_ranks(args, node.count * (args.nproc or 1))
        return launcher.launch_node(args.argv, args.nproc or 1, config.Global.device, node, config.Distributed.timeout)
    nproc = args.nproc or (fewest_ranks(args.config, args.override) if on_ray else 1)
    if nproc == 1 and not args.max_restarts and not on_ray:
        with rank.stopping_on_sigterm():
            run_here()
        return 0

    config = config_of_ranks(args, nproc)
    if args.max_restarts and config.Engine.save_load.resume == "never":
        raise ConfigError(
            "--max-restarts continues from the newest checkpoint, which Engine.save_load.resume: never forbids. "
            "Drop one of them."
        )
    if on_ray:
        return ray.launch(args.argv, args.ray, config, args.max_restarts)
    return launcher.launch(args.argv, nproc, config.Global.device, args.max_restarts, config.Engine.time_limit)


def module_of_run(config: Config, mode: str) -> BasicModule:
    """A module may take its architecture and tokenizer from the run's checkpoint, so a new machine fetches that now."""
    from ppfleetx.checkpoint import Store
    from ppfleetx.models import build_module

    store = Store(config.Engine.save_load)
    if config.Engine.save_load.mirror and not store.has_checkpoints():
        store.download(config, training=mode == "train")
    return build_module(config)


def loaded_engine(config: Config, mode: str) -> EagerEngine:
    from ppfleetx.core import EagerEngine

    engine = EagerEngine(config, module_of_run(config, mode), mode=mode)
    engine.load()
    return engine


def config_of_ranks(args: argparse.Namespace, nproc: int) -> Config:
    """The config as ranks that are yet to start will read it, without the notices that the first of them will give."""
    logger.disabled, environment = True, dict(os.environ)
    try:
        return get_config(args.config, args.override, world_size=nproc)
    finally:
        logger.disabled = False
        # The user's module may have imported Paddle, whose OMP_NUM_THREADS=1 the ranks would inherit.
        os.environ.clear()
        os.environ.update(environment)


_RANK_VARIABLES = ("PADDLE_TRAINERS_NUM", "PADDLE_TRAINER_ENDPOINTS", "PADDLE_LOCAL_SIZE", "PADDLE_GLOBAL_SIZE")


def run_in_one_process(args: argparse.Namespace, body: Callable[[Config], object]) -> int:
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
