"""Deciding from what each rank is doing whether the job has failed, and by which rank."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from ppfleetx.distributed.failure import Failure

State = Literal["working", "waiting", "blocked", "suspended", "ended", "lost", "silent", "absent"]

# How long an answer may take before that means something. It is several of the slowest ticks, whatever the timeout.
PATIENCE_SECONDS = 2.5
# How long a wait may last once a rank is lost. Nobody waits for one that left by `os._exit(0)` with its work done.
_SECONDS_AFTER_A_LOSS = 5.0
# Who is blamed for a wait, most likely first, and what is said of it.
_SUSPECTS: dict[State, str] = {
    "absent": " It never joined the job.",
    "silent": " Its node does not answer.",
    "suspended": " It is suspended.",
    "ended": " It has ended.",
    "working": "",
    "blocked": " It is inside a call that holds the GIL.",
}
_ADVICE = "If so long a wait is expected, raise Distributed.timeout."


class Status(NamedTuple):
    """What a rank is doing.

    working    Anything but the below: computing, reading, sleeping. That may take any time while nobody waits.
    waiting    In one wait for other ranks, or for its accelerator, which is where their delay shows.
    blocked    On an accelerator, in one call that holds the GIL. Some of Paddle's waits do, so it counts as one.
    suspended  Stopped by a signal or a debugger.
    ended      It has exited, and said so first.
    lost       It or its connection is gone without a word.
    silent     Its monitor sends nothing.
    absent     It has not joined.
    """

    state: State
    seconds: float = 0.0
    peer: int | None = None
    """The rank that it waits for. Only CPU ranks know."""


def judge(ranks: Mapping[int, Status], timeout: float) -> Failure | None:
    def among(*states: State) -> list[int]:
        return [rank for rank in sorted(ranks) if ranks[rank].state in states]

    def longest(*states: State) -> float:
        return max((ranks[rank].seconds for rank in among(*states)), default=0.0)

    waited = longest("waiting", "blocked")
    if among("lost") and waited > min(timeout, _SECONDS_AFTER_A_LOSS):
        first = max(among("lost"), key=lambda rank: ranks[rank].seconds)
        return Failure(first, "was killed, crashed or lost its connection.", witnessed=True)
    is_all_blocked = len(among("blocked")) == len(ranks)
    # A rank that is blocked passes for working at first. It must not be blamed for one that was blocked just before it.
    if longest("waiting") <= timeout and longest("blocked") <= timeout + (0 if is_all_blocked else PATIENCE_SECONDS):
        silent = [rank for rank in among("silent") if ranks[rank].seconds > timeout]
        message = f"has not answered for {timeout:g} s. Its node is down, suspended or cut off."
        return Failure(silent[0], message, witnessed=True) if silent else None

    waiter = max(among("waiting") or among("blocked"), key=lambda rank: ranks[rank].seconds)
    last = _end_of_chain(ranks, waiter)
    if last is None:
        suspects = []
    elif ranks[last].state in ("waiting", "blocked"):
        suspects = next(filter(None, ([rank for rank in among(state) if rank != waiter] for state in _SUSPECTS)), [])
    else:
        suspects = [last]
    if is_all_blocked or not suspects:
        cause = "The ranks called different collectives, or a device or the network has hung."
        if is_all_blocked:
            cause = "Each is inside a call that holds the GIL, so any of them may be the cause."
        return Failure(waiter, f"waited for {timeout:g} s, and its peers wait too. {cause} {_ADVICE}", witnessed=True)
    culprit, *others = suspects
    also = f" So may have rank{'s' * (len(others) > 1)} {', '.join(map(str, others))}." if others else ""
    detail = _SUSPECTS[ranks[culprit].state]
    return Failure(culprit, f"kept rank {waiter} waiting for {timeout:g} s.{also}{detail} {_ADVICE}", witnessed=True)


def _end_of_chain(ranks: Mapping[int, Status], rank: int) -> int | None:
    """Follow who waits for whom, as far as is known. None if that leads round in a circle."""
    seen = set()
    while (peer := ranks[rank].peer) in ranks and peer is not None:
        if rank in seen:
            return None
        seen.add(rank)
        rank = peer
    return rank
