"""Stage 3's collectives: making a weight whole for a while, and giving each rank its slice of a gradient."""

from __future__ import annotations

import itertools
import weakref
import zlib
from typing import Any

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_stage3 as fleet

from ppfleetx import device
from ppfleetx import paddle_private as private
from ppfleetx.distributed import topology
from ppfleetx.distributed.parameters import Entry, Held, ModelState
from ppfleetx.distributed.sharded.base import device_kind
from ppfleetx.errors import ConfigError

_NOTHING = 0
# Weights are numbered across models, since one rank may be in a teacher while another is still in its student.
_next_number = itertools.count(1)
_owners: weakref.WeakValueDictionary[int, ShardedWeights] = weakref.WeakValueDictionary()


class _Partition(fleet.GroupShardedStage3):
    """Fleet's stage 3 without its hooks, and without ever holding a whole weight in order to cut it."""

    def __init__(self, weights: list[paddle.Tensor], group: Any) -> None:
        # Fleet rewires the optimizer that it is given. The real one updates the slices as they are.
        spare = paddle.optimizer.SGD(parameters=weights)
        super().__init__(
            nn.ParameterList(weights), spare, group, device=device_kind(), segment_size=0, pretrain_sync_models=False
        )
        self._task_flow = _task_flow()

    def _param2align(self, param: paddle.Tensor) -> int:
        return 0

    def _param_storage(self, param: paddle.Tensor, buffer_size: int) -> None:
        param.status = "part"

    def _register_forward_hooks(self, layer: nn.Layer) -> None: ...

    def _register_backward_hooks(self) -> None: ...


class ShardedWeights:
    """Before each collective the ranks compare what they need, and one that does not need it takes part all the same.

    So their batches may take different paths through the model. With `prefetch` they do not compare. Each gather then
    starts the one that followed it last time, and different paths are an error.
    """

    def __init__(self, state: ModelState, entries: list[Entry], prefetch: bool) -> None:
        self._axis = topology.current().sharding
        self._numbers = {entry: next(_next_number) for entry in entries}
        self._entries = {number: entry for entry, number in self._numbers.items()}
        _owners.update(dict.fromkeys(self._entries, self))
        self._fleet: Any = _Partition([entry.tensor for entry in entries], self._axis.group) if entries else None
        self._gathers = _task_flow()
        self._prefetch = prefetch
        self._collectives: list[int] = []
        self._last_collectives: list[int] = []
        self.slices = {entry: self._cut(state, entry) for entry in entries}

    def acquire(self, entry: Entry) -> None:
        """Make the weight whole, until as many calls of `release`."""
        weight, sizes = entry.tensor, private.padded_sizes.of(self._fleet)
        gathering = weight.status == "part"
        if gathering:
            self._take_turn(self._numbers[entry])
        private.wait_layer([weight], self._gathers, self._axis.group, sizes, use_calc_stream=True)
        if gathering and self._prefetch and (following := self._next_gather()) is not None:
            private.allgather_buffer([following.tensor], self._axis.group, sizes, False, self._gathers)

    def release(self, entry: Entry) -> None:
        weight, kept = entry.tensor, self.slices[entry].tensor
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            if weight.use_count == 1 and not entry.trainable:  # Its layer may update it, as a running mean is.
                start, stop = self._range(entry)
                if (values := min(stop, weight.size) - start) > 0:
                    private.flat_slice(kept, 0, values).copy_(weight.flatten()[start : start + values], False)
        # Fleet's `_release_param` would copy the slice out of the whole, where ours has been kept all along.
        weight.use_count -= 1
        if weight.use_count == 0:
            private.clear_data(weight)
            del self._gathers.full_param[weight.name]
            weight.status, weight.fw_storage = "part", _alias(kept)

    def scatter_gradient(self, entry: Entry) -> None:
        """Add this rank's slice of the gradient's mean to the weight's `bw_storage`, and drop the whole."""
        self._take_turn(-self._numbers[entry])
        self._reduce(entry)

    def wait_for_others(self) -> None:
        """Take part in the other ranks' collectives until they, too, need no more."""
        if not self._prefetch:
            self._take_turn(_NOTHING)
        elif len(set(self._compare(zlib.crc32(repr(self._collectives).encode())))) > 1:
            raise ConfigError(
                "The ranks used different weights, or used them in another order. At stage 3, "
                "Distributed.sharding.broadcast_overlap needs every rank to take the same path. Turn it off."
            )

    def reset(self) -> None:
        """Drop every whole weight, on this rank alone."""
        for entry in self._numbers:
            if entry.tensor.status == "all":
                entry.tensor.use_count = 1
                self.release(entry)
        for _, task in self._gathers.full_param.values():
            task.wait()
        self._gathers.full_param.clear()  # What was fetched in vain would be stale after the update.
        self._last_collectives, self._collectives = self._collectives or self._last_collectives, []

    def _cut(self, state: ModelState, entry: Entry) -> Held:
        weight, slicing = entry.tensor, entry.slicing.flattened(*self._range(entry))
        kept = private.Parameter(list(slicing.local_shape), weight.dtype)
        private.set_values(kept, state.values(entry, slicing))
        # Optimizers know a parameter by these.
        for attribute in ("name", "stop_gradient", "optimize_attr", "regularizer", "need_clip"):
            setattr(kept, attribute, getattr(weight, attribute))
        private.clear_data(weight)
        private.clear_data(entry.original)
        entry.filled, weight.fw_storage = True, _alias(kept)
        return state.held(entry, kept, slicing, sharded=True)

    def _range(self, entry: Entry) -> tuple[int, int]:
        start, stop = private.shard_ranges.of(self._fleet)[entry.tensor.name][self._axis.rank]
        return start, stop

    def _reduce(self, entry: Entry) -> None:
        weight, gradient = entry.tensor, private.grad(entry.tensor)
        size = private.padded_sizes.of(self._fleet)[weight.name]
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            flat = paddle.zeros([size], weight.dtype) if gradient is None else gradient.flatten().contiguous()
            if flat.size < size:
                flat = paddle.concat([flat, paddle.zeros([size - flat.size], flat.dtype)])
            private.task_flow.of(self._fleet).full_grad[weight.name] = flat
            private.get_allreduce_fn(self._fleet, weight)()

    def _take_turn(self, need: int) -> None:
        """Return when all ranks are ready for `need`: a weight's number to gather it, or its negative to reduce."""
        if self._prefetch:
            self._collectives.append(need)
            return
        while (chosen := max(self._compare(need), key=lambda other: (other != _NOTHING, other))) != need:
            _owners[abs(chosen)]._take_part(chosen)

    def _take_part(self, need: int) -> None:
        entry = self._entries[abs(need)]
        if need < 0:
            self._reduce(entry)
        else:
            size = private.padded_sizes.of(self._fleet)[entry.tensor.name]
            private.all_gather_shards(self.slices[entry].tensor, size, self._axis.group)[1].wait()

    def _compare(self, number: int) -> list[int]:
        numbers = paddle.empty([self._axis.size], "int64")
        dist.stream.all_gather(numbers, device.to_tensor([number], "int64"), self._axis.group)
        return list(numbers.tolist())

    def _next_gather(self) -> Entry | None:
        following = next((number for number in self._last_collectives[len(self._collectives) :] if number > 0), None)
        if following is None:
            return None
        entry = self._entries[following]
        return entry if entry.tensor.status == "part" and entry.tensor.name not in self._gathers.full_param else None


def _task_flow() -> Any:
    """By default all of fleet's share their tables, so two models would see each other's weights."""
    return fleet.TaskFlow({}, {}, {})


def _alias(tensor: paddle.Tensor) -> paddle.Tensor:
    """Another tensor over the same memory, for fleet to clear."""
    return private.flat_slice(tensor, 0, tensor.size)
