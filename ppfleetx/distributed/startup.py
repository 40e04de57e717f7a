"""Joining the job: the device, fleet's groups and the topology."""

from __future__ import annotations

import contextlib
import io
import math
import os
import warnings
from collections.abc import Iterator
from typing import Any

import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.base import topology as fleet_topology
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddle.distributed.fleet.utils.log_util import set_log_level

from ppfleetx import device
from ppfleetx import paddle_private as private
from ppfleetx.backend import require_paddle
from ppfleetx.config import Config, axes
from ppfleetx.distributed import rng, topology
from ppfleetx.distributed.topology import Axis, Topology
from ppfleetx.distributed.watchdog import client
from ppfleetx.errors import ConfigError
from ppfleetx.log import notice

# Groups are never freed, so a layout that comes back takes its old ones.
_layouts: dict[tuple[int, ...], tuple[Any, Topology]] = {}
_job_device: str | None = None


def start(config: Config) -> Topology:
    """Take this process's place in the layout of a resolved config. Every rank calls it, any number of times."""
    require_paddle()
    degrees = axes.rank_factors(config)
    world_size = int(os.environ.get("PADDLE_TRAINERS_NUM", "1"))
    if (wanted := math.prod(degrees.values())) != world_size:
        layout = ", ".join(f"{key}_degree {value}" for key, value in degrees.items())
        raise ConfigError(f"Distributed ({layout}) needs {wanted} ranks, and has {world_size}. Pass --nproc {wanted}.")
    kind, _, number = config.Global.device.partition(":")
    if number and world_size > 1:
        raise ConfigError(
            f"Global.device is {config.Global.device}, which would put every rank on that one device. Set it to "
            f"{kind}, and choose the devices with a variable such as CUDA_VISIBLE_DEVICES."
        )

    _select_device(config, world_size)
    watchdog = client.start(config.Distributed.timeout) if world_size > 1 else None
    if device.is_cpu():
        from ppfleetx.distributed import cpu_backend

        cpu_backend.install(watchdog)
    elif watchdog is not None:
        # NCCL's groups only log that this has passed, and only under FLAGS_enable_async_trace.
        os.environ["PADDLE_PG_TIMEOUT"] = str(round(config.Distributed.timeout * 1000))
        # Given only MASTER_ADDR, Paddle's store would listen elsewhere than the watchdog looks.
        os.environ.setdefault("PADDLE_MASTER", "{}:{}".format(*watchdog.master))
        if watchdog.rank > 0 and not dist.is_initialized():
            watchdog.reach_store().close()  # Paddle would sleep for seconds if it came too early.
    _notice_idle_settings(config)
    place = _enter_layout(config)
    topology.set_current(place)
    return place


def strategy(config: Config) -> fleet.DistributedStrategy:
    """What fleet's wrappers need to know of a resolved config."""
    set_log_level("WARNING")
    result = fleet.DistributedStrategy()
    result.hybrid_configs = _fleet_degrees(config)
    result.pipeline_configs = {
        "accumulate_steps": config.Engine.accumulate_steps,
        "micro_batch_size": config.Global.micro_batch_size,
    }
    result.tensor_parallel_configs = {"tensor_init_seed": config.Global.seed}
    # The ranks of a tensor-parallel group read the same batch.
    result.hybrid_configs["mp_configs"].need_broadcast_data = False
    if device.is_cpu():
        result.hybrid_configs["sharding_configs"].use_reduce_avg = False  # Fleet would warn, and turn it off itself.
    return result


def _select_device(config: Config, world_size: int) -> None:
    global _job_device
    rng.follow_device()
    kind = device.select(config.Global.device, config.Global.flags)
    if world_size > 1:
        _job_device = _job_device or kind
        if kind != _job_device:
            device.select(_job_device)
            raise ConfigError(
                f"Global.device asks for {kind}, but these ranks have joined on {_job_device}, and their groups "
                f"cannot change. Set it to {_job_device}, or start another job."
            )
    rng.follow_device()


def _notice_idle_settings(config: Config) -> None:
    layout = config.Distributed
    if layout.sharding.broadcast_overlap and layout.sharding.sharding_degree == 1:
        notice("Distributed.sharding.broadcast_overlap has an effect only with a sharding_degree above 1.")
    for key, value in (
        ("sharding.reduce_overlap", layout.sharding.reduce_overlap),
        ("tensor_fusion", layout.tensor_fusion),
    ):
        if value and axes.data_ranks(config) == 1:
            notice(f"Distributed.{key} has an effect only with data parallelism or sharding.")


def _fleet_degrees(config: Config) -> dict[str, int]:
    factors = axes.rank_factors(config).items()
    return {f"{'sep' if name == 'cp' else name}_degree": degree for name, degree in factors}


def _enter_layout(config: Config) -> Topology:
    degrees = axes.degrees(config)
    key = tuple(degrees.values())
    # `fleet.init` builds groups only while it has none. It is called regardless, as it also keeps the strategy.
    private.hybrid_groups.set(fleet_topology, _layouts[key][0] if key in _layouts else None)
    with _tracker_kept(), _quietly():
        fleet.init(is_collective=True, strategy=strategy(config), log_level="ERROR")
    set_log_level("WARNING")
    hcg = private.hybrid_groups.of(fleet_topology)
    private.fleet_groups.set(fleet.fleet, hcg)
    private.fleet_topology.set(fleet.fleet, hcg.topology())
    if key not in _layouts:
        # One process has fleet's groups too, for a module that is built on fleet's layers.
        _layouts[key] = hcg, Topology(Axis.of(dist.get_group()), hcg, degrees) if hcg.nranks > 1 else Topology()
        if hcg.nranks > 1:
            dist.barrier()  # The first rank serves the rendezvous, so it must not run ahead and exit.
    return _layouts[key][1]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Paddle lists every flag that differs from its default, and warns of each group that has only one rank."""
    with contextlib.redirect_stderr(io.StringIO()), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Current global rank .* is not in group|Currently not a parallel execution")
        yield


@contextlib.contextmanager
def _tracker_kept() -> Iterator[None]:
    """`fleet.init` drops the tracker's streams, which a script may have registered through `set_seed`."""
    tracker = get_rng_state_tracker()
    streams = dict(tracker.states_)
    yield
    tracker.states_ = {**streams, **tracker.states_}
