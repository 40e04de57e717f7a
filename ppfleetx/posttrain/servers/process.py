"""Processes that do not outlive the job. This file does not import Paddle."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from ppfleetx.posttrain.servers import guard

# A server would take these for its own place in a job, or for its own packages.
_NOT_INHERITED = ("PADDLE_", "FLAGS_", "PYTHONPATH", "PYTHONHOME", "MASTER_", "RANK", "LOCAL_RANK", "WORLD_SIZE")


class Guard:
    """See `guard.py`. It has a session of its own, so a signal to the job's process group leaves it to do its work."""

    def __init__(
        self, orders: Mapping[str, Any], output: IO[bytes] | None = None, variables: Mapping[str, str] | None = None
    ) -> None:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        self._process = process = subprocess.Popen(
            [sys.executable, "-I", "-S", guard.__file__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=output or subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            env=inherited | dict(variables or {}),
            start_new_session=True,
        )
        assert process.stdin is not None
        # Orders may hold a key, which a command line would show.
        process.stdin.write(json.dumps({**orders, "parent": os.getpid()}).encode() + b"\n")
        self.stop = weakref.finalize(self, _stop, process, os.getpid())
        """Have it do its work, and wait for that."""

    @property
    def status(self) -> int | None:
        """None while it runs."""
        return self._process.poll()


class ServerProcess(Guard):
    """A server with all its workers. It ends at `stop`, when this object is dropped, or when this process dies."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str], log: Path) -> None:
        self.log = log
        with log.open("ab") as output:
            self._start = output.tell()
            super().__init__({"command": list(command)}, output, variables)

    def last_words(self) -> str:
        with self.log.open("rb") as file:
            file.seek(max(self._start, self.log.stat().st_size - 20_000))
            lines = [line.strip() for line in file.read().decode(errors="replace").splitlines() if line.strip()]
        errors = [line for line in lines if "Error:" in line or "error:" in line]
        return (errors[0] if errors else lines[-1] if lines else "nothing")[-400:]


def _stop(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner and process.stdin is not None:  # A forked data worker has a copy of the object.
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(b"\n")
        process.wait()
