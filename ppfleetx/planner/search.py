"""Ranking the layouts that fit, reporting them, and warning before a run that is unlikely to fit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from ppfleetx import device
from ppfleetx.config import Config
from ppfleetx.core.performance import memory_advice
from ppfleetx.log import logger
from ppfleetx.planner.cost import Hardware, Memory, Timing, estimate_memory, estimate_time
from ppfleetx.planner.layouts import Layout, valid_layouts
from ppfleetx.planner.workload import PLANNED_MODULES, Workload, describe

USABLE_SHARE = 0.9
"""Of a device's memory. The rest is left to the runtime, to fragmentation and to the estimate's error."""
_MOST_DEVICES = 2**16
CAVEAT = (
    "These are estimates. Memory and bytes were checked against small runs on CPU ranks and on a stand-in accelerator "
    "(docs/planning.md). Nothing was checked on a GPU."
)
_HEADINGS = (
    *("layout", "micro", "recompute", "weights", "gradients", "optimizer", "activations", "buffers", "peak"),
    *("bubble", "sent in node", "between", "hidden", "step", "fits"),
)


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


@dataclass(frozen=True)
class Report:
    """A plan as text and as JSON."""

    workload: Workload
    hardware: Hardware
    devices: int
    capacity: int
    estimates: list[Estimate]
    configured: Estimate | None
    """The config's own layout, if it is one for this many devices."""
    devices_needed: int | None

    @property
    def best(self) -> Estimate | None:
        return next((one for one in self.estimates if one.fits), None)

    def as_json(self) -> dict[str, Any]:
        return {
            "note": CAVEAT,
            "parameters": self.workload.parameters,
            "devices": self.devices,
            "memory_per_device": self.capacity,
            "global_batch_size": self.workload.global_batch,
            "sequence_length": self.workload.length,
            "hardware": asdict(self.hardware),
            "best": self.best and self._entry(self.best),
            "configured": self.configured and self._entry(self.configured),
            "devices_needed": self.devices_needed,
            "layouts": [self._entry(one) for one in self.estimates],
        }

    def lines(self, most: int | None) -> Iterator[str]:
        workload, fitting = self.workload, sum(one.fits for one in self.estimates)
        kind = "CPU ranks" if self.hardware.on_cpu else "devices"
        yield (
            f"{workload.parameters:,} parameters in {workload.dtype}, batches of {workload.global_batch} x "
            f"{workload.length} tokens, on {self.devices} {kind} of {_size(self.capacity)} that each sustain "
            f"{self.hardware.flops / 1e12:.3g} TFLOP/s."
        )
        yield f"{fitting:,} of {len(self.estimates):,} layouts fit in {USABLE_SHARE:.0%} of that. Sizes are a rank's."
        rows = [_HEADINGS, *map(_row, self.estimates[:most])]
        if self.configured is not None:
            rows.append(_row(self.configured, "the config's: "))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        yield ""
        for name, *cells in rows:
            yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        yield ""
        if self.best is not None:
            timing = self.best.timing
            sent = ", ".join(f"{_size(size)} along {axis}" for axis, size in timing.bytes_by_axis.items() if size)
            rate = f"The best trains on {self._tokens_per_second(timing):,.0f} tokens a second on each device."
            yield f"{rate} In a step, a rank sends {sent}." if sent else rate
            yield "For the best: " + " ".join(f"-o {key}" for key in self.best.layout.overrides(workload))
        elif self.devices_needed is not None:
            yield f"Nothing fits. {self.devices_needed:,} such devices would do."
        else:
            yield "Nothing fits, on any number of such devices. Shorten the sequences, or choose larger devices."
        yield CAVEAT

    def _tokens_per_second(self, timing: Timing) -> float:
        return self.workload.global_batch * self.workload.length / timing.step_seconds / self.devices

    def _entry(self, one: Estimate) -> dict[str, Any]:
        overrides = one.layout.overrides(self.workload)
        return {
            **vars(one.layout),
            "memory": vars(one.memory),
            **vars(one.timing),
            "tokens_per_second_per_device": self._tokens_per_second(one.timing),
            "fits": one.fits,
            "overrides": overrides,
        }


def _row(one: Estimate, prefix: str = "") -> tuple[str, ...]:
    layout, timing = one.layout, one.timing
    return (
        prefix + layout.name(),
        str(layout.micro_batch),
        layout.recompute or "no",
        *map(_size, vars(one.memory).values()),
        f"{timing.bubble:.0%}",
        _size(timing.bytes_inside_node),
        _size(timing.bytes_between_nodes),
        f"{timing.hidden:.0%}",
        f"{timing.step_seconds:.3g} s",
        "yes" if one.fits else "no",
    )


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
