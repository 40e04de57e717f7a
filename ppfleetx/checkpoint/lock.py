"""One live job for each run folder. The kernel holds the lock, so a dead job's is gone with it."""

from __future__ import annotations

import errno
import fcntl
import os
import secrets
import socket
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from ppfleetx.errors import ConfigError
from ppfleetx.log import notice

LOCK_FILE = ".lock"
# A killed job takes a moment to die, and a network file system to show a new file.
PATIENCE_SECONDS = 3.0

_held: weakref.WeakSet[FolderLock] = weakref.WeakSet()


class FolderLock:
    """Held by rank 0. The file stays afterwards: deleting it would let two jobs lock two files of one name."""

    def __init__(self, run: Path) -> None:
        self.token = secrets.token_hex(8)
        try:
            run.mkdir(parents=True, exist_ok=True)
            self._file = (run / LOCK_FILE).open("a+b", buffering=0)
        except OSError as error:
            raise _unwritable(run, error) from error
        try:
            if not _soon(lambda: self._try_lock(run)):
                holder = _read(run).partition(" ")[2].strip()
                raise ConfigError(
                    f"Another job{f' ({holder})' if holder else ''} is using {run}. "
                    "Wait for it to end, or choose another Engine.save_load.output_dir."
                )
            self._file.truncate(0)
            self._file.write(f"{self.token} process {os.getpid()} on {socket.gethostname()}\n".encode())
            os.fsync(self._file.fileno())
        except BaseException as error:
            self.release()
            if isinstance(error, OSError):
                raise _unwritable(run, error) from error
            raise
        _held.add(self)

    def release(self) -> None:
        self._file.close()

    def _try_lock(self, run: Path) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
                raise
            notice(f"The file system of {run} has no locks, so nothing stops a second job from using that folder.")
        return True


def sees_lock(run: Path, token: str) -> bool:
    """Whether `run` is the folder in which rank 0 has just written this token."""
    return _soon(lambda: _read(run).startswith(token))


def _read(run: Path) -> str:
    try:
        return (run / LOCK_FILE).read_text(errors="replace")
    except OSError:
        return ""


def _soon(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.05)
    return True


def _unwritable(run: Path, error: OSError) -> ConfigError:
    return ConfigError(f"Cannot write to {run}: {error.strerror}. Mend that, or change Engine.save_load.output_dir.")


def _drop_inherited_locks() -> None:
    """A forked data worker that outlived its killed job would otherwise keep the folder locked."""
    for lock in _held:
        lock.release()


os.register_at_fork(after_in_child=_drop_inherited_locks)
