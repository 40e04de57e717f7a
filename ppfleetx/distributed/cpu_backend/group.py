"""A gloo process group with the methods that fleet calls on NCCL's."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import struct
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.base import core
from paddle.base.data_feeder import convert_dtype

from ppfleetx.distributed.cpu_backend.channel import Channel, Task, as_bytes, contiguous, copy_of, elements, fill
from ppfleetx.distributed.cpu_backend.peers import Peers
from ppfleetx.distributed.timers import span
from ppfleetx.errors import RunError

SMALL_BYTES = 1 << 18
_GREETING = struct.Struct("!64s")
_SUM, _AVG = core.ReduceOp.SUM, core.ReduceOp.AVG
_FUNCTIONS: dict[str, np.ufunc] = {"SUM": np.add, "MAX": np.maximum, "MIN": np.minimum, "PRODUCT": np.multiply}


class CpuProcessGroup:
    """Gloo does the reductions, broadcasts and gathers. The rest is composed from them, or sent over a `Channel`."""

    def __init__(self, peers: Peers, group_id: int, rank: int, size: int) -> None:
        self._peers, self._id, self._rank = peers, group_id, rank
        self._members = peers.members(group_id, rank, size)
        self._channels: dict[tuple[str, int], Channel] = {}
        self._batch: list[Task] | None = None
        with peers.waiting_for(None), _starting_patient_threads():
            self.gloo = core.ProcessGroupGloo.create(peers.store(f"group/{group_id}"), rank, size, group_id)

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

    # What gloo has

    def barrier(self, device_id: int = -1) -> Task:
        self._meet("barrier", paddle.empty([0]))
        return Task()

    def all_reduce(self, tensor: Tensor, op: Any = _SUM, sync_op: bool = True) -> Task:
        with contiguous(tensor) as whole, self._reducing(whole, op) as (wide, plain):
            if (parts := self._meet("all_reduce", wide)) is None:
                self._run(self.gloo.all_reduce, wide, plain)
            else:
                _combine(parts, plain, wide)
        return Task()

    def reduce(self, tensor: Tensor, dst: int, op: Any = _SUM, sync_op: bool = True) -> Task:
        # Gloo leaves partial sums in the other ranks' tensors, which NCCL does not touch.
        target = tensor if dst == self._rank else copy_of(tensor)
        with contiguous(target) as whole, self._reducing(whole, op) as (wide, plain):
            if (parts := self._meet(f"reduce to {dst}", wide, only_to=dst)) is None:
                self._run(self.gloo.reduce, wide, dst, plain)
            elif dst == self._rank:
                _combine(parts, plain, wide)
        return Task()

    def broadcast(self, tensor: Tensor, src: int, sync_op: bool = True) -> Task:
        with contiguous(tensor) as whole:
            if (parts := self._meet(f"broadcast from {src}", whole, only_from=src)) is None:
                self._run(self.gloo.broadcast, whole, src)
            else:
                fill(whole, parts[src])
        return Task()

    def all_gather_into_tensor(self, out: Tensor, tensor: Tensor, sync_op: bool = True) -> Task:
        if math.prod(out.shape) != math.prod(tensor.shape) * self.size() or out.dtype != tensor.dtype:
            raise ValueError(f"{self.size()} tensors of {_describe(tensor)} do not fill one of {_describe(out)}.")
        with contiguous(out) as whole, contiguous(tensor) as part:
            if (parts := self._meet("all_gather", part)) is None:
                self._run(self.gloo.all_gather_into_tensor, whole, part)
            else:
                fill(whole, parts)
        return Task()

    def all_gather(self, outs: Sequence[Tensor] | Tensor, tensor: Tensor, sync_op: bool = True) -> Task:
        if isinstance(outs, Tensor):  # Paddle's other signature: the part first, then the whole.
            return self.all_gather_into_tensor(tensor, outs)
        whole = paddle.empty([self.size(), math.prod(tensor.shape)], tensor.dtype)
        self.all_gather_into_tensor(whole, tensor)
        for out, values in zip(outs, elements(whole), strict=True):
            if not out._is_initialized() or out.shape != tensor.shape:
                out.get_tensor()._share_data_with(paddle.empty(tensor.shape, tensor.dtype).get_tensor())
            fill(out, values)
        return Task()

    # Stand-ins for `reduce_scatter`, `scatter`, `gather` and `all_to_all`, which gloo lacks or has only in part

    def reduce_scatter(self, out: Tensor, tensors: Sequence[Tensor], op: Any = _SUM, sync_op: bool = True) -> Task:
        return self._reduce_parts(out, [elements(tensor) for tensor in tensors], op)

    def reduce_scatter_tensor(self, out: Tensor, tensor: Tensor, op: Any = _SUM, sync_op: bool = True) -> Task:
        return self._reduce_parts(out, self._split(tensor), op)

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
        flat = elements(tensor).reshape(-1)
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
        values = elements(tensor).reshape(-1)[_part(tensor, parts, part)]
        return self.all_gather_into_tensor(out, _tensor_of(values, tensor.dtype))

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

    def _meet(
        self, name: str, tensor: Tensor, only_from: int | None = None, only_to: int | None = None
    ) -> np.ndarray | None:
        """Wait for every member, and see that all are about to do the same thing.

        A small tensor travels with the greeting, and comes back as one row for each member. That saves going to gloo,
        whose threads spin for milliseconds on each exchange when there are more ranks than cores.
        """
        what, values = f"{name} of {_describe(tensor)}", elements(tensor).reshape(-1)
        greeting, theirs = _GREETING.pack(what.encode()), bytearray(_GREETING.size)
        parts = np.tile(values, (self.size(), 1)) if values.nbytes <= SMALL_BYTES else None
        others = [member for member in range(self.size()) if member != self._rank]
        for member in others:
            carries = parts is not None and only_from in (None, self._rank) and only_to in (None, member)
            self._channel("meet", member).write(greeting + (values.tobytes() if carries else b""))
        for member in others:
            channel = self._channel("meet", member)
            channel.read_into(memoryview(theirs))
            if theirs != greeting:
                other = theirs.rstrip(b"\0").decode()
                raise RunError(
                    f"The ranks are out of step: rank {self._peers.rank} called {what}, and rank "
                    f"{self._members[member]} called {other}. All must make the same exchanges in the same order."
                )
            if parts is not None and only_from in (None, member) and only_to in (None, self._rank):
                channel.read_into(as_bytes(parts[member]))
        return parts

    @span("communication")
    def _run(self, collective: Callable[..., Any], *arguments: Any) -> None:
        try:
            with self._peers.waiting_for(None):
                collective(*arguments, True).wait()
        except Exception as error:
            # Gloo reports a rank's death as an error of its own, with an address in place of the rank.
            if "gloo/transport" in str(error):
                self._peers.raise_if_any_is_gone(self._members)
            raise

    @contextlib.contextmanager
    def _reducing(self, tensor: Tensor, op: Any) -> Iterator[tuple[Tensor, Any]]:
        """Stands in for `ReduceOp.AVG`, and for sums in half precision, which gloo gets wrong without a word."""
        with paddle.no_grad():
            wide = tensor.astype("float32") if tensor.dtype in (paddle.bfloat16, paddle.float16) else tensor
            yield wide, _SUM if op == _AVG else op
            if wide is not tensor or op == _AVG:
                result = (wide / self.size() if op == _AVG else wide).astype(tensor.dtype)
                fill(tensor, elements(result))

    def _reduce_parts(self, out: Tensor, parts: Sequence[np.ndarray], op: Any) -> Task:
        mine = _tensor_of(parts[self._rank], out.dtype)
        for member, values in enumerate(parts):
            self.reduce(mine if member == self._rank else _tensor_of(values, out.dtype), member, op)
        fill(out, elements(mine))
        return Task()

    def _exchange(self, sent: dict[int, np.ndarray], targets: Mapping[int, tuple[Tensor, slice | None]]) -> Task:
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
        return np.split(elements(tensor).reshape(-1), self.size())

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


def _combine(parts: np.ndarray, op: Any, out: Tensor) -> None:
    """In the members' order, so that every rank gets the same bits."""
    dtype = np.dtype(convert_dtype(out.dtype))
    with np.errstate(all="ignore"):
        fill(out, functools.reduce(_FUNCTIONS[op.name], parts.view(dtype)).view(parts.dtype))


def _describe(tensor: Tensor) -> str:
    return f"{math.prod(tensor.shape)} {str(tensor.dtype).removeprefix('paddle.')}"


def _part(tensor: Tensor, parts: int, part: int) -> slice:
    length, rest = divmod(math.prod(tensor.shape), parts)
    if rest:
        raise ValueError(f"A tensor of {_describe(tensor)} does not split into {parts} equal parts.")
    return slice(part * length, (part + 1) * length)


def _tensor_of(values: np.ndarray, dtype: Any) -> Tensor:
    tensor = paddle.empty([values.size], dtype)
    fill(tensor, values)
    return tensor
