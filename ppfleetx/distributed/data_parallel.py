"""Running a model of which every rank holds all layers: one process, data and tensor parallelism, and stage 1.

Gradients stay local until an update, and are then reduced once.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients_with_group
from paddle.optimizer import Optimizer

from ppfleetx import device, ops
from ppfleetx.distributed import topology
from ppfleetx.distributed.executor import Executor, Held, Work
from ppfleetx.distributed.parameters import Entry, ModelState
from ppfleetx.distributed.tensor_parallel import sequence
from ppfleetx.distributed.topology import Axis
from ppfleetx.errors import ModuleError


def gradient_of(entry: Entry) -> paddle.Tensor | None:
    gradient = entry.tensor._grad_ivar()
    if gradient is not None and gradient.is_selected_rows():
        raise ModuleError(f"{entry.name} has a sparse gradient. Build its layer with sparse=False.")
    return gradient


def give_gradient(tensor: paddle.Tensor) -> paddle.Tensor:
    """Its gradient: zeros, if only other ranks used it."""
    if tensor._grad_ivar() is None:
        tensor._copy_gradient_from(paddle.zeros(tensor.shape, tensor.dtype))
    return tensor._grad_ivar()


def on_any_rank(axis: Axis, entries: list[Entry], here: Iterable[Entry]) -> list[Entry]:
    """Those of `entries` that are in `here` on any rank of the axis."""
    here = set(here)
    flags = [entry in here for entry in entries]
    if axis.size > 1 and flags:
        flags = axis.reduce_(device.to_tensor(flags, "int32"), "max").tolist()
    return [entry for entry, flag in zip(entries, flags, strict=True) if flag]


def used_by_any_rank(axis: Axis, entries: list[Entry]) -> list[Entry]:
    """Each of them has a gradient afterwards, on every rank."""
    used = on_any_rank(axis, entries, [entry for entry in entries if gradient_of(entry) is not None])
    for entry in used:
        give_gradient(entry.tensor)
    return used


MakeOptimizer = Callable[[list[paddle.Tensor]], Optimizer]

# From this many elements, copying a gradient into a shared buffer costs more than a message of its own.
_LARGE = 1 << 19


def needs_whole_weights(optimizer: Any) -> bool:
    """Whether an element's update depends on the rest of its weight, for instance through a norm."""
    return any(kind.__name__ in ("Lamb", "LarsMomentumOptimizer", "Muon", "LBFGS") for kind in type(optimizer).__mro__)


class DataParallelUpdate:
    """The optimizer half of an `Executor`, for weights that are whole within the data-parallel group."""

    def __init__(self, state: ModelState, entries: list[Entry], make_optimizer: MakeOptimizer, config: Any) -> None:
        self._state = state
        self._job = topology.current()
        self._fused = bool(config.Distributed.tensor_fusion)
        self._entries = entries
        self.optimizer = make_optimizer([entry.tensor for entry in self._entries])
        self._sharding: Any = None
        if self._job.sharding.size > 1 and self.optimizer._parameter_list:
            # This narrows the optimizer's parameters to those that this rank owns.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message="nccl reduce_avg")  # It then divides and sums.
                self._sharding = fleet.distributed_optimizer(self.optimizer)._inner_opt
        self._owned = [state.entry_of(parameter) for parameter in self.optimizer._parameter_list]

    def reduce_gradients(self) -> list[tuple[Held, paddle.Tensor]]:
        used = dict.fromkeys(used_by_any_rank(self._job.data, self._entries))
        if self._sharding is not None and not self._fused:
            shared = [entry.tensor for entry in used if entry.tensor.name in self._sharding._param2rank]
            self._sharding.reduce_gradients(shared, self._job.hcg)
            self._average([entry for entry in self._owned if entry in used], self._job.dp)
        else:
            self._average(list(used), self._job.data)
        return [(self._held(entry), entry.tensor._grad_ivar()) for entry in self._owned if entry in used]

    def step(self) -> None:
        if self._owned:
            self.optimizer.step()
        if self._sharding is not None:
            self._sharding._sharding_sync_parameters()

    def clear_gradients(self) -> None:
        for entry in self._entries:
            entry.tensor.clear_gradient(False)  # Paddle ignores this as a keyword, and keeps zeros.

    def optimized(self) -> list[Held]:
        return [self._held(entry) for entry in self._owned]

    def _held(self, entry: Entry) -> Held:
        return self._state.held(entry, sharded=True)

    def _average(self, entries: list[Entry], axis: topology.Axis) -> None:
        if axis.size == 1:
            return
        together = []
        for entry in entries:
            if self._fused or entry.tensor.size < _LARGE:
                together.append(entry.tensor)
            else:
                with paddle.no_grad():
                    axis.reduce_(entry.tensor._grad_ivar().scale_(1 / axis.size))
        fused_allreduce_gradients_with_group(together, axis.group)


class ReplicatedExecutor(Executor):
    def __init__(self, module: nn.Layer, state: ModelState, make_optimizer: MakeOptimizer | None, config: Any) -> None:
        self._state = state
        state.materialise_all()
        if make_optimizer is not None:
            self._update = DataParallelUpdate(state, self._trained(), make_optimizer, config)
            self.optimizer = self._update.optimizer

    def run(self, work: Work) -> None:
        for index in range(work.count):
            loss = work.run_whole(index)
            if loss is not None:
                with ops.direct_gradients():
                    work.backward(loss)

    def reduce_gradients(self) -> list[tuple[Held, paddle.Tensor]]:
        sequence.reduce_gradients(self._state)
        return self._update.reduce_gradients()

    def step(self) -> None:
        self._update.step()

    def clear_gradients(self) -> None:
        self._update.clear_gradients()

    def weights(self) -> list[Held]:
        return [self._state.held(entry) for entry in self._state.entries.values()]

    def optimized(self) -> list[Held]:
        return [] if self.optimizer is None else self._update.optimized()

    def _trained(self) -> list[Entry]:
        return [entry for entry in self._state.entries.values() if entry.trainable]
