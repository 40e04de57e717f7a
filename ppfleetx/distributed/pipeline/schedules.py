"""Fleet's pipeline schedules, over functions that run this stage's chunks of the model.

The `Learner` scales and sums losses, and the executor holds the weights, so fleet is left with the order of the work.
"""

from __future__ import annotations

import contextvars
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import (
    PipelineLayer,
    PipelineParallel,
    PipelineParallelWithInterleave,
    PipelineParallelWithInterleaveFthenB,
)

from ppfleetx import ops
from ppfleetx import paddle_private as private
from ppfleetx.distributed import topology
from ppfleetx.distributed.pipeline.messages import Message, P2PHelper
from ppfleetx.distributed.timers import span
from ppfleetx.errors import RunError

RunChunk = Callable[[int, int, Any], Any]
"""From a chunk's number in the whole model, a micro-batch's index and the input, to the output. The last chunk
gives the loss in training."""


class Schedule:
    """One forward, one backward; or interleaved, where each stage has several chunks."""

    def __init__(self, chunks_per_stage: int) -> None:
        job = topology.current()
        self._stages = job.pp.size
        self._interleaved = chunks_per_stage > 1
        self._run_chunk: RunChunk | None = None
        self._started: defaultdict[int, int] = defaultdict(int)
        layers = _Chunks(
            [self._make_chunk(number) for number in range(self._stages * chunks_per_stage)],
            topology=job.hcg.topology(),
            loss_fn=lambda loss, _labels: loss,
            seg_method="layer:run_chunk",
            num_virtual_pipeline_stages=chunks_per_stage,
        )
        kinds = (_ForwardThenBackward, _Interleaved) if self._interleaved else (_Pipeline,)
        self._messages = P2PHelper(chunks_per_stage)
        strategy = private.fleet_strategy.of(fleet.fleet)
        self._schedules = [kind(self._messages, layers, job.hcg, strategy) for kind in kinds]

    def run(self, run_chunk: RunChunk, shapes: Sequence[Hashable | None], training: bool) -> None:
        """`shapes` has an entry for each micro-batch, as `P2PHelper.begin` takes it."""
        count = len(shapes)
        if self._interleaved and count % self._stages:
            raise RunError(f"An interleaved pipeline needs a multiple of {self._stages} micro-batches, not {count}.")
        # As `fleet.distributed_model` chooses. The count may change from one step to the next.
        schedule = self._schedules[0 if count < 2 * self._stages else -1]
        schedule.accumulate_steps = count
        private.init_user_hooks(schedule)
        self._run_chunk = run_chunk
        self._started.clear()
        self._messages.begin(shapes)
        # The chunks fetch their own batches.
        data = itertools.repeat((None, None))
        try:
            if training:
                schedule.forward_backward_pipeline(data, None)
            else:
                schedule.eval_batch(data, compute_loss=False)
            self._messages.end()
        finally:
            self._run_chunk = None

    def _make_chunk(self, number: int) -> Callable[[Any], Any]:
        def run_chunk(hidden: Any) -> Any:
            assert self._run_chunk is not None
            # In every schedule a chunk sees the micro-batches in order.
            self._started[number] += 1
            return self._run_chunk(number, self._started[number] - 1, hidden)

        return run_chunk


class _Chunks(PipelineLayer):
    def _construct_shared_comm(self) -> dict[str, Any]:
        """Fleet would warn that nothing is shared. The executor looks after tied weights."""
        return {}


class _Pipeline(PipelineParallel):
    def __init__(self, messages: P2PHelper, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._p2p_helper = messages
        self._delay_scale_loss = self._overlap_p2p_comm = True
        self._dynamic_shape = False
        self._contexts: defaultdict[int | None, deque[contextvars.Context]] = defaultdict(deque)

    def _check_sanity(self) -> None:
        """Fleet refuses two interleaved stages, whose messages its batched sends would mix up. `P2PHelper` does not."""

    def _forward_step(self, input_tensor: Any, micro_dataset: Any, chunk_id: int | None = None, **options: Any) -> Any:
        if input_tensor is not None:
            self._p2p_helper.forward.await_oldest()
        result = super()._forward_step(input_tensor, micro_dataset, chunk_id, **options)
        if self._compute_loss:
            self._contexts[self._virtual_pp_rank].append(contextvars.copy_context())
        return result

    def _backward_step(self, input_tensor: Message | None, output: Any, gradient: Any, **options: Any) -> Any:
        """Recomputation sees the context of its own forward pass, and an unused input gets a gradient of zeros."""
        context = self._contexts[self._virtual_pp_rank].popleft()  # Paddle 3.2 passes no `chunk_id` here.
        if gradient is not None:
            self._p2p_helper.backward.await_oldest()
        with span("backward"), ops.direct_gradients():
            context.run(super()._backward_step, input_tensor, output, gradient, **options)
        if isinstance(input_tensor, tuple):
            return tuple(_gradient(tensor) for tensor in input_tensor if not tensor.stop_gradient)
        return None if input_tensor is None else _gradient(input_tensor)

    def _release_output(self, output: Any) -> None:
        """Fleet would empty the tensor, which the last unit may have kept for its backward pass."""
        if not self._compute_loss:
            super()._release_output(output)

    def _broadcast_final_loss(self, *_: Any) -> None:
        """The `Learner` gathers the losses."""


class _Interleaved(_Pipeline, PipelineParallelWithInterleave):
    pass


class _ForwardThenBackward(_Pipeline, PipelineParallelWithInterleaveFthenB):
    pass


def _gradient(tensor: paddle.Tensor) -> paddle.Tensor:
    return paddle.zeros(tensor.shape, tensor.dtype) if tensor.grad is None else tensor.grad
