"""Running a model for the `Learner`: in one process, under data and tensor parallelism, and at sharding stage 1."""

from __future__ import annotations

import contextlib
import functools
import sys
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.optimizer import Optimizer

from ppfleetx import device, ops
from ppfleetx import paddle_private as private
from ppfleetx.config import Config
from ppfleetx.distributed import half_weights, topology
from ppfleetx.distributed.buckets import Bucket, ResidentBucket, ShardedBucket, pack, size_of
from ppfleetx.distributed.data_parallel import Reducer, gradient_of
from ppfleetx.distributed.parameters import Entry, ModelState
from ppfleetx.distributed.parameters import Held as Held
from ppfleetx.distributed.plan import find_layers, is_within
from ppfleetx.distributed.slices import TensorSource
from ppfleetx.distributed.topology import Axis

MakeOptimizer = Callable[[list[paddle.Tensor]], Optimizer]
_LONG_VECTOR = 1 << 16
_ELEMENTWISE = ("SGD", "Momentum", "Adam", "AdamW", "Adamax", "Adagrad", "Adadelta", "RMSProp", "NAdam", "RAdam")


class MicroBatchRunner(Protocol):
    """The micro-batches of one update or evaluation step, and how to run them. Each method seeds its own streams."""

    count: int
    training: bool
    is_last: bool
    """Whether the optimizer's step follows, with no user's code before it that could look for a weight's `grad`."""
    pauses: bool
    """Whether a collective of its own may follow the first forward pass."""

    def run_whole(self, index: int, after_forward: Callable[[], None] = ...) -> paddle.Tensor | None:
        """Run a micro-batch through the whole model. In training, return the scaled loss to differentiate.

        `after_forward` is called before any collective that the scaling needs.
        """

    def backward(self, loss: paddle.Tensor) -> None: ...

    def as_loaded(self, index: int) -> Any:
        """A micro-batch as it came from the loader."""

    def run_unit(self, index: int, name: str, unit: nn.Layer, hidden: Any) -> Any:
        """Run a micro-batch through one pipeline unit. `hidden` is None for the first unit."""

    def finish(self, index: int, output: Any) -> paddle.Tensor | None:
        """On the last stage, take the last unit's output. In training, return the scaled loss to differentiate."""


class Report(NamedTuple):
    """What a rank tells the others after `reduce_gradients`, in the message that they exchange anyway."""

    group: int
    path: int
    """A checksum of what it ran. Within a `group`, a static graph gives all ranks the same."""
    late: bool
    """If any rank says so, all call `reduce_gradients` again."""


class Executor:
    """One model, and its optimizer if it has one. Gradients are summed once an update."""

    optimizer: Any = None
    """The plain Paddle optimizer inside any wrappers."""

    def __init__(
        self, module: nn.Layer, state: ModelState, make_optimizer: MakeOptimizer | None, config: Config
    ) -> None:
        self._state, self._job, self._settings = state, topology.current(), config.Distributed.sharding
        self._static = bool(getattr(module, "static_graph", False))
        self._dtype = half_weights.dtype_for(module, config)
        matrices = half_weights.matrices(module) if self._dtype != paddle.float32 else set()
        self._half = {entry for entry in state.entries.values() if id(entry.tensor) in matrices}
        self._trainable = [entry for entry in state.entries.values() if entry.trainable]
        self._updated: list[Entry] = []
        self._tied: dict[Entry, Axis] = {}
        if make_optimizer is not None:
            # A weight that several pipeline stages hold is updated on the first.
            self.optimizer = make_optimizer([e.tensor for e in self._trainable if e.stages[0] == self._job.pp.rank])
            self._updated = [state.entry_of(parameter) for parameter in private.parameter_list.of(self.optimizer)]
            self._tied = {entry: stages for entry, stages in self._tied_weights().items() if entry.trainable}
        learning = {*self._updated, *self._tied}
        self._learning = [entry for entry in state.entries.values() if entry in learning]
        for entry in self._learning:
            entry.tensor.has_optimizer = True

        plan = module.parallel_plan() if self._job.sharding.size > 1 and hasattr(module, "parallel_plan") else None
        self._left_whole = (
            list(find_layers(module.model, plan.unsharded, "unsharded")) if plan and plan.unsharded else []
        )
        self._sharded = self._shard(module)
        self._shares: dict[Entry, Held | None] = {
            entry: bucket.parts.get(entry) for bucket in self._sharded for entry in bucket.entries
        }
        unsharded = [entry for entry in state.entries.values() if entry not in self._shares]
        self._cast = [entry for entry in unsharded if entry in self._half and hasattr(entry.tensor, "has_optimizer")]
        """Float32 outside `running`, so that scripts may read and write them."""
        self._masters: dict[Entry, paddle.Tensor] | None = None
        for entry in unsharded:
            state.materialise(entry)
            if entry in self._half and not hasattr(entry.tensor, "has_optimizer"):
                half_weights.narrow(entry.tensor, self._dtype)
        for layer in (module, getattr(module, "model", None)) if self._half else ():
            if isinstance(layer, nn.Layer):
                layer.register_state_dict_hook(half_weights.widen_state_dict)

        reduced = [entry for entry in self._learning if entry not in self._shares and self._needs_bucket(entry)]
        buckets: list[Bucket] = [bucket for bucket in self._sharded if bucket.entries[0] in learning]
        buckets += [Bucket(run, self._dtype_of(run[0])) for run in self._runs(reduced)]
        order = {entry: index for index, entry in enumerate(self._learning)}
        buckets.sort(key=lambda bucket: order[bucket.entries[0]])
        self._reducer = Reducer(buckets, self._tied, self._static)
        self._early = [b for b in buckets if _is_large(b.entries[0]) and b.entries[0] not in self._tied]
        """The buckets that may leave during the backward pass. Biases and norms lie all over the model."""
        if self.optimizer is not None:
            private.set_parameters(self.optimizer, [held.tensor for held in self.optimized()])

    def run(self, runner: MicroBatchRunner) -> None:
        """Run every micro-batch forward and, in training, backward, adding to the gradients."""
        overlaps = runner.is_last and (self._static or self._settings.reduce_overlap)
        early = self._early if overlaps else []
        with self.running(), self._reducer.collecting(early), self._reducer.sending(early, runner.count):
            self._run_passes(runner)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """All ranks enter this around calls of the model outside `run`."""
        if self._masters is not None:
            yield
            return
        for bucket in self._resident:
            bucket.adopt_writes()
        self._masters = {}
        try:
            for entry in self._cast:
                self._masters[entry] = master = paddle.empty([0])
                half_weights.share(master, entry.tensor)
                half_weights.share(entry.tensor, half_weights.converted(master, self._dtype))
            yield
        finally:
            for entry, master in self._masters.items():
                half_weights.share(entry.tensor, master)
            self._masters = None

    def reduce_gradients(self) -> list[tuple[Held, paddle.Tensor]]:
        """Finish the gradients, and return those that this rank's optimizer will apply.

        Each is the sum over micro-batches and ranks, which the caller scales in place. A weight that no rank used is
        left out.
        """
        totals, gradients = self._reducer.finish(), []
        for entry, part in self._parts(self._updated).items():
            if (bucket := self._reducer.bucket_of.get(entry)) is None:
                gradient = gradient_of(entry)
            elif entry in self._reducer.used:
                private.copy_gradient_from(part.tensor, gradient := bucket.part(totals[bucket], entry))
            else:
                gradient = None
            if gradient is not None:
                gradients.append((part, gradient))
        return gradients

    def report(self) -> Report:
        group = self._job.loss.group.ranks[0] if self._job.loss.size > 1 else self._job.world.rank
        return Report(group, zlib.crc32(repr(self._path()).encode()), self._reducer.has_late_gradients)

    def step(self) -> None:
        """Apply the reduced gradients without reducing or clipping again, and share the new weights."""
        self.update_weights()
        self.share_weights()

    def update_weights(self) -> None:
        self.settle()
        if private.parameter_list.of(self.optimizer):
            self.optimizer.step()
        for sharded in self._sharded:
            sharded.adopt_updates()

    def share_weights(self) -> None:
        """Give all that hold a weight the values in `optimized`."""
        for entry, stages in self._tied.items():
            holder = self._reducer.bucket_of[entry]
            if (values := holder.master if isinstance(holder, ShardedBucket) else entry.tensor) is not None:
                with paddle.no_grad():
                    dist.broadcast(values, src=stages.group.ranks[0], group=stages.group)
        for bucket in self._resident:
            bucket.gather()
        for bucket in self._resident:
            if not (self._overlaps_gathers and all(map(_is_only_in_layers, bucket.entries))):
                bucket.wait()

    def clear_gradients(self) -> None:
        """Forget the gradients, after `step` or in place of it, also when they are not finite."""
        self._reducer.clear()
        for entry in self._trainable:
            entry.tensor.clear_gradient(False)  # Paddle ignores this as a keyword, and keeps zeros.
            if (part := self._shares.get(entry)) is not None:
                part.tensor.clear_gradient(False)

    def weights(self) -> list[Held]:
        """This rank's parameters and persistent buffers, or slices of them. One that is trained comes as its master."""
        self.settle()
        return list(self._parts(self._state.entries.values()).values())

    def settle(self) -> None:
        """Wait for gathers, and take into the masters what other code has written to the weights."""
        for bucket in self._sharded:
            bucket.wait()
            bucket.adopt_writes()

    @contextlib.contextmanager
    def unsharded(self, weights: Iterable[paddle.Tensor]) -> Iterator[None]:
        """All ranks enter this. Meanwhile the weights have unrounded values, to read and to write."""
        self.settle()
        wanted = {id(weight): weight for weight in weights}
        for bucket in self._resident:
            if bucket.is_half and any(id(entry.tensor) in wanted for entry in bucket.entries):
                bucket.widen()
        try:
            with half_weights.in_float32(wanted.values()):
                yield
        finally:
            self.settle()

    @contextlib.contextmanager
    def visited(self) -> Iterator[None]:
        """Around another executor's `run`, whose loss may call this model. It makes no collective."""
        yield

    def optimized(self) -> list[Held]:
        """The tensors that this rank's optimizer updates. It keys its state by their `tensor.name`."""
        return list(self._parts(self._updated).values())

    def updated_weights(self) -> dict[Entry, bool]:
        """All that this stage updates, of which this rank may hold nothing, and whether each is sharded."""
        return {entry: entry in self._shares for entry in self._updated}

    def load(self, source: TensorSource) -> None:
        """Each rank reads all that it holds, and needs no other."""
        for bucket in self._sharded:
            bucket.load(source)
        for held in self._parts(e for e in self._state.entries.values() if e not in self._shares).values():
            if half_weights.is_narrowed(held.tensor):
                held.tensor.set_value(held.slicing.read(source, held.name, np.dtype("float32")))
            else:
                dtype = np.dtype(private.dtype_name(held.tensor.dtype))
                device.assign(held.tensor, held.slicing.read(source, held.name, dtype))

    def _run_passes(self, runner: MicroBatchRunner) -> None:
        for index in range(runner.count):
            if (loss := runner.run_whole(index)) is not None:
                with ops.direct_gradients():
                    runner.backward(loss)

    def _tied_weights(self) -> dict[Entry, Axis]:
        """Each weight that several pipeline stages hold, with those stages."""
        return {}

    def _path(self) -> Any:
        return [entry in self._reducer.used for entry in self._learning] if self._static else None

    def _shard(self, module: nn.Layer) -> list[ShardedBucket]:
        runs = self._runs(filter(self._is_worth_sharding, self._learning))
        loads, buckets = np.zeros(self._job.sharding.size), []
        for run in runs:
            owner = None
            if not all(map(_is_elementwise, members(self.optimizer))):
                owner = 0 if run[0] in self._tied else int(loads[: self._job.shards(run[0].split).size].argmin())
                loads[owner] += sum(map(size_of, run))
            buckets.append(ResidentBucket(self._state, run, self._dtype_of(run[0]), owner))
        if buckets and self._overlaps_gathers:
            waits = {id(entry.tensor): bucket.wait for bucket in buckets for entry in bucket.entries}
            watch_weights(module, waits)
        return list(buckets)

    @functools.cached_property
    def _resident(self) -> list[ResidentBucket]:
        return [bucket for bucket in self._sharded if isinstance(bucket, ResidentBucket)]

    @property
    def _overlaps_gathers(self) -> bool:
        return self._static or self._settings.broadcast_overlap

    def _is_worth_sharding(self, entry: Entry) -> bool:
        is_sharded = self._job.shards(entry.split).size > 1
        is_sharded = is_sharded and not any(is_within(entry.name, layer) for layer in self._left_whole)
        return is_sharded and _is_large(entry) and entry.tensor.dtype == paddle.float32

    def _needs_bucket(self, entry: Entry) -> bool:
        is_shared = self._job.reducing(entry.split).size > 1 or entry.partial or entry in self._tied
        return bool(is_shared or entry in self._half) and size_of(entry) > 0

    def _dtype_of(self, entry: Entry) -> paddle.dtype:
        return self._dtype if entry in self._half else entry.tensor.dtype

    def _kinds(self, entries: Iterable[Entry]) -> list[list[Entry]]:
        """Lists of weights that may share a bucket."""
        kinds: dict[Any, list[Entry]] = {}
        for entry in entries:
            tie = entry.name if entry in self._tied else None
            kinds.setdefault((self._dtype_of(entry), entry.split, entry.partial, _is_large(entry), tie), []).append(
                entry
            )
        return list(kinds.values())

    def _runs(self, entries: Iterable[Entry]) -> list[list[Entry]]:
        total = sum(map(size_of, self._learning))
        return [run for kind in self._kinds(entries) for run in (pack(kind, total) if _is_large(kind[0]) else [kind])]

    def _parts(self, entries: Iterable[Entry]) -> dict[Entry, Held]:
        """What this rank updates of these weights."""
        masters = self._masters or {}
        parts = {
            entry: self._shares[entry] if entry in self._shares else self._state.held(entry, masters.get(entry))
            for entry in entries
        }
        return {entry: part for entry, part in parts.items() if part is not None}


def members(optimizer: Any) -> list[Any]:
    """Several optimizers come as one that has them `by_name`."""
    return [] if optimizer is None else list(getattr(optimizer, "by_name", {"": optimizer}).values())


def needs_whole_weights(optimizer: Any) -> str | None:
    """The name of one whose update of an element depends on the rest of its weight, for instance through a norm."""
    for kind in map(type, members(optimizer)):
        names = {base.__name__ for base in kind.__mro__}
        if names & {"Lamb", "LarsMomentumOptimizer", "Muon", "LBFGS"} and not getattr(kind, "takes_slices", False):
            return kind.__name__
    return None


def _is_elementwise(optimizer: Any) -> bool:
    """Whether it is known to update a slice as it would the same elements of the whole weight."""
    kind = type(optimizer)
    is_known = kind.__name__ in _ELEMENTWISE and kind.__module__.startswith(("paddle.optimizer.", "ppfleetx."))
    is_known = is_known or getattr(kind, "takes_slices", False)
    sees_weights = getattr(optimizer, "clips_each_weight", False) or private.lr_ratio.of(optimizer, None) is not None
    return is_known and not sees_weights and not any(private.accumulators.of(optimizer).values())


def _is_large(entry: Entry) -> bool:
    """Sharding each bias and norm would cost more than their memory is worth."""
    return size_of(entry) >= (1 if len(entry.slicing.local_shape) > 1 else _LONG_VECTOR)


def _is_only_in_layers(entry: Entry) -> bool:
    """A script that keeps a reference of its own, say for an average, would read the weight before it has arrived."""
    # The call's argument, each layer's table and its watched copy, and the entry's own.
    return sys.getrefcount(entry.tensor) <= 1 + 2 * len(entry.places) + (entry.original is entry.tensor)


def watch_weights(module: nn.Layer, on_read: Mapping[int, Callable[[], None]]) -> None:
    """Call the function for a weight's identity whenever the weight is looked up in a layer."""
    for layer in module.sublayers(include_self=True):
        table = private.own_parameters.of(layer)
        if any(id(weight) in on_read for weight in table.values()):
            vars(layer)[private.own_parameters.name] = _WatchedWeights(table, on_read)


class _WatchedWeights(OrderedDict):  # type: ignore[type-arg, unused-ignore]
    def __init__(self, table: Any = (), on_read: Mapping[int, Callable[[], None]] | None = None) -> None:
        super().__init__(table)
        self._on_read = on_read or {}

    def __getitem__(self, key: str) -> Any:
        weight = super().__getitem__(key)
        if (notify := self._on_read.get(id(weight))) is not None:
            notify()
        return weight

    def __reduce__(self) -> Any:
        return OrderedDict, (self.items(),)  # A copy of the layer has weights of its own.

    def items(self) -> Any:
        return [(key, self[key]) for key in self]

    def values(self) -> Any:
        return [self[key] for key in self]
