"""Trained weights for an encoder: those of another task, and those in PaddleFleetX's and PaddleNLP's files."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import numpy as np

from ppfleetx.checkpoint.pdparams import StoredArrays, whole_state_dict
from ppfleetx.distributed.slices import ArraySource, Box, TensorSource
from ppfleetx.log import notice
from ppfleetx.models.bert.model import BERT
from ppfleetx.models.hf.resizing import grow_vocabulary, refuse_changes
from ppfleetx.models.hf.weight_names import WeightMap, Weights, assemble, check_shapes, our_shapes, their_shapes

_TOKENS = "embeddings.tokens.weight"
_PADDLE_NAMES = {
    "encoder.layer.": "encoder.layers.",
    "attention.self.query": "self_attn.q_proj",
    "attention.self.key": "self_attn.k_proj",
    "attention.self.value": "self_attn.v_proj",
    "attention.output.dense": "self_attn.out_proj",
    "attention.output.LayerNorm": "norm1",
    "intermediate.dense": "linear1",
    "output.dense": "linear2",
    "output.LayerNorm": "norm2",
    "embeddings.LayerNorm": "embeddings.layer_norm",
    "transform.dense": "transform",
    "transform.LayerNorm": "layer_norm",
    "predictions.bias": "predictions.decoder_bias",
}


def fit_encoder_weights(source: TensorSource, trained: BERT, spec: BERT) -> TensorSource:
    """A head that the trained model lacks is left to its initialiser. Its classifier comes as it is."""
    allowed = {
        "vocab_size": spec.vocab_size > trained.vocab_size,
        "num_layers": spec.num_layers < trained.num_layers,
        "max_position_embeddings": spec.max_positions < trained.max_positions,
    }
    refuse_changes(trained, spec, {key for key, fits in allowed.items() if fits}, "Model")
    if spec.num_layers < trained.num_layers:
        notice(f"Model.num_layers keeps the first {spec.num_layers} of the {trained.num_layers} pretrained layers.")
    weights, grows = Weights(), spec.vocab_size > trained.vocab_size
    for name, shape in our_shapes(spec.weight_map()).items():
        if name not in source.shapes():
            continue
        if grows and name == _TOKENS:
            grow_vocabulary(weights, name, source, name, spec.vocab_size)
        elif grows and name == "head.bias":
            known = source.read(name, Box.whole((trained.vocab_size,)))
            weights.take(name, ArraySource({name: np.pad(known, (0, shape[0] - len(known)), "mean")}))
        else:
            weights.take(name, source, name, shape if name == "embeddings.positions.weight" else None)
    return weights


def paddle_weights(path: Path, spec: BERT) -> TensorSource | None:
    """From a state dict that one process of PaddleFleetX or PaddleNLP saved. None if the path holds no such file."""
    if (arrays := whole_state_dict(path, f"{spec.base_prefix}embeddings.word_embeddings.weight")) is None:
        return None
    arrays.pop("cls.predictions.decoder_weight", None)  # It is the embedding.
    classifier = arrays.get("classifier.bias")
    trained = dataclasses.replace(
        spec,
        pooler=f"{spec.base_prefix}pooler.dense.weight" in arrays,
        masked_lm="cls.predictions.decoder_bias" in arrays,
        binary_head="cls.seq_relationship.weight" in arrays,
        num_classes=0 if classifier is None else classifier.size,
    )
    table, stored = _in_paddle_names(trained.weight_map()), StoredArrays(arrays)
    check_shapes(stored.shapes(), their_shapes(table), str(path), "the Model section")
    return fit_encoder_weights(assemble(table, stored), trained, spec)


def _in_paddle_names(table: WeightMap) -> WeightMap:
    def renamed(name: str) -> str:
        for theirs, paddles in _PADDLE_NAMES.items():
            name = name.replace(theirs, paddles)
        return name

    return {
        ours: [
            dataclasses.replace(one, name=renamed(one.name), shape=one.our_shape, transposed=False) for one in pieces
        ]
        for ours, pieces in table.items()
    }
