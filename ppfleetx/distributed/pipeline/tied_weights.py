"""Weights that several pipeline stages hold, such as an embedding that is also the output layer.

The first of those stages collects the gradient, counts it in the norm, keeps the optimizer's state and sends the new
weight to the others. So the copies are equal bit for bit, whatever order other reductions add in.
"""

from __future__ import annotations

from typing import Any

import paddle
import paddle.distributed as dist

from ppfleetx.distributed import topology
from ppfleetx.distributed.data_parallel import used_by_any_rank
from ppfleetx.distributed.parameters import Entry, ModelState
from ppfleetx.distributed.topology import Axis


class Ties:
    """All ranks must construct it together."""

    def __init__(self, state: ModelState) -> None:
        job = topology.current()
        # Sorted, because stages of the user's own `PipelineLayer` may list them in different orders.
        entries = sorted((entry for entry in state.entries.values() if len(entry.stages) > 1), key=lambda e: e.name)
        everywhere = sorted({stages for part in job.pp.gather([e.stages for e in entries]) for stages in part})
        axes = {stages: _axis_of(stages, job) for stages in everywhere}
        self._tied: list[tuple[Entry, Axis]] = [(entry, axes[entry.stages]) for entry in entries]

    def collect_gradients(self) -> None:
        for entry, axis in self._tied:
            if entry.trainable and used_by_any_rank(axis, [entry]):
                with paddle.no_grad():
                    dist.reduce(entry.tensor._grad_ivar(), dst=axis.group.ranks[0], group=axis.group)
                if axis.rank > 0:
                    entry.tensor.clear_gradient(False)

    def clear_gradients(self) -> None:
        for entry, _ in self._tied:
            if entry.trainable:
                entry.tensor.clear_gradient(False)

    def share_weights(self) -> None:
        for entry, axis in self._tied:
            if entry.trainable:
                with paddle.no_grad():
                    dist.broadcast(entry.tensor, src=axis.group.ranks[0], group=axis.group)


def _axis_of(stages: tuple[int, ...], job: topology.Topology) -> Any:
    """These stages of this rank's pipeline; None if it is not one of them. Every rank takes part in making a group."""
    if len(stages) == job.pp.size:
        return job.pp
    mine = None
    for pipeline in job.hcg.topology().get_comm_list("pipe"):
        ranks = [pipeline[stage] for stage in stages]
        group = dist.new_group(ranks)
        if job.world.rank in ranks:
            mine = Axis.of(group)
    return mine
