"""Telling a user before a run that it is unlikely to fit."""

from __future__ import annotations

from typing import Any

from ppfleetx import device
from ppfleetx.core.advice import memory_advice
from ppfleetx.log import logger
from ppfleetx.planner.layouts import Layout
from ppfleetx.planner.memory import estimate_memory
from ppfleetx.planner.workload import PLANNED_MODULES, describe


def warn_if_too_large(config: Any, module: Any) -> None:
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
