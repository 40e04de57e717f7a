"""This process's place in the job, and small collectives between ranks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import paddle
import paddle.distributed as dist

from ppfleetx.distributed import topology
from ppfleetx.errors import FleetXError

T = TypeVar("T")


@dataclass(frozen=True)
class Axis:
    """The ranks that differ along one kind of parallelism. With one rank, every exchange is the identity."""

    rank: int = 0
    size: int = 1
    group: Any = None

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


@dataclass(frozen=True)
class Topology:
    world: Axis = Axis()
    dp: Axis = Axis()
    sharding: Axis = Axis()
    data: Axis = Axis()
    """Data parallelism and sharding together: the ranks that read different samples."""
    mp: Axis = Axis()
    pp: Axis = Axis()
    hcg: Any = None
    """Fleet's `HybridCommunicateGroup`; None in one process."""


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
    reports = [
        report for report in topology.current().world.gather(failure and (type(failure), str(failure))) if report
    ]
    if reports:
        kind, message = reports[0]
        shared = failure or kind(message)
        shared.on_all_ranks = True
        raise shared
    return result
