"""The checkpoints in a run's folder: finding, adding and removing them.

Each change is one rename, so a kill at any moment leaves only whole ones. Work in progress has a hidden name:
    .NAME.partial-TOKEN   being written
    .NAME.replaced        about to be replaced; put back if its successor never arrived
    .NAME.removed         being deleted
"""

from __future__ import annotations

import itertools
import os
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ppfleetx.checkpoint.files import Damaged
from ppfleetx.checkpoint.lock import excluding_readers
from ppfleetx.checkpoint.manifest import MANIFEST, Manifest, read_manifest
from ppfleetx.checkpoint.state import STATE_ARRAYS, STATE_JSON
from ppfleetx.errors import CheckpointError
from ppfleetx.fileio import sync
from ppfleetx.log import logger, notice

RECEIPTS = ".receipts"
LABEL = "label"
"""This file marks a tag that looks like a number, so that listing a run need not read every manifest."""
NUMBERED = re.compile(r"epoch_([0-9]+)_step_([0-9]+)")
_TENSOR_FILE = re.compile(r"[\w-]+\.(weights|optimizer)\.[0-9]{5,}\.safetensors")
_SET_ASIDE = re.compile(r".+\.damaged(-[0-9]+)?")
_IN_PROGRESS = re.compile(r"\.(.+)\.(partial-[0-9a-f]{16}|replaced|removed)")
_TAG = re.compile(r"\w[\w.+=-]{0,59}")
_RUN_FILES = ("config.yaml", "metrics.jsonl", "mirror.json", "predictions.jsonl", "vdl", "export", "log")


class Found(NamedTuple):
    """A checkpoint's folder, whole or not. These sort from oldest to newest."""

    step: int
    epoch: int
    numbered: bool
    path: Path


def is_reserved_file(name: str) -> bool:
    return name in (MANIFEST, STATE_JSON, STATE_ARRAYS, RECEIPTS, LABEL) or bool(_TENSOR_FILE.fullmatch(name))


def is_tag(name: str) -> bool:
    """Whether a checkpoint may have this name."""
    return bool(_TAG.fullmatch(name)) and not _SET_ASIDE.fullmatch(name)


def names_in(path: Path) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise CheckpointError(f"Cannot list {path}: {error.strerror}. Check its permissions and its disk.") from error


def looks_like_checkpoint(path: Path) -> bool:
    """Whether we wrote this folder. A damaged one is known by its tensor files, which its manifest may not list."""
    names = names_in(path)
    if any(_TENSOR_FILE.fullmatch(name) for name in names):
        return True
    if MANIFEST not in names:
        return False
    try:
        read_manifest(path)
    except Damaged:
        return STATE_JSON in names
    except CheckpointError:
        pass
    return True


def find_checkpoints(run: Path, *, tags: bool = True) -> list[Found]:
    """Newest first."""
    found = []
    for name in names_in(run):
        path = run / name
        if match := _numbers_of(path):
            if looks_like_checkpoint(path):
                found.append(Found(int(match[2]), int(match[1]), True, path))
            elif not os.path.lexists(path):  # A live run has removed it, and so has a newer one.
                return find_checkpoints(run, tags=tags)
        elif tags and _TAG.fullmatch(name) and os.path.isfile(path / MANIFEST):
            try:
                manifest = read_manifest(path)
            except Damaged:
                continue
            # Otherwise it is a user's copy.
            if manifest.tag == name:
                found.append(Found(manifest.step, manifest.epoch, False, path))
    return sorted(found, key=lambda one: (one.step, _step_in_name(one), one), reverse=True)


def _numbers_of(path: Path) -> re.Match[str] | None:
    """The epoch and step in a checkpoint's name, unless that is a tag."""
    match = NUMBERED.fullmatch(path.name)
    if match is None or not os.path.isfile(path / LABEL):
        return match
    try:
        return match if read_manifest(path).tag is None else None  # The file may be a user's.
    except Damaged:
        return None


def _step_in_name(found: Found) -> int:
    """This orders the labels of a script that counts its steps itself."""
    match = NUMBERED.fullmatch(found.path.name)
    return int(match[2]) if match else found.step


def find_broken_tags(run: Path) -> list[Path]:
    """Checkpoints under other names whose manifest is damaged, so that their step is unknown."""
    names = [name for name in names_in(run) if not _numbers_of(run / name) and not _SET_ASIDE.fullmatch(name)]
    paths = [run / name for name in names if _TAG.fullmatch(name) and os.access(run / name, os.R_OK | os.X_OK)]
    return [path for path in paths if looks_like_checkpoint(path) and not _has_readable_manifest(path)]


def find_unusable(run: Path) -> list[Path]:
    """The checkpoints that `find_checkpoints` leaves out."""
    aside = [run / name for name in names_in(run) if _SET_ASIDE.fullmatch(name)]
    return [*filter(looks_like_checkpoint, aside), *find_broken_tags(run)]


def find_lookalikes(run: Path) -> list[Path]:
    """Folders named like our checkpoints, such as PaddleFleetX's."""
    return [run / name for name in names_in(run) if NUMBERED.fullmatch(name) and not looks_like_checkpoint(run / name)]


def _has_readable_manifest(path: Path) -> bool:
    try:
        read_manifest(path)
    except Damaged:
        return False
    return True


def check_tag(run: Path, tag: str) -> None:
    if not isinstance(tag, str) or not _TAG.fullmatch(tag):
        raise CheckpointError(f"The tag {tag!r} cannot name a folder. Use up to 60 letters, digits and _ . + = -.")
    path = run / tag
    reserved = tag in _RUN_FILES or NUMBERED.fullmatch(tag) or _SET_ASIDE.fullmatch(tag)
    if reserved or (os.path.lexists(path) and not looks_like_checkpoint(path)):
        raise CheckpointError(f"The tag {tag!r} would take the place of {path}. Choose another tag.")


def staging_path(target: Path, token: str) -> Path:
    return target.with_name(f".{target.name}.partial-{token}")


def publish(staging: Path, target: Path, tag: str | None) -> None:
    """The commit: give a finished folder its name."""
    sync(staging)
    old = _make_room(target, tag)
    try:
        staging.rename(target)
    except OSError:
        if old is not None:
            old.rename(target)
        raise
    sync(target.parent)
    if old is not None:
        _delete(old, target)


def _make_room(target: Path, tag: str | None) -> Path | None:
    """Move away what has the name. Returns its new path if it is ours to delete."""
    if not os.path.lexists(target):
        return None
    if not target.is_symlink() and looks_like_checkpoint(target):
        if not _has_readable_manifest(target):
            logger.warning("%s was damaged, and is now %s.", target, set_aside(target))
            return None
        if read_manifest(target).tag == tag:
            return target.rename(target.with_name(f".{target.name}.replaced"))
    moved = target.rename(_free_name(target, "moved"))
    logger.warning("%s was in the way of a checkpoint, and is now %s.", target, moved)
    return None


def set_aside(path: Path) -> Path:
    moved = path.rename(_free_name(path, "damaged"))
    sync(path.parent)
    return moved


def _free_name(path: Path, suffix: str) -> Path:
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    candidates = (path.with_name(f"{path.name}.{suffix}{ending}") for ending in endings)
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def remove(path: Path) -> None:
    with excluding_readers(path):
        hidden = path.rename(path.with_name(f".{path.name}.removed"))
    sync(path.parent)
    _delete(hidden, path)


def _delete(hidden: Path, original: Path) -> None:
    """Delete the files that the manifest lists, and then the manifest. Any other goes back where its owner put it."""
    if (hidden / MANIFEST).exists():
        for name in [*read_manifest(hidden).files, MANIFEST]:
            (hidden / name).unlink(missing_ok=True)
    for name in names_in(hidden):
        original.mkdir(exist_ok=True)
        (hidden / name).rename(_free_name(original / name, "moved") if (original / name).exists() else original / name)
    hidden.rmdir()


def recover(run: Path) -> None:
    """Finish or undo what a killed job was doing. Only for the holder of the lock."""
    for name in names_in(run):
        match = _IN_PROGRESS.fullmatch(name)
        hidden = run / name
        if not match or hidden.is_symlink() or not hidden.is_dir():
            continue
        original = run / match[1]
        if match[2].startswith("partial"):
            shutil.rmtree(hidden, ignore_errors=True)
        elif match[2] == "replaced" and not os.path.lexists(original):
            hidden.rename(original)
        else:
            try:
                _delete(hidden, original)
            except Damaged:
                hidden.rename(_free_name(original, "damaged"))


class Saved(NamedTuple):
    path: Path
    size: int
    metric: float | None
    pinned: bool
    monitor: tuple[str, str] = ("loss", "min")
    """The metric's name, and which values are better."""

    @staticmethod
    def of(path: Path, manifest: Manifest, manifest_size: int) -> Saved:
        size = manifest_size + sum(file.size for file in manifest.files.values())
        keys = manifest.config.get("Engine", {}).get("monitor") or {}
        return Saved(path, size, manifest.metric, False, (keys.get("metric", "loss"), keys.get("mode", "min")))


@dataclass
class Retention:
    """Which checkpoints to remove, once a newer one is on disk."""

    keep_last: int | None = None
    keep_best: int | None = None
    max_total_gb: float | None = None
    _known: dict[tuple[Path, int], Saved] = field(default_factory=dict)

    def choose(self, saved: Sequence[Saved]) -> list[Path]:
        """Those to remove, of numbered checkpoints that are given newest first."""
        scored = [one for one in saved if one.metric is not None]
        scored.sort(key=lambda one: (one.metric or 0.0) * (-1 if one.monitor[1] == "max" else 1))
        # Values of different metrics cannot be compared, so a run that changes its metric keeps the best by each.
        rivals = [[one for one in scored if one.monitor == monitor] for monitor in {one.monitor: 0 for one in scored}]
        best = [one for group in rivals for one in group[: self.keep_best or 0]]
        recent = saved[: self.keep_last or (1 if self.keep_best else None)]
        kept = {one.path: one for one in [*recent, *best, *(one for one in saved if one.pinned)]}
        if self.max_total_gb:
            excess, among_best = sum(one.size for one in kept.values()) - self.max_total_gb * 1e9, set(best)
            # The oldest go first, and the best last.
            for one in [*(one for one in reversed(recent) if one not in among_best), *reversed(best)]:
                if not one.pinned and excess > 0:
                    excess -= kept.pop(one.path).size
            if excess > 0:
                notice(f"The newest checkpoint is kept, although it exceeds max_total_gb ({self.max_total_gb}).")
        return [one.path for one in saved if one.path not in kept]

    def apply(self, newest: Found, check_lock: Callable[[], None]) -> None:
        """Failing to remove an old checkpoint is no reason to stop a run."""
        if not newest.numbered or not (self.keep_last or self.keep_best or self.max_total_gb):
            return
        # Later steps belong to a run that was wound back, and a link's target to whoever made the link.
        found = find_checkpoints(newest.path.parent, tags=False)
        paths = [one.path for one in found if one <= newest and not one.path.is_symlink()]
        saved = [one for path in paths if (one := self._describe(path, pinned=path == newest.path))]
        if self.keep_best and len(saved) > 1 and all(one.metric is None for one in saved):
            notice("keep_best has no losses to compare. Set Engine.eval_freq so that saved steps are evaluated.")
        for path in self.choose(saved):
            check_lock()
            try:
                remove(path)
            except BlockingIOError:
                notice("An old checkpoint is kept while another command reads it. A later save will remove it.")
            except (OSError, CheckpointError) as error:
                notice(f"Cannot remove the old checkpoint {path}: {error}")

    def _describe(self, path: Path, pinned: bool) -> Saved | None:
        try:
            key = (path, (path / MANIFEST).stat().st_mtime_ns)
            if pinned or key not in self._known:
                self._known[key] = Saved.of(path, read_manifest(path), (path / MANIFEST).stat().st_size)
        except (OSError, CheckpointError) as error:
            notice(f"{path} is left alone, as it cannot be read: {error}")
            return None
        return self._known[key]._replace(pinned=pinned)
