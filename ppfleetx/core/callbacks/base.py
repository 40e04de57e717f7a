"""The hooks through which the engine tells of a run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ppfleetx.core.learner import Update
from ppfleetx.data.loading.feed import GlobalBatch

if TYPE_CHECKING:
    from ppfleetx.core.engine import EagerEngine

Task = Literal["fit", "evaluate", "predict"]


@dataclass(frozen=True)
class Step:
    """One global batch of training. Its figures cover all ranks."""

    step: int
    """Updates applied so far, this one included."""
    update: Update
    batch: GlobalBatch
    seconds: float
    """On this rank, with the wait for data."""
    spans: dict[str, float]
    """Those seconds by kind of work: data, forward, backward, communication, optimizer."""

    @property
    def loss(self) -> float:
        return self.update.totals.means().get("loss", float("nan"))

    @property
    def grad_norm(self) -> float:
        return self.update.grad_norm

    @property
    def lr(self) -> float:
        return self.update.lr


class Callback:
    """Every rank calls every hook. A hook may call the engine's `request_save` and `request_stop` on any rank."""

    def on_start(self, engine: EagerEngine, task: Task) -> None:
        """At the start of `fit`, after resuming, or of `evaluate` or `predict` when those are called alone."""

    def on_step_end(self, engine: EagerEngine, step: Step) -> None:
        """After an update."""

    def on_skip(self, engine: EagerEngine, step: Step) -> None:
        """After a batch whose update was not applied; `step.update.skipped` says why."""

    def on_epoch_end(self, engine: EagerEngine) -> None: ...

    def on_batch_end(self, engine: EagerEngine, task: Task) -> None:
        """After all else that follows a global batch. An evaluation's have the task `evaluate`, also within `fit`."""

    def on_log(self, engine: EagerEngine, record: dict[str, Any]) -> None:
        """For each line of metrics.jsonl, that of an evaluation too."""

    def on_text(self, engine: EagerEngine, tag: str, text: str) -> None: ...

    def on_histogram(self, engine: EagerEngine, tag: str, values: Sequence[float]) -> None: ...

    def on_save(self, engine: EagerEngine, path: Path) -> None:
        """After a save has begun. It may still be being written."""

    def on_end(self, engine: EagerEngine, task: Task) -> None:
        """After each `on_start`, also when this rank alone has failed: exchange nothing with other ranks here."""

    def state_dict(self) -> dict[str, Any]:
        """What to keep in checkpoints: JSON values, arrays and tensors. The first rank's is kept."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
