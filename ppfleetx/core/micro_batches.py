"""Calling a module's hooks on the micro-batches of one global batch, and counting what they return."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

from ppfleetx import device
from ppfleetx.core.across_ranks import in_filler
from ppfleetx.core.hooks import ModuleHooks
from ppfleetx.core.metrics import LOGGED_BY_ENGINE, Feeding, SetMetrics, feeder
from ppfleetx.core.types import Hook, Loss, Number
from ppfleetx.data.loading.feed import GlobalBatch
from ppfleetx.data.loading.language_batch import last_check, lost_targets
from ppfleetx.distributed import topology
from ppfleetx.distributed.expert import routing
from ppfleetx.distributed.rng import seed_streams
from ppfleetx.distributed.timers import span
from ppfleetx.errors import ModuleError
from ppfleetx.ops import bounds
from ppfleetx.ops.precision import widened
from ppfleetx.optims.precision import Precision


class MicroBatches:
    """The `MicroBatchRunner` that an executor runs.

    The global batch's weight is known only after its last forward pass. So each loss is divided by a nominal weight,
    which keeps float16 gradients in range, and the `Learner` corrects the gradients afterwards.
    """

    def __init__(
        self,
        module: ModuleHooks,
        batch: GlobalBatch,
        hook: Hook,
        precision: Precision,
        seed: int,
        nominal_weight: Number | None = None,
        step: Callable[[Any], Any] | None = None,
        is_last: bool = False,
        optimizer: str | None = None,
        metrics: SetMetrics | None = None,
    ) -> None:
        """`nominal_weight` is that of gradients that are there already. `step` takes the place of the hook."""
        self._step = step or getattr(module, hook)
        if optimizer is not None and step is None:
            self._step = functools.partial(getattr(module, hook), optimizer=optimizer)
        self._module, self._batch, self._hook, self._precision = module, batch, hook, precision
        self._micro_batches = batch.micro_batches
        self._keys = (seed, hook if optimizer is None else f"{hook} {optimizer}", batch.position["samples"])
        self.count = len(batch.micro_batches)
        self.training = hook == "training_step"
        self.is_last = is_last and type(module).backward is ModuleHooks.backward
        self.predictions: list[tuple[int, Any]] = []
        """For `test_step`: each sample's index and output."""
        self.feedings: list[tuple[int, list[Feeding]]] = []
        """For the `metrics`, with each micro-batch's place in the global batch."""
        self._metrics = metrics if metrics and topology.current().same_samples.rank == 0 else None
        self._sums: list[tuple[str, Any, Any]] = []
        self._measures = step is None  # The module knows nothing of another function's batches.
        self._tokens: list[Any] = []
        self._flops = 0.0
        self._id_checks = bounds.Pending()
        self._batches = [self._pretreat(index) for index in range(self.count)]
        self._weights = [None if hook == "test_step" or step else module.loss_weight(batch) for batch in self._batches]
        self._checks = [last_check(batch) for batch in self._batches]
        self._nominal = nominal_weight
        self._summing: Any = None
        if self.training and nominal_weight is None and self._weights[0] is not None:
            real = zip(self._weights, self._micro_batches, strict=True)
            self._sum_over_ranks(total([weight for weight, micro in real if micro.samples]))
        self.pauses = self.training and self._nominal is None

    @property
    def nominal_weight(self) -> Number | None:
        """On an accelerator it may be a tensor, which the host does not wait for."""
        if self._summing is not None:
            self._summing.wait()
            self._summing, self._nominal = None, self._usable(total([self._nominal]))
        return self._nominal

    def run_whole(self, index: int, after_forward: Callable[[], None] = lambda: None) -> paddle.Tensor | None:
        result = self._call(index, "", self._step, self._batches[index])
        after_forward()
        return self._score(index, result)

    def as_loaded(self, index: int) -> Any:
        return self._micro_batches[index].batch

    def run_unit(self, index: int, name: str, unit: nn.Layer, hidden: Any) -> Any:
        return self._call(index, name, self._module.run_unit, unit, hidden, self._batches[index])

    def finish(self, index: int, output: Any) -> paddle.Tensor | None:
        hook = self._module.predict_from_output if self._hook == "test_step" else self._module.loss_from_output
        return self._score(index, self._call(index, "", hook, output, self._batches[index]))

    def backward(self, loss: paddle.Tensor) -> None:
        with span("backward"):
            self._module.backward(loss)

    # This rank's share of the totals. What several ranks saw alike, only the first reports.

    def sums(self) -> list[tuple[str, Any, Any]]:
        return self._sums if topology.current().reports_loss else []

    def tokens(self) -> list[Any]:
        return self._tokens if topology.current().same_samples.rank == 0 else []

    def flops(self) -> float:
        return self._flops if topology.current().same_samples.rank == 0 else 0.0

    def faults(self) -> list[Any]:
        """Flags, of which one is set if `check` would raise."""
        return [*self._id_checks.faults(), *(total([weight]) < 0 for _, _, weight in self.sums())]

    def check(self) -> None:
        self._id_checks.settle()
        for name, _, weight in self.sums():
            if (weight := _number(weight)) < 0:
                raise ModuleError(f"The weight of {name!r} is {weight:g}. It counts targets, so it is 0 or more.")

    def _pretreat(self, index: int) -> Any:
        batch = self._micro_batches[index].batch
        if getattr(self._module.pretreating_batch, "__func__", None) is ModuleHooks.pretreating_batch:
            return batch
        seed_streams(*self._keys, self._micro_batches[index].index, "batch")
        with self._within(index):
            return self._module.pretreating_batch(batch)

    def _call(self, index: int, unit: str, hook: Callable[..., Any], *arguments: Any) -> Any:
        seed_streams(*self._keys, self._micro_batches[index].index, "unit", unit)
        with span("forward"), self._precision.forward(), bounds.deferred(self._id_checks), self._within(index):
            return hook(*arguments)

    @contextlib.contextmanager
    def _within(self, index: int) -> Iterator[None]:
        micro, metrics = self._micro_batches[index], self._metrics

        def feed(arguments: Sequence[Any], only: str | None) -> None:
            if metrics is not None and micro.samples:
                self.feedings.append((micro.index, metrics.compute(arguments, only)))

        was_filler, fed = in_filler.set(not micro.samples), feeder.set(feed)
        try:
            with routing.in_micro_batch(lambda: self._factor(index), self.training and micro.samples > 0):
                yield
        finally:
            in_filler.reset(was_filler)
            feeder.reset(fed)

    def _score(self, index: int, result: Any) -> paddle.Tensor | None:
        micro = self._micro_batches[index]
        if self._hook == "test_step" and not isinstance(result, Loss) and not _is_scalar(result, micro.samples):
            self._keep_predictions(index, result)
            return None
        loss = self._as_loss(index, result)
        if micro.samples:
            self._count(index, loss)
        if not self.training:
            return None
        if loss.sum.stop_gradient:
            raise ModuleError(
                f"The loss from {type(self._module).__name__} depends on no trainable weight. "
                "Return the tensor itself, not a detached copy."
            )
        if self._nominal is None and isinstance(result, paddle.Tensor):
            self._nominal = self._batch.samples
        elif self._nominal is None:
            self._sum_over_ranks(total([loss.weight]) * self.count)
        factor, shares = self._factor(index), topology.current().cp.size
        factor = factor if shares == 1 else factor / shares
        return loss.sum * (factor.astype(loss.sum.dtype) if isinstance(factor, paddle.Tensor) else factor)

    def _factor(self, index: int) -> Any:
        nominal: Any = self.nominal_weight
        # A filler runs only so that this rank takes part in every exchange.
        return self._precision.loss_scale / nominal if self._micro_batches[index].samples else 0.0

    def _as_loss(self, index: int, result: Any) -> Loss:
        if isinstance(result, tuple) and len(result) in (2, 3) and _is_number(result[1]):
            result = Loss(*result)
        value = result.sum if isinstance(result, Loss) else result
        if not self.training and _is_number(value) and not isinstance(value, paddle.Tensor):
            value = device.to_tensor(_number(value), "float64")
        if not isinstance(value, paddle.Tensor) or value.size != 1:
            found = (
                f"a tensor of shape {list(value.shape)}" if isinstance(value, paddle.Tensor) else type(value).__name__
            )
            raise ModuleError(
                f"{type(self._module).__name__}.{self._hook} gave {found} as its loss. "
                "Return a mean as a tensor of one element, or Loss(sum, weight)."
            )
        value = value if value.dtype in (paddle.float32, paddle.float64) else value.astype("float32")
        if isinstance(result, Loss):
            if not _is_number(result.weight) or not isinstance(result.metrics, Mapping | None):
                raise ModuleError(
                    f"{type(self._module).__name__}.{self._hook} must give Loss(sum, weight, metrics) one number "
                    "as its weight, and a dictionary as its metrics."
                )
            return Loss(value, result.weight, result.metrics or {}, result.predictions)
        declared, batch = self._weights[index], self._batches[index]
        if declared is not None and lost_targets(batch, self._checks[index]):
            declared = self._module.loss_weight(batch)
        weight = max(self._micro_batches[index].samples, 1) if declared is None else _number(declared)
        return Loss(value * weight, weight)

    def _count(self, index: int, loss: Loss) -> None:
        self._sums.append(("loss", loss.sum.detach(), _detached(loss.weight)))
        for name, metric in loss.metrics.items():
            value, weight = metric if isinstance(metric, tuple) else (metric, loss.weight)
            if name in LOGGED_BY_ENGINE:
                raise ModuleError(f"The engine logs a metric of its own as {name!r}. Give yours another name.")
            if not (_is_number(value) and _is_number(weight)):
                raise ModuleError(f"The metric {name!r} must be one number, or a sum and a weight.")
            self._sums.append((name, _detached(value), _detached(weight)))
        if self._measures and (tokens := self._module.count_tokens(self._batches[index])) is not None:
            self._tokens.append(tokens)
        if self._measures and self.training:
            self._flops += self._module.count_flops(self._batches[index]) or 0.0
        if self._hook == "test_step":
            self._keep_predictions(index, loss.predictions, batch_loss=loss)

    def _keep_predictions(self, index: int, outputs: Any, batch_loss: Loss | None = None) -> None:
        micro = self._micro_batches[index]
        if not micro.samples or topology.current().same_samples.rank != 0:
            return
        if outputs is None and batch_loss is not None:
            mean = _number(batch_loss.sum) / weight if (weight := _number(batch_loss.weight)) else None
            outputs = {"batch_loss": [mean] * micro.samples}
        named = outputs if isinstance(outputs, Mapping) else {"output": outputs}
        columns = {name: _per_sample(column, micro.samples, name) for name, column in named.items()}
        for row, sample in enumerate(micro.sample_ids):
            self.predictions.append((int(sample), {name: column[row] for name, column in columns.items()}))

    def _sum_over_ranks(self, weight: Number) -> None:
        axis = topology.current().data
        if axis.size == 1:
            self._nominal = self._usable(weight)
            return
        self._nominal = (
            weight.reshape([1]) if isinstance(weight, paddle.Tensor) else device.to_tensor([weight], "float64")
        )
        self._summing = dist.stream.all_reduce(self._nominal, group=axis.group, sync_op=False)

    def _usable(self, weight: Number) -> Number:
        if isinstance(weight, paddle.Tensor):
            usable = paddle.logical_and(weight > 0, weight.isfinite())
            return paddle.where(usable, weight, paddle.full([], self._batch.samples, weight.dtype))
        return weight if 0 < weight < float("inf") else float(self._batch.samples)


def total(numbers: Sequence[Any]) -> Number:
    """Their float64 sum. If any is on an accelerator, so is the sum."""
    remote = [number for number in numbers if isinstance(number, paddle.Tensor) and not number.place.is_cpu_place()]
    identities = set(map(id, remote))
    here = sum((_number(number) for number in numbers if id(number) not in identities), 0.0)
    if not remote:
        return here
    terms = [widened(number.detach()).astype("float64").reshape([]) for number in remote]
    return paddle.add_n([paddle.full([], here, "float64"), *terms])


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) or (
        isinstance(value, paddle.Tensor | np.ndarray) and value.size == 1
    )


def _is_scalar(result: Any, samples: int) -> bool:
    """Whether what `test_step` returned is a loss, and not one output a sample."""
    return _is_number(result) and (samples != 1 or not getattr(result, "shape", ()))


def _number(value: Any) -> float:
    if isinstance(value, paddle.Tensor):
        return float((value.astype("float32") if value.dtype == paddle.bfloat16 else value).item())
    return float(value.item() if isinstance(value, np.ndarray) else value)


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, paddle.Tensor) else value


def _plain(value: Any) -> Any:
    if isinstance(value, paddle.Tensor):
        return (value.astype("float32") if value.dtype == paddle.bfloat16 else value).numpy().tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _per_sample(column: Any, samples: int, name: str) -> list[Any]:
    if isinstance(column, tuple):  # Several outputs of one model.
        return [list(row) for row in zip(*(_per_sample(part, samples, name) for part in column), strict=True)]
    rows = _plain(column)
    if not isinstance(rows, list) or len(rows) != samples:
        found = f"{len(rows)} entries" if isinstance(rows, list) else type(column).__name__
        raise ModuleError(
            f"test_step gave {found} as {name!r} for {samples} samples. "
            "Return a tensor or list with one entry a sample, or a tuple or mapping of those."
        )
    return rows
