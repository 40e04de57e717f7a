"""`--nproc`: running a command as several local ranks, and watching over them.

Paddle's launcher gives each rank its device and its variables. The watching is done here, because Paddle's hides all
ranks but the first in log files, buries the first error under stack dumps, and restarts only through etcd.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ppfleetx.backend import require_paddle
from ppfleetx.cli.launch import rank
from ppfleetx.cli.launch.nodes import Node
from ppfleetx.distributed.failure import GRACE_SECONDS, REPORTS_VARIABLE, STOP_STATUSES, Failure, show
from ppfleetx.errors import UserError
from ppfleetx.log import logger

_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 0.05
# `timeout`, batch queues and Paddle's launcher repeat a signal at once. A person who insists takes longer.
_INSIST_SECONDS = 1.0


def launch(argv: Sequence[str], nproc: int, device: str, max_restarts: int = 0, time_limit: float | None = None) -> int:
    """Run `ppfleetx ARGV` as `nproc` ranks, and return the job's exit status."""
    deadline = time.monotonic() + (time_limit or math.inf)
    inherited = {**os.environ, "PYTHONPATH": python_path()}
    with rank.stopping_on_sigterm():
        environments = [{**inherited, **own} for own in (_rank_variables(nproc, device) if nproc > 1 else [{}])]
    return _Job(argv, environments).supervise(max_restarts, deadline)


def launch_node(argv: Sequence[str], nproc: int, device: str, node: Node, timeout: float) -> int:
    """Run `ppfleetx ARGV` as this machine's `nproc` ranks, and return the job's exit status."""
    inherited = {**os.environ, "PYTHONPATH": python_path()}
    with rank.stopping_on_sigterm():
        variables = zip(_rank_variables(nproc, device), node.variables(nproc, timeout), strict=True)
    return _Job(argv, [{**inherited, **local, **in_job} for local, in_job in variables], node).supervise(0, math.inf)


@contextlib.contextmanager
def reserved_port(host: str = _LOOPBACK) -> Iterator[int]:
    """A port that rank 0 can listen on, and that Linux gives to nobody else meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":
            holder.close()  # Elsewhere the holder would keep rank 0 out too.
        yield port


def _rank_variables(nproc: int, device: str) -> list[dict[str, str]]:
    """The variables that Paddle's launcher sets for each rank."""
    environment, arguments = dict(os.environ), sys.argv
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGABRT)}
    try:
        require_paddle(warn=False)  # The first rank will.
        signal.signal(signal.SIGTERM, handlers[signal.SIGTERM])
        from paddle.distributed.launch.context import Context, args_envs
        from paddle.distributed.launch.context.device import Device, DeviceType
        from paddle.distributed.launch.controllers.collective import CollectiveController

        # It reads its settings from these two. A cluster's variables must not make this a job of several nodes.
        for name in (*args_envs.env_args_mapping, "PADDLE_TRAINER_ID", "http_proxy", "https_proxy"):
            os.environ.pop(name, None)
        sys.argv = [
            "launch",
            f"--nproc_per_node={nproc}",
            "--log_level=CRITICAL",
            "--log_dir=",
            "--enable_gpu_log=0",
            "-",
        ]
        context = Context(enable_plugin=False)
        context.node.ip, context.envs = _LOOPBACK, {}
        # It takes any CUDA_VISIBLE_DEVICES for a list of GPUs, even an empty one or on a machine without any.
        if device == "cpu" or Device.detect_device().dtype == DeviceType.CPU:
            context.node.device = Device(DeviceType.CPU)
        if 0 < (count := len(context.node.device.labels)) < nproc:
            raise UserError(
                f"--nproc is {nproc}, but {count} devices are visible. Lower it, or set Global.device: cpu."
            )
        controller = CollectiveController(context)
        controller.build_pod()
        return [
            {name: value for name, value in container.env.items() if name != "PADDLE_LOG_DIR"}
            for container in controller.pod.containers
        ]
    finally:
        sys.argv = arguments
        os.environ.clear()
        os.environ.update(environment)
        for number, handler in handlers.items():
            signal.signal(number, handler)


class Job(ABC):
    """Ranks that are watched together, wherever they run."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._signalled_at = 0.0
        self._abandoned = False
        self.signal_number = 0

    def supervise(self, max_restarts: int, deadline: float) -> int:
        """Run the ranks, again if they fail, and return the job's exit status."""
        restarts = 0
        with self._passing_on_signals():
            # The ranks keep the time limit themselves, but restarted ones would count it from the beginning.
            while (failure := self.run(deadline if restarts else math.inf)) is not None:
                if failure.exit_status in STOP_STATUSES:
                    return failure.exit_status
                show(failure)
                is_over = self.signal_number or restarts == max_restarts or time.monotonic() > deadline
                if is_over or failure.exit_status == UserError.exit_status:
                    return failure.exit_status
                restarts += 1
                logger.warning("Starting the job again (restart %d of %d).", restarts, max_restarts)
        return 0

    @abstractmethod
    def run(self, stop_at: float) -> Failure | None:
        """Start the ranks, and return when all have ended. At the time `stop_at` they are told to save and stop."""

    @abstractmethod
    def _poll(self) -> Mapping[int, int | None]:
        """The ranks' return codes, so far."""

    @abstractmethod
    def _send(self, number: int) -> None:
        """Signal every rank. A signal handler calls it too."""

    @contextlib.contextmanager
    def _passing_on_signals(self) -> Iterator[None]:
        numbers = [number for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if _is_heeded(number)]
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _watch(self, stop_at: float) -> dict[int, int]:
        """The return codes of the ranks that ended by themselves, in the order in which they did."""
        if self.signal_number:
            self._send(self.signal_number)
        ended: dict[int, int] = {}
        kill_at = math.inf
        while len(ended) < self._size and time.monotonic() < kill_at and not self._abandoned:
            time.sleep(_POLL_SECONDS)
            for number, code in self._poll().items():
                if number not in ended and code is not None:
                    ended[number] = code
                    if _status(code) in STOP_STATUSES:
                        # If it was stopped before the engine ran, the others know nothing of it.
                        stop_at = min(stop_at, time.monotonic() + GRACE_SECONDS)
                    elif code:
                        kill_at = min(kill_at, time.monotonic() + GRACE_SECONDS)
            if time.monotonic() > stop_at:
                stop_at = math.inf
                self._send(signal.SIGTERM)
        return ended

    def _first_failure(self, ended: dict[int, int], reports: Mapping[int, Failure]) -> Failure | None:
        if self._abandoned:
            return Failure(0, "stopped", 128 + self.signal_number)
        failures = {number: reports.get(number) or _failure(number, code) for number, code in ended.items() if code}
        errors = [failure for failure in failures.values() if failure.exit_status not in STOP_STATUSES]
        first = next(iter(errors or failures.values()), None)
        if first is not None and first.witnessed and first.rank in failures:
            return failures[first.rank]  # That rank's own end says more than that it stopped answering.
        return first

    def _on_signal(self, number: int, frame: object) -> None:
        if not self.signal_number:
            self.signal_number = signal.SIGTERM if number == signal.SIGHUP else number
            self._signalled_at = time.monotonic()
            self._send(self.signal_number)
        elif number == signal.SIGINT and time.monotonic() > self._signalled_at + _INSIST_SECONDS:
            self._abandoned = True


class _Job(Job):
    def __init__(self, argv: Sequence[str], environments: list[dict[str, str]], node: Node | None = None) -> None:
        super().__init__(len(environments))
        self._command, self._environments = [sys.executable, "-m", "ppfleetx", *argv], environments
        self._master = (node.master, node.port) if node else None
        self._first_rank = node.rank * len(environments) if node else 0
        self._ranks: list[subprocess.Popen[bytes]] = []

    def run(self, stop_at: float) -> Failure | None:
        with tempfile.TemporaryDirectory(prefix="ppfleetx-") as reports, reserved_port() as port:
            shared = {REPORTS_VARIABLE: reports, **master_variables(*self._master or (_LOOPBACK, port))}
            self._ranks = []
            try:
                for environment in self._environments:
                    self._ranks.append(self._start({**environment, **shared}))
                ended = self._watch(stop_at)
            finally:
                kill(self._ranks)
            return self._first_failure(ended, read_reports(Path(reports)))

    def _start(self, environment: dict[str, str]) -> subprocess.Popen[bytes]:
        # In a session of its own, a rank gets Ctrl-C once, from here, and its data workers do not get it at all.
        tie = functools.partial(rank.die_with_parent, os.getpid()) if sys.platform == "linux" else None
        return subprocess.Popen(self._command, env=environment, start_new_session=True, preexec_fn=tie)

    def _poll(self) -> dict[int, int | None]:
        return {number: process.poll() for number, process in enumerate(self._ranks, self._first_rank)}

    def _send(self, number: int) -> None:
        for process in self._ranks:
            process.send_signal(number)


def master_variables(host: str, port: int) -> dict[str, str]:
    # Paddle prefers the last two, and a batch queue may have set them.
    return {"PADDLE_MASTER": f"{host}:{port}", "MASTER_ADDR": host, "MASTER_PORT": str(port)}


def python_path() -> str:
    return os.pathsep.join(map(os.path.abspath, sys.path))


def kill(ranks: Iterable[subprocess.Popen[bytes]]) -> None:
    for process in ranks:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # Its data workers too.
        process.wait()


def read_reports(folder: Path) -> dict[int, Failure]:
    reports = {}
    for path in folder.glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            reports[int(path.name)] = Failure.decode(path.read_bytes())
    return reports


def _is_heeded(number: int) -> bool:
    """`nohup` ignores SIGHUP, and means it."""
    return number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN


def _status(code: int) -> int:
    return 128 - code if code < 0 else code


def _failure(number: int, code: int) -> Failure:
    if _status(code) in STOP_STATUSES:
        return Failure(number, "stopped", _status(code))
    if code > 0:
        return Failure(number, f"exited with status {code}.", UserError.exit_status if code == 2 else 1)
    hint = " The system does that when memory runs out." if code == -signal.SIGKILL else ""
    return Failure(number, f"was killed by signal {-code} ({signal.strsignal(-code)}).{hint}")
