"""What fleet lacks on CPU. A job on an accelerator never imports this package.

Each stand-in says what it stands in for. tests/distributed/cpu_backend/test_gaps.py fails when Paddle closes a gap.
"""

from __future__ import annotations

import functools
import os
from typing import Any

from paddle.base import core
from paddle.distributed import ParallelEnv, collective, parallel

from ppfleetx.distributed.cpu_backend import fleet_patches
from ppfleetx.distributed.cpu_backend.group import CpuProcessGroup, Reducer
from ppfleetx.distributed.cpu_backend.peers import Peers
from ppfleetx.distributed.watchdog.client import Watchdog
from ppfleetx.paddle_private import require

# What this package uses or replaces.
_PRIVATE_NAMES = {
    "base.core": "EagerReducer ProcessGroupGloo ReduceOp TCPStore",
    "distributed.ParallelEnv": "_device_id",
    "distributed.collective": "_get_group_map _new_process_group_impl",
    "distributed.parallel": "_new_process_group_impl",
    "distributed.fleet.layers.mpu.mp_ops": "_C_ops",
    "distributed.fleet.meta_parallel.tensor_parallel": "broadcast_input_data",
}
_peers: Peers | None = None


def install(watchdog: Watchdog | None) -> None:
    """Connect to the other ranks, and fill the gaps. One process has no watchdog."""
    global _peers
    for path, names in _PRIVATE_NAMES.items():
        require(path, names)
    # Stands in for the device's number, which a CPU build leaves unset and `PipelineLayer` reads.
    ParallelEnv._device_id = 0
    if watchdog is None or _peers is not None:
        return
    _peers = Peers(watchdog)
    os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
    # Stands in for Paddle's store, which listens on every interface.
    core.create_or_get_global_tcp_store = functools.cache(functools.partial(_peers.store, "global"))
    _replace_group_factory(_peers)
    core.EagerReducer = functools.partial(Reducer, core.EagerReducer)
    fleet_patches.install_operators()


def _replace_group_factory(peers: Peers) -> None:
    def new_group(backend: str, store: Any, rank: int, size: int, *_: Any, group_id: int = 0, **__: Any) -> Any:
        return CpuProcessGroup(peers, group_id, rank, size)

    collective._new_process_group_impl = parallel._new_process_group_impl = new_group
