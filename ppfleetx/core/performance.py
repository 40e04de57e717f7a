"""How well a run uses its devices, what holds it back, and which setting to try next."""

from __future__ import annotations

import contextlib
import re
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from ppfleetx import device
from ppfleetx.config import Config
from ppfleetx.distributed import topology
from ppfleetx.distributed.failure import PeerError
from ppfleetx.errors import DataError, OutOfMemory
from ppfleetx.log import logger, notice
from ppfleetx.ops.peak_flops import peak_rate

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
        self._peaks: list[Any] = []
        self._recent: list[list[RankTimes]] = []
        self._recent_updates = 0
        self._warned: set[str] = set()

    def figures(self, updates: int, ranks: list[RankTimes], flops: float, dtype: str) -> dict[str, Any]:
        figures: dict[str, Any] = {"data_time": max(rank.data for rank in ranks) / updates}
        if flops:
            self._peaks = self._peaks or topology.current().world.gather(self._given_peak or peak_rate(dtype))
            figures["tflops_per_s"] = flops / ranks[0].total / 1e12
            if all(self._peaks):
                figures["mfu"] = flops / ranks[0].total / sum(self._peaks)
            if figures.get("mfu", 0) > 1 and self._given_peak is None and device.is_cpu():
                self._peaks = [None]
                del figures["mfu"]
                notice(
                    "The run exceeds the CPU's measured peak, so mfu is left out. Either rows share their prompts, or "
                    "the CPU was busy while its peak was measured. Set Global.peak_tflops."
                )
        if len(ranks) > 1:
            figures["slowest_rank"], lag = slowest(ranks)
            figures["slowest_lag"] = lag / updates
        self._watch(updates, ranks)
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


_LARGE_SHARE = 0.15
# Paddle turns what a backward function raises into an OSError, and keeps only its text.
_NO_MEMORY = re.compile(r"\bMemoryError\b|ResourceExhausted")
# A plugin has one status for any resource that is exhausted, which Paddle gives as an OSError.
_PLUGIN_EXHAUSTED = re.compile(r"CustomDevice error, the error code is : 2\b")


def shares(seconds: dict[str, float], total: float) -> dict[str, float]:
    """Each kind of span's part of the time, the largest first."""
    parts = {**seconds, "other": max(0.0, total - sum(seconds.values()))}
    return {kind: part / total for kind, part in sorted(parts.items(), key=lambda item: -item[1])}


def advice(shares: dict[str, float], config: Config) -> str:
    overheads = {kind: share for kind, share in shares.items() if kind not in ("forward", "backward")}
    kind = max(overheads, key=lambda kind: overheads[kind])
    words = _overhead(kind, config) if overheads[kind] > _LARGE_SHARE else _computation(config)
    if not device.is_cpu():
        words += " These are the host's times, which include waits for the device; the kernel table has the device's."
    return words


@contextlib.contextmanager
def advising_on_memory(config: Config, *, building: bool = False) -> Iterator[None]:
    """Raise `OutOfMemory`, with a setting to try, in whichever form Paddle says that memory has run out."""
    try:
        yield
    except (OutOfMemory, PeerError, DataError):  # A dataset's memory is the host's, and its error names the sample.
        raise
    except Exception as error:
        text, when = f"{error} {error.__cause__}", " while the weights and optimizer state are set up" * building
        if isinstance(error, MemoryError) or _NO_MEMORY.search(text):
            cause = f"The device is out of memory{when}."
        elif _PLUGIN_EXHAUSTED.search(text):
            cause = f"The device reports an exhausted resource{when}, so it is probably out of memory."
        else:
            raise
        raise OutOfMemory(f"{cause} {memory_advice(config, building=building)}") from error


def memory_advice(config: Config, *, building: bool = False) -> str:
    """The next setting to try for a run that does not fit, from the cheapest in time.

    While `building` there are no activations yet, so the settings that shrink them are left out.
    """
    layout, sharding = config.Distributed, config.Distributed.sharding
    if config.Global.micro_batch_size > 1 and not building:
        size = config.Global.micro_batch_size
        setting = f"Global.micro_batch_size={next(part for part in range(size // 2, 0, -1) if size % part == 0)}"
    elif not config.Model.get("use_recompute") and not building:
        setting = "Model.use_recompute=true"
    elif layout.dp_degree > 1:
        degree = layout.dp_degree * sharding.sharding_degree
        setting = f"Distributed.sharding.sharding_degree={degree} with Distributed.dp_degree=1"
    elif sharding.sharding_degree > 1 and sharding.sharding_stage < 3 and layout.pp_degree == 1:
        setting = f"Distributed.sharding.sharding_stage={sharding.sharding_stage + 1}"
    else:
        setting = "more devices, or a smaller model" if building else "more devices, or shorter sequences"
    return f"Try {setting}. `ppfleetx plan` lists the layouts that fit."


def _overhead(kind: str, config: Config) -> str:
    if kind == "data":
        return "The model waits for data. Try a higher loader.num_workers in the Data section."
    if kind == "optimizer":
        return "The update is a large part of a step. Try a larger Global.global_batch_size."
    if kind == "saving":
        if not config.Engine.save_load.async_save:
            return "Training waits for checkpoints. Try Engine.save_load.async_save=true."
        return "Training waits for checkpoints. Try a larger Engine.save_load.save_steps."
    if kind == "context":
        return (
            "Attention waits for other ranks' positions. Try a lower Distributed.cp_degree, with Model.use_recompute."
        )
    if kind == "dispatch":
        return "Tokens wait for other ranks' experts. Try a lower Distributed.ep_degree, or see if expert_load is high."
    if kind == "other":
        return "Much time goes to logging and callbacks. Try a larger Engine.logging_freq or Global.micro_batch_size."
    layout = config.Distributed
    if layout.mp_degree > 1:
        return "Ranks wait for each other in every layer. Try a lower Distributed.mp_degree, and sharding in its place."
    if layout.pp_degree > 1:
        return "Pipeline stages wait for each other. Try a smaller Global.micro_batch_size, for more micro-batches."
    if layout.sharding.sharding_degree > 1 and layout.sharding.sharding_stage > 1:
        return "Ranks run collectives in every micro-batch. Try a lower Distributed.sharding.sharding_stage."
    return "Ranks wait for each other's gradients. Try a larger Global.global_batch_size."


def _computation(config: Config) -> str:
    has_bfloat16 = not device.is_cpu() or device.processor_has("avx512_bf16")
    if not config.Engine.mix_precision.enable and has_bfloat16:
        setting = "Engine.mix_precision.enable=true with Engine.mix_precision.dtype=bfloat16"
    elif config.Model.get("use_recompute"):
        setting = "Model.use_recompute=false, if memory allows"
    elif config.Engine.accumulate_steps > 1:
        setting = "a larger Global.micro_batch_size, if memory allows"
    else:
        return "The time goes to the model itself, and no setting stands out. Try more ranks."
    return f"The time goes to the model itself. Try {setting}."
