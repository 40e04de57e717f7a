"""This process's place in the job, and small collectives between ranks."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import paddle
import paddle.distributed as dist

from ppfleetx.config.axes import AXES, replicating
from ppfleetx.errors import FleetXError

T = TypeVar("T")


@dataclass(frozen=True)
class Axis:
    """The ranks that differ along one kind of parallelism. With one rank, every collective is the identity."""

    rank: int = 0
    size: int = 1
    group: Any = None

    @staticmethod
    def of(group: Any) -> Axis:
        return Axis(group.ranks.index(dist.get_rank()), group.nranks, group)

    def reduce_(self, tensor: paddle.Tensor, op: Literal["sum", "max"] = "sum") -> paddle.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX, group=self.group)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[T] = []
        dist.all_gather_object(values, value, group=self.group)
        return values


@dataclass
class Topology:
    """This rank's groups, as `AXES` implies them. All ranks must construct it together."""

    world: Axis = Axis()
    hcg: Any = None
    """Fleet's `HybridCommunicateGroup`; None in one process."""
    degrees: Mapping[str, int] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        table = {name: axis for name, axis in AXES.items() if axis.adds_ranks}
        # Fleet has a group for each axis even at degree 1, but for this one.
        found = {name for name in table if self.hcg and (name != "cp" or self.degrees.get(name, 1) > 1)}
        self.axes = {
            name: Axis.of(getattr(self.hcg, axis.fleet_group)()) if name in found else Axis()
            for name, axis in table.items()
        }
        # Attention's messages must not queue behind the buckets of gradients, so those get another group.
        self._groups = {tuple(axis.group.ranks): axis for name, axis in self.axes.items() if name in found - {"cp"}}
        self.dp, self.sharding, self.mp, self.pp = (self.axes[name] for name in ("dp", "sharding", "mp", "pp"))
        self.cp = self.axes["cp"]

        data = [name for name, axis in table.items() if axis.other_samples]
        self.data = self._group(self._ranks_along(data))
        """The ranks that read different samples."""
        same = [name for name in replicating(data) if name in table]
        self.same_samples = self._group(self._ranks_along(same))
        """The ranks that take the same samples through the same layers. The first reports counts and predictions."""
        self.reports_loss = all(self.axes[name].rank == 0 for name in same if table[name].loss != "terms")

        reducing = [name for name in (*same, *data) if table[name].reduces_gradients]
        # Made now, since all ranks take part in making a group, and stages hold different weights.
        self._reducing = {
            frozenset(split): self._group(self._ranks_along([name for name in reducing if name not in split]))
            for count in range(len(reducing) + 1)
            for split in itertools.combinations(reducing, count)
        }
        self.loss = self._reducing[frozenset()]
        """The ranks whose losses are terms of one sum."""
        self._shards: dict[str, Axis] = {"sharding": Axis()}
        for name in (name for name in AXES if name not in table):
            self._divide_data(name, data, reducing)
        self.ep = self.axes["ep"]
        self._reducing_names = frozenset().union(*self._reducing)
        self._others = [name for name in same if name not in reducing]

    def reducing(self, split: frozenset[str]) -> Axis:
        """The ranks over which a gradient is summed, if `split` are the axes that split its weight."""
        return self._reducing[split & self._reducing_names]

    def shards(self, split: frozenset[str]) -> Axis:
        """The ranks of the sharding group that hold the same part of such a weight, and so can shard it."""
        return next((axis for name, axis in self._shards.items() if name in split), self.sharding)

    def replicas(self, split: frozenset[str]) -> list[Axis]:
        """Groups that together reach every copy of such a weight within a pipeline stage."""
        return [self.reducing(split), *(self.axes[name] for name in self._others if name not in split)]

    def part(self, split: frozenset[str]) -> tuple[int, int]:
        """Which part of such a weight this rank holds, and of how many."""
        index, count = 0, 1
        for axis in (axis for name, axis in self.axes.items() if name in split):
            index, count = index * axis.size + axis.rank, count * axis.size
        return index, count

    def _divide_data(self, name: str, data: list[str], reducing: list[str]) -> None:
        """The groups of an axis that adds no ranks. Its own are runs of neighbours among the data ranks."""
        size, rows = self.degrees.get(name, 1), [sorted(row) for row in self._ranks_along(data)]
        place = {rank: index % size for row in rows for index, rank in enumerate(row)}

        def alike(names: list[str]) -> Axis:
            rows = self._ranks_along(names)
            return self._group([rank for rank in row if place[rank] == at] for row in rows for at in range(size))

        # A group of its own, so that its messages do not queue behind the buckets of gradients.
        self.axes[name] = self._group((row[at : at + size] for row in rows for at in range(0, len(row), size)), True)
        self._reducing[frozenset([name])] = alike(reducing)
        self._reducing[frozenset([name, "sharding"])] = self._reducing[frozenset(["sharding"])]
        self._shards[name] = Axis() if self.sharding.size % size else alike(["sharding"])

    def _group(self, groups: Iterable[list[int]], fresh: bool = False) -> Axis:
        """This rank's among equal groups that cover the job. Sorted, as fleet's order differs between processes."""
        found = sorted(tuple(sorted(ranks)) for ranks in groups if len(ranks) > 1)
        mine = next((ranks for ranks in found if self.world.rank in ranks), (self.world.rank,))
        if found and (fresh or mine not in self._groups):
            axis = Axis.of({ranks: dist.new_group(list(ranks)) for ranks in found}[mine])
            return axis if fresh else self._groups.setdefault(mine, axis)
        return self._groups.get(mine, Axis())

    def _ranks_along(self, names: list[str]) -> list[list[int]]:
        fused = [AXES[name].fleet_name for name in names]
        return self.hcg.topology().get_fused_ranks(fused) if self.hcg else []


_current = Topology()


def current() -> Topology:
    return _current


def set_current(topology: Topology) -> None:
    global _current
    _current = topology


def all_or_none(action: Callable[[], T]) -> T:
    """This rank's result. `action` must exchange nothing with other ranks, and change nothing that is saved."""
    failure: FleetXError | None = None
    try:
        result = action()
    except FleetXError as error:
        failure = error
    reports = [report for report in _current.world.gather(failure and (type(failure), str(failure))) if report]
    if reports:
        kind, message = reports[0]
        shared = failure or kind(message)
        shared.on_all_ranks = True
        raise shared
    return result
