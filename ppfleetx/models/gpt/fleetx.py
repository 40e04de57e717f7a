"""The weights in a PaddleFleetX checkpoint of GPT, from one process or from many."""

from __future__ import annotations

import math
import re
from pathlib import Path

import numpy as np

from ppfleetx.checkpoint.pdparams import StoredArrays, load_arrays
from ppfleetx.checkpoint.pdparams import as_float32 as as_float32
from ppfleetx.distributed.slices import Box, TensorSource
from ppfleetx.errors import CheckpointError
from ppfleetx.log import notice
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.gpt.model import GPT
from ppfleetx.models.hf.resizing import grow_vocabulary
from ppfleetx.models.hf.weight_names import (
    BlockNames,
    Piece,
    WeightMap,
    Weights,
    assemble,
    check_shapes,
    norm,
    their_shapes,
)

_FILE = "model.pdparams"
_RANK_FOLDER = re.compile(r"mp_(\d+)_sharding_(\d+)_pp_(\d+)")
_TOKENS = "gpt.embeddings.word_embeddings.weight"
_SPLIT_AXES = {
    r"word_embeddings\.weight|(out_proj|linear2)\.weight": 0,
    r"\b(qkv_proj|q_proj|k_proj|v_proj|linear1)\.(weight|bias)": -1,
}
_BLOCK = BlockNames(
    "gpt.decoder.layers",
    "norm1",
    [f"self_attn.{part}_proj" for part in "qkv"],
    "self_attn.out_proj",
    "norm2",
    ["linear1"],
    "linear2",
    transposed=False,
)


def is_fleetx_checkpoint(path: Path) -> bool:
    """A folder that it saved, or one process's file."""
    if path.is_file():
        return path.suffix == ".pdparams" and _TOKENS in load_arrays(path)
    return (path / _FILE).is_file() or any(path.glob("mp_*_sharding_*_pp_*"))


def fleetx_weights(path: Path, spec: LanguageSpec) -> TensorSource:
    """Under our names. The token table may differ from the checkpoint's by its padding."""
    if not isinstance(spec, GPT) or not spec.tie_word_embeddings:
        raise CheckpointError(f"{path} is a PaddleFleetX checkpoint, which fits only a GPT with tied embeddings.")
    ranks = _read_ranks(path)
    stored = _separate_qkv(_join_ranks(ranks, path), spec.head_dim)
    rows = stored.shapes().get(_TOKENS, (spec.vocab_size,))[0]
    # PaddleFleetX pads to a multiple of 128 for each tensor-parallel rank.
    if abs(rows - spec.vocab_size) >= 128 * len(ranks):
        rows = spec.vocab_size
    table = _weight_map(spec, rows)
    if score := stored.shapes().get("score.weight"):  # Of a classifier.
        table["score.weight"] = [Piece("score.weight", score)]
    check_shapes(stored.shapes(), their_shapes(table), str(path), "the Model section")
    weights = assemble(table, stored)
    if rows < spec.vocab_size:
        grow_vocabulary(weights, "embeddings.tokens.weight", stored, _TOKENS, spec.vocab_size)
    elif rows > spec.vocab_size:
        notice(f"{path}: tokens {spec.vocab_size} to {rows - 1} lie beyond Model.vocab_size, and are left out.")
        weights.take("embeddings.tokens.weight", stored, _TOKENS, (spec.vocab_size, spec.hidden_size))
    return weights


def _weight_map(spec: LanguageSpec, rows: int) -> WeightMap:
    width = spec.hidden_size
    embeddings = {
        "embeddings.tokens.weight": [Piece(_TOKENS, (rows, width))],
        "embeddings.positions.weight": [
            Piece("gpt.embeddings.position_embeddings.weight", (spec.max_positions, width))
        ],
    }
    return embeddings | _BLOCK.weight_map(spec.block, spec.num_layers) | norm("norm", "gpt.decoder.norm", width)


def _read_ranks(path: Path) -> list[dict[str, np.ndarray]]:
    """For each tensor-parallel rank, the arrays of all its stages. Every sharding rank saved the same weights."""
    places = [match for folder in path.glob("*") if (match := _RANK_FOLDER.fullmatch(folder.name))]
    if not places:
        whole = load_arrays(path if path.is_file() else path / _FILE)
        return [{_plain_name(name): array for name, array in whole.items()}]
    mp_degree, pp_degree = (1 + max(int(place[axis]) for place in places) for axis in (1, 3))
    ranks: list[dict[str, np.ndarray]] = [{} for _ in range(mp_degree)]
    for mp, arrays in enumerate(ranks):
        for pp in range(pp_degree):
            file = path / f"mp_{mp:02}_sharding_00_pp_{pp:02}" / _FILE
            if not file.is_file():
                raise CheckpointError(f"{file} is missing. Gather the folders of all ranks, from every node.")
            for name, array in load_arrays(file).items():
                # The last stage has embeddings too, but never trains their positions.
                arrays.setdefault(_plain_name(name), array)
    return ranks


def _plain_name(name: str) -> str:
    """A pipeline numbers its units from the embeddings, and an interleaved one adds a number within the chunk."""
    if match := re.search(r"\b(word|position)_embeddings\.weight$", name):
        return f"gpt.embeddings.{match[0]}"
    if match := re.fullmatch(r"(\d+)\.(?:(\d+)\.)?(.+)", name):
        layer = int(match[1]) + int(match[2] or 0) - 1
        return f"gpt.decoder.{match[3]}" if match[3].startswith("norm.") else f"gpt.decoder.layers.{layer}.{match[3]}"
    return name


def _join_ranks(ranks: list[dict[str, np.ndarray]], path: Path) -> Weights:
    stored = StoredArrays({f"{rank}/{name}": one for rank, arrays in enumerate(ranks) for name, one in arrays.items()})
    joined = Weights()
    shapes = [{name: array.shape for name, array in arrays.items()} for arrays in ranks]
    for rank in range(1, len(ranks)):
        check_shapes(shapes[rank], shapes[0], f"{path}: tensor-parallel rank {rank}", "rank 0")
    for name, shape in shapes[0].items():
        axis = next((axis for pattern, axis in _SPLIT_AXES.items() if re.search(pattern, name)), None)
        if axis is None or not shape:
            joined.take(name, stored, f"0/{name}", shape)
        else:
            joined.join(name, stored, [Piece(f"{rank}/{name}", shape) for rank in range(len(ranks))], axis)
    return joined


def _separate_qkv(source: Weights, head_dim: int) -> Weights:
    separate = Weights()
    for name, shape in source.shapes().items():
        if ".qkv_proj." not in name or not shape or shape[-1] % (3 * head_dim):
            separate.take(name, source)
            continue
        for part, letter in enumerate("qkv"):

            def read(box: Box, name: str = name, part: int = part) -> np.ndarray:
                # The fused columns are ordered by head, then by q, k and v.
                columns = box.index()[-1]
                first, stop = columns.start // head_dim, math.ceil(columns.stop / head_dim)
                heads = box.along(len(box.shape) - 1, first * 3 * head_dim, (stop - first) * 3 * head_dim)
                by_head = source.read(name, heads).reshape(*box.shape[:-1], stop - first, 3, head_dim)
                skipped = columns.start - first * head_dim
                return by_head[..., part, :].reshape(*box.shape[:-1], -1)[..., skipped : skipped + box.shape[-1]]

            separate.define(name.replace("qkv_proj", f"{letter}_proj"), (*shape[:-1], shape[-1] // 3), read)
    return separate
