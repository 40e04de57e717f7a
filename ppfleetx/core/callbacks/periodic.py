"""When to evaluate, to save and to give up."""

from __future__ import annotations

from typing import Any

from ppfleetx.config.schema.engine import EngineKeys
from ppfleetx.core.callbacks.base import Callback, Run
from ppfleetx.core.types import Step, Task
from ppfleetx.distributed import topology
from ppfleetx.errors import DataError, RunError
from ppfleetx.log import logger

_MOST_BATCHES_WITHOUT_TARGETS = 1000


class Periodic(Callback):
    """Evaluates and saves every so many updates or epochs."""

    def __init__(self, settings: EngineKeys) -> None:
        self._settings = settings
        self._by_epoch = settings.run_mode == "epoch"
        self._evaluation_owed = False

    def on_start(self, engine: Run, task: Task) -> None:
        if task == "fit" and self._evaluation_owed:
            self._evaluate(engine)
            if not self._evaluation_owed:
                engine.save()  # Or the next resume would repeat it, and keep_best would not know this step's loss.

    def on_step_end(self, engine: Run, step: Step) -> None:
        if not self._by_epoch and _is_due(step.step, self._settings.eval_freq):
            self._evaluate(engine)
        if _is_due(step.step, self._settings.save_load.save_steps):
            engine.request_save()

    def on_epoch_end(self, engine: Run) -> None:
        if self._by_epoch and _is_due(engine.progress.epochs_done, self._settings.eval_freq):
            self._evaluate(engine)
        if self._by_epoch and _is_due(engine.progress.epochs_done, self._settings.save_load.save_epoch):
            engine.request_save()

    def state_dict(self) -> dict[str, Any]:
        return {"evaluation_owed": self._evaluation_owed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._evaluation_owed = state["evaluation_owed"]

    def _evaluate(self, engine: Run) -> None:
        # One that a signal cuts short is made up for after the resume.
        self._evaluation_owed = not engine.validate()


class SkipGuard(Callback):
    """Reports each skipped update, and ends a run that no longer makes any."""

    def __init__(self, most_in_a_row: int) -> None:
        self._most_in_a_row = most_in_a_row
        self._not_finite = 0
        self._without_targets = 0

    def on_step_end(self, engine: Run, step: Step) -> None:
        self._not_finite = self._without_targets = 0

    def on_skip(self, engine: Run, step: Step) -> None:
        update = f"Update {step.step + 1}"
        if step.update.skipped == "overflow":
            logger.info("%s overflowed. The loss scale is now %g.", update, engine.learner.precision.loss_scale)
        elif step.update.skipped == "no targets":
            self._without_targets += 1
            if self._without_targets >= _MOST_BATCHES_WITHOUT_TARGETS:
                raise DataError(
                    f"{self._without_targets} batches in a row had a loss of weight 0. Check the labels and masks."
                )
            if self._without_targets == 1:
                logger.warning("%s is skipped: no target counts in samples %s.", update, _samples(step))
        else:
            self._not_finite += 1
            cause = f"the loss is {step.loss:g} and the gradient norm {step.grad_norm:g} on samples {_samples(step)}"
            if self._not_finite >= self._most_in_a_row:
                raise RunError(
                    f"Step {step.step + 1} was not finite {self._not_finite} times in a row: {cause}. No such update "
                    "was applied. Check those samples, lower the learning rate, or use bfloat16 or float32."
                )
            logger.warning("%s is skipped: %s.", update, cause)

    def state_dict(self) -> dict[str, Any]:
        return {"not_finite": self._not_finite}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._not_finite = state["not_finite"]


def _is_due(count: int, every: int) -> bool:
    return every > 0 and count % every == 0


def _samples(step: Step, most: int = 32) -> str:
    mine = [int(sample) for micro in step.batch.micro_batches if micro.samples for sample in micro.sample_ids]
    samples = sorted(sample for part in topology.current().data.gather(mine) for sample in part)
    shown = ", ".join(map(str, samples[:most]))
    return shown if len(samples) <= most else f"{shown} and {len(samples) - most} more"
