"""Reading batches ahead of their use."""

from __future__ import annotations

import contextlib
import copyreg
import itertools
import multiprocessing
import os
import pickle
import signal
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any, NoReturn

import numpy as np
import paddle

from ppfleetx import device
from ppfleetx import paddle_private as private
from ppfleetx.data.loading.fetcher import Reader, Request, blame
from ppfleetx.errors import DataError

Pending = Callable[[], Any]
"""Waits for what was asked for. Call these in the order in which they were handed out."""
Finish = Callable[[list[Any], Any], Any]
"""Takes the batches that were read, and the place for `to_tensors`."""

_IN_PADDLE = threading.Lock()
"""A worker that was forked while a thread held one of Paddle's own locks would wait for it for ever."""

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

    def submit(self, requests: Sequence[Request], finish: Finish) -> Pending:
        read = self.read(requests) if requests else list
        return lambda: finish(read(), None)

    def read(self, requests: Sequence[Request]) -> Pending:
        return lambda: self._reader.read(requests)

    def close(self) -> None: ...


def start_workers(reader: Reader, prefetch: Prefetch) -> Workers:
    if not prefetch.num_workers:
        return Workers(reader, prefetch)
    return _readers(reader, prefetch) if device.is_cpu() else _Uploading(reader, prefetch)


def _readers(reader: Reader, prefetch: Prefetch) -> Workers:
    # The global generators belong to a process, so only what never draws from them can share the model's.
    return _Processes(reader, prefetch) if reader.draws or prefetch.worker_init_fn else _Threads(reader, prefetch)


class _Threads(Workers):
    def __init__(self, reader: Reader, prefetch: Prefetch) -> None:
        super().__init__(reader, prefetch)
        self._pool = ThreadPoolExecutor(prefetch.num_workers, "ppfleetx-data")

    def read(self, requests: Sequence[Request]) -> Pending:
        future = self._pool.submit(self._reader.read, requests)
        return lambda: _result(future, self._reader, requests, self._prefetch.timeout)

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
                with _IN_PADDLE:
                    process.start()
            processes.append(process)
            connections.append(ours)
        self._turns = itertools.cycle(connections)

    def read(self, requests: Sequence[Request]) -> Pending:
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
            pickled, *arrays = _receive_buffers(connection)
        except (EOFError, OSError):
            raise DataError(
                f"A data worker died while it read {_describe(self._reader, requests)}. It may have run out of "
                "memory, or crashed in a library. Set num_workers to 0 to see the failure in this process."
            ) from None
        with _IN_PADDLE:
            answer = pickle.loads(pickled.data, buffers=arrays)  # Pickled by our own child.
        if isinstance(answer, Exception):
            raise answer
        return answer


class _Uploading(Workers):
    """A thread takes the workers' next global batch to the accelerator, while the current one is in use."""

    def __init__(self, reader: Reader, prefetch: Prefetch) -> None:
        super().__init__(reader, prefetch)
        self._readers = _readers(reader, replace(prefetch, timeout=0))  # That counts from when a batch is wanted.
        self._place = device.accelerator_place()
        self._thread = ThreadPoolExecutor(1, "ppfleetx-upload")
        self._waiting: deque[tuple[Pending, Finish]] = deque()
        self._next: Future[Any] | None = None

    def submit(self, requests: Sequence[Request], finish: Finish) -> Pending:
        self._waiting.append((self._readers.read(requests) if requests else list, finish))
        self._start_next()

        def result() -> Any:
            assert self._next is not None
            batch, self._next = _result(self._next, self._reader, requests, self._prefetch.timeout), None
            self._start_next()
            return batch

        return result

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._readers.close()

    def _start_next(self) -> None:
        if self._next is None and self._waiting:
            self._next = self._thread.submit(self._upload, *self._waiting.popleft())

    def _upload(self, read: Pending, finish: Finish) -> Any:
        batches = read()
        with _IN_PADDLE:
            return finish(batches, self._place)


def _result(future: Future[Any], reader: Reader, requests: Sequence[Request], timeout: float) -> Any:
    try:
        future.exception(timeout if timeout and requests else None)
    except futures.TimeoutError:
        raise _too_slow(reader, requests, timeout) from None
    return future.result()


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
            answer = _pickled(reader.read(requests))
        except Exception as error:
            failure = blame(f"A data worker failed on {_describe(reader, requests)}", error)
            if left_accelerator and "(External)" in str(failure):  # Paddle's mark on a driver's error.
                failure = DataError(f"{failure}\n{_NO_ACCELERATOR}")
            answer = _pickled(failure)
        sender.submit(_send_buffers, connection, answer)


# Arrays travel beside the pickle, and are received where they will stay. `Connection.recv` would copy them twice while
# it holds the interpreter, which the training thread needs.


def _pickled(answer: Any) -> list[bytes]:
    arrays: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(answer, pickle.HIGHEST_PROTOCOL, buffer_callback=arrays.append)
    return [pickled, *(bytes(array.raw()) for array in arrays)]  # A collator may write the next batch over them.


def _send_buffers(connection: Connection, buffers: list[bytes]) -> None:
    connection.send([len(buffer) for buffer in buffers])
    with _socket_of(connection) as stream:
        for buffer in buffers:
            stream.sendall(buffer)


def _receive_buffers(connection: Connection) -> list[np.ndarray]:
    buffers = [np.empty(size, np.uint8) for size in connection.recv()]
    with _socket_of(connection) as stream:
        for rest in buffers:
            while rest.size:
                if not (count := stream.recv_into(rest.data, 0, socket.MSG_WAITALL)):
                    raise EOFError
                rest = rest[count:]
    return buffers


def _socket_of(connection: Connection) -> socket.socket:
    stream = socket.socket(fileno=os.dup(connection.fileno()))
    stream.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
    return stream


def _exit_with_rank() -> NoReturn:
    if rank := multiprocessing.parent_process():
        rank.join()
    os._exit(0)


def _reduce_tensor(tensor: paddle.Tensor) -> tuple[Any, ...]:
    return paddle.to_tensor, (tensor.numpy(), None, "cpu", tensor.stop_gradient)
