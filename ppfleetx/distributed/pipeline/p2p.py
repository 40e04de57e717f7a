"""Passing tensors between pipeline stages when their shapes change from one micro-batch to the next.

Fleet's own helper sends a shape once and holds every later tensor to it. This one takes its place under the same
schedules, and sends a short header before each message.
"""

from __future__ import annotations

import json
from typing import Any, TypeAlias

import numpy as np
import paddle
import paddle.distributed as dist

from ppfleetx import device
from ppfleetx.distributed import topology
from ppfleetx.errors import ModuleError, RunError

Message: TypeAlias = paddle.Tensor | tuple[paddle.Tensor, ...]

_HEADER_BYTES = 2048
# Attributes that travel with a tensor: fleet's for an entry of a dictionary, and ours for a part of a sequence.
_LABELS = ("key", "whole_length")


class P2PHelper:
    """The methods of fleet's `P2pHelper` that its schedules call. Options for its batching and caching are moot."""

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
