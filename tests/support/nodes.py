"""Jobs whose ranks are started apart, as on separate nodes: no launcher ends one when another fails."""

import atexit
import contextlib
import os
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple

import paddle

from ppfleetx.cli.launch.launcher import reserved_port
from ppfleetx.cli.launch.rank import die_with_parent
from tests.support import devices
from tests.support.ranks import rank_variables


class End(NamedTuple):
    status: int | None
    """None if the rank was still running when the time was up."""
    output: str

    @property
    def last_line(self):
        return self.output.strip().rpartition("\n")[2]


def run_jobs(scripts, size, device, seconds=90):
    """Run the jobs side by side, and return how each one's ranks ended. Call it through `run_ranks`, with one rank.

    `scripts` maps a name to a function of the rank. Each rank is a fork of the caller, in a process group of its own.
    """
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pids, statuses = {}, {}
        for number, (name, script) in enumerate(scripts.items()):
            port = stack.enter_context(reserved_port())
            for rank in range(size):
                if not (pid := os.fork()):
                    os.environ.update(rank_variables(rank, size, port, device), PADDLE_NNODES=str(size))
                    _run_as_script(script, rank, device, folder / f"{number}.{rank}")
                pids[name, rank] = pid
                stack.callback(_kill_group, pid)
        deadline = time.monotonic() + seconds
        while len(statuses) < len(pids) and time.monotonic() < deadline:
            time.sleep(0.05)
            for key, pid in pids.items():
                if key not in statuses and (result := os.waitpid(pid, os.WNOHANG))[0]:
                    statuses[key] = os.waitstatus_to_exitcode(result[1])
        return {
            name: [End(statuses.get((name, rank)), (folder / f"{number}.{rank}").read_text()) for rank in range(size)]
            for number, name in enumerate(scripts)
        }


def _run_as_script(script, rank, device, log):
    """End as the interpreter would, which a fork cannot."""
    status = 1
    try:
        os.setsid()
        die_with_parent(os.getppid())
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        atexit._clear()
        paddle.set_device(devices.paddle_name(device))
        try:
            script(rank)
            status = 0
        except Exception as error:
            sys.last_value = error
            traceback.print_exc()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _kill_group(pid):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
