"""Turning the updates since the last log line into the next one."""

from __future__ import annotations

from typing import Any

from ppfleetx import device
from ppfleetx.config import Config
from ppfleetx.core.callbacks.base import Callback, Run
from ppfleetx.core.performance import Efficiency, RankTimes
from ppfleetx.core.types import Step, Task, Totals
from ppfleetx.distributed import topology


class LoggingWindow(Callback):
    """Its sums are saved with the run, so a resumed run logs what an unbroken one would."""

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
        self._add(step, updates=1, samples=step.batch.samples, flops=step.update.totals.flops)
        if step.step % self._every == 0 or engine.length.reached(engine.progress):
            self._log(engine, step)

    def on_skip(self, engine: Run, step: Step) -> None:
        self._add(step, skipped=1, not_finite=step.update.skipped != "no targets")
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
        self._counts.update(state["counts"])
        self._last = state["last"]

    def _reset(self) -> None:
        self._totals = Totals()
        self._counts: dict[str, Any] = dict.fromkeys(
            ("updates", "samples", "skipped", "not_finite", "flops", "seconds", "data_seconds", "busy_seconds"), 0
        )

    def _add(self, step: Step, **counts: float) -> None:
        self._latest = step
        busy = step.spans["forward"] + step.spans["backward"]
        counts.update(seconds=step.seconds, data_seconds=step.spans["data"], busy_seconds=busy)
        for name, count in counts.items():
            self._counts[name] += count
        self._epoch_seconds += step.seconds

    def _log(self, engine: Run, step: Step) -> None:
        counts, means, length = self._counts, self._totals.means(), engine.length
        step_time = counts["seconds"] / counts["updates"]
        times = RankTimes(topology.current().pp.rank, counts["seconds"], counts["data_seconds"], counts["busy_seconds"])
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
        engine.console.training(record, log_dict)
        engine.module.training_step_end(log_dict)
