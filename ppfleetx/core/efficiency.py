"""How well a run uses its devices, and what holds it back."""

from __future__ import annotations

import statistics
from typing import Any, NamedTuple

from ppfleetx.distributed import topology
from ppfleetx.log import logger
from ppfleetx.ops.rate import peak_rate

# A warning needs this much evidence, so that start-up and one slow step do not raise it.
_ENOUGH_UPDATES = 20
_ENOUGH_SECONDS = 10.0
_WORTH_A_WARNING = 0.15


class RankTimes(NamedTuple):
    stage: int
    total: float
    data: float
    busy: float
    """In forward and backward passes, without waits for other ranks."""


class Efficiency:
    """All ranks call `figures` together, once for each log line."""

    def __init__(self, peak_tflops: float | None) -> None:
        self._given_peak = None if peak_tflops is None else peak_tflops * 1e12
        self._recent: list[list[RankTimes]] = []
        self._recent_updates = 0
        self._warned: set[str] = set()

    def figures(self, updates: int, times: RankTimes, flops: float, dtype: str) -> dict[str, Any]:
        peak = (self._given_peak or peak_rate(dtype)) if flops else None
        ranks, peaks = zip(*topology.current().world.gather((times, peak)), strict=True)
        figures: dict[str, Any] = {"data_time": max(rank.data for rank in ranks) / updates}
        if flops:
            figures["tflops_per_s"] = flops / times.total / 1e12
            if all(peaks):
                figures["mfu"] = flops / times.total / sum(peaks)
        if len(ranks) > 1:
            figures["slowest_rank"], lag = slowest(list(ranks))
            figures["slowest_lag"] = lag / updates
        self._watch(updates, list(ranks))
        return figures

    def _watch(self, updates: int, ranks: list[RankTimes]) -> None:
        self._recent.append(ranks)
        self._recent_updates += updates
        if self._recent_updates < _ENOUGH_UPDATES or sum(line[0].total for line in self._recent) < _ENOUGH_SECONDS:
            return
        summed = [
            RankTimes(lines[0].stage, *(sum(column) for column in list(zip(*lines, strict=True))[1:]))
            for lines in zip(*self._recent, strict=True)
        ]
        self._recent, self._recent_updates = [], 0
        for kind, message in warnings(summed).items():
            if kind not in self._warned:
                self._warned.add(kind)
                logger.warning("%s", message)


def slowest(ranks: list[RankTimes]) -> tuple[int, float]:
    """The rank furthest behind the typical one of its pipeline stage, and by how many seconds."""
    stages: dict[int, list[float]] = {}
    for rank in ranks:
        stages.setdefault(rank.stage, []).append(rank.busy)
    typical = {stage: statistics.median_low(busy) for stage, busy in stages.items()}
    lags = [rank.busy - typical[rank.stage] for rank in ranks]
    return lags.index(max(lags)), max(lags)


def warnings(ranks: list[RankTimes]) -> dict[str, str]:
    found = {}
    waiting = max(rank.data / rank.total for rank in ranks)
    if waiting > _WORTH_A_WARNING:
        found["data"] = (
            f"{waiting:.0%} of the time goes to waiting for data. Raise Data.Train.loader.num_workers, "
            "or prepare the samples beforehand."
        )
    number, lag = slowest(ranks)
    if (share := lag / ranks[number].total) > _WORTH_A_WARNING:
        found["rank"] = (
            f"Rank {number} is the slowest: the others wait for it {share:.0%} of the time. "
            "Check what else runs on its device, and whether its samples are longer."
        )
    return found
