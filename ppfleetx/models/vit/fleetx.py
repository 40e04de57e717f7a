"""The weights in a PaddleFleetX checkpoint of a ViT, and its way to start fine-tuning."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path

import numpy as np

from ppfleetx.checkpoint.pdparams import StoredArrays, whole_state_dict
from ppfleetx.distributed.slices import TensorSource
from ppfleetx.models.hf.resizing import fit_vit_weights
from ppfleetx.models.hf.weight_names import (
    BlockNames,
    Piece,
    WeightMap,
    Weights,
    assemble,
    check_shapes,
    linear,
    norm,
    our_shapes,
    their_shapes,
)
from ppfleetx.models.vit.model import ViTSpec

_BLOCK = BlockNames("blocks", "norm1", ["attn.qkv"], "attn.proj", "norm2", ["mlp.fc1"], "mlp.fc2", transposed=False)


def fleetx_vit_weights(path: Path, spec: ViTSpec) -> TensorSource | None:
    """Under our names. The file may be for another size of image, or have another head. None if it is no such file."""
    if (arrays := whole_state_dict(path, "pos_embed")) is None:
        return None
    trained = dataclasses.replace(
        spec,
        img_size=math.isqrt(max(arrays["pos_embed"].size // spec.embed_dim - 1, 0)) * spec.patch_size,
        class_num=np.size(arrays.get("head.bias", ())),
        representation_size=np.size(arrays.get("head0.bias", ())),
    )
    table, stored = _weight_map(trained), StoredArrays(arrays)
    check_shapes(stored.shapes(), their_shapes(table), str(path), "the Model section")
    return fit_vit_weights(assemble(table, stored), trained, spec)


def with_new_head(source: TensorSource, spec: ViTSpec) -> TensorSource:
    """The classifier starts at zero, so that the first updates leave the pretrained blocks alone."""
    weights = Weights()
    for name, shape in our_shapes(spec.weight_map()).items():
        if name.startswith("head.classifier."):
            weights.define(name, shape, lambda box: np.zeros(box.shape, np.float32))
        elif name in source.shapes() and not name.startswith("head.representation."):
            weights.take(name, source)
    return weights


def _weight_map(spec: ViTSpec) -> WeightMap:
    width = spec.embed_dim
    kernel = (width, spec.in_chans, spec.patch_size, spec.patch_size)
    table = {
        "embeddings.class_token": [Piece("cls_token", (1, 1, width))],
        "embeddings.positions": [Piece("pos_embed", (1, spec.grid**2 + 1, width))],
        "embeddings.patches.weight": [Piece("patch_embed.proj.weight", kernel, transposed=True)],
        "embeddings.patches.bias": [Piece("patch_embed.proj.bias", (width,))],
    }
    table |= _BLOCK.weight_map(spec.block, spec.depth) | norm("head.norm", "norm", width)
    if spec.representation_size:
        table |= linear("head.representation", {"head0": spec.representation_size}, width, True, transposed=False)
    if spec.class_num:
        inputs = spec.representation_size or width
        table |= linear("head.classifier", {"head": spec.class_num}, inputs, True, transposed=False)
    return table
