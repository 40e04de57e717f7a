"""PaddleFleetX's functions for starting a job and finding this process's place in it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from paddle.distributed import fleet

from ppfleetx.config import resolve
from ppfleetx.distributed import rng, startup, topology
from ppfleetx.errors import ModuleError

__all__ = [
    "get_data_world_rank",
    "get_data_world_size",
    "get_dp_seed",
    "get_hcg",
    "get_local_rank",
    "get_seed",
    "init_dist_env",
    "set_hcg",
    "set_seed",
]

_seed: int | None = None


def init_dist_env(config: Mapping[str, Any]) -> fleet.DistributedStrategy:
    """Join the job, and return its strategy. Passing that to `fleet.init` afterwards changes nothing."""
    resolved = resolve(config)
    startup.start(resolved)
    return startup.strategy(resolved)


def set_seed(seed: int) -> None:
    """Seed Python, NumPy, Paddle, and the tracker's `global_seed` and `local_seed`, differently on each data rank."""
    global _seed
    _seed = seed
    rng.seed_streams(seed, get_data_world_rank())


def get_seed() -> int | None:
    """The last argument of `set_seed`."""
    return _seed


def get_dp_seed() -> int | None:
    """The seed that `set_seed` gave this data rank."""
    return None if _seed is None else rng.derive_seed(_seed, get_data_world_rank())


def get_local_rank() -> int:
    """This process's number on its node."""
    return int(os.environ.get("PADDLE_RANK_IN_NODE", "0"))


def get_data_world_size() -> int:
    """How many ranks read different samples: `dp_degree` times `sharding_degree`."""
    return topology.current().data.size


def get_data_world_rank() -> int:
    return topology.current().data.rank


def get_hcg() -> Any:
    """Fleet's `HybridCommunicateGroup`; None in one process."""
    return topology.current().hcg


def set_hcg(hcg: Any) -> None:
    """Accept the groups in use. The layout comes from the config, so others are refused."""
    if topology.current().world.size > 1 and hcg is not get_hcg():
        raise ModuleError("set_hcg was given other groups than the job's. Set the layout in the Distributed section.")
