"""The actor that holds one bundle, and runs its ranks or its server as processes of their own.

Inside Ray's process, a rank could not take signals, end itself after a failure, or fork data workers.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import ray

from ppfleetx.cli.launch import launcher, rank
from ppfleetx.cli.launch.ray.placement import Site
from ppfleetx.distributed.failure import REPORTS_VARIABLE, Failure
from ppfleetx.errors import UserError

_POLL_SECONDS, _STOP_SECONDS = 0.25, 20.0


class News(NamedTuple):
    codes: dict[int, int | None]
    reports: dict[int, Failure]
    output: list[bytes]
    """What has been added to standard output and to standard error."""

    def relay_output(self) -> None:
        for stream, data in zip((sys.stdout, sys.stderr), self.output, strict=True):
            stream.write(data.decode(errors="replace"))
            stream.flush()


class Worker:
    def __init__(self, folder: str, variables: Mapping[str, str]) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Where Ray ignores it, every return code would read 0.
        self._folder, self._variables = folder, variables
        self._gpus = ray.get_runtime_context().get_accelerator_ids().get("GPU", [])
        self._held = contextlib.ExitStack()
        self._files = Path(self._held.enter_context(tempfile.TemporaryDirectory(prefix="ppfleetx-")))
        self._output = [self._held.enter_context((self._files / name).open("a+b")) for name in ("out", "err")]
        self._unread = [self._held.enter_context((self._files / name).open("rb")) for name in ("out", "err")]
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def site(self, devices: int) -> Site:
        context, host = ray.get_runtime_context(), ray.util.get_node_ip_address()
        if not os.path.isdir(self._folder):
            raise UserError(f"The node {host} has no {self._folder}. Run the command in a folder that all nodes see.")
        ports = [self._held.enter_context(launcher.reserved_port("")) for _ in range(devices)]
        return Site(context.get_node_id(), host, self._gpus, ports)

    def start(self, arguments: Sequence[str], environments: Mapping[int, Mapping[str, str]]) -> None:
        """Run Python with `arguments`, once in each environment."""
        self.stop(gently=True)
        shared = {**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(self._gpus), **self._variables}
        shared |= {REPORTS_VARIABLE: str(self._files)}
        self._processes = {
            number: subprocess.Popen(
                [sys.executable, *arguments],
                cwd=self._folder,
                env={**shared, **own},
                stdin=subprocess.DEVNULL,
                stdout=self._output[0],
                stderr=self._output[1],
                start_new_session=True,
                preexec_fn=functools.partial(_prepare_child, os.getpid()),
            )
            for number, own in environments.items()
        }

    def send(self, number: int) -> None:
        for process in self._processes.values():
            process.send_signal(number)

    def poll(self, seconds: float = _POLL_SECONDS) -> News:
        time.sleep(seconds)
        codes = {number: process.poll() for number, process in self._processes.items()}
        return News(codes, launcher.read_reports(self._files), [file.read() for file in self._unread])

    def idle(self) -> None:
        time.sleep(_POLL_SECONDS)

    def stop(self, gently: bool) -> None:
        for process in self._processes.values() if gently else ():
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
        launcher.kill(self._processes.values())
        self._processes = {}

    def close(self, gently: bool) -> News:
        self.stop(gently)
        with self._held:
            return self.poll(0)


def _prepare_child(parent: int) -> None:
    # Ray's processes block Ctrl-C, and their children inherit that.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.platform == "linux":
        rank.die_with_parent(parent)
