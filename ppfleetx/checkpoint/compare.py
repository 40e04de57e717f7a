"""What has changed between a checkpoint's config and the one that resumes it."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from ppfleetx.checkpoint.reader import Checkpoint
from ppfleetx.errors import CheckpointError
from ppfleetx.log import logger

# Settings that change what the rest of the run computes, and those among them that follow the layout or the length.
_REPORTED = ("Global.seed", "Global.global_batch_size", "Engine.mix_precision*", "Data.Train*", "Optimizer*", "Model*")
_HARMLESS = (
    "Data.Train.sampler.batch_size",
    "Data.Train.*.num_samples",
    "Data.Train.loader.num_workers",
    "Data.Train.loader.use_shared_memory",
    "Optimizer.tensor_fusion",
    "Optimizer.lr.epochs",
    "Optimizer.lr.total_steps",
    "Optimizer.lr.step_each_epoch",
    "Model.*recompute*",
    "Model.sequence_parallel",
    "Model.virtual_pp_degree",
    "Model.attn_implementation",
    "Model.loss_chunk_size",
    "Model.save_adapter_only",
)


class _Change(NamedTuple):
    key: str
    values: tuple[Any, Any]
    """In the checkpoint, and now."""

    def __str__(self) -> str:
        saved, current = ("unset" if value is None else json.dumps(value, ensure_ascii=False) for value in self.values)
        return f"{self.key} was {saved} in the checkpoint, and is now {current}"


def plain(value: Any) -> Any:
    """A copy of settings as strict JSON values. An object that a script put there is known only by its name."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=str)
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"


def check_resume(checkpoint: Checkpoint, config: Mapping[str, Any], architecture: Mapping[str, Any] | None) -> None:
    """Refuse another architecture. Warn of each other setting that changes the rest of the run."""
    if changes := architecture_changes(checkpoint, architecture):
        raise CheckpointError(
            f"{checkpoint.path} holds another architecture: {'; '.join(changes)}. "
            "Restore those settings, or start a new run in another Engine.save_load.output_dir."
        )
    for change in changes_to_results(checkpoint.config, config):
        logger.warning("%s. The run continues with the new value.", change)


def changes_to_results(saved: Mapping[str, Any], config: Mapping[str, Any]) -> list[str]:
    differences, changes = {change.key: change for change in _differences(saved, plain(config))}, []
    seeds = differences["Global.seed"].values if "Global.seed" in differences else None
    for key, change in differences.items():
        follows_seed = fnmatchcase(key, "Data.Train.*.seed") and change.values == seeds
        if _matches(key, _REPORTED) and not _matches(key, _HARMLESS) and not follows_seed:
            changes.append(str(change))
    return changes


def architecture_changes(checkpoint: Checkpoint, architecture: Mapping[str, Any] | None) -> list[str]:
    sides = (checkpoint.architecture or {}, architecture or {})
    # A setting that only one side knows was added by a later release of the model's code.
    saved, current = ({key: side[key] for key in sides[0].keys() & sides[1].keys()} for side in sides)
    return [str(change) for change in _differences(saved, plain(current))]


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def _differences(saved: Any, current: Any, key: str = "") -> Iterator[_Change]:
    sides = (saved, current)
    if any(isinstance(side, dict) for side in sides) and all(isinstance(side, dict | None) for side in sides):
        saved, current = saved or {}, current or {}
        for name in sorted(saved.keys() | current.keys()):
            yield from _differences(saved.get(name), current.get(name), f"{key}.{name}" if key else name)
    elif saved != current:
        yield _Change(key, sides)
