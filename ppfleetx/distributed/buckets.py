"""Weights packed end to end, so that one collective sums their gradients or gathers their values.

Fleet's own buffers refuse a CPU, or sum in the weight's type, or shard unevenly; docs/fleet.md has the trials.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from ppfleetx import device
from ppfleetx import paddle_private as private
from ppfleetx.distributed import half_weights, topology
from ppfleetx.distributed.half_weights import converted, share
from ppfleetx.distributed.parameters import SHARDED, Entry, Held, ModelState
from ppfleetx.distributed.slices import TensorSource
from ppfleetx.ops.cpu import memory
from ppfleetx.ops.precision import HALF_TYPES

_ALIGNMENT = 64  # Elements. Vectorised kernels want each weight and each shard on such a border.
_FLOAT32 = np.dtype("float32")
_BUCKETS, _SMALLEST, _LARGEST = 32, 1 << 14, 1 << 26


def size_of(entry: Entry) -> int:
    return math.prod(entry.slicing.local_shape)


def pack(entries: Sequence[Entry], total: int) -> Iterator[list[Entry]]:
    """Runs of weights, small enough beside the model's `total` that the last collective is a small part of all."""
    most, run, size = min(max(total // _BUCKETS, _SMALLEST), _LARGEST), list[Entry](), 0
    for entry in entries:
        if run and size + size_of(entry) > most:
            yield run
            run, size = [], 0
        run.append(entry)
        size += size_of(entry)
    if run:
        yield run


def view(flat: paddle.Tensor, start: int, shape: Sequence[int]) -> paddle.Tensor:
    part = private.flat_slice(flat, start, start + math.prod(shape))
    private.set_dims(part.get_tensor(), list(shape))
    return part


def scratch(size: int, dtype: paddle.dtype) -> paddle.Tensor:
    """For a buffer that each step makes and frees. On CPU, Paddle's own would leave a hole in the heap each time."""
    return memory.empty([size], dtype) if device.is_cpu() else paddle.empty([size], dtype)


def _aligned(size: int, multiple: int = 1) -> int:
    return -(-size // (_ALIGNMENT * multiple)) * _ALIGNMENT * multiple


class Bucket:
    """Weights that every rank updates whole. They share their type, and the axes that split them."""

    def __init__(self, entries: list[Entry], dtype: paddle.dtype) -> None:
        self.entries, self.dtype = entries, dtype
        self.is_half = dtype in HALF_TYPES.values()
        self.offsets: dict[Entry, int] = {}
        self.size = 0
        for entry in entries:
            self.offsets[entry] = self.size
            self.size += _aligned(size_of(entry))
        self.start, self.stop = 0, self.size
        """The elements that this rank updates."""
        self.replicas = topology.current().reducing(entries[0].split)
        """The ranks that update the same elements."""
        self.gradient: paddle.Tensor | None = None
        """This rank's, as far as it is not sent yet."""
        self.sum: paddle.Tensor | None = None
        """All that has arrived, for this rank's elements."""
        self._written: set[Entry] = set()
        self._in_flight: tuple[Any, paddle.Tensor, paddle.Tensor] | None = None

    @property
    def gradient_dtype(self) -> paddle.dtype:
        return paddle.float32 if self.is_half else self.dtype

    def slot(self, entry: Entry) -> tuple[paddle.Tensor, bool]:
        """Where the weight's gradient goes, and whether one is there to add to."""
        if self.gradient is None:
            self.gradient = scratch(self.size, self.gradient_dtype)  # Nothing reads the padding.
        accumulate = entry in self._written
        self._written.add(entry)
        return view(self.gradient, self.offsets[entry], entry.slicing.local_shape), accumulate

    def add(self, entry: Entry, gradient: paddle.Tensor) -> None:
        slot, accumulate = self.slot(entry)
        gradient = converted(gradient, slot.dtype).reshape(slot.shape).contiguous()
        if accumulate:
            slot.add_(gradient)
        else:
            slot.copy_(gradient, False)

    def send(self, blank: bool = False) -> None:
        """Start summing the gradient. `blank` sends zeros, for a collective that only other ranks need."""
        self.receive()
        if blank or self.gradient is None:
            flat = paddle.zeros([self.size], self.gradient_dtype)
        else:
            for entry in self.offsets.keys() - self._written:
                self.slot(entry)[0].zero_()
            flat, self.gradient, self._written = self.gradient, None, set()
        self._in_flight = (*self._reduce(flat), flat)

    def receive(self) -> None:
        """On an accelerator, only the stream waits."""
        if self._in_flight is not None:
            (task, result, _), self._in_flight = self._in_flight, None
            if task is not None:
                task.wait()
            if self.stop > self.start:
                self.sum = result if self.sum is None else self.sum.add_(result)

    def clear(self) -> None:
        self.receive()
        self.gradient, self.sum, self._written = None, None, set()

    def span(self, entry: Entry) -> tuple[int, int]:
        """Those of the weight's elements that this rank updates."""
        offset, size = self.offsets[entry], size_of(entry)
        return min(max(self.start - offset, 0), size), min(max(self.stop - offset, 0), size)

    def part(self, shard: paddle.Tensor, entry: Entry) -> paddle.Tensor:
        """Those elements within a tensor that runs from `start` to `stop`. A whole weight keeps its shape."""
        first, last = self.span(entry)
        shape = entry.slicing.local_shape if last - first == size_of(entry) else (last - first,)
        return view(shard, self.offsets[entry] + first - self.start, shape)

    def _reduce(self, flat: paddle.Tensor) -> tuple[Any, paddle.Tensor]:
        if self.replicas.size == 1:
            return None, flat
        return dist.stream.all_reduce(flat, group=self.replicas.group, sync_op=False), flat


class ShardedBucket(Bucket):
    """Each rank of the sharding group updates an equal share. With an `owner`, that rank updates it all."""

    def __init__(self, entries: list[Entry], dtype: paddle.dtype, owner: int | None = None) -> None:
        super().__init__(entries, dtype)
        job = topology.current()
        self._shards, self._owner = job.shards(entries[0].split), owner
        self.replicas = job.reducing(entries[0].split | SHARDED)
        if owner is None:
            self.size = _aligned(self.size, self._shards.size)
            each = self.size // self._shards.size
            self.start, self.stop = each * self._shards.rank, each * (self._shards.rank + 1)
        elif owner != self._shards.rank:
            self.stop = 0
        self.master: Any = None
        """This rank's share of the values."""
        self.parts: dict[Entry, Held] = {}

    def load(self, source: TensorSource) -> None:
        raise NotImplementedError

    def wait(self) -> None:
        """For a gather that is under way."""

    def adopt_writes(self) -> None:
        raise NotImplementedError

    def point_weights_at(self, whole: paddle.Tensor) -> None:
        for entry, offset in self.offsets.items():
            share(entry.tensor, view(whole, offset, entry.slicing.local_shape))

    def adopt_updates(self) -> None:
        """An optimizer may give a parameter new memory, where Paddle's own write in place."""
        for entry, part in self.parts.items():
            offset = self.offsets[entry] + self.span(entry)[0] - self.start
            if part.tensor.data_ptr() != self.master.data_ptr() + offset * self.master.element_size():
                kept = self.part(self.master, entry)
                kept.copy_(part.tensor.detach().contiguous(), False)
                share(part.tensor, kept)

    def _share_of(self, whole: paddle.Tensor) -> paddle.Tensor:
        return view(whole, self.start, [self.stop - self.start])

    def _cut(self, state: ModelState) -> None:
        """A parameter over `master` for each weight's part."""
        for entry in self.entries:
            first, last = self.span(entry)
            if first == last:
                continue
            values, weight = self.part(self.master, entry), entry.tensor
            part = private.Parameter(values.shape, values.dtype)
            share(part, values)
            # Optimizers know a parameter by these.
            for attribute in ("name", "stop_gradient", "optimize_attr", "regularizer", "need_clip"):
                setattr(part, attribute, getattr(weight, attribute))
            slicing = entry.slicing if last - first == size_of(entry) else entry.slicing.flattened(first, last)
            self.parts[entry] = state.held(entry, part, slicing, sharded=True)

    def _reduce(self, flat: paddle.Tensor) -> tuple[Any, paddle.Tensor]:
        group = self._shards.group
        if self._owner is not None:
            return dist.stream.reduce(flat, group.ranks[self._owner], group=group, sync_op=False), flat
        # The first result outlives `flat`. Later ones are added to it.
        result = scratch(self.stop - self.start, flat.dtype) if self.sum is None else self._share_of(flat)
        return dist.stream.reduce_scatter(result, flat, group=group, sync_op=False), result


class ResidentBucket(ShardedBucket):
    """Stages 1 and 2: the weights are views of `whole`. In float32, so is the master."""

    def __init__(self, state: ModelState, entries: list[Entry], dtype: paddle.dtype, owner: int | None) -> None:
        super().__init__(entries, dtype, owner)
        self.whole = paddle.zeros([self.size], dtype)
        self._gathering: Any = None
        if self.stop > self.start:
            self.master = paddle.zeros([self.stop - self.start]) if self.is_half else self._share_of(self.whole)
        for entry in entries:
            state.materialise(entry)
            self._write(entry, entry.tensor.detach())
        self.point_weights_at(self.whole)
        self._cut(state)
        self._marks = {entry: self._mark(entry) for entry in entries}
        if self.is_half:
            for entry in entries:
                half_weights.accept_float32(entry.tensor, lambda _, values, entry=entry: self._set(entry, values))  # type: ignore[misc]
        elif owner is not None:  # Such an optimizer may know its parameters by identity.
            self.parts = {entry: state.held(entry, sharded=True) for entry in self.parts}

    def load(self, source: TensorSource) -> None:
        self.adopt_writes()
        for entry in self.entries:
            self._write(entry, device.to_tensor(entry.slicing.read(source, entry.name, _FLOAT32)))

    def gather(self) -> None:
        """Start giving every rank the updated weights."""
        self.adopt_writes()
        if self.is_half and self.master is not None:
            self._share_of(self.whole).copy_(converted(self.master, self.dtype), False)
        self._gathering = self._fill(self.whole)

    def widen(self) -> None:
        """Until `adopt_writes`, the weights have their masters' values."""
        whole = paddle.zeros([self.size])
        if self.master is not None:
            self._share_of(whole).copy_(self.master, False)
        self._fill(whole).wait()
        self.point_weights_at(whole)

    def wait(self) -> None:
        if self._gathering is not None:
            task, self._gathering = self._gathering, None
            task.wait()

    def adopt_writes(self) -> None:
        """Other code may have given a weight new memory, or changed a rounded one in place."""
        for entry, (address, version) in self._marks.items():
            weight = entry.tensor
            if weight.data_ptr() == address and (not self.is_half or weight.inplace_version == version):
                continue
            self.wait()
            values = converted(weight, paddle.float32).clone()
            if self.is_half and weight.dtype == self.dtype and entry in self.parts:
                # What has not changed keeps its master's bits.
                master, new = self.part(self.master, entry), self._part_of(values, entry)
                rounded = converted(converted(master, self.dtype), paddle.float32)
                new.copy_(paddle.where(rounded == new, master, new), False)
            self._write(entry, values)
            share(weight, view(self.whole, self.offsets[entry], entry.slicing.local_shape))
            self._marks[entry] = self._mark(entry)

    def _fill(self, whole: paddle.Tensor) -> Any:
        group = self._shards.group
        if self._owner is None:
            return dist.stream.all_gather(whole, self._share_of(whole), group=group, sync_op=False)
        return dist.stream.broadcast(whole, group.ranks[self._owner], group=group, sync_op=False)

    def _set(self, entry: Entry, values: paddle.Tensor) -> None:
        self._write(entry, values)
        if entry.tensor.dtype == paddle.float32:  # It is widened.
            entry.tensor.detach().copy_(values, False)

    def _write(self, entry: Entry, values: paddle.Tensor) -> None:
        self.wait()
        values = values.contiguous()
        view(self.whole, self.offsets[entry], values.shape).copy_(converted(values, self.dtype), False)
        first, last = self.span(entry)
        if self.is_half and first < last:
            self.part(self.master, entry).copy_(self._part_of(values, entry), False)

    def _part_of(self, values: paddle.Tensor, entry: Entry) -> paddle.Tensor:
        return view(values.flatten(), self.span(entry)[0], self.part(self.master, entry).shape)

    @staticmethod
    def _mark(entry: Entry) -> tuple[int, int]:
        return entry.tensor.data_ptr(), entry.tensor.inplace_version
