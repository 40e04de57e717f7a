"""Forward passes without gradients or hooks, in any layout, and sharing out other work among the same ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import nn

from ppfleetx import ops
from ppfleetx.core import Learner, loops
from ppfleetx.data.loading.batches import round_up
from ppfleetx.distributed import topology
from ppfleetx.posttrain.rollout.experience import Experience

T = TypeVar("T")
Read = Callable[[paddle.Tensor, Experience], paddle.Tensor]
"""From the last block's output to values whose first axis is the batch's places."""


def logprobs_from_output(module: Any, output: Any, batch: Experience, temperature: float) -> paddle.Tensor:
    """Of the own tokens, under the distribution that sampling at `temperature` draws from. The head is chunked."""
    hidden = module.model.norm(output)
    if temperature != 1:  # The head has no bias, so this divides the logits.
        hidden = ops.to_float32(hidden) / temperature
    return -batch.pick(module._token_losses(hidden, batch))


def read_batches(learner: Learner, batches: Sequence[Experience], read: Read) -> list[np.ndarray]:
    """All ranks call it together, with as many batches as a global batch could have. Every stage gets the results."""
    module: Any = learner.module
    stages = topology.current().pp
    if stages.size == 1:
        with learner.predicting():
            found = [read(module._run_layers(batch), batch).numpy() for batch in batches]
    else:
        with learner.evaluating(), paddle.no_grad():
            learner.executor.run(runner := _Stages(learner, batches, read))
        found = stages.gather([runner.found[index] for index in sorted(runner.found)])[-1]
    return [values[: len(batch.places)] for values, batch in zip(found, batches, strict=True)]


def read_rows(
    learner: Learner, rows: Sequence[Any], size: int, build: Callable[[Sequence[Any]], Experience], read: Read
) -> list[np.ndarray]:
    """The values of each of this data rank's rows, which go through the model `size` at a time."""
    batches = [build(rows[start : start + size]) for start in range(0, len(rows), size)]
    count = round_up(max(topology.current().data.gather(len(batches))), loops.micro_batch_multiple(learner.config))
    fillers = [Experience.of_last_tokens([[0, 0]]) for _ in range(count - len(batches))]
    found = read_batches(learner, batches + fillers, read) if count else []
    return [row for batch, values in zip(batches, found, strict=False) for row in batch.by_row(values)]


class _Stages:
    """A `MicroBatchRunner` for a pipeline."""

    training = is_last = pauses = False

    def __init__(self, learner: Learner, batches: Sequence[Experience], read: Read) -> None:
        self._learner, self._batches, self._read = learner, batches, read
        self.count = len(batches)
        self.found: dict[int, np.ndarray] = {}

    def as_loaded(self, index: int) -> Any:
        return self._batches[index]

    def run_unit(self, index: int, name: str, unit: nn.Layer, hidden: Any) -> Any:
        with self._learner.precision.forward():
            return self._learner.module.run_unit(unit, hidden, self._batches[index])

    def finish(self, index: int, output: Any) -> None:
        with self._learner.precision.forward():
            self.found[index] = self._read(output, self._batches[index]).numpy()

    def run_whole(self, index: int, after_forward: Any = None) -> None:
        raise AssertionError("A pipeline runs units.")

    def backward(self, loss: paddle.Tensor) -> None:
        raise AssertionError("Nothing is trained.")


def own_share(items: Sequence[T]) -> list[T]:
    """The ranks that hold parts of one model have the same items. Each takes some, for work that needs no model."""
    job = topology.current()
    return list(
        items[job.pp.rank * job.same_samples.size + job.same_samples.rank :: job.pp.size * job.same_samples.size]
    )


def join_shares(mine: list[T]) -> list[T]:
    """A result for each item, from those for every rank's `own_share`."""
    job = topology.current()
    parts = [part for stage in job.pp.gather(job.same_samples.gather(mine)) for part in stage]
    return [parts[index % len(parts)][index // len(parts)] for index in range(sum(map(len, parts)))]
