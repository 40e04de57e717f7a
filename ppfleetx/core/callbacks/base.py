"""Callbacks, the run that they are handed, and what they may ask of it."""

from __future__ import annotations

import contextlib
import itertools
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, Literal

import numpy as np

from ppfleetx.checkpoint import Store
from ppfleetx.config import Config
from ppfleetx.core.console import Console
from ppfleetx.core.hooks import ModuleHooks
from ppfleetx.core.learner import Learner
from ppfleetx.core.summary import gather_fields
from ppfleetx.core.types import Length, Progress, Step, Task
from ppfleetx.data.loading.batches import GlobalBatch
from ppfleetx.distributed import topology
from ppfleetx.errors import Stopped
from ppfleetx.log import logger

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Callback:
    """Every rank calls every hook. A hook may call the engine's `request_save` and `request_stop` on any rank."""

    def on_start(self, engine: Run, task: Task) -> None:
        """At the start of `fit`, after resuming, or of `evaluate` or `predict` when those are called alone."""

    def on_step_end(self, engine: Run, step: Step) -> None:
        """After an update."""

    def on_skip(self, engine: Run, step: Step) -> None:
        """After a batch whose update was not applied; `step.update.skipped` says why."""

    def on_epoch_end(self, engine: Run) -> None: ...

    def on_batch_end(self, engine: Run, task: Task) -> None:
        """After all else that follows a global batch. An evaluation's have the task `evaluate`, also within `fit`."""

    def on_log(self, engine: Run, record: dict[str, Any]) -> None:
        """For each line of metrics.jsonl, that of an evaluation too."""

    def on_text(self, engine: Run, tag: str, text: str) -> None: ...

    def on_histogram(self, engine: Run, tag: str, values: Sequence[float]) -> None: ...

    def on_save(self, engine: Run, path: Path) -> None:
        """After a save has begun. It may still be being written."""

    def on_end(self, engine: Run, task: Task) -> None:
        """After each `on_start`, also when this rank alone has failed: exchange nothing with other ranks here."""

    def state_dict(self) -> dict[str, Any]:
        """What to keep in checkpoints: JSON values, arrays and tensors. The first rank's is kept."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Run(ABC):
    """The state of an engine, and what its callbacks and its module may ask of it. `EagerEngine` is one."""

    learner: Learner

    def __init__(self, configs: Config, module: ModuleHooks, mode: str) -> None:
        self.configs, self.module, self.mode = configs, module, mode
        self.requests = Requests(configs.Engine.time_limit)
        self.progress, self.length, self.console = Progress(), Length(), Console()
        self.store = Store(configs.Engine.save_load)
        self.callbacks: list[Callback] = []
        self.rank_times = np.zeros((0, 3))
        """For the latest batch of `fit`, each rank's pipeline stage and its seconds waiting for data and computing."""
        self.learners: dict[str, Learner] = {}
        """All that checkpoints hold, by name."""
        self.resumed_own_run = False
        """Whether the checkpoint that was loaded lies in `output_dir`."""
        self._task: Task | None = None
        self._batches: Iterator[GlobalBatch] = iter(())

    @abstractmethod
    def save(
        self,
        epoch: int | None = None,
        step: int | None = None,
        *,
        tag: str | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> Path: ...

    @abstractmethod
    def evaluate(self, epoch: int | None = 1, valid_data_loader: Any = None) -> dict[str, Any]: ...

    @abstractmethod
    def validate(self) -> bool: ...

    def _peek_batch(self) -> GlobalBatch | None:
        """The one that `fit` will train on next, if there is one."""
        self._batches, ahead = itertools.tee(self._batches)
        return next(ahead, None)

    def request_save(self) -> None:
        """Save when this step's hooks have run."""
        self.requests.ask("save")

    def request_stop(self) -> None:
        """End `fit`, with a checkpoint, when this step's hooks have run."""
        self.requests.ask("stop")

    def log(self, record: dict[str, Any]) -> None:
        """Add a line to metrics.jsonl. It needs a `kind`, and gets the current `step`."""
        self.emit("on_log", {"kind": record["kind"], "step": self.progress.step, **record})

    def log_text(self, tag: str, text: str) -> None:
        """Show a text in VisualDL. The first rank's counts."""
        self.emit("on_text", tag, text)

    def log_histogram(self, tag: str, values: Sequence[float]) -> None:
        self.emit("on_histogram", tag, values)

    def emit(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            try:
                getattr(callback, hook)(self, *arguments)
            except Stopped:
                # A signal has cut the hook's own evaluation short. `fit` stops too, but only once it has saved.
                if self._task != "fit" or not self.requests.signal:
                    raise


class Requests:
    """Wishes to save or stop, which may arise on one rank and must be acted on by all at the same step."""

    def __init__(self, time_limit: float | None) -> None:
        self._deadline = None if time_limit is None else time.monotonic() + time_limit
        self.save = False
        self.stop = False
        """A callback has ended training, which is no failure."""
        self.signal = 0
        """What all ranks have agreed on. A time limit counts as SIGTERM."""
        self.votes_after_hooks = True
        """Whether `agree` exchanges a message of its own after each step. Users' hooks may ask for something there."""
        self._asked: set[str] = set()
        self._received = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        self.save, self.stop, self.signal, self._received = False, False, 0, 0
        self._asked.clear()
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in _SIGNALS:
                    stack.callback(signal.signal, number, signal.signal(number, self._receive) or signal.SIG_DFL)
            yield

    def ask(self, wish: Literal["save", "stop"]) -> None:
        """Perhaps on this rank alone. Setting `save` or `stop` is for what all ranks decide alike."""
        if self.votes_after_hooks:
            setattr(self, wish, True)
        else:
            self._asked.add(wish)

    def ballot(self) -> list[float]:
        late = self._deadline is not None and time.monotonic() > self._deadline
        return [self.save or "save" in self._asked, self.stop or "stop" in self._asked, self._received, late]

    def agree(self, ballots: np.ndarray | None = None) -> None:
        """All ranks call this at the same point. `ballots` are those that have travelled with an update."""
        if ballots is None or self.votes_after_hooks:
            ballots = gather_fields({"": self.ballot()})[""]
        wishes = ballots.max(axis=0).astype(int).tolist()
        self.save, self.stop = self.save or bool(wishes[0]), self.stop or bool(wishes[1])
        if self.save:
            self._asked.discard("save")
        if not self.signal and (wishes[2] or wishes[3]):
            self.signal = wishes[2] or signal.SIGTERM
            cause = signal.Signals(wishes[2]).name if wishes[2] else "Engine.time_limit"
            logger.info("Stopping for %s.", cause)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        # A launcher passes on the Ctrl-C that its ranks have had already, so only one process can tell a second one.
        if self._received and number == signal.SIGINT and topology.current().world.size == 1:
            raise KeyboardInterrupt
        self._received = self._received or number
