"""The order of stage 3's collectives, which all ranks must share whichever layers their batches need."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import paddle
import paddle.distributed as dist

from ppfleetx import device
from ppfleetx.distributed.sharded.transient import TransientBucket
from ppfleetx.distributed.topology import Axis

# A need is a unit's number to gather it, or its negative to reduce its gradients. A script has two more items.
_NOTHING = 0
_CHECK, _END_OF_PASSES = "check", "end"
Script = list[Any]
Gathered = list[tuple[Any, paddle.Tensor]]

# Units are numbered across models, since one rank may be in a teacher while another is still in its student.
_next_number = itertools.count(1)
_units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()


class Unit:
    """Weights that are gathered together: a block's, or a layer's."""

    def __init__(self, buckets: list[TransientBucket]) -> None:
        self.buckets, self.number = buckets, next(_next_number)
        self.trained = [bucket for bucket in buckets if not bucket.frozen]
        self.send: Callable[[TransientBucket, bool], None] = TransientBucket.send
        self.users = 0
        _units[self.number] = self

    def gather(self) -> Gathered:
        return [bucket.gather() for bucket in self.buckets]

    def reduce(self, blank: bool) -> None:
        for bucket in self.trained:
            self.send(bucket, blank)


class Order:
    """By default the ranks vote before each collective, and one that does not need it takes part all the same.

    A vote makes the host wait. So under a static graph the ranks replay the script of an earlier micro-batch, which
    also says what to gather ahead. A rank whose need is not in the script plays it on to its next check. There it
    learns whether all ranks have left the script: then they go back to voting. If not, it is lost, and runs on without
    weights until the update's summary shows the paths to differ.
    """

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self.needs: list[int] | None = None
        """Where to note this rank's own."""
        self._recording: Script | None = None
        self._to_play: collections.deque[Any] | None = None
        self._ahead: Gathered | None = None
        self._lost = False

    @contextlib.contextmanager
    def replaying(self, script: Script | None, count: int, pauses: bool) -> Iterator[None]:
        """For `count` micro-batches. Only with `pauses`, and only in the first, is there a check after the forward."""
        if script is not None:
            plain = [*(item for item in script if item != _CHECK), _END_OF_PASSES]
            first = [*script, _END_OF_PASSES] if pauses else plain
            self._to_play = collections.deque([*first, *plain * (count - 1), _CHECK])
        try:
            yield
            while self._to_play:
                self._play()
        finally:
            self._to_play, self._ahead, self._recording, self._lost = None, None, None, False

    def begin_passes(self) -> None:
        self._recording = [] if self._to_play is None else None

    def end_passes(self) -> Script | None:
        """The micro-batch's script, if all of it was voted on."""
        if self._to_play is None:
            self.wait_for_others()
        elif not self._lost:
            self._play_through(_END_OF_PASSES)
        script, self._recording = self._recording, None
        return script

    @property
    def is_replaying(self) -> bool:
        return self._to_play is not None

    def after_forward(self) -> None:
        if self._to_play is None:
            self.wait_for_others()
            if self._recording is not None:
                self._recording.append(_CHECK)
        elif not self._lost and next(item for item in self._to_play if isinstance(item, str)) == _CHECK:
            self._play_through(_CHECK)

    def wait_for_others(self) -> None:
        """Take part in the other ranks' collectives until they, too, need no more."""
        if self._to_play is None:
            self._vote(_NOTHING)

    def gather(self, unit: Unit) -> list[paddle.Tensor]:
        """One tensor for each of its buckets."""
        if self._reach(unit.number):
            gathered = self._play(mine=True)
        elif self._lost:
            return [bucket.without_others() for bucket in unit.buckets]
        else:
            gathered = unit.gather()
        return _wait(gathered)

    def reduce(self, unit: Unit) -> None:
        if self._reach(-unit.number):
            self._play(mine=True)
        elif not self._lost:
            unit.reduce(blank=False)
        else:
            for bucket in unit.trained:
                bucket.clear()

    def _reach(self, need: int) -> bool:
        """Return when all ranks are ready for it. True if it is the script's next item."""
        if self.needs is not None:
            self.needs.append(need)
        if self._to_play is not None and not self._lost:
            if need in itertools.takewhile(lambda item: isinstance(item, int), self._to_play):
                while self._to_play[0] != need:
                    self._play()
                return True
            while self._to_play[0] != _CHECK:
                self._play()
            self._to_play.popleft()
            self._lost = not all(self._compare(1).tolist())
            if not self._lost:
                self._to_play = None
        if not self._lost:
            self._vote(need)
        return False

    def _play_through(self, last: str) -> None:
        assert self._to_play is not None
        while self._to_play[0] != last:
            self._play()
        self._play()

    def _play(self, mine: bool = False) -> Gathered:
        assert self._to_play is not None
        item = self._to_play.popleft()
        if item == _CHECK:
            self._compare(0)  # Only a rank that has left the script reads the answers.
        elif item != _END_OF_PASSES and item < 0:
            _units[-item].reduce(blank=not mine)
        elif item != _END_OF_PASSES:
            gathered, self._ahead = self._ahead or _units[item].gather(), None
            before_check = itertools.takewhile(lambda other: other != _CHECK, self._to_play)
            following = next((other for other in before_check if other != _END_OF_PASSES and other > 0), item)
            if following != item:  # The layer may write to a frozen weight.
                self._ahead = _units[following].gather()
            if not mine:
                _wait(gathered)
            return gathered
        return []

    def _vote(self, need: int) -> None:
        while True:
            chosen = max(self._compare(need).tolist(), key=lambda other: (other != _NOTHING, other))
            if chosen != _NOTHING and self._recording is not None:
                self._recording.append(chosen)
            if chosen == need:
                return
            if chosen < 0:
                _units[-chosen].reduce(blank=True)
            else:
                _wait(_units[chosen].gather())

    def _compare(self, number: int) -> paddle.Tensor:
        numbers = paddle.empty([self._axis.size], "int64")
        dist.stream.all_gather(numbers, device.to_tensor([number], "int64"), self._axis.group)
        return numbers


@functools.cache
def order_of(axis: Axis) -> Order:
    """One for all models that are sharded over these ranks."""
    return Order(axis)


def can_replay(script: Script | None) -> bool:
    return script is not None and all(abs(item) in _units for item in script if item != _CHECK)


def _wait(gathered: Gathered) -> list[paddle.Tensor]:
    for task, _ in gathered:
        task.wait()
    return [whole for _, whole in gathered]
