"""Metrics over a whole evaluation set, such as AUC or F1, which no sum over batches gives."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.metric import Metric

from ppfleetx import device
from ppfleetx.errors import ModuleError
from ppfleetx.ops.precision import widened

Feeding = tuple[str, list[Any]]
"""A metric's name, and the arguments of one `update`."""

feeder: contextvars.ContextVar[Callable[[Sequence[Any], str | None], None] | None] = contextvars.ContextVar(
    "feeder", default=None
)
"""Set while an evaluation runs a micro-batch that counts."""

LOGGED_BY_ENGINE = {
    *("kind", "step", "epoch", "loss", "grad_norm", "lr", "loss_scale", "samples", "skipped", "peak_memory", "seconds"),
    *("step_time", "data_time", "tokens_per_s", "samples_per_s", "tflops_per_s", "mfu", "slowest_rank", "slowest_lag"),
}


class SetMetrics:
    """Every rank updates each metric with all ranks' samples, in their order, so all find the same value."""

    def __init__(self, declared: Any) -> None:
        if isinstance(declared, Metric):
            declared = [declared]
        if isinstance(declared, list | tuple) and all(isinstance(metric, Metric) for metric in declared):
            names = [as_list(metric.name())[0] for metric in declared]
            declared = dict(zip(names, declared, strict=True)) if len(set(names)) == len(names) else declared
        declared = {} if declared is None else declared
        if not isinstance(declared, Mapping) or not all(map(_is_metric, declared.values())):
            raise ModuleError(
                "evaluation_metrics must return a dictionary that gives each name a paddle.metric.Metric or a function."
            )
        self._metrics: dict[str, Metric] = {
            name: metric if isinstance(metric, Metric) else _OverAllSamples(name, metric)
            for name, metric in declared.items()
        }
        self._unfed = set(self._metrics)
        for metric in self._metrics.values():
            metric.reset()

    def __bool__(self) -> bool:
        return bool(self._metrics)

    def compute(self, arguments: Sequence[Any], only: str | None) -> list[Feeding]:
        """The part of the work that stays on the rank which has the samples."""
        if only is not None and only not in self._metrics:
            raise ModuleError(f"feed_metrics names {only!r}, which is not among the module's evaluation_metrics.")
        return [
            (name, [_on_host(part) for part in as_list(metric.compute(*map(_plain_tensor, arguments)))])
            for name, metric in self._metrics.items()
            if only in (None, name)
        ]

    def update(self, feedings: Sequence[Feeding]) -> None:
        for name, arguments in feedings:
            self._metrics[name].update(*arguments)
            self._unfed.discard(name)

    def results(self, taken: Sequence[str]) -> dict[str, float]:
        """`taken` are the names of the evaluation's other metrics."""
        if self._unfed:
            raise ModuleError(
                f"The metric {min(self._unfed)!r} got no sample. Call self.feed_metrics(...) in validation_step, "
                "or under a pipeline in loss_from_output."
            )
        results: dict[str, float] = {}
        for key, metric in self._metrics.items():
            try:
                named = {name: float(value) for name, value in _named(key, metric).items()}
            except Exception as error:
                raise ModuleError(f"The metric {key!r} gave no number: {type(error).__name__}: {error}") from error
            for name, value in named.items():
                if name in LOGGED_BY_ENGINE or name in taken or name in results:
                    raise ModuleError(f"An evaluation has two metrics named {name!r}. Give yours another name.")
                results[name] = value
        return results


class _OverAllSamples(Metric):
    """A function of the whole set's arrays."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function = name, function
        self._parts: list[tuple[Any, ...]] = []

    def name(self) -> str:
        return self._name

    def reset(self) -> None:
        self._parts = []

    def update(self, *arrays: Any) -> None:
        self._parts.append(arrays)

    def accumulate(self) -> Any:
        return self._function(*map(_joined, zip(*self._parts, strict=True)))


def _joined(parts: Sequence[Any]) -> Any:
    if all(isinstance(part, list) for part in parts):
        return [item for part in parts for item in part]
    return np.concatenate([np.atleast_1d(part) for part in parts])


def _named(key: str, metric: Metric) -> Mapping[str, Any]:
    result = metric.accumulate()
    if isinstance(result, Mapping):
        return result
    values = np.ravel(result).tolist()
    if len(values) == 1:
        return {key: values[0]}
    names = as_list(metric.name())
    if len(names) != len(values):
        names = [f"{key}_{index}" for index in range(len(values))]
    return dict(zip(names, values, strict=True))


def _is_metric(value: Any) -> bool:
    return isinstance(value, Metric) or (callable(value) and not isinstance(value, type))


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _plain_tensor(value: Any) -> Any:
    return widened(value.detach()) if isinstance(value, paddle.Tensor) else value


def _on_host(value: Any) -> Any:
    return np.array(device.host_array(widened(value))) if isinstance(value, paddle.Tensor) else value
