"""A run's checkpoints, as all its ranks see them together."""

from __future__ import annotations

import functools
import hashlib
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from ppfleetx.checkpoint import folder, writer
from ppfleetx.checkpoint.download import Download
from ppfleetx.checkpoint.files import Damaged
from ppfleetx.checkpoint.folder import Retention
from ppfleetx.checkpoint.lock import FolderLock, ReadLock, require_lock, sees_lock
from ppfleetx.checkpoint.mirror import Mirror
from ppfleetx.checkpoint.reader import Checkpoint, Trained, nothing_whole, open_checkpoint, open_found
from ppfleetx.checkpoint.snapshot import LearnerState, Share, Snapshot
from ppfleetx.checkpoint.upload import Uploader
from ppfleetx.config.schema.engine import SaveLoadKeys
from ppfleetx.distributed import topology
from ppfleetx.errors import CheckpointError, ConfigError, FleetXError
from ppfleetx.fileio import require_path
from ppfleetx.log import logger, notice

T = TypeVar("T")
# Ranks that wait for the mirror meet this often, so that a long transfer does not count against Distributed.timeout.
_MEETING_SECONDS = 0.5


class Store:
    """Built from `Engine.save_load`. Every rank calls each method at the same point, unless it says so."""

    def __init__(self, settings: SaveLoadKeys | Mapping[str, Any]) -> None:
        settings = dict(settings)
        require_path(settings["output_dir"], "Engine.save_load.output_dir")
        # Absolute, as a write may still be under way when a script changes its directory.
        self.path = Path(os.path.abspath(os.path.expanduser(settings["output_dir"])))
        self._asynchronous = settings.get("async_save", True)
        self._retention = Retention(settings.get("keep_last"), settings.get("keep_best"), settings.get("max_total_gb"))
        self._lock: FolderLock | None = None
        self._token: str | None = None
        self._saves = 0
        self._writer: writer.Writer | None = None
        self._error_raised = False
        self._buffer = writer.Buffer()
        self._mirror_url: str | None = settings.get("mirror")
        self._mirror_timeout: float = settings.get("mirror_timeout", SaveLoadKeys().mirror_timeout)
        self._uploader: Uploader | None = None
        self._config_to_repair: Mapping[str, Any] | None = None

    def lock(self, *, continuing: bool = False) -> None:
        """Claim the folder, check that every rank sees it, and clear up after a killed job.

        `continuing` is for a job that holds the lock only while it saves: the folder must be as this job left it.
        """
        if self._token is not None:
            return
        try:
            token = _on_first_rank(lambda: self._claim(continuing))
            _on_each_rank(lambda: self._require_shared(sees_lock(self.path, token)))
        except BaseException:
            self._unlock()
            raise
        self._token = token

    def check_lock(self) -> None:
        """Raise if the folder that this job locked is gone, or is now another job's. Local."""
        if self._token is not None:
            require_lock(self.path, self._token)

    def has_checkpoints(self) -> bool:
        """Whole or not."""
        self.wait()
        return _on_first_rank(lambda: bool(folder.find_checkpoints(self.path) or folder.find_unusable(self.path)))

    def download(self, config: Mapping[str, Any], training: bool) -> None:
        """Fetch the mirror's newest whole checkpoint: for training if it is newer, else only if there is none here."""
        if self._mirror_url is None or (not training and self.has_checkpoints()):
            return
        if not training and not _patiently(lambda: Download(self._mirror, config, training).is_possible()):
            return
        was_locked = self._token is not None
        self.lock()
        try:
            _patiently(lambda: Download(self._mirror, config, training).run({}))
        finally:
            if not was_locked:
                self._unlock()
        self._config_to_repair = config if training else None

    def start_uploads(self) -> None:
        """From now on, keep the mirror up to date with this folder, whose lock is held."""

        def start() -> None:
            if self._uploader is None:
                self._uploader = Uploader(self._mirror, self._retention)

        if self._mirror_url is not None:
            _on_first_rank(start)

    def finish_uploads(self, required: bool = True) -> None:
        """Wait for the mirror, through failures, for at most `mirror_timeout`.

        If it is then behind, raise. A job that ends with another status anyway passes `required=False`, and only logs.
        """
        self.wait()
        if self._mirror_url is not None:
            behind = self._end_uploads(lambda done: topology.current().world.gather(done)[0], through_failures=True)
            _on_first_rank(lambda: _report(behind, required))

    def latest(self, trained: Trained | None = None) -> Checkpoint | None:
        """The newest whole checkpoint. The ranks share the work of checking it.

        Newer ones are reported and, if we hold the lock, set aside. With no whole one, nothing is moved.
        """
        self.wait()
        world = topology.current().world
        listings = world.gather(_on_each_rank(lambda: folder.find_checkpoints(self.path)))
        _on_each_rank(lambda: self._require_shared(bool(listings[world.rank]) == bool(listings[0])))
        damaged: dict[Path, str] = {}
        for listed in listings[0]:
            found = listed._replace(path=self.path / listed.path.name)
            try:
                checkpoint = self._verified(found, trained)
            except Damaged as error:
                if not _on_first_rank(functools.partial(os.path.lexists, found.path)):
                    return self.latest(trained)  # A live run has removed it, and so has a newer one.
                damaged[found.path] = str(error)
            else:
                if self._repair(damaged):
                    return self.latest(trained)
                _on_first_rank(lambda: self._report_damage(damaged, checkpoint))  # noqa: B023
                return checkpoint
        if self._repair(damaged):
            return self.latest(trained)
        _on_first_rank(lambda: self._require_new_run(list(damaged.values())))
        return None

    def reserve(self, *learners: LearnerState) -> None:
        """Get the memory for an asynchronous save early, so that the first pauses no longer than the rest. Local."""
        if self._asynchronous and self._writer is None:
            tables = [table for learner in learners for table in (learner.weights, learner.optimizer)]
            self._buffer.reserve(local.array for table in tables for local in table.values() if local.live)

    def save(self, snapshot: Snapshot, tag: str | None = None, *, wait: bool = False) -> Path:
        """Start saving, and return once the snapshot's memory may change.

        With `wait`, or without `async_save`, return only after the commit; that needs no copy in memory.
        """
        self.lock()
        self.wait()
        world = topology.current().world
        ReadLock.release_all(self.path)
        if tag is not None:
            _on_first_rank(lambda: folder.check_tag(self.path, tag))
        share = _on_each_rank(lambda: Share(snapshot, tag or snapshot.label, world))
        name = share.description.tag or f"epoch_{share.description.epoch}_step_{share.description.step}"
        names, detached = zip(*world.gather((name, not wait and self._detach(share))), strict=True)
        if len(set(names)) > 1:
            raise CheckpointError(f"The ranks are saving {' and '.join(sorted(set(names)))}. All must save the same.")
        self._saves += 1
        token = hashlib.blake2b(f"{self._token} {self._saves}".encode(), digest_size=8).hexdigest()
        self.start_uploads()
        upload = self._uploader.committed if self._uploader else None
        self._writer = writer.Writer(share, self.path / name, token, world, self._retention, self.check_lock, upload)
        self._error_raised = False
        if not all(detached):
            self.wait()
        return self.path / name

    def poll(self) -> None:
        """Raise if this rank knows that a write has failed. Local."""
        if self._writer is not None and self._writer.error is not None and not self._error_raised:
            self._error_raised = True
            raise self._writer.error

    def wait(self) -> None:
        """Return once the save under way is committed. If it failed on any rank, raise on all."""
        pending = self._writer
        if pending is None:
            return

        def outcome() -> None:
            if pending.error is not None:
                raise pending.error

        pending.wait_until_written()
        try:
            _on_each_rank(outcome)
        except FleetXError:
            self._writer = None
            pending.join(patience=0)
            raise
        pending.join(writer.RECEIPT_SECONDS)
        self._writer = None
        _on_each_rank(outcome)

    def close(self) -> None:
        """Finish the save under way and unlock. Exchanges nothing, so it is safe after one rank has failed."""
        try:
            if self._writer is not None:
                self._writer.join(writer.ABANDON_SECONDS)
                self.poll()
        finally:
            self._writer = None
            self._buffer = writer.Buffer()
            try:
                _report(self._end_uploads(bool, through_failures=False), fatal=False)
            finally:
                self._unlock()

    @functools.cached_property
    def _mirror(self) -> Mirror:
        return Mirror(str(self._mirror_url), self.path, self.check_lock)

    def _repair(self, damaged: dict[Path, str]) -> bool:
        """Whether the mirror had a checkpoint that is newer than every whole one here."""
        config = self._config_to_repair
        if not damaged or config is None or self._token is None:
            return False
        self._config_to_repair = None  # Once: its copy may turn out to be no better.
        return _patiently(lambda: Download(self._mirror, config, training=True).run(damaged))

    def _end_uploads(self, agree: Callable[[bool], bool], through_failures: bool) -> FleetXError | None:
        uploader, self._uploader = self._uploader, None
        if uploader is None:
            while not agree(True):
                pass
            return None
        deadline, failures, told = time.monotonic() + self._mirror_timeout, uploader.failures, False
        uploader.hurry()
        try:
            while not agree(
                uploader.wait(_MEETING_SECONDS)
                or time.monotonic() > deadline
                or (uploader.failures > failures and not through_failures)
            ):
                if not told:
                    logger.info("Waiting up to %g s for the upload to %s.", self._mirror_timeout, self._mirror.url)
                told = True
        except BaseException:
            _report(uploader.stop(), fatal=False)
            raise
        return uploader.stop()

    def _claim(self, continuing: bool) -> str:
        self._lock = FolderLock(self.path, continuing)
        folder.recover(self.path)
        return self._lock.token

    def _unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()
        self._lock = self._token = None

    def _require_shared(self, shared: bool) -> None:
        if not shared:
            raise ConfigError(
                f"Rank {topology.current().world.rank} on {socket.gethostname()} does not see in {self.path} what "
                "rank 0 sees in its folder. Set Engine.save_load.output_dir to one folder that all ranks share."
            )

    def _verified(self, found: folder.Found, trained: Trained | None) -> Checkpoint:
        world = topology.current().world
        # Once rank 0 has it open, a live run leaves it for the others.
        first = _on_each_rank(lambda: open_found(found) if world.rank == 0 else None)
        # A folder that only some ranks see is not damaged.
        seen = world.gather(found.path.is_dir())
        _on_each_rank(lambda: self._require_shared(seen[world.rank] == seen[0]))
        checkpoint = _on_each_rank(lambda: first or open_found(found))
        _on_each_rank(lambda: checkpoint.verify(world.rank, world.size, trained=trained))
        checkpoint.trust()
        return checkpoint

    def _report_damage(self, damaged: dict[Path, str], used: Checkpoint) -> None:
        for path, problem in damaged.items():
            self.check_lock()
            moved = f" The checkpoint is set aside as {folder.set_aside(path).name}." if self._lock else ""
            logger.warning("%s%s Using %s.", problem, moved, used.path)
        for path in folder.find_broken_tags(self.path):
            logger.warning("The manifest of %s is damaged. Using %s, which may be older.", path, used.path)

    def _require_new_run(self, problems: list[str]) -> None:
        problems = [*problems, *map(str, folder.find_unusable(self.path))]
        if problems:
            raise nothing_whole(self.path, problems)
        if lookalikes := folder.find_lookalikes(self.path):
            notice(
                f"{lookalikes[-1]} is not a checkpoint of ours. To load PaddleFleetX's weights, name it in ckpt_dir."
            )

    def _detach(self, share: Share) -> bool:
        if not self._asynchronous:
            return False
        try:
            self._buffer.hold(share)
        except MemoryError:
            notice("There is no memory for a copy of the checkpoint, so training waits while it is written.")
            return False
        return True


def open_on_all_ranks(path: str | os.PathLike[str]) -> Checkpoint:
    """The checkpoint that `open_checkpoint` gives rank 0. A live run may gain a newer one before the others look."""
    world = topology.current().world
    first = _on_each_rank(lambda: open_checkpoint(path) if world.rank == 0 else None)
    chosen = _on_first_rank(lambda: first.path if first else path)
    return _on_each_rank(lambda: first or open_checkpoint(chosen))


def _report(error: FleetXError | None, fatal: bool) -> None:
    if error is not None:
        if fatal:
            raise error
        logger.error("%s", error)


def _on_each_rank(action: Callable[[], T]) -> T:
    """This rank's result. If the action fails on any rank, all raise the same error, so that none is left waiting."""
    failure: Exception | None = None
    try:
        result = action()
    except FleetXError as error:
        failure = error
    except OSError as error:
        failure = CheckpointError(f"{error.filename}: {error.strerror}. Check its permissions and its disk.")
    world = topology.current().world
    reports = world.gather(failure and (type(failure), str(failure)))
    # Whatever is not damage comes first: it is no reason to fall back to an older checkpoint.
    failed = sorted((report[0] is Damaged, rank, report) for rank, report in enumerate(reports) if report)
    if failed:
        _, rank, (kind, message) = failed[0]
        raise failure if failure is not None and rank == world.rank else kind(message)
    return result


def _patiently(action: Callable[[], T]) -> T:
    """`_on_first_rank` for what may take longer than ranks wait for each other."""
    world = topology.current().world
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="ppfleetx-mirror", daemon=True)  # A signal need not wait for it.
    if world.rank == 0:
        thread.start()
    while world.gather(thread.is_alive())[0]:
        if world.rank == 0:
            thread.join(_MEETING_SECONDS)
    return _on_first_rank(outcome.result)


def _on_first_rank(action: Callable[[], T]) -> T:
    """Rank 0's result or error, on every rank."""
    world = topology.current().world
    return world.gather(_on_each_rank(lambda: [action()] if world.rank == 0 else []))[0][0]
