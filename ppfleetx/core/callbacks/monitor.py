"""The metric by which evaluations are compared: for `keep_best`, plateau schedules and early stopping."""

from __future__ import annotations

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from ppfleetx.config.schema.engine import EarlyStoppingKeys, MonitorKeys
from ppfleetx.core.callbacks.base import Callback, Run
from ppfleetx.core.types import Task
from ppfleetx.errors import ConfigError, suggestion
from ppfleetx.log import logger


def monitored(record: Mapping[str, Any], settings: MonitorKeys) -> float:
    names = [name for name, value in record.items() if isinstance(value, Real) and name != "step"]
    if settings.metric not in names:
        error = ConfigError(
            f"Engine.monitor.metric is {settings.metric!r}, which evaluations do not report. "
            f"{suggestion(settings.metric, names)}"
        )
        error.on_all_ranks = True
        raise error
    return float(record[settings.metric])


class EarlyStopping(Callback):
    """Its count is saved, so a run that has stopped stays stopped until `patience` is raised."""

    def __init__(self, settings: EarlyStoppingKeys, monitor: MonitorKeys) -> None:
        self._settings, self._monitor = settings, monitor
        self._best, self._since_best = math.inf, 0

    def on_start(self, engine: Run, task: Task) -> None:
        if task == "fit":
            self._stop_if_due(engine)

    def evaluated(self, engine: Run, value: float) -> None:
        score = -value if self._monitor.mode == "max" else value
        if score < self._best - self._settings.min_delta:
            self._best, self._since_best = score, 0
        else:
            self._since_best += 1
        self._stop_if_due(engine)

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": dict(self._monitor), "best": self._best, "since_best": self._since_best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["monitor"] == dict(self._monitor):
            self._best, self._since_best = state["best"], state["since_best"]

    def _stop_if_due(self, engine: Run) -> None:
        if self._since_best >= (self._settings.patience or math.inf):
            logger.info(
                "Stopping early: %s has not improved in %d evaluations. Engine.early_stopping sets that.",
                self._monitor.metric,
                self._since_best,
            )
            engine.requests.stop = True
