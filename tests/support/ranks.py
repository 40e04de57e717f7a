"""Running a function as the ranks of a job, on any of the devices in `devices.py`.

A fork server imports Paddle and the engine once and computes nothing. Each rank is a fork of it, so a launch costs a
fraction of a second. CUDA does not survive a fork, so ranks on GPUs start afresh.
"""

import contextlib
import faulthandler
import gc
import importlib
import importlib.util
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import signal
import socket
import struct
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from ppfleetx.cli.launch.launcher import reserved_port
from ppfleetx.cli.launch.rank import die_with_parent
from tests.support import devices
from tests.support.device_coverage import measuring
from tests.support.runs import DEVICE_VARIABLE

_PRELOADED = ["ppfleetx.device", "ppfleetx.core", "ppfleetx.models.tasks.language_modeling", "pytest", "visualdl"]
# These are read when they are first needed. Any other variable may be read by Paddle's import.
_READ_AFTER_THE_FORK = {DEVICE_VARIABLE} | {
    f"STANDIN_{name}" for name in ("DELAY_US", "LATENCY_US", "BANDWIDTH_GB_S", "TIMEOUT", "HANG", "KERNELS")
}
_servers = {}


class RankError(AssertionError):
    """A rank raised, died or ran out of time."""


class Call(NamedTuple):
    """A call that another process can make. pytest imports a test file under a name that need not be importable."""

    module: str
    file: str
    name: str
    arguments: bytes

    @classmethod
    def of(cls, function, arguments):
        return cls(function.__module__, function.__code__.co_filename, function.__name__, pickle.dumps(arguments))

    def __call__(self):
        if self.module not in sys.modules:
            specification = importlib.util.spec_from_file_location(self.module, self.file)
            sys.modules[self.module] = importlib.util.module_from_spec(specification)
            specification.loader.exec_module(sys.modules[self.module])
        return getattr(sys.modules[self.module], self.name)(*pickle.loads(self.arguments))


def run_ranks(function, nproc, *args, timeout=120, device="cpu", variables=None):
    """Call `function(*args)` in `nproc` new processes with the launcher's variables, and return each one's result.

    `function` stands at the top level of its file, and joins the job itself, through `startup.start` or the engine.
    Arguments and results are pickled. If a rank raises, the others are killed, and `RankError` has its traceback.
    `variables` are added to the environment; a new set of them costs one more import of Paddle.
    """
    devices.require(device, nproc)
    # Each rank forces the CUDA branches itself, so that both forms of the stand-in share a server.
    variables = {**devices.environment(device.removesuffix("-cuda"), nproc), **(variables or {})}
    with reserved_port() as port, tempfile.TemporaryDirectory() as folder:
        call = Call.of(function, args)
        pipes, processes = [], []
        try:
            for rank in range(nproc):
                ours, theirs = multiprocessing.Pipe(duplex=False)
                environment = {**os.environ, **rank_variables(rank, nproc, port, device), **variables}
                arguments = (call, device, environment, f"{folder}/{rank}", theirs)
                process = _spawn(arguments, environment) if device == "gpu" else _fork(arguments, variables)
                theirs.close()
                pipes.append(ours)
                processes.append(process)
            return _collect(pipes, processes, timeout)
        finally:
            for process in processes:
                process.kill()
            for process, pipe in zip(processes, pipes, strict=True):
                process.join()
                pipe.close()
            for log in sorted(Path(folder).iterdir()):
                if text := log.read_text(errors="replace"):
                    print(f"--- output of rank {log.name} ---\n{text}")


def rank_variables(rank, nproc, port, device="cpu"):
    endpoints = [f"127.0.0.1:{port}"] * nproc
    name = devices.paddle_name(device)
    if device == "cpu":
        backend = {"PADDLE_DISTRI_BACKEND": "gloo"}
    elif device == "gpu":
        backend = {"PADDLE_DISTRI_BACKEND": "nccl", "FLAGS_selected_gpus": str(rank), "NCCL_SOCKET_IFNAME": "lo"}
    else:
        backend = {"PADDLE_DISTRI_BACKEND": "xccl", "PADDLE_XCCL_BACKEND": name, f"FLAGS_selected_{name}s": str(rank)}
    return {
        "PADDLE_TRAINER_ID": str(rank),
        "PADDLE_RANK_IN_NODE": str(rank),
        "PADDLE_LOCAL_RANK": str(rank),
        "PADDLE_TRAINERS_NUM": str(nproc),
        "PADDLE_LOCAL_SIZE": str(nproc),
        "PADDLE_NNODES": "1",
        "PADDLE_MASTER": endpoints[0],
        "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
        "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
        **backend,
    }


def listening_addresses(pid="self"):
    """The addresses on which a process listens; None where /proc does not tell."""
    if sys.platform != "linux":
        return None
    mine = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            mine.add(os.readlink(descriptor))
    tables = [path.read_text().splitlines()[1:] for path in Path("/proc/self/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table]
    addresses = [row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in mine]
    return [
        socket.inet_ntoa(struct.pack("I", int(address, 16))) if len(address) == 8 else "::" for address in addresses
    ]


def _spawn(arguments, environment):
    process = multiprocessing.get_context("spawn").Process(target=_be_rank, args=arguments)
    with mock.patch.dict(os.environ, environment):
        process.start()
    return process


def _fork(arguments, variables):
    """multiprocessing has one fork server. This keeps one for each environment in which Paddle is imported."""
    early = {name: value for name, value in variables.items() if name not in _READ_AFTER_THE_FORK}
    server = _servers.setdefault(frozenset(early.items()), multiprocessing.forkserver.ForkServer())
    server.set_forkserver_preload(_PRELOADED)
    process = multiprocessing.get_context("forkserver").Process(target=_be_rank, args=arguments)
    with (
        mock.patch.dict(os.environ, early),
        mock.patch.object(multiprocessing.forkserver, "connect_to_new_process", server.connect_to_new_process),
    ):
        process.start()
    return process


def _collect(pipes, processes, timeout):
    results, deadline = {}, time.monotonic() + timeout
    while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in results]:
        ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
        if not ready:
            late = [pipes.index(pipe) for pipe in waiting]
            for rank in late:
                os.kill(processes[rank].pid, signal.SIGUSR2)
            time.sleep(0.5)
            raise RankError(f"ranks {late} were still running after {timeout} s; their output shows where")
        for pipe in ready:
            rank = pipes.index(pipe)
            try:
                succeeded, value = pipe.recv()
            except EOFError:
                processes[rank].join()
                raise RankError(f"rank {rank} died with code {processes[rank].exitcode}") from None
            if not succeeded:
                raise RankError(f"rank {rank} failed:\n{value}")
            results[rank] = value
    return [results[rank] for rank in range(len(pipes))]


def _be_rank(call, device, environment, log, pipe):
    gc.freeze()  # A collection would walk all that Paddle has imported, and so copy the server's pages.
    die_with_parent(os.getppid())
    os.environ.clear()
    os.environ.update(environment)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.register(signal.SIGUSR2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        _take(device)
        with measuring(device):
            outcome = pickle.dumps((True, call()))
    except BaseException:
        outcome = pickle.dumps((False, traceback.format_exc()))
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send_bytes(outcome)
    threading.Event().wait()  # Another rank may still need this one's connections. The parent kills them all.


def _take(device):
    paddle = importlib.import_module("paddle")
    if device != "cpu":
        paddle.set_device(devices.paddle_name(device))  # Paddle chose a default before it knew the rank.
    if device == "standin-cuda":
        importlib.import_module("tests.standin.cuda").force()
    # The fork must not leave every rank with the same "fresh" random state.
    importlib.import_module("numpy").random.seed()
    paddle.seed(os.getpid())
