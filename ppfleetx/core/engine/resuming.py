"""Deciding which saved state a run starts from."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from ppfleetx.checkpoint import Checkpoint, Store, is_checkpoint, open_on_all_ranks
from ppfleetx.checkpoint.compare import architecture_changes
from ppfleetx.checkpoint.reader import Trained
from ppfleetx.config.schema.engine import SaveLoadKeys
from ppfleetx.core.hooks import ModuleHooks
from ppfleetx.distributed.slices import TensorSource
from ppfleetx.errors import CheckpointError
from ppfleetx.log import notice

_ELSEWHERE = "Choose another Engine.save_load.output_dir"


@dataclass(frozen=True)
class Weights:
    """Weights without a run to continue."""

    source: TensorSource
    path: Path


class OtherRun(CheckpointError):
    """`output_dir` holds a run that this one must not write into."""


def for_training(
    store: Store, settings: SaveLoadKeys, module: ModuleHooks, trained: Trained
) -> Checkpoint | Weights | None:
    """The same command continues its own run; no command overwrites another's."""
    newest = store.latest(trained)
    if newest is None:
        return named(settings, module, settings.weights_only, trained)
    saved_settings = newest.config.get("Engine", {}).get("save_load", {})
    if settings.ckpt_dir and not settings.weights_only and _same_path(settings.ckpt_dir, newest.path, store.path):
        return newest
    if settings.resume == "never":
        raise OtherRun(
            f"{store.path} holds {newest.path.name}, and Engine.save_load.resume is never. {_ELSEWHERE}, "
            "or set resume to auto."
        )
    if not settings.ckpt_dir or _same_path(settings.ckpt_dir, saved_settings.get("ckpt_dir")):
        return newest
    found = named(settings, module, settings.weights_only)  # A wrong path is the likelier mistake, so say that first.
    if isinstance(found, Checkpoint) and found.step == newest.step and _same_path(found.path.parent, store.path):
        return found
    raise OtherRun(
        f"{store.path} holds {newest.path.name}, of a run that did not start from ckpt_dir {settings.ckpt_dir}. "
        f"{_ELSEWHERE}, or unset Engine.save_load.ckpt_dir to continue that run."
    )


def for_evaluation(store: Store, settings: SaveLoadKeys, module: ModuleHooks) -> Checkpoint | Weights | None:
    return named(settings, module, weights_only=False) or store.latest()


def refuse_to_overwrite(store: Store, step: int) -> None:
    """For an engine that has its state already."""
    newest = store.latest()
    if newest is not None and newest.step > step:
        raise CheckpointError(
            f"{store.path} holds {newest.path.name}, and this engine is at step {step}. {_ELSEWHERE}."
        )


def refuse_to_displace(store: Store, name: str, training: bool) -> None:
    """For an engine that is not the one training the folder's run, and is to save under `name`."""
    newest = store.latest()
    if newest is None:
        return
    if training and newest.step and newest.path.name == name:
        raise CheckpointError(f"{newest.path} is of a run that this engine has not loaded. {_ELSEWHERE}.")
    if not training and "optimizer" in newest.meta():
        raise CheckpointError(
            f"This engine has no optimizer, so the run in {store.path} could not continue from what it saves. "
            f"{_ELSEWHERE}, or pass a tag."
        )


def named(
    settings: SaveLoadKeys, module: ModuleHooks, weights_only: bool, trained: Trained | None = None
) -> Checkpoint | Weights | None:
    """What `ckpt_dir` names."""
    if not settings.ckpt_dir:
        return None
    path = Path(settings.ckpt_dir).expanduser()
    if path.exists() and not is_checkpoint(path) and (source := module.foreign_weights(path)) is not None:
        return Weights(source, path)
    checkpoint = open_on_all_ranks(path)
    if not weights_only:
        return checkpoint
    for change in architecture_changes(checkpoint, module.architecture()):
        notice(f"{change}. The weights of {checkpoint.path} were not trained for that.")
    return Weights(checkpoint.weights("main", (trained or {}).get("main", ())), checkpoint.path)


def _same_path(path: str | Path, *others: str | Path | None) -> bool:
    return any(_real(path) == _real(other) for other in others if other)


def _real(path: str | Path) -> str:
    return os.path.realpath(os.path.expanduser(path))
