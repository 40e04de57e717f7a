"""`Engine.save_load.mirror`: resuming from an object store, and uploading to it on a thread. Only rank 0 does either.

mirror.json, there and in the run's folder, names the run and the last job that uploaded. A job may take the mirror
over if it still names the job that was seen at the start, and stops uploading once it names another.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ppfleetx.checkpoint import folder
from ppfleetx.checkpoint.compare import changes_to_results
from ppfleetx.checkpoint.files import CheckedFile, Damaged, reading, write_durably
from ppfleetx.checkpoint.manifest import MANIFEST, Manifest, parse_manifest
from ppfleetx.checkpoint.reader import Checkpoint
from ppfleetx.checkpoint.remote import NEXT, SET_ASIDE, Entry, Listing, Remote, own_name
from ppfleetx.errors import CheckpointError, ConfigError, FleetXError, RunError
from ppfleetx.fileio import atomic_write, sync
from ppfleetx.log import logger, notice, without_credentials

T = TypeVar("T")

OWNER, METRICS = "mirror.json", "metrics.jsonl"
START_PAUSES = (1.0, 4.0)
"""Seconds between the attempts to read the mirror at the start."""
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0
_PROCESS_SECRET = secrets.token_hex(8)
_ANOTHER_URL = "Give this run an Engine.save_load.mirror of its own"


class Owner(NamedTuple):
    run: str
    job: str

    @staticmethod
    def parse(text: bytes | None) -> Owner | None:
        try:
            fields = json.loads(text or b"")
            return Owner(str(fields["run"]), str(fields["job"]))
        except (ValueError, TypeError, KeyError):
            return None

    def to_bytes(self) -> bytes:
        return json.dumps(self._asdict()).encode() + b"\n"


class Mirror:
    """The two ends, and whose they are."""

    def __init__(self, url: str, run: Path, check_lock: Callable[[], None]) -> None:
        self.remote, self.run, self.check_lock = Remote(url), run, check_lock
        self.url = self.remote.url
        if "://" not in (place := url.removeprefix("file://")):
            ends = Path(place).expanduser().resolve(), run.resolve()
            if ends[0].is_relative_to(ends[1]):
                raise ConfigError(f"Engine.save_load.mirror is within output_dir, {run}. Choose a place elsewhere.")
        # A loop of your own builds a store for each save, and is still one job.
        self.job = hashlib.blake2b(f"{_PROCESS_SECRET} {os.getpid()} {run}".encode(), digest_size=8).hexdigest()
        self._entries: dict[tuple[str, int, int], Entry] = {}

    def local_entries(self, without: Collection[Path] = ()) -> list[Entry]:
        """Newest first."""
        entries = {}
        for found in folder.find_checkpoints(self.run):
            with contextlib.suppress(Damaged, FileNotFoundError):  # Resuming reports it, or rotation has removed it.
                status = (found.path / MANIFEST).stat()
                key = found.path.name, status.st_ino, status.st_mtime_ns
                if found.path not in without:
                    entries[key] = self._entries.get(key) or Entry.of(key[0], *_read_manifest(found.path))
        self._entries = entries
        return list(entries.values())

    def local_owner(self) -> Owner | None:
        return Owner.parse((self.run / OWNER).read_bytes() if (self.run / OWNER).is_file() else None)

    def remote_owner(self) -> Owner | None:
        return Owner.parse(self.remote.read(OWNER))

    def write_here(self, name: str, content: bytes) -> None:
        self.check_lock()
        with atomic_write(self.run / name) as file:
            file.write(content)

    def take_over(self, seen: Owner | None) -> None:
        run = (self.local_owner() or Owner(secrets.token_hex(8), "")).run
        self.write_here(OWNER, Owner(run, seen.job if seen else "").to_bytes())
        self.remote.write(OWNER, Owner(run, self.job).to_bytes())
        self.write_here(OWNER, Owner(run, self.job).to_bytes())

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """A hidden folder, which `folder.recover` deletes after a kill."""
        self.check_lock()
        path = folder.staging_path(self.run / "mirror", secrets.token_hex(8))
        path.mkdir()
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)


def _read_manifest(path: Path) -> tuple[Manifest, bytes]:
    with reading(path / MANIFEST) as file:
        text = file.read()
    return parse_manifest(text, path), text


def _cause(error: BaseException) -> str:
    return without_credentials(f"{type(error).__name__}: {error}".rstrip(" :."))


class Download:
    """Bring the run's folder up to date. Nothing in the mirror changes until it is known to be this run's."""

    def __init__(self, mirror: Mirror, config: Mapping[str, Any], training: bool) -> None:
        self._mirror, self._remote, self._config, self._training = mirror, mirror.remote, config, training

    def is_possible(self) -> bool:
        """Whether the mirror has a checkpoint. This needs no lock."""
        listing = self._retrying(self._remote.listing)
        if not (listing.committed or listing.damaged):
            notice(f"The mirror {self._remote.url} holds no checkpoint.")
        return bool(listing.committed or listing.damaged)

    def run(self, damaged: Mapping[Path, str]) -> bool:
        """Whether a checkpoint was downloaded. If so, the local ones that are known to be `damaged` are set aside."""
        local = self._mirror.local_entries(without=damaged)
        try:
            return self._retrying(lambda: self._attempt(local, damaged))
        except _Unusable as error:
            if not local:
                raise
            # If another job has gone further, this one will find that it may not upload.
            notice(f"{error.args[0]} The run continues from {self._mirror.run}.")
            return False

    def _retrying(self, action: Callable[[], T]) -> T:
        pauses = iter(START_PAUSES)
        while True:
            try:
                return action()
            except FleetXError:
                raise
            except Exception as error:  # Each storage library has errors of its own.
                self._remote.disconnect()
                if (pause := next(pauses, None)) is None:
                    kind = _Refused if isinstance(error, FileNotFoundError | PermissionError) else _Unreachable
                    raise kind(f"Cannot use the mirror {self._remote.url}: {_cause(error)}.") from None
                time.sleep(pause)

    def _attempt(self, local: list[Entry], damaged: Mapping[Path, str]) -> bool:
        mirror = self._mirror
        owner, listing = mirror.remote_owner(), self._remote.listing()
        if not (listing.committed or listing.damaged):
            if self._training and not local and not damaged:
                (mirror.run / OWNER).unlink(missing_ok=True)  # This is a new run.
            if self._training and owner is None:
                # To a reader, a missing bucket looks like an empty one. To a writer it does not.
                mirror.take_over(None)
            self._report_unfinished(listing, local[0].step if local else -1)
            return False

        entries = sorted(listing.committed.values(), reverse=True)
        ours = self._require_same_run(owner, entries, local, is_new=not (local or damaged))
        newer = [entry for entry in entries if not local or entry[:2] > local[0][:2]]
        problems = dict(listing.damaged)
        for entry in newer:
            try:
                with mirror.staging() as staging:
                    manifest = self._download(entry, staging)
                    self._report(listing, problems, entry)
                    self._install(staging, own_name(entry.name), manifest, ours, damaged)
                    return True
            except Damaged as error:
                problems[entry.name] = str(error)
        if not local:
            raise CheckpointError(
                "\n  ".join([f"Every checkpoint in the mirror {mirror.url} is damaged:", *problems.values()])
                + "\nRestore one from a copy. To start again, choose another Engine.save_load.mirror."
            )
        mirror.write_here(OWNER, ours.to_bytes())
        self._report(listing, problems, local[0])
        return False

    def _require_same_run(self, owner: Owner | None, entries: list[Entry], local: list[Entry], is_new: bool) -> Owner:
        mirror, settings = self._mirror, self._config["Engine"]["save_load"]
        holds = f"The mirror {mirror.url} holds {own_name(entries[0].name) if entries else 'checkpoints'}"
        ours = mirror.local_owner()
        if not {entry.checksum for entry in entries} & {entry.checksum for entry in local}:
            if owner is None:
                raise CheckpointError(
                    f"{holds}, but no {OWNER}, so it is not this run's. {_ANOTHER_URL}. "
                    "To continue that run, copy its newest checkpoint into output_dir."
                )
            if not is_new and (ours is None or ours.run != owner.run):
                raise CheckpointError(
                    f"{holds}, of another run than the one in {mirror.run}. {_ANOTHER_URL}. "
                    "To continue the mirrored run, move that folder away."
                )
        if is_new and self._training and settings["resume"] == "never":
            raise CheckpointError(
                f"{holds}, and Engine.save_load.resume is never. {_ANOTHER_URL}, or set resume to auto."
            )
        # Experiments that inherit one URL from a base config must not continue each other.
        saved = self._manifest(entries[0])[0].config if entries else {}
        folders = saved.get("Engine", {}).get("save_load", {})
        if folders.get("output_dir", settings["output_dir"]) != settings["output_dir"]:
            changes = changes_to_results(saved, self._config)
            if self._training and settings["ckpt_dir"] not in (None, folders.get("ckpt_dir")):
                changes.append(f"it did not start from ckpt_dir {settings['ckpt_dir']}")
            if changes:
                raise CheckpointError(
                    f"{holds}, of a run with other settings and the output_dir {folders['output_dir']}: {changes[0]}. "
                    f"{_ANOTHER_URL}. To continue that run, use its output_dir or its settings."
                )
        return owner or Owner(ours.run if ours else secrets.token_hex(8), "")

    def _manifest(self, entry: Entry) -> tuple[Manifest, bytes]:
        if (found := self._remote.manifest(entry.name)) is None:
            raise OSError(f"another job has just removed {entry.name}")
        return found

    def _download(self, entry: Entry, staging: Path) -> Manifest:
        logger.info("Downloading %s/%s (%.1f MB).", self._remote.url, entry.name, entry.saved.size / 1e6)
        try:
            return self._download_files(entry, staging)
        except Damaged:  # It may have happened on the way.
            return self._download_files(entry, staging)

    def _install(self, staging: Path, name: str, manifest: Manifest, owner: Owner, damaged: Mapping[Path, str]) -> None:
        mirror, metrics = self._mirror, self._remote.read(METRICS)
        mirror.write_here(OWNER, owner.to_bytes())
        if metrics is not None:
            mirror.write_here(METRICS, metrics)
        for path, problem in damaged.items():
            moved = folder.set_aside(path).name
            logger.warning("%s The checkpoint is set aside as %s. Using the mirror's %s.", problem, moved, name)
        folder.publish(staging, mirror.run / name, manifest.tag)

    def _download_files(self, entry: Entry, staging: Path) -> Manifest:
        manifest, text = self._manifest(entry)
        for path in staging.iterdir():
            path.unlink()
        for name in manifest.files.keys() & self._remote.sizes(entry.name).keys():
            self._remote.download(f"{entry.name}/{name}", staging / name)
            sync(staging / name)
        write_durably(staging / MANIFEST, [text])
        try:
            Checkpoint(staging).verify()
        except Damaged as error:
            raise Damaged(str(error).replace(str(staging), f"{self._remote.url}/{entry.name}")) from None
        return manifest

    def _report(self, listing: Listing, problems: Mapping[str, str], used: Entry) -> None:
        self._report_unfinished(listing, used.step)
        for name, problem in problems.items():
            # Otherwise it would count as uploaded once the run has saved that step again.
            if self._training:
                self._remote.set_aside(name)
            moved = f" Its manifest is set aside as {SET_ASIDE}." if self._training else ""
            logger.warning("%s%s Using %s.", problem, moved, own_name(used.name))

    def _report_unfinished(self, listing: Listing, step: int) -> None:
        for name in sorted(listing.unfinished):
            numbers = folder.NUMBERED.fullmatch(own_name(name))
            if not numbers or int(numbers[2]) > step:  # An older one was being deleted.
                notice(f"The upload of {self._remote.url}/{name} did not finish, so it is not used.")


class _Unusable(FleetXError):
    def __str__(self) -> str:
        return (
            f"{self.args[0]} It may hold this run, so nothing starts from scratch. Check the credentials, the network "
            "and the URL, whose bucket or parent folder must exist. Then run again."
        )


class _Unreachable(_Unusable, RunError):
    """A restart may help."""


class _Refused(_Unusable, CheckpointError):
    """The URL or the credentials are wrong."""


class _Superseded(Exception):
    """The mirror is not this job's to write."""


class Uploader:
    """Uploads what the mirror lacks, newest first, and applies the retention there. No failure of it is raised."""

    def __init__(self, mirror: Mirror, retention: folder.Retention) -> None:
        self._mirror, self._remote, self._retention = mirror, mirror.remote, retention
        self._listing: Listing | None = None
        self._owns = False
        self._saved: set[str] = set()
        self._skipped: set[int] = set()
        """The checksums of local checkpoints that are damaged, or that the mirror's retention has removed."""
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

    def stop(self) -> None:
        """Say so if the mirror is behind. A request that is under way may still end, and none follows."""
        with self._changed:
            behind, self._stopped = self._done != self._requested, True
            self._changed.notify_all()
        if not behind:
            return
        committed = list(self._listing.committed.values()) if self._listing and self._owns else []
        newest = f" Its newest checkpoint is {own_name(max(committed).name)}." if committed else ""
        logger.error(
            "The mirror %s is not up to date: %s.%s The run is safe only in %s. Run the command again there to upload.",
            self._mirror.url,
            self._problem or "the upload did not end in time. Raise Engine.save_load.mirror_timeout",
            newest,
            self._mirror.run,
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
                        self._problem, self._stopped, self._owns = str(error), True, False
                        fix = f"{_ANOTHER_URL}, or end that job and start this one again"
                        logger.warning("Nothing more is uploaded to %s: %s. %s.", self._mirror.url, error, fix)
                        self._changed.notify_all()
                        return
                    self._problem, pause = _cause(error), min(2 * pause or FIRST_PAUSE, LONGEST_PAUSE)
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
        local = [entry for entry in self._mirror.local_entries() if entry.checksum not in self._skipped]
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
        saved = [one.saved for one in sorted(by_name.values(), reverse=True) if one.name == own_name(one.name)]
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
                files = _read_manifest(self._mirror.run / latest.name)[0].files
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
    manifest, text = _read_manifest(source)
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
