"""Advancing, saving and restoring an optimizer's learning rate."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler, ReduceOnPlateau

from ppfleetx.config import AttrDict
from ppfleetx.optims.schedules import Schedule, build_lr_scheduler


class Rate:
    """`settings` is the config's `Optimizer.lr`, if the schedule is still to be built from it."""

    def __init__(self, optimizer: Optimizer, settings: Mapping[str, Any] | None, per_epoch: bool) -> None:
        self._optimizer = optimizer
        self._settings = settings
        self._per_epoch = per_epoch
        self._saved: dict[str, Any] = {"last_epoch": 0}
        """The state while there is no schedule. A constant rate counts too, for a schedule that a resume may bring."""

    @property
    def value(self) -> float:
        return float(self._optimizer.get_lr())

    def prepare(self, total_steps: int | None, epochs: int | None = None, step_each_epoch: int | None = None) -> None:
        """Build a configured schedule, once the run's length is known."""
        if self._settings is None:
            return
        saved = self.state_dict()
        lengths = {"total_steps": total_steps, "epochs": epochs, "step_each_epoch": step_each_epoch}
        known = {key: length for key, length in lengths.items() if self._settings.get(key) is None}
        use_rate(self._optimizer, build_lr_scheduler(AttrDict({**self._settings, **known})))
        self.load_state_dict(saved)

    def after_update(self) -> None:
        if not self._per_epoch:
            self._advance()

    def after_epoch(self) -> None:
        if self._per_epoch:
            self._advance()

    def after_evaluation(self, loss: float) -> None:
        if isinstance(self._schedule, ReduceOnPlateau):
            self._schedule.step(loss)

    def state_dict(self) -> dict[str, Any]:
        return self._saved if self._schedule is None else self._schedule.state_dict()

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        self._saved = state = state or {"last_epoch": 0}
        schedule = self._schedule
        if schedule is None:
            return
        if isinstance(schedule, Schedule):
            # Ours are formulas of the count alone, so a changed config takes effect at once.
            schedule.step(state["last_epoch"])
        elif state.keys() == {"last_epoch"}:
            for _ in range(schedule.last_epoch, state["last_epoch"]):
                self._advance()
        else:
            schedule.set_state_dict({**schedule.state_dict(), **state})

    @property
    def _schedule(self) -> LRScheduler | None:
        rate = self._optimizer._learning_rate
        return rate if isinstance(rate, LRScheduler) else None

    def _advance(self) -> None:
        if self._schedule is None:
            self._saved = {"last_epoch": self._saved.get("last_epoch", 0) + 1}
        elif not isinstance(self._schedule, ReduceOnPlateau):
            self._schedule.step()


def use_rate(optimizer: Optimizer, rate: LRScheduler | float) -> None:
    if isinstance(rate, LRScheduler):
        optimizer.set_lr_scheduler(rate)
    else:
        optimizer._learning_rate = float(rate)  # `set_lr` refuses to replace a schedule.
        optimizer.set_lr(float(rate))
