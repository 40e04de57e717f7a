"""A rank's side of the watchdog. Another thread sees whether the rank works or waits, at no cost to its collectives."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import paddle.distributed as dist

import ppfleetx
from ppfleetx import device
from ppfleetx import paddle_private as private
from ppfleetx.distributed import failure as failures
from ppfleetx.distributed.failure import STOP_STATUSES, Failure, PeerError
from ppfleetx.distributed.watchdog.monitor import Link
from ppfleetx.errors import RunError, UserError
from ppfleetx.log import notice

_PORT_KEY = "ppfleetx/watchdog"
_POLL_SECONDS = 0.02
# How long a rank that is about to exit waits for its news to arrive.
_DELIVERY_SECONDS = 5.0

_current: Watchdog | None = None
# Where the host itself waits for other ranks: for the store, for a communicator, in a barrier or for every stream.
_WAITING_MODULES = ("paddle.distributed.", "paddle.device")


def start(timeout: float) -> Watchdog:
    """Wait until every rank has come, and watch over them from then on. A later call changes the timeout."""
    global _current
    if _current is None:
        _current = Watchdog(timeout)
    _current.configure(timeout)
    return _current


def current() -> Watchdog | None:
    return _current


class Watchdog:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.rank, self.size = int(os.environ["PADDLE_TRAINER_ID"]), int(os.environ["PADDLE_TRAINERS_NUM"])
        self.master = _master_address()
        self.sampler = Sampler()
        self.failure: Failure | None = None
        """The job's first. This process is ended `GRACE_SECONDS` after it is set."""
        self.failed = threading.Event()
        self._joined, self._left = threading.Event(), threading.Event()
        self._is_watched = True

        with self._meet() as job:
            ours, theirs = socket.socketpair()
            with theirs:
                self._monitor = self._start_monitor(theirs, job)
        self._link = Link(ours)
        threading.Thread(target=self._answer, name="ppfleetx-watchdog", daemon=True).start()
        try:
            with self.sampler.waiting_for(None):
                while not self._joined.wait(_POLL_SECONDS):
                    self.check()
        except BaseException:
            self._is_watched = False  # There is no job to end, so the error is the caller's to handle.
            self._monitor.kill()
            self._monitor.wait()
            raise
        atexit.register(self._leave)
        os.register_at_fork(after_in_child=self._forget)

    def configure(self, timeout: float) -> None:
        """Watch the calling thread and the current device."""
        self.timeout = timeout
        self.sampler.follow()
        self._link.send("settings", timeout=timeout, on_accelerator=self.sampler.place is not None)

    def check(self) -> None:
        if self.failure is not None:
            raise PeerError(self.failure)

    def announce(self, failure: Failure) -> Failure:
        """Tell every rank of a failure. Return the job's first, which may be another."""
        if self.failure is None:
            self._link.send("failure", failure=dataclasses.asdict(failure))
            self.failed.wait(_DELIVERY_SECONDS)
        return self.failure or failure

    def reach_store(self) -> socket.socket:
        """A connection to rank 0's store, once that has taken the port over."""
        with self.sampler.waiting_for(0):
            while True:
                with contextlib.suppress(OSError):
                    return _connect(self.master, self.timeout)
                self.check()
                time.sleep(_POLL_SECONDS)

    def _meet(self) -> socket.socket:
        """The monitors borrow the store's port until all have connected, so a job needs no other."""
        host, port = self.master
        # A script that has called `fleet.init` itself has the store already. Then that tells of another port.
        store = private.core.create_or_get_global_tcp_store() if dist.is_initialized() else None
        if self.rank == 0:
            # Paddle's store listens on every interface, so on an accelerator `host` need not be one of this node's.
            is_exact = self.sampler.place is None or host.startswith("127.")
            listener = listen(host if is_exact else "", 0 if store else port)
            if store:
                store.add(_PORT_KEY, listener.getsockname()[1])
            return listener
        deadline, cause = time.monotonic() + self.timeout, "it has built no engine"
        while time.monotonic() < deadline:
            try:
                if chosen := store.add(_PORT_KEY, 0) if store else port:
                    return _connect((host, chosen), max(_POLL_SECONDS, deadline - time.monotonic()))
            except OSError as error:
                cause = str(error)
            time.sleep(_POLL_SECONDS)
        message = (
            f"did not answer at {host}:{port} within {self.timeout:g} s ({cause}). "
            f"Check that it has started and that rank {self.rank} can reach it, or raise Distributed.timeout."
        )
        raise PeerError(Failure(0, message, witnessed=True))

    def _start_monitor(self, own: socket.socket, job: socket.socket) -> subprocess.Popen[bytes]:
        # It needs only the standard library, and starts faster without the rest.
        root = str(Path(ppfleetx.__file__).parents[1])
        program = f"import sys; sys.path.append({root!r}); from {__package__}.monitor import main; main()"
        descriptors = own.fileno(), job.fileno()
        arguments = *descriptors, os.getpid(), self.rank, self.size, self.timeout, failures.GRACE_SECONDS
        command = [sys.executable, "-I", "-S", "-B", "-c", program, *map(str, arguments)]
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, pass_fds=descriptors)

    def _answer(self) -> None:
        while self.failure is None:
            if (messages := self._link.receive()) is None:
                self.failure = Failure(self.rank, "lost its watchdog, a child process that something has killed.")
            for message in messages or ():
                self._hear(message)
        self.failed.set()
        # A CPU rank raises at its next wait. This ends one that is busy, stuck, or waiting for its device.
        time.sleep(failures.GRACE_SECONDS)
        if self._is_watched:
            failure = self.failure
            if failure.witnessed and failure.rank == self.rank:
                failure = dataclasses.replace(failure, traceback=f"Rank {self.rank} is at:\n{self.sampler.stack()}")
            failures.end(failure)

    def _hear(self, message: dict[str, Any]) -> None:
        if message["kind"] == "question":
            try:
                sample = self.sampler.sample(message["ask_device"])
            except Exception as error:  # The device has failed, or has no events.
                notice(f"The watchdog cannot question the device, so any pause counts as a wait: {error}")
                sample = Sample(moved=False, waiting=True)
            self._link.send("sample", **sample._asdict())
        elif message["kind"] == "failure":
            self.failure = Failure(**message["failure"])
        else:
            (self._joined if message["kind"] == "joined" else self._left).set()

    def _leave(self) -> None:
        """At exit. Python has shown a script's uncaught error by now, and keeps it in `sys.last_value`."""
        if not self._is_watched or self.failure is not None:
            return
        error = getattr(sys, "last_value", None)
        if error is not None and (failure := Failure.of(error, self.rank)).exit_status not in STOP_STATUSES:
            self.announce(failure)
        else:
            self._link.send("end")
            self._left.wait(_DELIVERY_SECONDS)

    def _forget(self) -> None:
        """A fork, such as a data worker, does not speak for the rank."""
        self._is_watched = False
        self._link.connection.close()


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise RunError(
            f"Cannot listen at {host}:{port} ({error.strerror}). "
            "Give --master (Paddle's launcher: --host) an address of this node, "
            "and see that no other job has the port."
        ) from None


def _connect(address: tuple[str, int], timeout: float) -> socket.socket:
    connection = socket.create_connection(address, timeout)
    connection.settimeout(None)
    return connection


def _master_address() -> tuple[str, int]:
    """Where rank 0 listens, by the variables that Paddle reads. A job of one node stays on loopback."""
    environment = os.environ
    if environment.get("MASTER_ADDR") and environment.get("MASTER_PORT") and "PADDLE_MASTER" not in environment:
        address = f"{environment['MASTER_ADDR']}:{environment['MASTER_PORT']}"
    else:
        address = environment.get("PADDLE_MASTER") or environment.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")[0]
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit():
        raise UserError(
            f"PADDLE_TRAINERS_NUM asks for several ranks, but PADDLE_MASTER is {address!r}, not HOST:PORT. "
            "Start the job with --nproc or `python -m paddle.distributed.launch`."
        )
    return "127.0.0.1" if environment.get("PADDLE_NNODES") == "1" else host, int(port)


class Sample(NamedTuple):
    moved: bool
    """Whether the rank has got on since the last sample."""
    waiting: bool = False
    peer: int | None = None


class Sampler:
    """A CPU rank declares its waits. One on an accelerator waits when it stays at one instruction, and either that is
    in Paddle's distributed code, or the device does not finish its queue, as it is held up by a collective.
    """

    def __init__(self) -> None:
        self._waits: list[list[int | None]] = []
        self._wait: object = None
        self._position: object = None
        self._is_finished: Callable[[], bool] | None = None
        self.follow()

    def follow(self) -> None:
        """Watch the calling thread, and the current device."""
        self._thread = threading.get_ident()
        self.place = device.accelerator_place()

    @contextlib.contextmanager
    def waiting_for(self, peer: int | None) -> Iterator[None]:
        self._waits.append(wait := [peer])  # A list, so that each wait has an identity.
        try:
            yield
        finally:
            self._waits.remove(wait)

    def sample(self, ask_device: bool) -> Sample:
        previous, self._wait = self._wait, (wait := next(iter(self._waits), None))
        if wait is not None:
            self._position = None
            return Sample(wait is not previous, True, wait[0])
        if self.place is None or (frame := self._frame()) is None:
            return Sample(True)

        # A frame is marked and not kept, which would keep its tensors. Without a debugger, `f_trace` is never called.
        position = frame.f_code, frame.f_lasti
        moved = position != self._position or frame.f_trace is None
        self._position, frame.f_trace = position, frame.f_trace or _seen
        module = frame.f_globals.get("__name__", "")
        del frame
        if moved or not ask_device:
            self._is_finished = None
            return Sample(moved)
        if module.startswith(_WAITING_MODULES):
            return Sample(False, True)
        if self._is_finished is None:
            self._is_finished = device.mark_queue(self.place)
            return Sample(False)
        if self._is_finished():
            self._is_finished = None
            return Sample(True)
        return Sample(False, True)

    def stack(self) -> str:
        frame = self._frame()
        return "".join(traceback.format_stack(frame)) if frame else ""

    def _frame(self) -> FrameType | None:
        frames = sys._current_frames()
        frame = frames.get(self._thread) or frames.get(threading.main_thread().ident or 0)
        frames.clear()  # It holds this very frame, and the cycle would keep all the others.
        return frame


def _seen(*_: object) -> None:
    return None
