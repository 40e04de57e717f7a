"""Writing one checkpoint, on a thread.

Ranks agree through the folder, as a collective from here would cross those of training. Each syncs its files and
then leaves a receipt. Rank 0 commits once it has every receipt and the slices add up to whole tensors.
"""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ppfleetx.checkpoint import folder
from ppfleetx.checkpoint.files import write_durably
from ppfleetx.checkpoint.lock import LostFolder
from ppfleetx.checkpoint.manifest import MANIFEST, Contents, FileRecord, Manifest, read_manifest
from ppfleetx.checkpoint.snapshot import Share
from ppfleetx.checkpoint.tensorfile import serialize
from ppfleetx.distributed.topology import Axis
from ppfleetx.errors import CheckpointError, FleetXError, RunError
from ppfleetx.fileio import sync
from ppfleetx.log import notice

# The host memory from which an asynchronous save is written. It is reused, as new pages cost more than the copy.

_ALIGNMENT = 64
_BYTES_PER_COPY_THREAD = 64 * 2**20


class Buffer:
    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)
        self._toucher: threading.Thread | None = None

    def reserve(self, arrays: Iterable[np.ndarray]) -> None:
        """Have the system supply the pages for copies of these arrays, in the background."""
        size = sum(map(_padded_size, arrays))
        # `hold` meets the same error, and its caller knows what to do.
        with contextlib.suppress(MemoryError):
            if self._grow(size):
                pages = self._bytes[: size : mmap.PAGESIZE]
                self._toucher = threading.Thread(target=np.copyto, args=(pages, 0), daemon=True)
                self._toucher.start()

    def hold(self, share: Share) -> None:
        """Replace each live array with a copy, which is valid until the next call."""
        places = [
            (table, key, array)
            for file, table in share.tensor_files.items()
            for key, array in table.items()
            if (file, key) not in share.copies
        ]
        if self._toucher is not None:
            self._toucher.join()
        self._grow(sum(_padded_size(array) for _, _, array in places))
        position = 0
        for table, key, array in places:
            table[key] = self._bytes[position : position + array.nbytes].view(array.dtype).reshape(array.shape)
            position += _padded_size(array)
        threads = min(8, os.cpu_count() or 1, 1 + position // _BYTES_PER_COPY_THREAD)
        with ThreadPoolExecutor(threads) as pool:
            copy = map if threads == 1 else pool.map
            list(copy(np.copyto, [table[key] for table, key, _ in places], [array for _, _, array in places]))

    def _grow(self, size: int) -> bool:
        if size <= self._bytes.size:
            return False
        # The spare pages cost nothing until they are used, and leave room for a user's state.
        self._bytes = np.empty(size + size // 16 + 2**16, np.uint8)
        return True


def _padded_size(array: np.ndarray) -> int:
    return -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT


# How long rank 0 waits for receipts while no file changes: when its own job is ending, and when all were written.
ABANDON_SECONDS = 20.0
RECEIPT_SECONDS = 120.0
_NOT_FINITE = "holds values that are not finite"


class Writer:
    def __init__(
        self,
        share: Share,
        target: Path,
        token: str,
        world: Axis,
        retention: folder.Retention,
        check_lock: Callable[[], None],
        on_commit: Callable[[Path], None] | None,
    ) -> None:
        self.error: FleetXError | None = None
        self._check_lock, self._on_commit = check_lock, on_commit
        self._share = share
        self._target = target
        self._staging = folder.staging_path(target, token)
        self._receipts = self._staging / folder.RECEIPTS
        self._world = world
        self._retention = retention
        self._written = threading.Event()
        self._wake = threading.Event()
        self._patience: float | None = None
        # Not a daemon: a script that ends right after saving still gets its checkpoint.
        self._thread = threading.Thread(target=self._run, name="ppfleetx-checkpoint", daemon=False)
        self._thread.start()

    def wait_until_written(self) -> None:
        """Until this rank has done its own part, or failed."""
        self._written.wait()

    def join(self, patience: float) -> None:
        """Until the commit, or until the other ranks have been silent for `patience` seconds."""
        self._patience = patience
        self._wake.set()
        self._thread.join()
        if self.error is not None:
            # A slower rank may have gone on writing since.
            self._clean_up()

    def _run(self) -> None:
        try:
            contents = self._write_share()
            for arrays in self._share.tensor_files.values():
                arrays.clear()  # Give back the copies from an accelerator.
            self._written.set()
            if self._world.rank == 0:
                self._commit(contents)
        except Exception as error:
            self._clean_up()
            # If rank 0 has given up and deleted the folder, the cause is for it to tell.
            if self._world.rank == 0 or not isinstance(error, FileNotFoundError) or not self._abandoned():
                self.error = self._explain(error)
        finally:
            self._written.set()

    def _write_share(self) -> Contents:
        self._check_lock()
        self._staging.mkdir(exist_ok=True)
        self._receipts.mkdir(exist_ok=True)
        if name := self._share.not_finite():
            raise RunError(f"{name} {_NOT_FINITE}")
        streams = {name: serialize(arrays) for name, arrays in self._share.tensor_files.items()}
        streams |= {name: iter([content]) for name, content in self._share.byte_files.items()}
        contents = Contents(files={}, learners=self._share.learners)
        for name, chunks in streams.items():
            size, checksums = write_durably(self._staging / name, chunks)
            contents.files[name] = FileRecord(size=size, crc32=checksums)
        if self._world.rank != 0:
            sync(self._staging)
            draft = self._receipts / f"{self._world.rank}.draft"
            draft.write_text(contents.model_dump_json(), encoding="utf-8")
            draft.rename(draft.with_suffix(".json"))
        return contents

    def _commit(self, contents: Contents) -> None:
        for receipt in self._await_receipts():
            contents.add(Contents.model_validate_json(receipt.read_bytes()))
        shutil.rmtree(self._receipts)
        manifest = Manifest(**dict(self._share.description), **dict(contents))
        if manifest.metric is None and manifest.tag is None and self._target.is_dir():
            # Saving an evaluated step again must not lose it its place among the best.
            with contextlib.suppress(CheckpointError):
                manifest.metric = read_manifest(self._target).metric
        write_durably(self._staging / MANIFEST, [manifest.to_bytes()])
        self._check_lock()
        folder.publish(self._staging, self._target, manifest.tag)
        newest = folder.Found(manifest.step, manifest.epoch, manifest.tag is None, self._target)
        try:
            self._retention.apply(newest, self._check_lock)
        except LostFolder:
            raise
        except CheckpointError as error:
            notice(f"Old checkpoints were not removed. {error}")
        if self._on_commit is not None:
            self._on_commit(self._target)

    def _await_receipts(self) -> list[Path]:
        expected = {f"{rank}.json" for rank in range(1, self._world.size)}
        pause, activity, active_at = 0.002, -1, time.monotonic()
        while missing := expected - (present := set(os.listdir(self._receipts))):
            if failed := sorted(name for name in present if name.endswith(".failed")):
                why = (self._receipts / failed[0]).read_text(errors="replace") or "it could not write"
                raise RunError(f"rank {Path(failed[0]).stem}: {why}")
            patience = self._patience
            if patience is None and not threading.main_thread().is_alive():
                patience = ABANDON_SECONDS
            if patience is not None:
                if activity != (activity := self._bytes_written()):
                    active_at = time.monotonic()
                if time.monotonic() - active_at >= patience:
                    raise RunError(f"rank {min(int(Path(name).stem) for name in missing)} did not finish its part")
            if self._wake.wait(pause):
                self._wake.clear()
            pause = min(2 * pause, 0.25)
        return [self._receipts / f"{rank}.json" for rank in range(1, self._world.size)]

    def _bytes_written(self) -> int:
        total = 0
        for path in self._staging.iterdir():
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
        return total

    def _abandoned(self) -> bool:
        return self._target.parent.is_dir() and not self._receipts.is_dir()

    def _clean_up(self) -> None:
        """Give the space back: the disk may be full."""
        if self._world.rank == 0:
            shutil.rmtree(self._receipts, ignore_errors=True)
            shutil.rmtree(self._staging, ignore_errors=True)
            return
        for name in self._share.tensor_files:
            with contextlib.suppress(OSError):
                (self._staging / name).unlink()

    def _explain(self, error: Exception) -> FleetXError:
        try:
            with contextlib.suppress(RunError):
                self._check_lock()
        except LostFolder as lost:
            return lost
        why = (error.strerror if isinstance(error, OSError) else None) or str(error) or type(error).__name__
        if self._world.rank != 0:
            with contextlib.suppress(OSError):
                (self._receipts / f"{self._world.rank}.failed").write_text(why)
        fix = "Fix that"
        if any(os.strerror(number) in why for number in (errno.ENOSPC, errno.EDQUOT)):
            fix = "Free some space, or set Engine.save_load.keep_last or max_total_gb"
        elif why.endswith(_NOT_FINITE):
            fix = "If it recurs, lower the learning rate, or keep values that are meant to be infinite in a buffer"
        failure = RunError(
            f"Could not save {self._target}: {why}. Earlier checkpoints are untouched. {fix}, and run again."
        )
        failure.__cause__ = error
        return failure
