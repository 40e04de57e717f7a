"""Fleet's pipeline schedules, over functions that run this stage's chunks of the model, and their messages.

The `Learner` scales and sums losses, and the executor holds the weights, so fleet is left with the order of the work.
"""

from __future__ import annotations

import contextvars
import itertools
import json
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import (
    PipelineLayer,
    PipelineParallel,
    PipelineParallelWithInterleave,
    PipelineParallelWithInterleaveFthenB,
)

from ppfleetx import device, ops
from ppfleetx import paddle_private as private
from ppfleetx.distributed import topology
from ppfleetx.distributed.timers import span
from ppfleetx.errors import ModuleError, RunError

RunChunk = Callable[[int, int, Any], Any]
"""From a chunk's number in the whole model, a micro-batch's index and the input, to the output. The last chunk
gives the loss in training."""
Message: TypeAlias = paddle.Tensor | tuple[paddle.Tensor, ...]

_HEADER_BYTES = 2048
# Attributes that travel with a tensor: fleet's for an entry of a dictionary, and ours for a part of a sequence.
_LABELS = ("key", "whole_length")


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
        self._schedules = [kind(layers, job.hcg, private.fleet_strategy.of(fleet.fleet)) for kind in kinds]

    def run(self, run_chunk: RunChunk, count: int, training: bool) -> None:
        if self._interleaved and count % self._stages:
            raise RunError(f"An interleaved pipeline needs a multiple of {self._stages} micro-batches, not {count}.")
        # As `fleet.distributed_model` chooses. The count may change from one step to the next.
        schedule = self._schedules[0 if count < 2 * self._stages else -1]
        schedule.accumulate_steps = count
        private.init_user_hooks(schedule)
        self._run_chunk = run_chunk
        self._started.clear()
        # The chunks fetch their own batches.
        data = itertools.repeat((None, None))
        try:
            if training:
                schedule.forward_backward_pipeline(data, None)
            else:
                schedule.eval_batch(data, compute_loss=False)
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
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._p2p_helper = P2PHelper()
        self._delay_scale_loss = True
        self._overlap_p2p_comm = self._dynamic_shape = False
        self._contexts: defaultdict[int | None, deque[contextvars.Context]] = defaultdict(deque)

    def _check_sanity(self) -> None:
        """Fleet refuses two interleaved stages, whose messages its batched sends would mix up. `P2PHelper` does not."""

    def _forward_step(self, input_tensor: Any, micro_dataset: Any, chunk_id: int | None = None, **options: Any) -> Any:
        result = super()._forward_step(input_tensor, micro_dataset, chunk_id, **options)
        if self._compute_loss:
            self._contexts[self._virtual_pp_rank].append(contextvars.copy_context())
        return result

    @span("backward")
    def _backward_step(self, input_tensor: Message | None, *arguments: Any, **options: Any) -> Message | None:
        """Recomputation sees the context of its own forward pass, and an unused input gets a gradient of zeros."""
        context = self._contexts[self._virtual_pp_rank].popleft()  # Paddle 3.2 passes no `chunk_id` here.
        context.run(ops.direct_gradients()(super()._backward_step), input_tensor, *arguments, **options)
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


class P2PHelper:
    """The methods of fleet's `P2pHelper` that its schedules call. Options for its batching and caching are moot.

    Fleet's sends a shape once and holds every later tensor to it. This one sends a short header before each message.
    """

    def __init__(self) -> None:
        pp = topology.current().pp
        self._group, self._even = pp.group, pp.rank % 2 == 0
        self._previous, self._next = (pp.group.ranks[(pp.rank + step) % pp.size] for step in (-1, 1))

    def recv_forward(self, is_first: bool, **_: Any) -> Message | None:
        return self._exchange(None, None, not is_first, False)[0]

    def recv_backward(self, is_last: bool, **_: Any) -> Message | None:
        return self._exchange(None, None, False, not is_last)[1]

    def send_forward(self, output_tensor: Message, pp_last_stage: bool, **_: Any) -> None:
        self._exchange(None if pp_last_stage else output_tensor, None, False, False)

    def send_backward(self, gradient: Message, is_first: bool, **_: Any) -> None:
        self._exchange(None, None if is_first else gradient, False, False)

    def send_forward_recv_forward(self, output: Message | None, recv_prev: bool, **_: Any) -> Message | None:
        return self._exchange(output, None, recv_prev, False)[0]

    def send_backward_recv_backward(self, gradient: Message | None, recv_next: bool, **_: Any) -> Message | None:
        return self._exchange(None, gradient, False, recv_next)[1]

    def send_forward_backward_recv_forward_backward(
        self, output: Message | None, gradient: Message | None, recv_prev: bool, recv_next: bool, **_: Any
    ) -> tuple[Message | None, Message | None]:
        return self._exchange(output, gradient, recv_prev, recv_next)

    def clear_meta_cache(self) -> None:
        """There is none."""

    def _exchange(
        self, output: Message | None, gradient: Message | None, wants_input: bool, wants_gradient: bool
    ) -> tuple[Message | None, Message | None]:
        """Even stages send first and odd ones receive first, as in fleet, so that a send may wait for its receiver."""
        sending: list[tuple[Any, paddle.Tensor]] = []
        received: list[Message | None] = []
        for direction, message, target, wanted, source in (
            ("forward", output, self._next, wants_input, self._previous),
            ("backward", gradient, self._previous, wants_gradient, self._next),
        ):
            if self._even and message is not None:
                sending += self._send(message, direction, target)
            received.append(self._receive(direction, source) if wanted else None)
            if not self._even and message is not None:
                sending += self._send(message, direction, target)
        for task, _ in sending:
            task.wait()
        return received[0], received[1]

    def _send(self, message: Message, direction: str, target: int) -> list[tuple[Any, paddle.Tensor]]:
        """Each send's task, with the tensor that must live until it ends."""
        tensors = message if isinstance(message, tuple) else (message,)
        described = [
            [
                list(tensor.shape),
                str(tensor.dtype).removeprefix("paddle."),
                tensor.stop_gradient,
                {label: getattr(tensor, label) for label in _LABELS if hasattr(tensor, label)},
            ]
            for tensor in tensors
        ]
        header = json.dumps([direction, isinstance(message, tuple), described]).encode().ljust(_HEADER_BYTES)
        if len(header) > _HEADER_BYTES:
            raise ModuleError(f"A pipeline stage passes on {len(tensors)} tensors, which is too many. Join some.")
        payload = [device.to_tensor(np.frombuffer(header, np.uint8).copy())]
        payload += [tensor.detach().contiguous() for tensor in tensors if tensor.size]
        return [(dist.isend(tensor, target, self._group), tensor) for tensor in payload]

    def _receive(self, direction: str, source: int) -> Message:
        header = paddle.empty([_HEADER_BYTES], "uint8")
        dist.recv(header, source, self._group)
        sent_direction, is_tuple, described = json.loads(header.numpy().tobytes())
        # With two interleaved stages, outputs and gradients come from the same rank.
        if sent_direction != direction:
            raise RunError(f"Rank {source} sent a {sent_direction} message where a {direction} one was due.")
        tensors = []
        for shape, dtype, stop_gradient, labels in described:
            tensor = paddle.empty(shape, dtype)
            if tensor.size:
                dist.recv(tensor, source, self._group)
            tensor.stop_gradient = stop_gradient
            for label, value in labels.items():
                setattr(tensor, label, value)
            tensors.append(tensor)
        return tuple(tensors) if is_tuple else tensors[0]
