"""Why a job failed, in a form that passes between processes. This file does not import Paddle."""

from __future__ import annotations

import json
import os
import signal
import sys
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NoReturn

from ppfleetx.errors import FleetXError, RunError, Stopped
from ppfleetx.log import as_text, logger

STOP_STATUSES = (128 + signal.SIGINT, 128 + signal.SIGTERM)

REPORTS_VARIABLE = "PPFLEETX_REPORTS"
"""Set by `--nproc`: the folder in which a rank leaves its failure, for the launcher to print once."""

LOCK_WAIT_VARIABLE = "PPFLEETX_LOCK_WAIT"
"""Set after a node is lost: seconds to wait for the run's lock, which a network file system keeps for a while."""

GRACE_SECONDS = 5.0
"""How long the other ranks have to end by themselves after a failure, for instance to finish writing a checkpoint."""


@dataclass(frozen=True)
class Failure:
    rank: int
    message: str
    exit_status: int = 1
    traceback: str = ""
    witnessed: bool = False
    """Whether another rank reports this, and so may know only that `rank` stopped answering."""

    @staticmethod
    def of(error: BaseException, rank: int) -> Failure:
        """The failure that `error` means on `rank`: its own, or that of the rank that caused it."""
        cause: BaseException | None = error
        while cause is not None:
            # Paddle wraps whatever a hook or a backward function raises.
            if isinstance(cause, PeerError):
                return cause.failure
            cause = cause.__cause__ or cause.__context__
        if isinstance(error, KeyboardInterrupt):
            error = Stopped(signal.SIGINT)
        if isinstance(error, SystemExit):
            if isinstance(error.code, int):
                return Failure(rank, f"exited with status {error.code}", error.code)
            return Failure(rank, str(error.code))
        details = "".join(traceback.format_exception(error))
        if isinstance(error, FleetXError):
            return Failure(rank, str(error), error.exit_status, details if os.environ.get("PPFLEETX_TRACEBACK") else "")
        return Failure(rank, f"{type(error).__name__}: {error}".strip(), 1, details)

    @staticmethod
    def decode(data: bytes) -> Failure:
        return Failure(**json.loads(data))

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    def __str__(self) -> str:
        return f"rank {self.rank}: {self.message}"


class PeerError(RunError):
    """Another rank failed, left or kept this one waiting too long."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure))
        self.failure = failure


def show(failure: Failure) -> None:
    sys.stdout.flush()
    sys.stderr.write(as_text(failure.traceback))
    logger.error("%s", failure)


def report(failure: Failure) -> None:
    """Leave this rank's last word where the user will read it."""
    if REPORTS_VARIABLE in os.environ:
        Path(os.environ[REPORTS_VARIABLE], os.environ.get("PADDLE_TRAINER_ID", "0")).write_bytes(failure.encode())
        sys.stdout.flush()
    else:
        show(failure)


def end(failure: Failure) -> NoReturn:
    try:
        report(failure)
    finally:
        # An ordinary exit would wait for threads and connections whose other ends are gone.
        os._exit(failure.exit_status)
