"""Learning-rate schedules.

Each is a formula of `last_epoch`, the count of finished updates (or epochs), so a resumed run needs only that count.
"""

from __future__ import annotations

import bisect
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler, ReduceOnPlateau

from ppfleetx import _fleetx_paths
from ppfleetx import paddle_private as private
from ppfleetx.config import construct, load_named
from ppfleetx.config.resolving import check_schedule
from ppfleetx.config.schema import optimizer as keys
from ppfleetx.errors import ConfigError
from ppfleetx.log import notice

Formula = Callable[[int], float]


class Schedule(LRScheduler):
    def __init__(self, formula: Formula, highest_rate: float) -> None:
        self.formula = formula
        super().__init__(highest_rate)

    def get_lr(self) -> float:
        return self.formula(self.last_epoch)


def build_lr_scheduler(lr_config: Mapping[str, Any] | float) -> LRScheduler | float:
    """The schedule that `Optimizer.lr` describes. Without a `name` it is a plain number."""
    lr = check_schedule(lr_config)
    match lr:
        case keys.ConstantKeys():
            return lr.learning_rate
        case keys.WarmupCosineKeys():
            return Schedule(_warmup_cosine(lr), lr.max_lr)
        case keys.WarmupStableDecayKeys():
            return Schedule(_warmup_stable_decay(lr), lr.learning_rate)
        case keys.LinearKeys():
            return Schedule(_linear(lr), lr.learning_rate)
        case keys.ViTScheduleKeys():
            return Schedule(_vit(lr), lr.learning_rate)
        case keys.MultiStepKeys():
            return Schedule(_multi_step(lr), lr.learning_rate)
        case keys.CosineKeys():
            return Schedule(_cosine_by_epochs(lr), lr.learning_rate)
    return _users_own(lr)


def _warmup_cosine(lr: keys.WarmupCosineKeys) -> Formula:
    end = lr.decay_steps or _run_length(lr, "decay_steps")
    warmup = lr.warmup_rate * end
    # PaddleFleetX's first version counts from 1; its last, whose recipes set use_increments, from 0.
    first = 0 if lr.use_increments else 1

    def formula(done: int) -> float:
        count = done + first
        if warmup > 0 and count <= warmup:
            return lr.max_lr * count / warmup
        return lr.min_lr + (lr.max_lr - lr.min_lr) * _half_cosine(_progress(count, warmup, end))

    return formula


def _linear(lr: keys.LinearKeys) -> Formula:
    end = _run_length(lr)
    warmup = _updates(lr.warmup, end)
    return lambda done: lr.learning_rate * (done / warmup if done < warmup else 1 - _progress(done, 0, end))


def _warmup_stable_decay(lr: keys.WarmupStableDecayKeys) -> Formula:
    end = _run_length(lr)
    warmup, start = _updates(lr.warmup, end), end - _updates(lr.decay, end)
    if warmup > start or lr.min_lr > lr.learning_rate:
        raise ConfigError(
            f"Optimizer.lr: warmup and decay must fit into the run's {end} updates, and min_lr under learning_rate."
        )
    shapes = {"linear": lambda part: 1 - part, "cosine": _half_cosine, "1-sqrt": lambda part: 1 - math.sqrt(part)}

    def formula(done: int) -> float:
        if done < start:
            return lr.learning_rate * (done / warmup if done < warmup else 1)
        return lr.min_lr + (lr.learning_rate - lr.min_lr) * shapes[lr.decay_type](_progress(done, start, end))

    return formula


def _updates(length: float, end: int) -> int:
    return length if isinstance(length, int) else math.floor(length * end)


def _vit(lr: keys.ViTScheduleKeys) -> Formula:
    end = _run_length(lr)
    warmup = min(lr.warmup_steps, end - 1)

    def formula(done: int) -> float:
        if done < warmup:
            return lr.learning_rate * done / warmup
        progress = _progress(done, warmup, end)
        if lr.decay_type == "cosine":
            return lr.learning_rate * _half_cosine(progress)
        return lr.linear_end + (lr.learning_rate - lr.linear_end) * (1 - progress)

    return formula


def _multi_step(lr: keys.MultiStepKeys) -> Formula:
    return lambda done: lr.learning_rate * lr.gamma ** bisect.bisect_right(lr.milestones, done)


def _cosine_by_epochs(lr: keys.CosineKeys) -> Formula:
    if lr.run_mode == "epoch" and lr.update_unit == "step":
        raise ConfigError("Optimizer.lr.update_unit=step needs Optimizer.lr.run_mode=step.")
    counts_per_epoch = 1 if lr.run_mode == "epoch" else lr.step_each_epoch
    if counts_per_epoch is None:
        raise ConfigError("CosineDecay needs the length of an epoch. Set Optimizer.lr.step_each_epoch.")
    end = _run_length(lr) / counts_per_epoch
    if lr.warmups >= end:
        raise ConfigError(f"Optimizer.lr.warmups={lr.warmups} must be less than the run's {end:g} epochs.")

    def formula(done: int) -> float:
        epoch = done // counts_per_epoch if lr.update_unit == "epoch" else done / counts_per_epoch
        if epoch < lr.warmups:
            return lr.learning_rate * epoch / lr.warmups
        return lr.learning_rate * _half_cosine(_progress(epoch, lr.warmups, end))

    return formula


def _users_own(lr: keys.ScheduleKeys) -> LRScheduler:
    factory = load_named(lr.name, {}, "Optimizer.lr.name")
    wanted = inspect.signature(factory).parameters
    lengths = lr.model_dump(include={"total_steps", "epochs", "step_each_epoch"} & set(wanted), exclude_none=True)
    scheduler = construct(factory, lengths | (lr.model_extra or {}), "Optimizer.lr")
    if not isinstance(scheduler, LRScheduler):
        raise ConfigError(f"Optimizer.lr.name: {lr.name} must be a paddle.optimizer.lr.LRScheduler.")
    return scheduler


def _run_length(lr: keys.ScheduleKeys, key: str = "total_steps") -> int:
    """The run's length in what the schedule counts."""
    if lr.run_mode == "epoch":
        if lr.epochs:
            return lr.epochs
        if lr.total_steps and lr.step_each_epoch:
            return math.ceil(lr.total_steps / lr.step_each_epoch)
        raise ConfigError(f"{lr.name} needs the number of epochs. Set Engine.num_train_epochs.")
    if lr.total_steps:
        return lr.total_steps
    if lr.epochs and lr.step_each_epoch:
        return lr.epochs * lr.step_each_epoch
    raise ConfigError(
        f"{lr.name} needs the run's number of updates, which the data does not give. Set Optimizer.lr.{key}."
    )


def _progress(count: float, start: float, end: float) -> float:
    return 1.0 if count >= end else (count - start) / (end - start)


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


# Advancing, saving and restoring an optimizer's learning rate.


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
        use_rate(self._optimizer, build_lr_scheduler({**self._settings, **known}))
        self.load_state_dict(saved)

    def after_update(self) -> None:
        if not self._per_epoch:
            self._advance()

    def after_epoch(self) -> None:
        if self._per_epoch:
            self._advance()

    def after_evaluation(self, value: float, mode: str = "min") -> None:
        """`mode` says which values of the monitored metric are better."""
        if isinstance(self._schedule, ReduceOnPlateau):
            if self._schedule.mode != mode:
                notice(
                    f"ReduceOnPlateau has mode={self._schedule.mode!r}, and is given Engine.monitor.metric, whose mode "
                    f"is {mode}. Set Engine.monitor to the metric that it should follow."
                )
            self._schedule.step(value)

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
        rate = private.learning_rate.of(self._optimizer)
        return rate if isinstance(rate, LRScheduler) else None

    def _advance(self) -> None:
        if self._schedule is None:
            self._saved = {"last_epoch": self._saved.get("last_epoch", 0) + 1}
        elif not isinstance(self._schedule, ReduceOnPlateau):
            self._schedule.step()


class Rates:
    """Several optimizers' rates, which advance together. The first is the one logged."""

    def __init__(self, rates: Mapping[str, Rate]) -> None:
        self._rates = rates

    @property
    def _distinct(self) -> list[Rate]:
        """Optimizers may share a schedule, which must advance once."""
        return list({id(rate._schedule or rate): rate for rate in self._rates.values()}.values())

    @property
    def value(self) -> float:
        return next(iter(self._rates.values())).value

    def prepare(self, *lengths: int | None) -> None:
        """They came with their schedules, so there is nothing to build."""

    def after_update(self) -> None:
        for rate in self._distinct:
            rate.after_update()

    def after_epoch(self) -> None:
        for rate in self._distinct:
            rate.after_epoch()

    def after_evaluation(self, value: float, mode: str = "min") -> None:
        for rate in self._distinct:
            rate.after_evaluation(value, mode)

    def state_dict(self) -> dict[str, Any]:
        return {name: rate.state_dict() for name, rate in self._rates.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, rate in self._rates.items():
            rate.load_state_dict(state[name])


def use_rate(optimizer: Optimizer, rate: LRScheduler | float) -> None:
    if isinstance(rate, LRScheduler):
        optimizer.set_lr_scheduler(rate)
    else:
        private.learning_rate.set(optimizer, float(rate))  # `set_lr` refuses to replace a schedule.
        optimizer.set_lr(float(rate))


_fleetx_paths.add_names(globals())
