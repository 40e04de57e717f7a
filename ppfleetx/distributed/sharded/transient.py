"""Stage 3's buckets, whose weights have memory only while they are in use."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from ppfleetx import device
from ppfleetx import paddle_private as private
from ppfleetx.distributed import half_weights
from ppfleetx.distributed.buckets import ShardedBucket, scratch, view
from ppfleetx.distributed.half_weights import converted
from ppfleetx.distributed.parameters import Entry, ModelState
from ppfleetx.distributed.sharded.empty_weight import guarded_class
from ppfleetx.distributed.slices import TensorSource


class TransientBucket(ShardedBucket):
    """Stage 3: the weights have memory only between a gather and `release`. Frozen ones have no float32 master."""

    def __init__(self, state: ModelState, entries: list[Entry], dtype: paddle.dtype, frozen: bool) -> None:
        super().__init__(entries, dtype)
        self.frozen, self._is_whole = frozen, False
        self.master = paddle.zeros([self.stop - self.start], dtype if frozen else paddle.float32)
        self._cut(state)
        for entry in entries:
            if entry in self.parts:
                self._write(entry, state.values(entry, self.parts[entry].slicing))
            private.clear_data(entry.tensor)
            private.clear_data(entry.original)
            entry.filled = entry.tensor.is_transient = True
            entry.tensor.structural_name = entry.name
        self._kinds = {entry: type(entry.tensor) for entry in entries}
        self._drop_values()

    def load(self, source: TensorSource) -> None:
        self.adopt_writes()
        for entry, part in self.parts.items():
            self._write(entry, part.slicing.read(source, entry.name, np.dtype("float32")))

    def gather(self, unrounded: bool = False) -> tuple[Any, paddle.Tensor]:
        """The task, and the tensor that it fills."""
        self.adopt_writes()
        whole, mine = scratch(self.size, paddle.float32 if unrounded else self.dtype), self.master
        if mine.dtype != whole.dtype:
            mine = self._share_of(whole)
            mine.copy_(converted(self.master, whole.dtype), False)
            for entry, part in self.parts.items() if unrounded else ():
                if (exact := part.tensor.unrounded) is not None:
                    self.part(mine, entry).copy_(device.to_tensor(exact), False)
        return dist.stream.all_gather(whole, mine, group=self._shards.group, sync_op=False), whole

    def without_others(self) -> paddle.Tensor:
        """In place of a gather: zeros, but for this rank's share, which `release` may take back."""
        whole = paddle.zeros([self.size], self.dtype)
        self._share_of(whole).copy_(converted(self.master, self.dtype), False)
        return whole

    def point_weights_at(self, whole: paddle.Tensor) -> None:
        super().point_weights_at(whole)
        self._is_whole = True
        for entry, kind in self._kinds.items():
            entry.tensor.__class__ = kind

    def release(self, written: bool = False) -> None:
        """A layer may update a weight that is not trained, as a running mean is."""
        for entry in self.parts:
            if written or not (self.is_half or entry.trainable):
                self._keep(entry)
        self._drop_values()

    def adopt_writes(self) -> None:
        """`paddle.assign` gives a weight memory again."""
        for entry in self.entries if not self._is_whole else ():
            if private.has_memory(entry.tensor):
                if entry in self.parts:
                    self._keep(entry)
                private.clear_data(entry.tensor)

    def _keep(self, entry: Entry) -> None:
        kept = self.part(self.master, entry)
        values = converted(entry.tensor, paddle.float32).contiguous().flatten()
        self._store(entry, view(values, self.span(entry)[0], kept.shape))

    def _drop_values(self) -> None:
        self._is_whole = False
        for entry, kind in self._kinds.items():
            private.clear_data(entry.tensor)
            if kind is private.Parameter:
                entry.tensor.__class__ = guarded_class()

    def _write(self, entry: Entry, values: np.ndarray) -> None:
        self._store(entry, device.to_tensor(values))

    def _store(self, entry: Entry, exact: paddle.Tensor) -> None:
        kept = self.part(self.master, entry)
        kept.copy_(converted(exact, kept.dtype), False)
        if self.frozen and self.is_half:
            self.parts[entry].tensor.unrounded = half_weights.unrounded(exact, kept)
