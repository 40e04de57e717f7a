"""Ranking the layouts that fit, and warning before a run that is unlikely to."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ppfleetx import device
from ppfleetx.config import Config
from ppfleetx.core.performance import memory_advice
from ppfleetx.log import logger
from ppfleetx.planner.layouts import Layout, valid_layouts
from ppfleetx.planner.memory import Memory, estimate_memory
from ppfleetx.planner.timing import Hardware, Timing, estimate_time
from ppfleetx.planner.workload import PLANNED_MODULES, Workload, describe

USABLE_SHARE = 0.9
"""Of a device's memory. The rest is left to the runtime, to fragmentation and to the estimate's error."""
_MOST_DEVICES = 2**16


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    memory: Memory
    timing: Timing
    fits: bool


def estimate(workload: Workload, layout: Layout, hardware: Hardware, capacity: int) -> Estimate:
    memory = estimate_memory(workload, layout, hardware.on_cpu)
    return Estimate(layout, memory, estimate_time(workload, layout, hardware), memory.peak <= USABLE_SHARE * capacity)


def ranked(workload: Workload, devices: int, hardware: Hardware, capacity: int) -> list[Estimate]:
    """Those that fit, the fastest first; then the others, the smallest first."""
    found = [estimate(workload, layout, hardware, capacity) for layout in valid_layouts(workload, devices)]
    return sorted(found, key=lambda one: (not one.fits, one.fits * one.timing.step_seconds, one.memory.peak))


def devices_needed(workload: Workload, devices: int, on_cpu: bool, capacity: int) -> int | None:
    """The smallest power of two above `devices` on which some layout fits."""
    count = 1 << devices.bit_length()
    while count <= _MOST_DEVICES:
        leanest = (one for one in valid_layouts(workload, count) if one.micro_batch == 1 and one.recompute == "full")
        if any(estimate_memory(workload, layout, on_cpu).peak <= USABLE_SHARE * capacity for layout in leanest):
            return count
        count *= 2
    return None


def warn_if_too_large(config: Config, module: Any) -> None:
    available = device.available_memory()
    if available is None or config.Model.get("module") not in PLANNED_MODULES:
        return
    needed = estimate_memory(describe(config, module), Layout.of(config), device.is_cpu()).peak
    if needed > available:
        logger.warning(
            "At the full sequence length this run needs an estimated %.1f GiB on a rank, which has %.1f GiB. %s",
            needed / 2**30,
            available / 2**30,
            memory_advice(config),
        )
