"""Checkpoints that leave out the frozen weights, and name the model that has them by its revision and checksum."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ppfleetx.checkpoint import Checkpoint
from ppfleetx.data.download import HubUnavailable, split_revision
from ppfleetx.distributed.gathering import on_host
from ppfleetx.distributed.parameters import Held
from ppfleetx.distributed.slices import Box, TensorSource
from ppfleetx.distributed.topology import Axis
from ppfleetx.errors import CheckpointError, UserError
from ppfleetx.log import logger
from ppfleetx.models.common.classifier import ClassifierSpec
from ppfleetx.models.common.lora import plain_name
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.hf.pretrained import Pretrained
from ppfleetx.models.hf.resizing import fit_language_weights
from ppfleetx.models.hf.weight_names import Weights
from ppfleetx.models.registry import Family

_ELEMENTS_AT_ONCE = 2**24


def leave_out(base: Pretrained, spec: LanguageSpec, frozen: Iterable[Held], world: Axis) -> dict[str, Any] | None:
    """A checkpoint's record of the weights that `base` has, bit for bit. All ranks call this together."""
    equal, fault, digests = {}, None, []
    try:
        weights = base.weights()
        digests, fitted = _digests(weights, world), fit_base(weights, base, spec)
        equal = {held.name: _is_in(fitted, held) for held in frozen}
    except (UserError, OSError) as error:  # A run must be saved even if what it started from is gone.
        fault = str(error)
    parts = world.gather((equal, fault, digests))
    if fault := next((fault for _, fault, _ in parts if fault), None):
        logger.warning("Checkpoints hold every weight, as %s can no longer be read. %s", base.source, fault)
        return None
    differing = {name for equal, _, _ in parts for name in equal if not equal[name]}
    names = sorted({name for equal, _, _ in parts for name in equal} - differing)
    return {**identify(base), "checksum": _checksum([digests for _, _, digests in parts]), "weights": names}


def identify(base: Pretrained) -> dict[str, Any]:
    """A hub name with its commit, or a folder that does not depend on the working directory."""
    if os.path.isdir(os.path.expanduser(base.source)):
        return {"source": str(base.folder.resolve()), "revision": None}
    return {"source": split_revision(base.source)[0], "revision": base.folder.name}


def whole_weights(
    checkpoint: Checkpoint,
    saved: TensorSource,
    spec: Family,
    learner: str = "main",
    also: str | None = None,
    world: Axis | None = None,
) -> TensorSource:
    """`saved`, with what was left out. `also` is a place to look first. With `world`, all its ranks call this."""
    record = checkpoint.meta(learner).get("base")
    if record is None:
        return saved
    faults, may_pass = [], False
    for source, revision in _places(checkpoint, record, also):
        digests, fault, passing = [], None, False
        try:
            base = open_revision(source, revision)
            digests = _digests(weights := base.weights(), world)
        except UserError as error:
            fault, passing = str(error), isinstance(error, HubUnavailable)
        parts = [(digests, fault, passing)] if world is None else world.gather((digests, fault, passing))
        fault = next((fault for _, fault, _ in parts if fault), None)
        may_pass = may_pass or any(passing for _, _, passing in parts)
        if fault is None and _checksum([digests for digests, _, _ in parts]) == record["checksum"]:
            fitted, whole = fit_base(weights, base, decoder_of(spec, checkpoint.path)), Weights()
            for name in record["weights"]:
                if plain_name(name) in fitted.shapes():  # Otherwise it is another model, as loading will say.
                    whole.take(name, fitted, plain_name(name))
            for name in saved.shapes():
                whole.take(name, saved)
            return whole
        faults.append(fault or f"{source} has other weights than the adapter was trained on.")
    at = f" at revision {record['revision']}" if record["revision"] else ""
    raise (HubUnavailable if may_pass else CheckpointError)(
        f"{checkpoint.path} holds only an adapter, and needs {record['source']}{at}. {' '.join(dict.fromkeys(faults))} "
        "Put that model back, or name a copy of it as Model.pretrained."
    )


def open_revision(source: str, revision: str | None) -> Pretrained:
    is_local = os.path.exists(os.path.expanduser(source))
    return Pretrained(source if revision is None or is_local else f"{split_revision(source)[0]}@{revision}")


def fit_base(weights: TensorSource, base: Pretrained, spec: LanguageSpec) -> TensorSource:
    """The base's weights at the sizes of a model that started from it."""
    trained = decoder_of(base.spec, base.source)
    tied = spec.tie_word_embeddings and trained.tie_word_embeddings
    return fit_language_weights(weights, trained, dataclasses.replace(spec, tie_word_embeddings=tied))


def decoder_of(spec: Family, source: object) -> LanguageSpec:
    """A reward model counts as its decoder."""
    if not isinstance(decoder := spec.decoder if isinstance(spec, ClassifierSpec) else spec, LanguageSpec):
        raise CheckpointError(f"{source} is {spec.kind}, and an adapter needs a language model.")
    return decoder


def row_blocks(shape: tuple[int, ...]) -> Iterator[Box]:
    whole = Box.whole(shape)
    rows = max(1, _ELEMENTS_AT_ONCE * shape[0] // max(whole.size, 1))
    return (whole.along(0, row, min(rows, shape[0] - row)) for row in range(0, shape[0], rows))


def _places(checkpoint: Checkpoint, record: Mapping[str, Any], also: str | None) -> list[tuple[str, str | None]]:
    """The config's own name for the model may be relative, and so still hold after both were moved."""
    written = (checkpoint.config.get("Model") or {}).get("pretrained")
    places = [(also, None), (record["source"], record["revision"]), (written, None)]
    return [(source, revision) for source, revision in dict.fromkeys(places) if source]


def _is_in(source: TensorSource, held: Held) -> bool:
    name = plain_name(held.name) or ""
    if source.shapes().get(name) != held.slicing.global_shape:
        return False
    part = on_host(held.tensor, held.slicing)
    return all(np.array_equal(view, source.read(name, box)) for box, view in part.slicing.views(part.array))


def _digests(weights: TensorSource, world: Axis | None) -> list[str]:
    """Of this rank's share of the weights, as float32. They do not depend on the files' format."""
    shapes, digests = weights.shapes(), []
    for name in sorted(shapes)[slice(None) if world is None else slice(world.rank, None, world.size)]:
        digest = hashlib.sha256(f"{name} {list(shapes[name])}".encode())
        for box in row_blocks(shapes[name]):
            digest.update(np.ascontiguousarray(weights.read(name, box), "<f4").data)
        digests.append(digest.hexdigest())
    return digests


def _checksum(shares: Iterable[Iterable[str]]) -> str:
    return hashlib.sha256("".join(sorted(digest for share in shares for digest in share)).encode()).hexdigest()
