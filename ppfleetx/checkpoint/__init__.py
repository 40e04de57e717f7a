"""Checkpoints that appear whole or not at all, and that any layout can load. See docs/checkpoints.md."""

from ppfleetx.checkpoint.compare import check_resume
from ppfleetx.checkpoint.reader import Checkpoint, is_checkpoint, open_checkpoint
from ppfleetx.checkpoint.snapshot import LearnerState, Snapshot
from ppfleetx.checkpoint.store import Store, open_on_all_ranks

__all__ = [
    "Checkpoint",
    "LearnerState",
    "Snapshot",
    "Store",
    "check_resume",
    "is_checkpoint",
    "open_checkpoint",
    "open_on_all_ranks",
]
