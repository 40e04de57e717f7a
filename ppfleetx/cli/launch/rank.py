"""The life of one rank: preparing the process, and ending it so that the job's first failure is what the user reads."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ppfleetx import device
from ppfleetx.backend import require_paddle
from ppfleetx.config import Config
from ppfleetx.distributed.failure import REPORTS_VARIABLE, STOP_STATUSES, Failure, end
from ppfleetx.errors import Stopped
from ppfleetx.log import outlasting_readers

_PR_SET_PDEATHSIG = 1


def is_supervised() -> bool:
    return REPORTS_VARIABLE in os.environ


def prepare(config: Config) -> None:
    """Load Paddle and join the job."""
    handler = signal.getsignal(signal.SIGTERM)
    device.prepare_process()
    require_paddle()
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)  # Paddle's import takes the signal over, to print a C++ stack.

    from ppfleetx.distributed import startup

    startup.start(config)


def run(body: Callable[[], None]) -> int:
    """Do a rank's work. If it fails, tell the other ranks and end the process."""
    if is_supervised() or "PADDLE_LOG_DIR" in os.environ:
        die_with_parent(os.getppid())
    try:
        with stopping_on_sigterm():
            body()
    except BaseException as error:
        if isinstance(error, SystemExit) and not error.code:
            return 0
        failure = Failure.of(error, int(os.environ.get("PADDLE_TRAINER_ID", "0")))
        if failure.exit_status in STOP_STATUSES:
            return failure.exit_status
        watchdog = _watchdog()
        end(watchdog.announce(failure) if watchdog else failure)
    return 0


@contextlib.contextmanager
def stopping_on_sigterm() -> Iterator[None]:
    """Exit with 143 while there is nothing to save. The engine has its own handler while it runs.

    Losing the reader of the output counts as the signal.
    """

    received: list[int] = []

    def stop(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_IGN)  # Paddle's launcher sends it three times.
        raise Stopped(number)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, stop)
    try:
        with outlasting_readers(lambda: signal.raise_signal(signal.SIGTERM)):
            yield
    except Exception:
        # Within Paddle's import, `Stopped` becomes an ImportError, whose status would keep a scheduler from restarting.
        if received:
            raise Stopped(signal.SIGTERM) from None
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)


def die_with_parent(parent: int) -> None:
    """Have this process killed when its launcher ends, so that no rank trains on alone and keeps the run's lock."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        if os.getppid() != parent:
            watch()
    else:
        threading.Thread(target=watch, daemon=True).start()


def _watchdog() -> Any:
    """None until this rank has joined others. Paddle may not even load, so nothing is imported."""
    client = sys.modules.get("ppfleetx.distributed.watchdog.client")
    return client.current() if client else None
