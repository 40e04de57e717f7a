"""Resuming from a mirror: choosing its newest intact checkpoint, and fetching it."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from ppfleetx.checkpoint import folder
from ppfleetx.checkpoint.compare import changes_to_results
from ppfleetx.checkpoint.files import Damaged, write_durably
from ppfleetx.checkpoint.manifest import MANIFEST, Manifest
from ppfleetx.checkpoint.mirror import ANOTHER_URL, METRICS, OWNER, Mirror, Owner, cause_of
from ppfleetx.checkpoint.reader import Checkpoint
from ppfleetx.checkpoint.remote import SET_ASIDE, Entry, Listing, own_name
from ppfleetx.errors import CheckpointError, FleetXError, RunError
from ppfleetx.fileio import sync
from ppfleetx.log import logger, notice

T = TypeVar("T")

START_PAUSES = (1.0, 4.0)
"""Seconds between the attempts to read the mirror at the start."""


class Download:
    """Bring the run's folder up to date. Nothing in the mirror changes until it is known to be this run's."""

    def __init__(self, mirror: Mirror, config: Mapping[str, Any], training: bool) -> None:
        self._mirror, self._remote, self._config, self._training = mirror, mirror.remote, config, training
        self._fetching: str | None = None
        """The checkpoint that is known to be newer than any here."""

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
                    if self._fetching:
                        raise (CheckpointError if isinstance(error, PermissionError) else RunError)(
                            f"Cannot download {self._remote.url}/{self._fetching} into {self._mirror.run}: "
                            f"{cause_of(error)}. The run does not go on from an older state. Fix that, and run again."
                        ) from None
                    kind = _Refused if isinstance(error, FileNotFoundError | PermissionError) else _Unreachable
                    raise kind(f"Cannot use the mirror {self._remote.url}: {cause_of(error)}.") from None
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
        newer = [entry for entry in entries if not local or entry[:2] > local[0][:2]]
        self._fetching = newer[0].name if newer else None
        ours = self._require_same_run(owner, entries, local, is_new=not (local or damaged))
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
        self._fetching = None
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
                    f"{holds}, but no {OWNER}, so it is not this run's. {ANOTHER_URL}. "
                    "To continue that run, copy its newest checkpoint into output_dir."
                )
            if not is_new and (ours is None or ours.run != owner.run):
                raise CheckpointError(
                    f"{holds}, of another run than the one in {mirror.run}. {ANOTHER_URL}. "
                    "To continue the mirrored run, move that folder away."
                )
        if is_new and self._training and settings["resume"] == "never":
            raise CheckpointError(
                f"{holds}, and Engine.save_load.resume is never. {ANOTHER_URL}, or set resume to auto."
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
                    f"{ANOTHER_URL}. To continue that run, use its output_dir or its settings."
                )
            if is_new and self._training:
                notice(
                    f"{holds}, so this job continues the run that had the output_dir {folders['output_dir']}. "
                    "For a new run, choose another Engine.save_load.mirror."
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
