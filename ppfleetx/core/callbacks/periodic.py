"""When to log, to evaluate, to save and to give up."""

from __future__ import annotations

from typing import Any

from ppfleetx import device
from ppfleetx.config import Config
from ppfleetx.config.schema.engine import EngineKeys
from ppfleetx.core.callbacks.base import Callback, Run
from ppfleetx.core.performance import Efficiency, RankTimes
from ppfleetx.core.types import Step, Task, Totals
from ppfleetx.distributed import topology
from ppfleetx.errors import DataError, RunError
from ppfleetx.log import logger

_MOST_BATCHES_WITHOUT_TARGETS = 1000


class LoggingWindow(Callback):
    """Sums the updates since the last log line. That is saved, so a resumed run logs what an unbroken one would."""

    def __init__(self, config: Config) -> None:
        self._every = config.Engine.logging_freq
        self._efficiency = Efficiency(config.Global.peak_tflops)
        self._epoch_seconds = 0.0
        self._last: dict[str, float] = {}
        self._latest: Step | None = None
        self._reset()

    def on_step_end(self, engine: Run, step: Step) -> None:
        self._totals.include(step.update.totals)
        self._last = {"grad_norm": step.grad_norm, "lr": step.lr, "loss_scale": step.update.loss_scale}
        self._add(engine, step, updates=1, samples=step.batch.samples, flops=step.update.totals.flops)
        if step.step % self._every == 0 or engine.length.reached(engine.progress):
            self._log(engine, step)

    def on_skip(self, engine: Run, step: Step) -> None:
        self._add(engine, step, skipped=1, not_finite=step.update.skipped != "no targets")
        if self._counts["updates"] and engine.length.reached(engine.progress):
            self._log(engine, step)

    def on_epoch_end(self, engine: Run) -> None:
        engine.module.training_epoch_end({"epoch": engine.progress.epoch, "train_cost": self._epoch_seconds})
        self._epoch_seconds = 0.0

    def on_batch_end(self, engine: Run, task: Task) -> None:
        """A run that ends within a window or an epoch still reports it. One that is interrupted will go on."""
        if task != "fit" or not (engine.requests.stop or engine.length.reached(engine.progress)):
            return
        if self._counts["updates"] and self._latest is not None:
            self._log(engine, self._latest)
        if self._epoch_seconds:
            self.on_epoch_end(engine)

    def on_start(self, engine: Run, task: Task) -> None:
        self._epoch_seconds = 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._totals.sums, "tokens": self._totals.tokens, "counts": self._counts, "last": self._last}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals = Totals(dict(state["sums"]), state["tokens"])
        self._counts.update({name: count for name, count in state["counts"].items() if name in self._counts})
        self._last = state["last"]

    def _reset(self) -> None:
        self._totals = Totals()
        self._counts: dict[str, Any] = dict.fromkeys(
            ("updates", "samples", "skipped", "not_finite", "flops", "seconds"), 0
        )
        self._rank_seconds: Any = 0.0

    def _add(self, engine: Run, step: Step, **counts: float) -> None:
        self._latest = step
        self._rank_seconds = self._rank_seconds + engine.rank_times[:, 1:]
        counts.update(seconds=step.seconds)
        for name, count in counts.items():
            self._counts[name] += count
        self._epoch_seconds += step.seconds

    def _log(self, engine: Run, step: Step) -> None:
        counts, means, length = self._counts, self._totals.means(), engine.length
        step_time = counts["seconds"] / counts["updates"]
        stages = engine.rank_times[:, 0].astype(int).tolist()
        times = [
            RankTimes(stage, counts["seconds"], *seconds)
            for stage, seconds in zip(stages, self._rank_seconds.tolist(), strict=True)
        ]
        record: dict[str, Any] = {
            "kind": "train",
            "step": step.step,
            "epoch": engine.progress.epoch,
            **means,
            "grad_norm": self._last["grad_norm"],
            "lr": self._last["lr"],
            "samples": engine.progress.samples,
            "step_time": step_time,
            "tokens_per_s": self._totals.tokens / counts["seconds"] if self._totals.tokens else None,
            "samples_per_s": counts["samples"] / counts["seconds"],
            **self._efficiency.figures(counts["updates"], times, counts["flops"], engine.learner.precision.dtype),
            "skipped": counts["skipped"],
            "peak_memory": device.peak_memory(),
        }
        # A run whose data has no known end counts as one long epoch.
        has_epochs = length.batches_per_epoch is not None or length.epochs is not None
        log_dict: dict[str, Any] = {
            "epoch": engine.progress.epoch if has_epochs else 0,
            "total_epoch": length.total_epochs,
            "batch": step.batch.index if has_epochs else step.step - 1,
            "total_batch": length.batches_per_epoch if has_epochs else length.total_steps,
            "total_step": length.total_steps,
            "train_cost": step_time,
            "lr": record["lr"],
            "found_inf": int(counts["not_finite"] > 0),
            **means,
        }
        if engine.learner.precision.dtype != "float32":
            record["loss_scale"] = log_dict["loss_scale"] = self._last["loss_scale"]
        self._reset()
        engine.log(record)
        engine.console.training(record, log_dict, [name for name, mean in means.items() if mean is not None])
        engine.module.training_step_end(log_dict)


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
            engine.requests.save = True

    def on_epoch_end(self, engine: Run) -> None:
        if self._by_epoch and _is_due(engine.progress.epochs_done, self._settings.eval_freq):
            self._evaluate(engine)
        if self._by_epoch and _is_due(engine.progress.epochs_done, self._settings.save_load.save_epoch):
            engine.requests.save = True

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
