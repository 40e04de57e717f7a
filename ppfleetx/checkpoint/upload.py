"""Keeping a mirror up to date, on a thread."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Collection
from pathlib import Path

from ppfleetx.checkpoint import folder
from ppfleetx.checkpoint.files import CheckedFile, Damaged, reading
from ppfleetx.checkpoint.manifest import MANIFEST, Manifest
from ppfleetx.checkpoint.mirror import ANOTHER_URL, METRICS, OWNER, Mirror, Owner, cause_of, read_manifest
from ppfleetx.checkpoint.remote import NEXT, Entry, Listing, own_name
from ppfleetx.errors import CheckpointError, FleetXError, RunError
from ppfleetx.log import logger, notice

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0
_SUPERSEDED_FIX = f"{ANOTHER_URL}, or end that job and start this one again"


class _Superseded(Exception):
    """The mirror is not this job's to write."""


class Uploader:
    """Uploads what the mirror lacks, newest first, and applies the retention there. No failure of it is raised."""

    def __init__(self, mirror: Mirror, retention: folder.Retention) -> None:
        self._mirror, self._remote, self._retention = mirror, mirror.remote, retention
        self._listing: Listing | None = None
        self._owns = self._superseded = False
        self._saved: set[str] = set()
        self._skipped: set[int] = set()
        """The checksums of local checkpoints that are damaged, or that the mirror's retention has removed."""
        self._damaged_newest: str | None = None
        """The name of the newest local checkpoint, if it was found damaged."""
        self._changed = threading.Condition()
        self._requested, self._done, self._hurry, self._stopped = 1, 0, False, False
        self.failures = 0
        self._problem: str | None = None
        # A daemon, so that a store that hangs cannot keep the process alive.
        self._thread = threading.Thread(target=self._run, name="ppfleetx-mirror", daemon=True)
        self._thread.start()

    def committed(self, path: Path) -> None:
        with self._changed:
            self._saved.add(path.name)
            self._requested += 1
            self._changed.notify_all()

    def hurry(self) -> None:
        """The job is ending: cut short the pause after a failure."""
        with self._changed:
            self._hurry = True
            self._changed.notify_all()

    def wait(self, seconds: float) -> bool:
        """Whether there is nothing more that it can do."""
        with self._changed:
            return self._changed.wait_for(lambda: self._stopped or self._done == self._requested, seconds)

    def stop(self) -> FleetXError | None:
        """Why the mirror is behind, if it is. A request that is under way may still end, and none follows."""
        with self._changed:
            behind, self._stopped = self._done != self._requested, True
            self._changed.notify_all()
        head, run = f"The mirror {self._mirror.url} is not up to date", self._mirror.run
        if self._superseded:  # Bad input, as a restart would take the mirror from the other job, or continue its run.
            return CheckpointError(f"{head}: {self._problem}. The run is safe only in {run}. {_SUPERSEDED_FIX}.")
        if not behind and self._damaged_newest:
            return RunError(f"{head}: {run / self._damaged_newest} is damaged. Check its disk, and run again.")
        if not behind:
            return None
        committed = list(self._listing.committed.values()) if self._listing and self._owns else []
        newest = f" Its newest checkpoint is {own_name(max(committed).name)}." if committed else ""
        problem = self._problem or "the upload did not end in time. Raise Engine.save_load.mirror_timeout"
        return RunError(
            f"{head}: {problem}.{newest} The run is safe only in {run}. Run the command again there to upload."
        )

    def _run(self) -> None:
        pause = 0.0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._stopped or self._done != self._requested)
                if self._stopped:
                    return
                requested = self._requested
            try:
                finished = not self._upload_next()
            except Exception as error:  # Each storage library has errors of its own.
                with self._changed:
                    if self._stopped:
                        return
                    if isinstance(error, _Superseded):
                        self._problem, self._stopped, self._superseded = str(error), True, True
                        logger.warning(
                            "Nothing more is uploaded to %s: %s. %s.", self._mirror.url, error, _SUPERSEDED_FIX
                        )
                        self._changed.notify_all()
                        return
                    self._problem, pause = cause_of(error), min(2 * pause or FIRST_PAUSE, LONGEST_PAUSE)
                    self.failures += 1
                    logger.warning("Cannot upload to %s: %s. Retrying in %g s.", self._mirror.url, self._problem, pause)
                    if self._changed.wait_for(lambda: self._stopped or self._hurry, pause):
                        self._hurry, pause = False, min(pause, FIRST_PAUSE)
                self._remote.disconnect()
                continue
            with self._changed:
                if self._problem:
                    logger.info("The mirror %s works again.", self._mirror.url)
                self._problem, pause = None, 0.0
                self._done = requested if finished else self._done
                self._changed.notify_all()

    def _upload_next(self) -> bool:
        """Whether there was a checkpoint to upload."""
        if self._listing is None or self._problem:  # A request that failed may still have had its effect.
            self._listing = self._remote.listing()
        listing = self._listing
        if not self._owns:
            self._take_over(listing)
        entries = self._mirror.local_entries()
        is_damaged = entries and entries[0].checksum in self._skipped  # The retention never removes the newest.
        self._damaged_newest = entries[0].name if is_damaged else None
        local = [entry for entry in entries if entry.checksum not in self._skipped]
        if not local:
            return False
        newest = max((entry for entry in local if entry.numbered), default=None)
        unwanted = self._unwanted([*listing.committed.values(), *local], newest)
        entry = next((one for one in local if one.name not in unwanted and self._is_lacking(one, listing)), None)
        if entry is not None:
            self._upload(entry, listing)
        self._rotate(listing, local[0], newest)
        return entry is not None

    def _take_over(self, listing: Listing) -> None:
        ours, theirs = self._mirror.local_owner(), self._mirror.remote_owner()
        seen = ours and (theirs or Owner(ours.run, "")) in (ours, Owner(ours.run, self._mirror.job))
        if (listing.committed or listing.damaged) and not seen:
            raise _Superseded("it holds checkpoints of another job")
        self._mirror.take_over(theirs)
        self._owns = True

    def _check(self) -> None:
        """Before each change to the mirror."""
        if self._stopped:
            raise _Superseded("the job has ended")
        self._mirror.check_lock()
        if (owner := self._mirror.remote_owner()) is None:
            self._owns = False
            raise OSError(f"its {OWNER} is gone")
        if owner.job != self._mirror.job:
            raise _Superseded("another job has taken it over")

    def _is_lacking(self, entry: Entry, listing: Listing) -> bool:
        there = listing.committed.get(entry.name)
        if there is None:
            return True
        # An old disk may have an earlier version of a tag.
        return there.checksum != entry.checksum and (entry.step >= there.step or entry.name in self._saved)

    def _unwanted(self, entries: list[Entry], newest: Entry | None) -> set[str]:
        """As in the run's folder, tags and steps after the `newest` local one are left alone."""
        by_name = {one.name: one for one in entries if newest and one.numbered and one[:3] <= newest[:3]}
        # A stand-in counts only where a kill has left it alone.
        counted = [one for name, one in by_name.items() if name == own_name(name) or own_name(name) not in by_name]
        saved = [one.saved for one in sorted(counted, reverse=True)]
        if not saved:
            return set()
        return {path.name for path in self._retention.choose([saved[0]._replace(pinned=True), *saved[1:]])}

    def _upload(self, entry: Entry, listing: Listing) -> None:
        source, started = self._mirror.run / entry.name, time.monotonic()
        with self._mirror.staging() as held:
            try:
                manifest, text = _hold(source, held)
            except Damaged as error:
                if entry in self._mirror.local_entries():  # Otherwise it has just been removed or replaced.
                    self._skipped.add(entry.checksum)
                    logger.warning("%s It is not uploaded.", str(error).replace(str(held), str(source)))
                return
            self._check()
            if (metrics := self._mirror.run / METRICS).is_file():
                self._remote.write(METRICS, metrics.read_bytes())
            # What has the name may be the mirror's only checkpoint.
            stand_in = entry.name in listing.committed and entry.name + NEXT not in listing.committed
            for name in [entry.name + NEXT, entry.name] if stand_in else [entry.name]:
                self._send(held, name, manifest, text, listing)
        logger.info("Uploaded %s to %s in %.1f s.", entry.name, self._mirror.url, time.monotonic() - started)

    def _send(self, held: Path, name: str, manifest: Manifest, text: bytes, listing: Listing) -> None:
        self._remove(name, manifest.files, listing)
        for file in manifest.files:
            self._check()
            self._remote.upload(held / file, f"{name}/{file}")
        arrived = self._remote.sizes(name)
        if short := [file for file, record in manifest.files.items() if arrived.get(file) != record.size]:
            raise OSError(f"{name}/{short[0]} is incomplete")
        self._check()
        self._remote.write(f"{name}/{MANIFEST}", text)
        listing.committed[name] = Entry.of(name, manifest, text)

    def _rotate(self, listing: Listing, latest: Entry, newest: Entry | None) -> None:
        names = self._unwanted(list(listing.committed.values()), newest)
        self._skipped.update(listing.committed[name].checksum for name in names)
        for name, entry in listing.committed.items():
            own = listing.committed.get(own_name(name))
            if name != own_name(name) and own and (own.checksum == entry.checksum or own.name in self._saved):
                names.add(name)
        if names or listing.unfinished:
            with contextlib.suppress(Damaged):  # Local rotation has removed it, so another pass follows.
                files = read_manifest(self._mirror.run / latest.name)[0].files
                for name in [*sorted(names), *listing.unfinished]:
                    self._remove(name, files, listing)

    def _remove(self, name: str, module_files: Collection[str], listing: Listing) -> None:
        self._check()
        listing.committed.pop(name, None)
        self._remote.remove(name, module_files)
        if name in listing.unfinished:
            listing.unfinished.remove(name)


def _hold(source: Path, held: Path) -> tuple[Manifest, bytes]:
    """Link a checkpoint's files, so that the run may remove or replace it meanwhile, and check them."""
    manifest, text = read_manifest(source)
    for name in manifest.files:
        try:
            os.link(source / name, held / name)
        except OSError:
            with reading(source / name) as original:
                notice(f"{source.parent} has no hard links, so each checkpoint is copied there for its upload.")
                with (held / name).open("wb") as copy:
                    shutil.copyfileobj(original, copy)
    for name, record in manifest.files.items():
        file = CheckedFile(held / name, record.size, record.crc32, manifest.block_bytes)
        file.check_size()
        file.check(0, file.size)
    return manifest, text
