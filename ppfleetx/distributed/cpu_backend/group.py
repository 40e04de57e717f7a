"""A process group of CPU ranks, with the methods that fleet calls on NCCL's."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core

from ppfleetx.distributed.cpu_backend import collectives
from ppfleetx.distributed.cpu_backend.channel import Channel, Task, elements
from ppfleetx.distributed.cpu_backend.collectives import Reduction
from ppfleetx.distributed.cpu_backend.peers import Peers
from ppfleetx.distributed.cpu_backend.stream import Stream

_SUM = core.ReduceOp.SUM


class CpuProcessGroup:
    """Stands in for gloo's group, which lacks half of these methods, always blocks, and gives up after a fixed 30 s.

    As on an accelerator, the tensors of a call with `sync_op=False` must be left alone until its task is waited for.
    """

    def __init__(self, peers: Peers, group_id: int, rank: int, size: int) -> None:
        self._peers, self._id, self._rank = peers, group_id, rank
        self._stream = Stream(peers, group_id, rank, size)
        self._members = self._stream.members
        self._channels: dict[tuple[str, int], Channel] = {}
        self._batch: list[Task] | None = None

    @functools.cached_property
    def gloo(self) -> Any:
        """A group of Paddle's own with the same members, all of which must ask for it."""
        self.barrier()
        with self._peers.waiting_for(None), _starting_patient_threads():
            return core.ProcessGroupGloo.create(
                self._peers.store(f"group/{self._id}"), self._rank, self.size(), self._id
            )

    def name(self) -> str:
        return "GLOO"

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return len(self._members)

    def __getattr__(self, name: str) -> Callable[..., Task]:
        """Stands in for the `*_on_calc_stream` methods. A CPU has no streams, so they are the plain ones."""
        if name.endswith("_on_calc_stream"):
            return getattr(self, name.removesuffix("_on_calc_stream"))  # type: ignore[no-any-return]
        raise AttributeError(f"A group of CPU ranks has no {name}.")

    # Collectives

    def barrier(self, device_id: int = -1) -> Task:
        return self._stream.start("barrier", lambda: self._stream.exchange({}, {}), True)

    def all_reduce(self, tensor: Tensor, op: Any = _SUM, sync_op: bool = True) -> Task:
        what = f"all_reduce of {_describe(tensor)}"
        return self._start(what, sync_op, collectives.all_reduce, tensor, _reduction(op, tensor))

    def reduce(self, tensor: Tensor, dst: int, op: Any = _SUM, sync_op: bool = True) -> Task:
        what = f"reduce to {dst} of {_describe(tensor)}"
        return self._start(what, sync_op, collectives.reduce, tensor, dst, _reduction(op, tensor))

    def broadcast(self, tensor: Tensor, src: int, sync_op: bool = True) -> Task:
        return self._start(f"broadcast from {src} of {_describe(tensor)}", sync_op, collectives.broadcast, tensor, src)

    def all_gather_into_tensor(self, out: Tensor, tensor: Tensor, sync_op: bool = True) -> Task:
        self._check_parts(tensor, out)
        return self._start(
            f"all_gather of {_describe(tensor)}", sync_op, collectives.all_gather, out, self._flat(tensor)
        )

    def all_gather(self, outs: Sequence[Tensor] | Tensor, tensor: Tensor, sync_op: bool = True) -> Task:
        if isinstance(outs, Tensor):  # Paddle's other signature: the part first, then the whole.
            return self.all_gather_into_tensor(tensor, outs)
        whole = paddle.empty([self.size(), math.prod(tensor.shape)], tensor.dtype)
        self.all_gather_into_tensor(whole, tensor)
        for out, values in zip(outs, elements(whole), strict=True):
            if not out._is_initialized() or out.shape != tensor.shape:
                out.get_tensor()._share_data_with(paddle.empty(tensor.shape, tensor.dtype).get_tensor())
            elements(out)[...] = values.reshape(tensor.shape)
        return Task()

    def reduce_scatter(self, out: Tensor, tensors: Sequence[Tensor], op: Any = _SUM, sync_op: bool = True) -> Task:
        if [_describe(tensor) for tensor in tensors] != [_describe(out)] * self.size():
            raise ValueError(f"reduce_scatter needs {self.size()} tensors of {_describe(out)}, one for each rank.")
        return self._reduce_parts(out, [self._flat(tensor) for tensor in tensors], op, sync_op)

    def reduce_scatter_tensor(self, out: Tensor, tensor: Tensor, op: Any = _SUM, sync_op: bool = True) -> Task:
        self._check_parts(out, tensor)
        return self._reduce_parts(out, self._split(tensor), op, sync_op)

    # Collectives that are made of messages, and always block

    def scatter(self, out: Tensor, tensors: Sequence[Tensor], src: int, sync_op: bool = True) -> Task:
        return self._exchange(dict(enumerate(map(elements, tensors))) if src == self._rank else {}, {src: (out, None)})

    def scatter_tensor(self, out: Tensor, tensor: Tensor, src: int, sync_op: bool = True) -> Task:
        return self._exchange(dict(enumerate(self._split(tensor))) if src == self._rank else {}, {src: (out, None)})

    def gather(self, tensor: Tensor, outs: Sequence[Tensor], dst: int, *_: bool) -> Task:
        targets = {member: (out, None) for member, out in enumerate(outs)} if dst == self._rank else {}
        return self._exchange({dst: elements(tensor)}, targets)

    def all_to_all(self, outs: Sequence[Tensor], tensors: Sequence[Tensor], sync_op: bool = True) -> Task:
        targets = {member: (out, None) for member, out in enumerate(outs)}
        return self._exchange(dict(enumerate(map(elements, tensors))), targets)

    def all_to_all_tensor(self, out: Tensor, tensor: Tensor, sync_op: bool = True) -> Task:
        return self.all_to_all_single(out, tensor, [], [])

    def all_to_all_single(
        self, out: Tensor, tensor: Tensor, out_rows: Sequence[int], in_rows: Sequence[int], sync_op: bool = True
    ) -> Task:
        flat = self._flat(tensor)
        sent = {member: flat[part] for member, part in enumerate(self._row_ranges(tensor, in_rows))}
        targets = {member: (out, part) for member, part in enumerate(self._row_ranges(out, out_rows))}
        return self._exchange(sent, targets)

    # Stand-ins for messages between two ranks, in their plain, partial and batched forms

    def send(self, tensor: Tensor, dst: int, sync_op: bool = True) -> Task:
        return self._channel("pair", dst).send(elements(tensor))

    def recv(self, tensor: Tensor, src: int, sync_op: bool = True) -> Task:
        return self._received(self._channel("pair", src).expect(tensor), sync_op)

    def send_partial(self, tensor: Tensor, dst: int, parts: int, part: int, sync_op: bool = True) -> Task:
        return self._channel("pair", dst).send(elements(tensor).reshape(-1)[_part(tensor, parts, part)])

    def recv_partial(self, tensor: Tensor, src: int, parts: int, part: int, sync_op: bool = True) -> Task:
        return self._received(self._channel("pair", src).expect(tensor, _part(tensor, parts, part)), sync_op)

    def all_gather_partial(self, out: Tensor, tensor: Tensor, parts: int, part: int) -> Task:
        values = self._flat(tensor)[_part(tensor, parts, part)]
        return self._start(f"all_gather_partial of {_describe(tensor)}", True, collectives.all_gather, out, values)

    def _start_coalescing(self) -> None:
        self._batch = []

    def _end_coalescing(self, tasks: object = None) -> None:
        batch, self._batch = self._batch or [], None
        for task in batch:
            task.wait()

    def _received(self, task: Task, sync_op: bool) -> Task:
        if self._batch is not None:
            self._batch.append(task)  # The batch's sends go first.
        elif sync_op:
            task.wait()
        return task

    # Parts

    def _start(self, what: str, sync_op: bool, collective: Callable[..., None], out: Tensor, *arguments: Any) -> Task:
        target = elements(out)

        def run() -> None:
            flat = target.ravel()  # A copy of a strided tensor, which Paddle's groups refuse.
            collective(self._stream, flat, *arguments)
            if not target.flags.c_contiguous:
                target[...] = flat.reshape(target.shape)

        return self._stream.start(what, run, sync_op)

    def _reduce_parts(self, out: Tensor, parts: list[np.ndarray], op: Any, sync_op: bool) -> Task:
        what = f"reduce_scatter into {_describe(out)}"
        return self._start(what, sync_op, collectives.reduce_scatter, out, parts, _reduction(op, out))

    def _flat(self, tensor: Tensor) -> np.ndarray:
        values = elements(tensor)
        if not values.flags.c_contiguous:
            self._stream.synchronize()  # It is copied now, and an earlier collective may still be filling it.
        return values.ravel()

    def _check_parts(self, part: Tensor, whole: Tensor) -> None:
        if math.prod(whole.shape) != math.prod(part.shape) * self.size() or whole.dtype != part.dtype:
            raise ValueError(f"{self.size()} tensors of {_describe(part)} do not fill one of {_describe(whole)}.")

    def _exchange(self, sent: dict[int, np.ndarray], targets: Mapping[int, tuple[Tensor, slice | None]]) -> Task:
        self._stream.synchronize()
        for member, values in sent.items():
            self._channel("all", member).send(values)
        for member, (tensor, part) in targets.items():
            self._channel("all", member).expect(tensor, part).wait()
        return Task()

    def _channel(self, purpose: str, member: int) -> Channel:
        if (purpose, member) not in self._channels:
            self._channels[purpose, member] = Channel(self._peers, f"{purpose}/{self._id}", self._members[member])
        return self._channels[purpose, member]

    def _split(self, tensor: Tensor) -> list[np.ndarray]:
        return np.split(self._flat(tensor), self.size())

    def _row_ranges(self, tensor: Tensor, rows: Sequence[int]) -> list[slice]:
        if not rows:
            return [_part(tensor, self.size(), member) for member in range(self.size())]
        width = math.prod(tensor.shape[1:])
        bounds = itertools.accumulate(rows, initial=0)
        return [slice(start * width, stop * width) for start, stop in itertools.pairwise(bounds)]


class Reducer:
    """Stands in for `DataParallel`'s reducer, which is C++ and takes only a group of Paddle's own."""

    def __init__(self, reducer: Any, parameters: Any, buckets: Any, sparse: Any, group: Any, *rest: Any) -> None:
        self._group = group
        self._reducer = reducer(parameters, buckets, sparse, group.gloo, *rest)

    def prepare_for_backward(self, outputs: Any) -> None:
        self._group.barrier()  # The reducer goes straight to gloo, so wait for late ranks here.
        self._reducer.prepare_for_backward(outputs)


@contextlib.contextmanager
def _starting_patient_threads() -> Iterator[None]:
    """Threads started here do not interrupt another as they wake. Gloo's would, and then spin on a lock it holds."""
    changed = False
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with contextlib.suppress(OSError):  # Some sandboxes forbid it, which costs only time.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _reduction(op: Any, tensor: Tensor) -> Reduction:
    return Reduction(op.name, _dtype(tensor))


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("paddle.")


def _describe(tensor: Tensor) -> str:
    return f"{math.prod(tensor.shape)} {_dtype(tensor)}"


def _part(tensor: Tensor, parts: int, part: int) -> slice:
    length, rest = divmod(math.prod(tensor.shape), parts)
    if rest:
        raise ValueError(f"A tensor of {_describe(tensor)} does not split into {parts} equal parts.")
    return slice(part * length, (part + 1) * length)
