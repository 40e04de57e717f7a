"""One live job for each run folder. The kernel holds the lock, so a dead job's is gone with it."""

from __future__ import annotations

import errno
import os
import secrets
import socket
import time
from pathlib import Path

from filelock import FileLock, Timeout

from ppfleetx.distributed.failure import LOCK_WAIT_VARIABLE
from ppfleetx.errors import ConfigError
from ppfleetx.log import notice

LOCK_FILE = ".lock"
# A killed job takes a moment to die, and a network file system to show a new file.
PATIENCE_SECONDS = 3.0


class FolderLock:
    """Held by rank 0, and not by the workers that it forks."""

    def __init__(self, run: Path) -> None:
        self.token = secrets.token_hex(8)
        # The file stays afterwards: deleting it would let two jobs lock two files of one name.
        self._lock = FileLock(run / LOCK_FILE, PATIENCE_SECONDS, thread_local=False, preserve_lock_file=True)
        try:
            run.mkdir(parents=True, exist_ok=True)
            self._acquire(run)
            (run / LOCK_FILE).write_text(f"{self.token} process {os.getpid()} on {socket.gethostname()}\n")
        except OSError as error:
            self.release()
            raise ConfigError(
                f"Cannot write to {run}: {error.strerror}. Fix that, or change Engine.save_load.output_dir."
            ) from error

    def release(self) -> None:
        self._lock.release()

    def _acquire(self, run: Path) -> None:
        try:
            self._lock.acquire(max(PATIENCE_SECONDS, float(os.environ.get(LOCK_WAIT_VARIABLE, 0))))
        except Timeout:
            holder = _read(run).partition(" ")[2].strip()
            raise ConfigError(
                f"Another job{f' ({holder})' if holder else ''} is using {run}. "
                "Wait for it to end, or choose another Engine.save_load.output_dir."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
                raise
            notice(f"The file system of {run} has no locks, so nothing stops a second job from using that folder.")


def sees_lock(run: Path, token: str) -> bool:
    """Whether `run` is the folder in which rank 0 has just written this token."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (seen := _read(run).startswith(token)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return seen


def _read(run: Path) -> str:
    try:
        return (run / LOCK_FILE).read_text(errors="replace")
    except OSError:
        return ""
