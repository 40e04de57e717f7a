"""When gradients leave their weights for buckets, and when the buckets are summed over the ranks."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping

import paddle
import paddle.distributed as dist

from ppfleetx import device
from ppfleetx import paddle_private as private
from ppfleetx.distributed import topology
from ppfleetx.distributed.buckets import Bucket, ShardedBucket, view
from ppfleetx.distributed.parameters import Entry
from ppfleetx.distributed.topology import Axis
from ppfleetx.errors import ModuleError
from ppfleetx.ops.precision import gradient_slots

_MOST_BUCKETS_IN_FLIGHT = 3  # Or one large embedding would let many small buckets keep their memory.


def gradient_of(entry: Entry) -> paddle.Tensor | None:
    gradient = private.grad(entry.tensor)
    if gradient is not None and gradient.is_selected_rows():
        raise ModuleError(f"{entry.name} has a sparse gradient. Use nn.Embedding, or pass sparse=False.")
    return gradient


def on_gradient(entry: Entry, method: Callable[[Entry], None]) -> None:
    """Call a bound method after each backward pass through the weight, for as long as its object lives."""
    # Paddle holds a hook where the garbage collector cannot see it.
    method_alive, entry_alive = weakref.WeakMethod(method), weakref.ref(entry)

    def hook() -> None:
        if (method := method_alive()) is not None and (entry := entry_alive()) is not None:
            method(entry)

    private.register_backward_hook(entry.tensor, hook)


class Reducer:
    """Every rank sends every bucket, and in the same order. So no rank waits for ever, whichever weights it used.

    A gradient that grows after its bucket has left, as that of a weight in two recomputed blocks does, is late. It
    follows with the next micro-batch, or in another round of `finish`.
    """

    def __init__(self, buckets: list[Bucket], tied: Mapping[Entry, Axis], static: bool) -> None:
        """`static` says that all ranks use the same weights, so that they need not ask each other."""
        self._buckets, self._tied, self._static = buckets, tied, static
        self.bucket_of = {entry: bucket for bucket in buckets for entry in bucket.entries}
        self.used: set[Entry] = set()
        self.most_in_flight = float("inf")
        """Elements of gradients."""
        self._collected: dict[int, Entry] = {}
        self._queue: collections.deque[Bucket] = collections.deque()
        self._passes: collections.Counter[Entry] = collections.Counter()
        self._due = 0
        self._in_flight: collections.deque[Bucket] = collections.deque()
        self._sent: set[Bucket] = set()
        self._totals: dict[Bucket, paddle.Tensor] | None = None
        for entry in self.bucket_of:
            on_gradient(entry, self._after_backward)

    @contextlib.contextmanager
    def collecting(self, buckets: Iterable[Bucket]) -> Iterator[None]:
        """Meanwhile their gradients go straight into them. So do all of half-precision weights, to add in float32."""
        halves = (bucket for bucket in self._buckets if bucket.is_half)
        self._collected = {id(entry.tensor): entry for bucket in (*buckets, *halves) for entry in bucket.entries}
        try:
            with gradient_slots(self._slot):
                yield
        finally:
            self._collected = {}

    @contextlib.contextmanager
    def sending(self, buckets: list[Bucket], passes: int) -> Iterator[None]:
        """Send each, the last first, once its weights have had so many backward passes; or else at the end."""
        self._queue, self._passes, self._due = collections.deque(reversed(buckets)), collections.Counter(), passes
        try:
            yield
            while self._queue:
                self.collect(self._queue[0])
                self.send(self._queue.popleft())
        finally:
            self._queue.clear()

    def collect(self, bucket: Bucket) -> None:
        for entry in bucket.entries:
            if (gradient := gradient_of(entry)) is not None:
                self._take(entry, gradient)

    def send(self, bucket: Bucket, blank: bool = False) -> None:
        while self._in_flight and (
            len(self._in_flight) >= _MOST_BUCKETS_IN_FLIGHT
            or bucket.size + sum(other.size for other in self._in_flight) > self.most_in_flight
        ):
            self._in_flight.popleft().receive()
        with paddle.no_grad():
            bucket.send(blank)
        self._sent.add(bucket)
        if self.most_in_flight < float("inf"):
            self._in_flight.append(bucket)

    def skip(self, buckets: Iterable[Bucket]) -> None:
        """`finish` need not send these: the caller has sent what there was."""
        self._sent.update(buckets)

    @property
    def has_late_gradients(self) -> bool:
        return any(bucket.gradient is not None for bucket in self._buckets)

    @paddle.no_grad()
    def finish(self) -> dict[Bucket, paddle.Tensor]:
        """Each bucket's sum, for this rank's elements. If static, only a second call adds the late gradients."""
        again, early = self._totals is not None, [bucket for bucket in self._buckets if bucket in self._sent]
        for bucket in () if again else reversed(self._buckets):  # By then, a weight's `grad` is the first call's sum.
            self.collect(bucket)
            if bucket not in self._sent:
                self.send(bucket)
        late = self._vote(early) if again or not self._static else []
        for bucket in late:
            self.send(bucket)
        if self._static:
            self.used.update(entry for entry in self._tied if entry.trainable)
        sums = self._complete(late if again else self._buckets)
        if self._totals is None:
            self._totals = sums
        else:
            for bucket, rest in sums.items():
                self._totals[bucket].add_(rest)
        return self._totals

    def clear(self) -> None:
        self.used, self._sent, self._totals = set(), set(), None
        self._in_flight.clear()
        for bucket in self._buckets:
            bucket.clear()

    def _slot(self, weight: paddle.Tensor) -> tuple[paddle.Tensor, bool] | None:
        if (entry := self._collected.get(id(weight))) is None:
            return None
        self.used.add(entry)
        return self.bucket_of[entry].slot(entry)

    def _take(self, entry: Entry, gradient: paddle.Tensor) -> None:
        self.used.add(entry)
        self.bucket_of[entry].add(entry, gradient)
        entry.tensor.clear_gradient(False)

    def _after_backward(self, entry: Entry) -> None:
        if id(entry.tensor) not in self._collected:
            return
        # A sparse gradient is refused afterwards, since Paddle would garble an error that is raised here.
        if (gradient := private.grad(entry.tensor)) is not None and not gradient.is_selected_rows():
            self._take(entry, gradient)
        self._passes[entry] += 1
        while self._queue and all(self._passes[one] >= self._due for one in self._queue[0].entries if one.trainable):
            self.send(self._queue.popleft())

    def _vote(self, early: list[Bucket]) -> list[Bucket]:
        """Learn which weights any rank used, and return the buckets for which any has a late gradient."""
        for entry, stages in self._tied.items():
            if _on_any_rank(stages, [entry in self.used])[0]:
                self.used.add(entry)
        entries = list(self.bucket_of)
        flags = [*(entry in self.used for entry in entries), *(bucket.gradient is not None for bucket in early)]
        flags = _on_any_rank(topology.current().loss, flags)
        self.used = {entry for entry, flag in zip(entries, flags, strict=False) if flag}
        return [bucket for bucket, flag in zip(early, flags[len(entries) :], strict=True) if flag]

    def _complete(self, buckets: list[Bucket]) -> dict[Bucket, paddle.Tensor]:
        """Go on over the other axes: a shard's replicas, those that hold terms of a gradient, and a tied weight's."""
        sums: dict[Bucket, paddle.Tensor] = {}
        for bucket in buckets:
            bucket.receive()
            if size := bucket.stop - bucket.start:
                sums[bucket] = paddle.zeros([size], bucket.gradient_dtype) if bucket.sum is None else bucket.sum
            bucket.sum = None
        axes = topology.current().axes
        messages: dict[tuple[int, Axis, paddle.dtype], list[Bucket]] = {}
        for bucket in sums:
            replicas = [bucket.replicas] if isinstance(bucket, ShardedBucket) else [Axis()]
            for turn, axis in enumerate([*replicas, *(axes[name] for name in sorted(bucket.entries[0].partial))]):
                if axis.size > 1:
                    messages.setdefault((turn, axis, bucket.gradient_dtype), []).append(bucket)
        for (_, axis, _), members in sorted(messages.items(), key=lambda item: item[0][0]):
            joined, start = axis.reduce_(paddle.concat([sums[bucket] for bucket in members])), 0
            for bucket in members:
                sums[bucket] = view(joined, start, sums[bucket].shape)
                start += bucket.stop - bucket.start
        for entry, stages in self._tied.items():
            if (total := sums.get(self.bucket_of[entry])) is not None:
                dist.reduce(total, dst=stages.group.ranks[0], group=stages.group)
        return sums


def _on_any_rank(axis: Axis, flags: list[bool]) -> list[bool]:
    if axis.size == 1 or not flags:
        return flags
    return [bool(flag) for flag in axis.reduce_(device.to_tensor(flags, "int32"), "max").tolist()]
