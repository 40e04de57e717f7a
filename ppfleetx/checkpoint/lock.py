"""One live job for each run folder, and no removal of a checkpoint that is being read.

The kernel holds both kinds of lock, so a dead process's are gone with it.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import secrets
import socket
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from filelock import FileLock, Timeout

from ppfleetx.checkpoint.manifest import MANIFEST
from ppfleetx.distributed.failure import LOCK_WAIT_VARIABLE
from ppfleetx.errors import CheckpointError, ConfigError, RunError
from ppfleetx.log import notice

LOCK_FILE = ".lock"
# A killed job takes a moment to die, and a network file system to show a new file.
PATIENCE_SECONDS = 3.0


class LostFolder(CheckpointError):
    """Its exit status is that of bad input: a restart would begin again from nothing, or join the other job."""

    def __init__(self, run: Path) -> None:
        holder = _holder(run)
        cause = f"another job ({holder}) has taken it" if holder else f"it or its {LOCK_FILE} was deleted or moved"
        super().__init__(
            f"This job has lost {run}: {cause}. It stops without saving, and changes nothing there. "
            "Give each job its own Engine.save_load.output_dir, and leave that folder in place while the job runs."
        )


class FolderLock:
    """Held by rank 0, and not by the workers that it forks."""

    def __init__(self, run: Path, continuing: bool = False) -> None:
        """With `continuing`, this process has released the lock earlier, and must have been the last to hold it."""
        me = f"process {os.getpid()} on {socket.gethostname()}"
        if continuing and _holder(run) != me:
            raise LostFolder(run)
        self.token = secrets.token_hex(8)
        # The file stays afterwards: deleting it would let two jobs lock two files of one name.
        self._lock = FileLock(run / LOCK_FILE, PATIENCE_SECONDS, thread_local=False, preserve_lock_file=True)
        try:
            run.mkdir(parents=True, exist_ok=True)
            self._acquire(run)
            (run / LOCK_FILE).write_text(f"{self.token} {me}\n")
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
            holder = _holder(run)
            raise ConfigError(
                f"Another job{f' ({holder})' if holder else ''} is using {run}. "
                "Wait for it to end, or choose another Engine.save_load.output_dir."
            ) from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
                raise
            notice(f"The file system of {run} has no locks, so a second job there would end this one.")


def sees_lock(run: Path, token: str) -> bool:
    """Whether `run` is the folder in which rank 0 has just written this token."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (seen := _read(run).startswith(token)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return seen


def require_lock(run: Path, token: str) -> None:
    """The kernel's lock stays with the file that was opened, even once another job has a new folder of that name."""
    try:
        ours = (run / LOCK_FILE).read_text(errors="replace").startswith(token)
    except (FileNotFoundError, NotADirectoryError):
        ours = False
    except OSError as error:
        raise RunError(f"Cannot read {run / LOCK_FILE}: {error.strerror}. Check its disk, and run again.") from error
    if not ours:
        raise LostFolder(run)


class ReadLock:
    """While this object lives, a run that is still training does not remove the checkpoint."""

    _held: ClassVar[weakref.WeakSet[ReadLock]] = weakref.WeakSet()

    def __init__(self, checkpoint: Path) -> None:
        self._run = checkpoint.resolve().parent
        # Reading the manifest reports what is wrong with it. Without locks, a checkpoint can still be read.
        with contextlib.suppress(OSError):
            descriptor = os.open(checkpoint / MANIFEST, os.O_RDONLY | os.O_NONBLOCK)
            self._release = weakref.finalize(self, _close, descriptor, os.getpid())
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            self._held.add(self)

    @classmethod
    def release_all(cls, run: Path) -> None:
        """For the run's own job, which would otherwise keep the checkpoint that it has resumed from for ever."""
        for lock in list(cls._held):
            if lock._run == run.resolve():
                lock._release()


def _close(descriptor: int, owner: int) -> None:
    if os.getpid() == owner:  # Data workers that were forked meanwhile share the lock, so closing would not end it.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


@contextlib.contextmanager
def excluding_readers(checkpoint: Path) -> Iterator[None]:
    """Raises BlockingIOError if the checkpoint has a `ReadLock`."""
    with contextlib.ExitStack() as stack:
        try:
            # NFS gives an exclusive lock only on a file that is open for writing.
            fcntl.flock(stack.enter_context((checkpoint / MANIFEST).open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            pass  # As on a file system without locks, of which `FolderLock` has warned.
        yield


def _holder(run: Path) -> str:
    return _read(run).partition(" ")[2].strip()


def _read(run: Path) -> str:
    try:
        return (run / LOCK_FILE).read_text(errors="replace")
    except OSError:
        return ""
