"""The messages between pipeline stages: outputs forward and gradients back, both beside the computation."""

from __future__ import annotations

import functools
import json
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import paddle
import paddle.distributed as dist

from ppfleetx import device
from ppfleetx.distributed import topology
from ppfleetx.errors import ModuleError

Message: TypeAlias = paddle.Tensor | tuple[paddle.Tensor, ...]

_HEADER_BYTES = 2048
# Attributes that travel with a tensor: fleet's for an entry of a dictionary, and the executor's.
_LABELS = ("key", "whole_length", "narrowed")


class _Part(NamedTuple):
    shape: list[int]
    dtype: str
    stop_gradient: bool
    labels: dict[str, Any]


class _Header(NamedTuple):
    """What a receiver must know of a message to make room for it."""

    is_tuple: bool
    parts: list[_Part]

    @staticmethod
    def of(message: Message) -> _Header:
        parts = [
            _Part(
                list(tensor.shape),
                str(tensor.dtype).removeprefix("paddle."),
                tensor.stop_gradient,
                {label: getattr(tensor, label) for label in _LABELS if hasattr(tensor, label)},
            )
            for tensor in _tensors(message)
        ]
        return _Header(isinstance(message, tuple), parts)

    def of_gradient(self) -> _Header:
        parts = [_Part(part.shape, part.dtype, True, {}) for part in self.parts if not part.stop_gradient]
        return _Header(self.is_tuple, parts)

    def encode(self) -> paddle.Tensor:
        data = json.dumps(self).encode().ljust(_HEADER_BYTES)
        if len(data) > _HEADER_BYTES:
            raise ModuleError(f"A pipeline stage passes on {len(self.parts)} tensors, which is too many. Join some.")
        return device.to_tensor(np.frombuffer(data, np.uint8).copy())

    @staticmethod
    def decode(data: paddle.Tensor) -> _Header:
        is_tuple, parts = json.loads(data.numpy().tobytes())
        return _Header(is_tuple, [_Part(*part) for part in parts])


class Direction:
    """One way round the pipeline. Each has a group of its own, so that an output and a gradient can cross."""

    def __init__(self, group: Any, target: int, source: int) -> None:
        self._group, self._target, self._source = group, target, source
        # Tasks, with the tensors that must live until they end.
        self._sending: list[tuple[Any, paddle.Tensor]] = []
        self._arriving: deque[list[Any]] = deque()

    def send(self, tensors: Sequence[paddle.Tensor]) -> None:
        """Start a message. The one before has had a chunk's computation in which to leave."""
        self.finish_sending()
        payload = [tensor.detach().contiguous() for tensor in tensors if 0 not in tensor.shape]
        self._sending = [(dist.isend(tensor, self._target, self._group), tensor) for tensor in payload]

    def finish_sending(self) -> None:
        for task, _ in self._sending:
            task.wait()
        self._sending = []

    def receive_header(self) -> _Header:
        data = paddle.empty([_HEADER_BYTES], "uint8")
        dist.irecv(data, self._source, self._group).wait()
        return _Header.decode(data)

    def receive(self, header: _Header) -> Message:
        """Tensors that hold their values after the matching `await_oldest`."""
        tensors = [paddle.empty(part.shape, part.dtype) for part in header.parts]
        self._arriving.append([dist.irecv(t, self._source, self._group) for t in tensors if 0 not in t.shape])
        for tensor, part in zip(tensors, header.parts, strict=True):
            tensor.stop_gradient = part.stop_gradient
            for label, value in part.labels.items():
                setattr(tensor, label, value)
        return tuple(tensors) if header.is_tuple else tensors[0]

    def await_oldest(self) -> None:
        for task in self._arriving.popleft():
            task.wait()


class P2PHelper:
    """The methods of fleet's `P2pHelper` that its schedules call. None waits: a chunk awaits what it takes.

    Fleet's sends a shape once and holds every later tensor to it, or else downloads twice for each message. Here a
    gradient needs no header, and an output only if its stages have not yet seen a batch of the same shapes.
    """

    def __init__(self, chunks_per_stage: int) -> None:
        job = topology.current()
        self._stage, self._stages, self._per_stage = job.pp.rank, job.pp.size, chunks_per_stage
        previous, following = (job.pp.group.ranks[(job.pp.rank + step) % job.pp.size] for step in (-1, 1))
        pipelines = tuple(map(tuple, job.hcg.topology().get_comm_list("pipe")))
        self.forward = Direction(job.pp.group, following, previous)
        self.backward = Direction(_second_group(pipelines), previous, following)
        # By the number of the sending chunk, and the batch's shapes.
        self._known: dict[tuple[int, Hashable], _Header] = {}

    def begin(self, shapes: Sequence[Hashable | None]) -> None:
        """Before a pass. Micro-batches with equal `shapes` make outputs of equal shapes; None promises nothing."""
        self._shapes = shapes
        last = self._stages * self._per_stage - 1
        forward, backward = self._order(range(self._per_stage)), self._order(range(self._per_stage)[::-1])
        self._inputs = deque((number - 1, index) for number, index in forward if number > 0)
        self._outputs = deque(step for step in forward if step[0] < last)
        self._gradients = deque(step for step in backward if step[0] < last)
        self._sent: dict[tuple[int, int], _Header] = {}

    def end(self) -> None:
        self.forward.finish_sending()
        self.backward.finish_sending()

    def recv_forward(self, is_first: bool, **_: Any) -> Message | None:
        return self.send_forward_recv_forward(None, not is_first)

    def recv_backward(self, is_last: bool, **_: Any) -> Message | None:
        return self.send_backward_recv_backward(None, not is_last)

    def send_forward(self, output_tensor: Message, pp_last_stage: bool, **_: Any) -> None:
        self.send_forward_recv_forward(None if pp_last_stage else output_tensor, False)

    def send_backward(self, gradient: Message, is_first: bool, **_: Any) -> None:
        self.send_backward_recv_backward(None if is_first else gradient, False)

    def send_forward_recv_forward(
        self, output: Message | None, recv_prev: bool, overlap_p2p_comm: bool = False, **_: Any
    ) -> Any:
        """Even stages send first and odd ones receive first, as in fleet, so that a send may wait for its receiver."""
        received = self._receive_input() if recv_prev and self._stage % 2 else None
        if output is not None:
            self._send_output(output)
        if recv_prev and received is None:
            received = self._receive_input()
        return (received, None) if overlap_p2p_comm else received

    def send_backward_recv_backward(
        self, gradient: Message | None, recv_next: bool, overlap_p2p_comm: bool = False, **_: Any
    ) -> Any:
        received = self._receive_gradient() if recv_next and self._stage % 2 else None
        if gradient is not None:
            self.backward.send(_tensors(gradient))
        if recv_next and received is None:
            received = self._receive_gradient()
        return (received, None) if overlap_p2p_comm else received

    def clear_meta_cache(self) -> None:
        """Nothing here goes stale."""

    def _order(self, chunks: range) -> list[tuple[int, int]]:
        """Chunk numbers and micro-batches as this stage runs them: a round of one for each stage, chunk by chunk."""
        count = len(self._shapes)
        return [
            (chunk * self._stages + self._stage, index)
            for start in range(0, count, self._stages)
            for chunk in chunks
            for index in range(start, min(start + self._stages, count))
        ]

    def _send_output(self, output: Message) -> None:
        number, index = self._outputs.popleft()
        self._sent[number, index] = header = _Header.of(output)
        known = self._known.get((number, self._shapes[index]))
        if known is not None and known != header:
            raise ModuleError(
                f"Pipeline stage {self._stage} passes on {header.parts}, and for an earlier batch of the same shapes "
                f"it passed on {known.parts}. Set static_graph = False on the module, so that these may change."
            )
        self._remember(number, index, header)
        self.forward.send([*([] if known else [header.encode()]), *_tensors(output)])

    def _receive_input(self) -> Message:
        number, index = self._inputs.popleft()
        header = self._known.get((number, self._shapes[index])) or self.forward.receive_header()
        self._remember(number, index, header)
        return self.forward.receive(header)

    def _receive_gradient(self) -> Message:
        return self.backward.receive(self._sent.pop(self._gradients.popleft()).of_gradient())

    def _remember(self, number: int, index: int, header: _Header) -> None:
        if self._shapes[index] is not None:
            self._known[number, self._shapes[index]] = header


def _tensors(message: Message) -> tuple[paddle.Tensor, ...]:
    return message if isinstance(message, tuple) else (message,)


@functools.cache
def _second_group(pipelines: tuple[tuple[int, ...], ...]) -> Any:
    """Another of this rank's pipeline. All ranks take part in making each, and groups are never freed."""
    return next(group for group in [dist.new_group(list(ranks)) for ranks in pipelines] if group.is_member())
