"""Reading batches ahead of their use."""

from __future__ import annotations

import contextlib
import copyreg
import itertools
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any, NoReturn

import paddle

from ppfleetx import device
from ppfleetx import paddle_private as private
from ppfleetx.data.loading.fetcher import Reader, Request, blame
from ppfleetx.errors import DataError

Pending = Callable[[], list[Any]]
"""Waits for the batches that were asked for. Call these in the order in which they were handed out."""

_NO_ACCELERATOR = (
    "A data worker cannot use the accelerator. Keep the dataset's values in NumPy arrays or in tensors on the CPU, "
    "or set num_workers to 0."
)


@dataclass(frozen=True)
class Prefetch:
    num_workers: int = 0
    prefetch_factor: int = 2
    timeout: float = 0
    worker_init_fn: Callable[[int], None] | None = None


class Workers:
    """No workers: a batch is read when it is wanted."""

    def __init__(self, reader: Reader, prefetch: Prefetch) -> None:
        self._reader = reader
        self._prefetch = prefetch
        self.depth = prefetch.num_workers * prefetch.prefetch_factor
        """How many global batches to ask for ahead."""

    def submit(self, requests: Sequence[Request]) -> Pending:
        return lambda: self._reader.read(requests)

    def close(self) -> None: ...


def start_workers(reader: Reader, prefetch: Prefetch) -> Workers:
    if not prefetch.num_workers:
        return Workers(reader, prefetch)
    # The global generators belong to a process, so only what never draws from them can share the model's.
    return _Processes(reader, prefetch) if reader.draws or prefetch.worker_init_fn else _Threads(reader, prefetch)


class _Threads(Workers):
    def __init__(self, reader: Reader, prefetch: Prefetch) -> None:
        super().__init__(reader, prefetch)
        self._pool = ThreadPoolExecutor(prefetch.num_workers, "ppfleetx-data")

    def submit(self, requests: Sequence[Request]) -> Pending:
        future = self._pool.submit(self._reader.read, requests)

        def result() -> list[Any]:
            if not wait([future], self._prefetch.timeout or None).done:
                raise _too_slow(self._reader, requests, self._prefetch.timeout)
            return future.result()

        return result

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


class _Processes(Workers):
    """Forked, like Paddle's own workers, so that a dataset need not be picklable.

    Not a `ProcessPoolExecutor`: that waits for ever on a worker that is killed while it sends a batch.
    """

    def __init__(self, reader: Reader, prefetch: Prefetch) -> None:
        super().__init__(reader, prefetch)
        fork, connections = multiprocessing.get_context("fork"), []
        processes: list[BaseProcess] = []
        # With a priority, this runs at exit before multiprocessing waits for its children.
        self._stop = Finalize(self, _kill, [processes], exitpriority=0)
        for number in range(prefetch.num_workers):
            ours, theirs = fork.Pipe()
            process = fork.Process(target=_serve, args=(theirs, reader, prefetch, number), daemon=False)
            with theirs, contextlib.ExitStack() as stack:
                # A daemon, such as a pool's worker, may have no children lest they be orphaned. Ours end with it.
                rank = multiprocessing.current_process()
                stack.callback(setattr, rank, "daemon", rank.daemon)
                rank.daemon = False
                process.start()
            processes.append(process)
            connections.append(ours)
        self._turns = itertools.cycle(connections)

    def submit(self, requests: Sequence[Request]) -> Pending:
        connection = next(self._turns)
        with contextlib.suppress(OSError):  # A dead worker is reported when its answer is due.
            connection.send(requests)
        return lambda: self._receive(connection, requests)

    def close(self) -> None:
        self._stop()

    def _receive(self, connection: Connection, requests: Sequence[Request]) -> list[Any]:
        try:
            if not connection.poll(self._prefetch.timeout or None):
                raise _too_slow(self._reader, requests, self._prefetch.timeout)
            answer = connection.recv()  # Pickled by our own child.
        except (EOFError, OSError):
            raise DataError(
                f"A data worker died while it read {_describe(self._reader, requests)}. It may have run out of "
                "memory, or crashed in a library. Set num_workers to 0 to see the failure in this process."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer


def _describe(reader: Reader, requests: Sequence[Request]) -> str:
    return f"the batch that begins with sample {requests[0].indices[0]} of {type(reader.dataset).__name__}"


def _too_slow(reader: Reader, requests: Sequence[Request], timeout: float) -> DataError:
    return DataError(f"Reading {_describe(reader, requests)} took over {timeout:g} s, the loader's timeout.")


def _kill(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.kill()
        process.join()


def _serve(connection: Connection, reader: Reader, prefetch: Prefetch, number: int) -> NoReturn:
    # A signal to the whole process group must leave the rank time to finish its step and save.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)
    threading.Thread(target=_exit_with_rank, daemon=True).start()
    private.core.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    left_accelerator = not device.is_cpu()
    paddle.set_device("cpu")  # Nor does an accelerator.
    copyreg.pickle(paddle.Tensor, _reduce_tensor)  # Paddle 3.2 cannot pickle one.
    sender = ThreadPoolExecutor(1)  # A full pipe does not hold up the next batch.
    initialise = prefetch.worker_init_fn
    while True:
        requests = connection.recv()
        try:
            if initialise:
                initialise(number)
                initialise = None
            answer = pickle.dumps(reader.read(requests), pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            failure = blame(f"A data worker failed on {_describe(reader, requests)}", error)
            if left_accelerator and "(External)" in str(failure):  # Paddle's mark on a driver's error.
                failure = DataError(f"{failure}\n{_NO_ACCELERATOR}")
            answer = pickle.dumps(failure)
        sender.submit(connection.send_bytes, answer)


def _exit_with_rank() -> NoReturn:
    if rank := multiprocessing.parent_process():
        rank.join()
    os._exit(0)


def _reduce_tensor(tensor: paddle.Tensor) -> tuple[Any, ...]:
    return paddle.to_tensor, (tensor.numpy(), None, "cpu", tensor.stop_gradient)
