"""The loop that runs the model for all requests together."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ppfleetx.errors import FleetXError
from ppfleetx.generation import Completion, Generator
from ppfleetx.log import logger


class Progress(NamedTuple):
    """One of a job's completions has come this far. Its lists only grow, so another thread may read up to here."""

    choice: int
    tokens: int
    finish_reason: str | None


@dataclass(frozen=True, eq=False)
class Job:
    completions: Sequence[Completion]
    tell: Callable[[Progress | Exception], None]
    """Called from any thread."""
    every_token: bool


class Scheduler:
    """One thread calls `run`; any other may call the rest."""

    def __init__(self, generator: Generator, max_queue: int) -> None:
        self.generator = generator
        self.capacity = generator.max_batch_size + max_queue
        self._batch = generator.new_batch()
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._owners: dict[Completion, tuple[Job, int]] = {}
        self._lock = threading.Lock()
        self._stopped = False
        self._refusal: Exception | None = None

    def __len__(self) -> int:
        """The completions that are running or waiting."""
        return len(self._owners)

    def submit(self, job: Job) -> bool:
        """False if there is no room."""
        with self._lock:
            if self._refusal is not None:
                job.tell(self._refusal)
                return True
            if len(self._owners) + len(job.completions) > self.capacity:
                return False
            self._owners.update({completion: (job, choice) for choice, completion in enumerate(job.completions)})
            self._inbox.put(lambda: self._add(job))
        return True

    def cancel(self, job: Job) -> None:
        self._inbox.put(lambda: self._drop(job))

    def refuse_all(self, error: Exception) -> None:
        """Fail the jobs in flight, without waiting for the step that is running, and any that come later."""
        with self._lock:
            self._refusal, jobs = error, {job for job, _ in self._owners.values()}
        for job in jobs:
            job.tell(error)
            self.cancel(job)

    def stop(self) -> None:
        self._stopped = True
        self._inbox.put(lambda: None)

    def run(self) -> None:
        while not self._stopped:
            if self._batch and self._inbox.empty():
                self._step()
            else:
                self._inbox.get()()

    def _add(self, job: Job) -> None:
        for completion in job.completions:
            if completion in self._owners:  # Not if a failure has ended the job already.
                self._batch.add(completion)

    def _drop(self, job: Job) -> None:
        for completion in job.completions:
            if completion in self._owners:
                self._batch.drop(completion)
                with self._lock:
                    del self._owners[completion]

    def _step(self) -> None:
        try:
            advanced = self._batch.step()
        except Exception as error:
            # The cache may be half written, so every request in flight fails, and the server goes on afresh.
            logger.error("Generation failed: %s", error, exc_info=not isinstance(error, FleetXError))
            self._batch = self.generator.new_batch()
            with self._lock:
                owners, self._owners = self._owners, {}
            for job in {job for job, _ in owners.values()}:
                job.tell(error)
            return
        for completion in advanced:
            with self._lock:
                job, choice = self._owners.pop(completion) if completion.finish_reason else self._owners[completion]
            if job.every_token or completion.finish_reason:
                job.tell(Progress(choice, len(completion.token_ids), completion.finish_reason))
