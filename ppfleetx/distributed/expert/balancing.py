"""What the routers saw of a global batch: the loads and the balance loss to log, and the step of their biases."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ppfleetx.distributed import topology
from ppfleetx.distributed.expert.routing import Router
from ppfleetx.distributed.parameters import ModelState


class Balancing:
    """A `Learner` sends `numbers` in its summary, so nothing here is downloaded on its own."""

    def __init__(self, module: nn.Layer, state: ModelState) -> None:
        self._routers = [layer for layer in module.sublayers() if isinstance(layer, Router)]
        self._mine = [router for router in self._routers if state.entry_of(router.weight).name in state.entries]
        self._counts: Any = None
        """Of this stage's routers, over all data ranks."""

    def numbers(self) -> list[Any]:
        """For each router: the most tokens of an expert over the mean, the idle experts, and a term of the loss."""
        found: dict[Router, list[Any]] = {}
        if self._mine:
            job = topology.current()
            seen = [_summed(router) for router in self._mine]
            self._counts = counts = job.data.reduce_(paddle.stack([counts for counts, _ in seen]))
            peaks = counts.max(1) / counts.mean(1).clip(min=1e-9)
            idle = (counts == 0).cast("float64").sum(1)
            for router, peak, unused, (_, loss) in zip(self._mine, peaks.unbind(), idle.unbind(), seen, strict=True):
                found[router] = [peak, unused, loss if router.in_sequence or job.mp.rank == 0 else 0.0]
        return [number for router in self._routers for number in found.get(router, (0.0, 0.0, 0.0))]

    def metrics(self, table: np.ndarray, weight: float) -> Iterator[tuple[str, float, float]]:
        """Names with a sum and a weight, from all ranks' `numbers` and the weight of the loss."""
        peaks, idle, losses = table.reshape(len(table), len(self._routers), 3).transpose(2, 0, 1)
        if not peaks.any():
            return
        for router, peak in zip(self._routers, peaks.max(0).tolist(), strict=True):
            yield f"expert_load/{router.label}", peak, 1.0
        yield "idle_experts", float(idle.max(0).sum()), 1.0
        if losses.any():
            yield "balance_loss", float(losses.sum(0).mean()), weight
            yield "loss", float(losses.sum(0) @ [router.loss_coefficient for router in self._routers]), 0.0

    @paddle.no_grad()
    def step(self) -> None:
        """An expert with fewer tokens than the mean becomes more likely to be chosen. A frozen router stays."""
        for index, router in enumerate(self._mine):
            if router.bias_rate and router.bias is not None and router.weight.trainable:
                counts = self._counts[index]
                router.bias.add_(
                    paddle.sign(counts.sum() - counts * counts.shape[0]).cast("float32") * router.bias_rate
                )

    def clear(self) -> None:
        for router in self._mine:
            router.seen.clear()


def _summed(router: Router) -> tuple[paddle.Tensor, Any]:
    """In float64, which holds any count exactly."""
    if not router.seen:
        return paddle.zeros([router.experts], "float64"), 0.0
    counts, losses = (paddle.stack(list(parts)).cast("float64").sum(0) for parts in zip(*router.seen, strict=True))
    return counts, losses
