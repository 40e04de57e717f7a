"""Stage 2: every rank has every weight, but only one keeps its gradient and its optimizer state."""

from __future__ import annotations

import collections
import functools
import logging
import warnings
from typing import Any

import paddle
from paddle import nn
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_stage2
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_optimizer_stage2 import GroupShardedOptimizerStage2

from ppfleetx import device
from ppfleetx import paddle_private as private
from ppfleetx.config import Config
from ppfleetx.distributed.data_parallel import give_gradient, gradient_of, on_any_rank
from ppfleetx.distributed.executor import MakeOptimizer, MicroBatchRunner
from ppfleetx.distributed.parameters import Entry, Held, ModelState
from ppfleetx.distributed.sharded.base import ShardedExecutor, device_kind, is_worth_sharding

# Fleet reports the size of buffers that are not used here, and does so on the root logger.
group_sharded_stage2.logger_ = logging.Logger("fleet", logging.WARNING)


class Stage2Executor(ShardedExecutor):
    """Gradients go to their owners during each backward pass, in an order that is the same on all ranks.

    Sending one adds it to the owner's and clears it here. So one that grows again afterwards, as a weight in two
    recomputed blocks does, can simply be sent again before the update.
    """

    def __init__(
        self, module: nn.Layer, state: ModelState, make_optimizer: MakeOptimizer | None, config: Config
    ) -> None:
        state.materialise_all()
        super().__init__(state, make_optimizer)
        self._sharded = [entry for entry in self._updated if is_worth_sharding(entry)]
        self._expected = self._sharded[::-1]
        self._queue: collections.deque[Entry] = collections.deque()
        self._ready: set[Entry] = set()
        self._used: set[Entry] = set()
        self._settings = config.Distributed.sharding
        self._fleet: Any = None
        if self._sharded:
            self._shard(module)

    def run(self, runner: MicroBatchRunner) -> None:
        for index in range(runner.count):
            loss = runner.run_whole(index)
            if loss is not None:
                self._queue, self._ready = collections.deque(self._expected), set()
                runner.backward(loss)
                while self._queue:
                    self._send(self._queue.popleft())
                self._await_sent()

    def step(self) -> None:
        # Fleet's own `step` would scale and reduce the gradients again.
        super().step()
        if self._fleet is None:
            return
        while private.broadcast_hooks.of(self._fleet_optimizer):  # These waited for the last step's broadcasts.
            private.broadcast_hooks.of(self._fleet_optimizer).pop().remove()
        private.broadcast_params(self._fleet_optimizer)
        if self._settings.broadcast_overlap and not self._overlap_is_guarded:
            device.synchronize()

    def clear_gradients(self) -> None:
        self._await_sent()
        self._queue.clear()
        self._used.clear()
        super().clear_gradients()

    def weights(self) -> list[Held]:
        if self._settings.broadcast_overlap:
            device.synchronize()
        return super().weights()

    def _shard(self, module: nn.Layer) -> None:
        group, parameters = self._job.sharding.group, [entry.tensor for entry in self._sharded]
        self._fleet_optimizer = GroupShardedOptimizerStage2(
            parameters, self.optimizer, group, device=device_kind(), pretrain_sync_models=False
        )
        # Its shared gradient buffers would wait for ever for a weight that is not used.
        self._fleet = group_sharded_stage2.GroupShardedStage2(
            module, self._fleet_optimizer, group, buffer_max_size=0, device=device_kind()
        )
        private.set_reduce_overlap(self._fleet, self._settings.reduce_overlap)
        if self._settings.broadcast_overlap:
            self._overlap_broadcasts(module, parameters)
        self._senders = {}
        for entry in self._sharded:
            owner = self._fleet_optimizer.param2rank[entry.tensor.name]
            self._shares[entry] = self._state.held(entry, sharded=True) if owner == group.rank else None
            self._senders[entry] = private.get_reduce_fn(self._fleet, 0, entry.tensor, owner)
            private.register_backward_hook(entry.tensor, functools.partial(self._on_gradient, entry))
            if self._settings.reduce_overlap:
                entry.tensor.register_hook(functools.partial(self._before_gradient, entry))
        self._narrow_optimizer(self._updated)

    def _overlap_broadcasts(self, module: nn.Layer, parameters: list[paddle.Tensor]) -> None:
        # Fleet would order them by generated names, which may differ between ranks.
        private.broadcast_order.set(self._fleet_optimizer, parameters)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Setting overlap broadcast")  # `weights` does as it asks.
            private.set_broadcast_overlap(self._fleet_optimizer, True, layers=module, num_groups=1)
        # Fleet waits for a weight only before a layer that has no sublayers.
        leaves = [layer for layer in module.sublayers() if not layer.sublayers()]
        guarded = {id(parameter) for leaf in leaves for parameter in leaf.parameters()}
        self._overlap_is_guarded = all(id(parameter) in guarded for parameter in parameters)

    def _before_gradient(self, entry: Entry, gradient: paddle.Tensor) -> None:
        if entry in self._ready:
            self._await_sent()

    def _on_gradient(self, entry: Entry) -> None:
        if private.grad(entry.tensor) is None:
            return
        self._used.add(entry)
        self._ready.add(entry)
        while self._queue and self._queue[0] in self._ready and not self._is_sparse(self._queue[0]):
            self._send(self._queue.popleft())

    @staticmethod
    def _is_sparse(entry: Entry) -> bool:
        """Such a gradient is refused after the backward pass, since Paddle would garble an error raised inside it."""
        return bool(private.grad(entry.tensor).is_selected_rows())

    def _send(self, entry: Entry) -> None:
        if gradient_of(entry) is None:
            give_gradient(entry.tensor)
        private.grad_reduced.set(self._fleet, [True])  # Fleet's word for "not sent yet".
        self._senders[entry]()

    def _await_sent(self) -> None:
        if self._fleet is not None and (task := private.comm_task.of(self._fleet_optimizer)) is not None:
            task.wait()

    def _finish_sharded_gradients(self) -> list[Entry]:
        unsent = [entry for entry in self._sharded if self._shares[entry] is None and gradient_of(entry) is not None]
        for entry in on_any_rank(self._job.loss, self._sharded, unsent):
            self._send(entry)
        self._await_sent()
        used = on_any_rank(self._job.loss, self._sharded, self._used)
        for entry in set(self._sharded).difference(used):
            entry.tensor.clear_gradient(False)
        with paddle.no_grad():
            for entry in used:
                if (gradient := gradient_of(entry)) is not None:
                    gradient.scale_(1 / self._job.sharding.size)
        # An unused weight would hold up all those behind it.
        self._expected = used[::-1]
        return used
