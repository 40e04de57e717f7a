"""Turning a failure of one rank into the same failure on all, so that they can still save together."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from ppfleetx.distributed import topology
from ppfleetx.errors import FleetXError

T = TypeVar("T")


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
