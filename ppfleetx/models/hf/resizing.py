"""Fitting trained weights to a model whose config changes some of its sizes."""

from __future__ import annotations

import functools
from collections.abc import Collection

import numpy as np
import paddle

from ppfleetx.distributed.slices import Box, TensorSource
from ppfleetx.errors import ConfigError
from ppfleetx.log import notice
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.hf.weight_names import Weights, our_shapes
from ppfleetx.models.registry import Family
from ppfleetx.models.vit.model import ViTSpec

_TOKENS = "embeddings.tokens.weight"
_ROWS_AT_ONCE = 4096


def fit_language_weights(source: TensorSource, trained: LanguageSpec, spec: LanguageSpec) -> TensorSource:
    allowed = {
        "vocab_size": spec.vocab_size > trained.vocab_size,
        "max_position_embeddings": not spec.learned_positions or spec.max_positions < trained.max_positions,
        "tie_word_embeddings": not spec.tie_word_embeddings,
    }
    kept = trained.overridden({"num_layers": min(spec.num_layers, trained.num_layers)})
    refuse_changes(kept, spec, {key for key, fits in allowed.items() if fits}, "Model")
    if spec.num_layers < trained.num_layers:
        notice(f"Model.num_layers keeps the first {spec.num_layers} of the {trained.num_layers} pretrained layers.")
    weights = Weights()
    for name, shape in our_shapes(spec.weight_map()).items():
        theirs = name if name in source.shapes() else _TOKENS  # A head that is no longer tied starts as a copy.
        if name in (_TOKENS, "head.weight") and spec.vocab_size > trained.vocab_size:
            grow_vocabulary(weights, name, source, theirs, spec.vocab_size)
        else:
            weights.take(name, source, theirs, shape)
    return weights


def grow_vocabulary(weights: Weights, name: str, source: TensorSource, theirs: str, rows: int) -> None:
    """A new token gets the mean row, and so the mean logit. Zero would outscore all of GPT-2's logits."""
    whole = Box.whole(source.shapes()[theirs])
    known, width = whole.shape
    notice(f"The vocabulary grows from {known} to {rows} tokens. The new ones start at the mean of the others.")

    @functools.cache
    def mean() -> np.ndarray:
        parts = (whole.along(0, row, min(_ROWS_AT_ONCE, known - row)) for row in range(0, known, _ROWS_AT_ONCE))
        return np.sum([source.read(theirs, part).sum(0, dtype=np.float64) for part in parts], axis=0) / known

    def read(box: Box) -> np.ndarray:
        array = np.empty(box.shape, np.float32)
        old = box.overlap(whole)
        if old != box:
            array[:] = mean()[box.index()[1]]
        if old is not None:
            array[: old.shape[0]] = source.read(theirs, old)
        return array

    weights.define(name, (rows, width), read)


def fit_vit_weights(source: TensorSource, trained: ViTSpec, spec: ViTSpec) -> TensorSource:
    """A head that no longer fits is left out, and the engine initialises it."""
    refuse_changes(trained, spec, ["depth"] if spec.depth < trained.depth else [], "Model.model")
    if spec.depth < trained.depth:
        notice(f"Model.model.depth keeps the first {spec.depth} of the {trained.depth} pretrained layers.")
    fresh: tuple[str, ...] = ()
    if spec.representation_size != trained.representation_size:
        fresh = ("head.representation.", "head.classifier.")
    elif spec.class_num != trained.class_num:
        fresh = ("head.classifier.",)
    weights = Weights()
    for name, shape in our_shapes(spec.weight_map()).items():
        if name == "embeddings.positions" and spec.grid != trained.grid:
            notice(f"The pretrained positions are resized from {trained.grid} to {spec.grid} patches a side.")
            resized = _resize_positions(source.read(name, Box.whole(source.shapes()[name])), trained.grid, spec.grid)
            weights.define(name, shape, functools.partial(Box.cut, array=resized))
        elif not name.startswith(fresh):
            weights.take(name, source)
    return weights


def _resize_positions(positions: np.ndarray, old: int, new: int) -> np.ndarray:
    image = paddle.to_tensor(positions[:, 1:].reshape(1, old, old, -1).transpose(0, 3, 1, 2).copy())
    resized = paddle.nn.functional.interpolate(image, size=[new, new], mode="bicubic", align_corners=False).numpy()
    return np.concatenate([positions[:, :1], resized.transpose(0, 2, 3, 1).reshape(1, new * new, -1)], axis=1)


def refuse_changes(trained: Family, spec: Family, allowed: Collection[str], section: str) -> None:
    theirs = trained.architecture()
    for key, value in spec.architecture().items():
        if value != theirs[key] and key not in {*allowed, *spec.adjustable}:
            raise ConfigError(
                f"{section}.{key} is {value}, but the pretrained weights were made for {theirs[key]}. "
                "Remove the key, or remove Model.pretrained to train from scratch."
            )
