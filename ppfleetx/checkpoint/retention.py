"""Which checkpoints to remove, once a newer one is on disk."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ppfleetx.checkpoint import folder
from ppfleetx.checkpoint.manifest import MANIFEST, read_manifest
from ppfleetx.errors import CheckpointError
from ppfleetx.log import notice


class Saved(NamedTuple):
    path: Path
    size: int
    metric: float | None
    pinned: bool


@dataclass
class Retention:
    keep_last: int | None = None
    keep_best: int | None = None
    max_total_gb: float | None = None
    _known: dict[tuple[Path, int], tuple[int, float | None]] = field(default_factory=dict)

    def choose(self, saved: Sequence[Saved]) -> list[Path]:
        """Those to remove, of numbered checkpoints that are given newest first."""
        scored = [one for one in saved if one.metric is not None]
        best = sorted(scored, key=lambda one: one.metric or 0.0)[: self.keep_best or 0]
        recent = saved[: self.keep_last or (1 if self.keep_best else None)]
        kept = [one for one in saved if one.pinned or one in best or one in recent]
        if self.max_total_gb:
            # The oldest go first, and the best last.
            for one in [*(one for one in reversed(kept) if one not in best), *reversed(best)]:
                if not one.pinned and sum(other.size for other in kept) > self.max_total_gb * 1e9:
                    kept.remove(one)
            if sum(one.size for one in kept) > self.max_total_gb * 1e9:
                notice(f"The newest checkpoint is kept, although it exceeds max_total_gb ({self.max_total_gb}).")
        return [one.path for one in saved if one not in kept]

    def apply(self, newest: folder.Found) -> None:
        """Failing to remove an old checkpoint is no reason to stop a run."""
        if not newest.numbered or not (self.keep_last or self.keep_best or self.max_total_gb):
            return
        # Later steps belong to a run that was wound back, and a link's target to whoever made the link.
        found = folder.find_checkpoints(newest.path.parent, tags=False)
        paths = [one.path for one in found if one <= newest and not one.path.is_symlink()]
        saved = [one for path in paths if (one := self._describe(path, pinned=path == newest.path))]
        if self.keep_best and len(saved) > 1 and all(one.metric is None for one in saved):
            notice("keep_best has no losses to compare. Set Engine.eval_freq so that saved steps are evaluated.")
        for path in self.choose(saved):
            try:
                folder.remove(path)
            except (OSError, CheckpointError) as error:
                notice(f"Cannot remove the old checkpoint {path}: {error}")

    def _describe(self, path: Path, pinned: bool) -> Saved | None:
        try:
            key = (path, (path / MANIFEST).stat().st_mtime_ns)
            if pinned or key not in self._known:
                manifest = read_manifest(path)
                size = (path / MANIFEST).stat().st_size + sum(file.size for file in manifest.files.values())
                self._known[key] = size, manifest.metric
        except (OSError, CheckpointError) as error:
            notice(f"{path} is left alone, as it cannot be read: {error}")
            return None
        return Saved(path, *self._known[key], pinned)
