"""What fleet lacks on CPU. A job on an accelerator never imports this package.

Each stand-in says what it stands in for. tests/distributed/gloo/test_gaps.py fails when Paddle closes a gap.
"""

from __future__ import annotations

import functools
import os
from typing import Any

from paddle.base import core
from paddle.distributed import ParallelEnv, collective, parallel

from ppfleetx.distributed.gloo import sharding, tensor_ops
from ppfleetx.distributed.gloo.group import CpuProcessGroup, Reducer
from ppfleetx.distributed.gloo.peers import Peers

_peers: Peers | None = None


def install(world_size: int, timeout: float) -> None:
    """Join the other ranks, and fill the gaps. A later call only changes the timeout."""
    global _peers
    # Stands in for the device's number, which a CPU build leaves unset and `PipelineLayer` reads.
    ParallelEnv._device_id = 0
    if world_size == 1:
        return
    if _peers is not None:
        _peers.timeout = timeout
        return
    _peers = Peers(timeout)
    os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"
    # Stands in for Paddle's store, which listens on every interface.
    core.create_or_get_global_tcp_store = functools.cache(functools.partial(_peers.store, "global"))
    _replace_group_factory(_peers)
    core.EagerReducer = functools.partial(Reducer, core.EagerReducer)
    tensor_ops.install()
    sharding.install()


def peers() -> Peers | None:
    """This rank's connections to the others, once it has joined them."""
    return _peers


def _replace_group_factory(peers: Peers) -> None:
    def new_group(backend: str, store: Any, rank: int, size: int, *_: Any, group_id: int = 0, **__: Any) -> Any:
        return CpuProcessGroup(peers, group_id, rank, size)

    collective._new_process_group_impl = parallel._new_process_group_impl = new_group
