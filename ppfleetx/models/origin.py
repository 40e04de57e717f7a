"""Where a built-in module learns what its model is, when the config does not say it all."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from ppfleetx.checkpoint import Checkpoint
from ppfleetx.checkpoint.folder import find_checkpoints, looks_like_checkpoint
from ppfleetx.distributed import topology
from ppfleetx.distributed.slices import TensorSource
from ppfleetx.errors import CheckpointError, ConfigError, UserError
from ppfleetx.log import notice
from ppfleetx.models.blocks import written
from ppfleetx.models.pretrained import Pretrained
from ppfleetx.models.spec import LanguageSpec
from ppfleetx.models.vit.spec import ViTSpec

S = TypeVar("S", LanguageSpec, ViTSpec)


def peek_checkpoint(folder: str | Path) -> Checkpoint | None:
    """A checkpoint or a run's newest, for its small files. `open_checkpoint` would have each rank read every weight."""
    path = Path(folder).expanduser()
    for candidate in [path] if looks_like_checkpoint(path) else [found.path for found in find_checkpoints(path)]:
        with contextlib.suppress(CheckpointError):  # The engine reports it, if it needs this checkpoint.
            checkpoint = Checkpoint(candidate)
            checkpoint.state()
            return checkpoint
    return None


def saved_model(configs: Mapping[str, Any]) -> Pretrained | None:
    """The checkpoint of a built-in module from which this run will take its weights, if there is one."""
    save_load = written(written(configs.get("Engine")).get("save_load"))
    folders = (Path(save_load[key]).expanduser() for key in ("ckpt_dir", "output_dir") if key in save_load)
    folder = next(filter(Path.exists, folders), None)
    try:
        checkpoint = None if folder is None else peek_checkpoint(folder)
        return None if checkpoint is None else Pretrained(checkpoint.path)
    except UserError:  # It is not a built-in module's.
        return None


def find_origin(configs: Mapping[str, Any], *, described: bool) -> Pretrained | None:
    """`Model.pretrained`. A run's checkpoint stands in if that is lost, or if the config does not describe a model."""
    source = written(configs.get("Model")).get("pretrained")
    if source is None:
        return None if described else saved_model(configs)
    try:
        return Pretrained(source)
    except UserError as error:
        saved = saved_model(configs)
        if saved is None:
            raise
        notice(f"Model.pretrained cannot be read, so the model's config comes from {saved.folder}. ({error})")
        return saved


def starting_weights(origin: Pretrained) -> TensorSource:
    """All ranks call this together. A live run may have gained a checkpoint while they opened it."""
    if looks_like_checkpoint(origin.folder):
        names = sorted(set(topology.current().world.gather(origin.folder.name)))
        if len(names) > 1:
            raise ConfigError(
                f"{origin.source} is still training, and the ranks opened different checkpoints of it "
                f"({', '.join(names)}). Name one of them."
            )
    return origin.weights()


def spec_of(origin: Pretrained, kind: type[S]) -> S:
    if not isinstance(origin.spec, kind):
        is_language = isinstance(origin.spec, LanguageSpec)
        what, module = ("a language model", "CausalLMModule") if is_language else ("a ViT", "GeneralClsModule")
        raise ConfigError(f"{origin.source} is {what}, which only Model.module: {module} can run.")
    return origin.spec
