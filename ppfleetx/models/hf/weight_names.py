"""How our weights are made of another program's tensors. One table serves reading and writing."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ppfleetx.distributed.slices import Box, Shape, TensorSource
from ppfleetx.errors import CheckpointError
from ppfleetx.models.common.blocks import BlockSpec


@dataclass(frozen=True)
class Piece:
    """One of their tensors, with its shape in their files."""

    name: str
    shape: Shape
    transposed: bool = False
    """Theirs is [out, in, ...], and ours [in * ..., out]."""

    @property
    def our_shape(self) -> Shape:
        return (math.prod(self.shape[1:]), self.shape[0]) if self.transposed else self.shape

    def read(self, source: TensorSource, box: Box) -> np.ndarray:
        if not self.transposed:
            return source.read(self.name, box)
        if len(self.shape) == 2:
            return source.read(self.name, Box(box.offset[::-1], box.shape[::-1])).T
        rows = source.read(self.name, Box.whole(self.shape).along(0, box.offset[1], box.shape[1]))
        return rows.reshape(len(rows), -1).T[box.index()[0]]


@dataclass(frozen=True)
class ExpertPiece(Piece):
    """One expert's part of a weight that holds all experts along its first axis."""

    expert: int = 0

    @property
    def our_shape(self) -> Shape:
        return (1, *super().our_shape)

    def read(self, source: TensorSource, box: Box) -> np.ndarray:
        return super().read(source, Box(box.offset[1:], box.shape[1:]))[None]


@dataclass(frozen=True)
class RowPiece(Piece):
    """A vector that they store as [1, length]."""

    @property
    def our_shape(self) -> Shape:
        return self.shape[1:]

    def read(self, source: TensorSource, box: Box) -> np.ndarray:
        return source.read(self.name, Box((0, *box.offset), (1, *box.shape)))[0]


WeightMap = dict[str, list[Piece]]
"""For each of our weights, the pieces that lie side by side along its last axis."""


def linear(ours: str, theirs: Mapping[str, int], inputs: int, bias: bool, transposed: bool = True) -> WeightMap:
    """A linear layer that joins their layers, given by name with the width of each one's output."""
    table = {
        f"{ours}.weight": [
            Piece(f"{name}.weight", (width, inputs) if transposed else (inputs, width), transposed)
            for name, width in theirs.items()
        ]
    }
    if bias:
        table[f"{ours}.bias"] = [Piece(f"{name}.bias", (width,)) for name, width in theirs.items()]
    return table


def norm(ours: str, theirs: str, width: int, bias: bool = True) -> WeightMap:
    kinds = ("weight", "bias") if bias else ("weight",)
    return {f"{ours}.{kind}": [Piece(f"{theirs}.{kind}", (width,))] for kind in kinds}


@dataclass(frozen=True)
class ExpertNames:
    """Their names within the MLP of a sparse layer, which is `prefix`. The shared experts have the dense names."""

    prefix: str
    up: Sequence[str]
    down: str
    router: str = "gate"
    router_bias: str = "moe_statics.e_score_correction_bias"
    shared: str = "shared_experts"

    def of_mlp(self, spec: BlockSpec, ours: str, theirs: str) -> WeightMap:
        experts, theirs = spec.experts, f"{theirs}{self.prefix}."
        assert experts is not None
        table = linear(ours + "router", {theirs + self.router: experts.count}, spec.width, bias=False)
        if experts.router_bias:
            table[ours + "router.bias"] = [RowPiece(theirs + self.router_bias, (1, experts.count))]
        for index in range(experts.count):
            own = self._mlp(spec, experts.ffn_width, ours + "experts", f"{theirs}experts.{index}")
            for name, pieces in own.items():
                table.setdefault(name, []).extend(ExpertPiece(**vars(piece), expert=index) for piece in pieces)
        return table | (
            self._mlp(spec, spec.ffn_width, ours + "shared", theirs + self.shared) if spec.ffn_width else {}
        )

    def _mlp(self, spec: BlockSpec, ffn_width: int, ours: str, theirs: str) -> WeightMap:
        up = linear(f"{ours}.up", {f"{theirs}.{part}": ffn_width for part in self.up}, spec.width, spec.mlp_bias)
        return up | linear(f"{ours}.down", {f"{theirs}.{self.down}": spec.width}, ffn_width, spec.mlp_bias)


@dataclass(frozen=True)
class BlockNames:
    """Their names for the layers of a block. `qkv` and `up` have one name, or one for each projection."""

    prefix: str
    attention_norm: str
    qkv: Sequence[str]
    out: str
    mlp_norm: str
    up: Sequence[str]
    down: str
    transposed: bool = True
    experts: ExpertNames | None = None

    def of_block(self, spec: BlockSpec, index: int) -> WeightMap:
        qkv_widths = spec.qkv_widths if len(self.qkv) == 3 else (sum(spec.qkv_widths),)
        linears = [
            ("attention.qkv", dict(zip(self.qkv, qkv_widths, strict=True)), spec.width, spec.qkv_bias),
            ("attention.out", {self.out: spec.width}, spec.qkv_widths[0], spec.out_bias),
            ("mlp.up", dict.fromkeys(self.up, spec.ffn_width), spec.width, spec.mlp_bias),
            ("mlp.down", {self.down: spec.width}, spec.ffn_width, spec.mlp_bias),
        ]
        ours, theirs = f"layers.{index}.", f"{self.prefix}.{index}."
        table = norm(ours + "attention_norm", theirs + self.attention_norm, spec.width, not spec.rms_norm)
        table |= norm(ours + "mlp_norm", theirs + self.mlp_norm, spec.width, not spec.rms_norm)
        if spec.experts is not None:
            assert self.experts is not None
            table, linears = table | self.experts.of_mlp(spec, ours + "mlp.", theirs), linears[:2]
        for name, widths, inputs, bias in linears:
            prefixed = {theirs + part: width for part, width in widths.items()}
            table |= linear(ours + name, prefixed, inputs, bias, self.transposed)
        for part in ("q_norm", "k_norm") if spec.qk_norm else ():
            beside_out = f"{theirs}{self.out.rpartition('.')[0]}.{part}"
            table |= norm(f"{ours}attention.{part}", beside_out, spec.head_dim, bias=False)
        return table

    def weight_map(self, block: Callable[[int], BlockSpec], layers: int) -> WeightMap:
        return {name: pieces for index in range(layers) for name, pieces in self.of_block(block(index), index).items()}


def our_shapes(table: WeightMap) -> dict[str, Shape]:
    return {name: _joined_shape(list(_placed(pieces))) for name, pieces in table.items()}


def their_shapes(table: WeightMap) -> dict[str, Shape]:
    return {piece.name: piece.shape for pieces in table.values() for piece in pieces}


def their_tensors(table: WeightMap, source: TensorSource) -> Iterator[tuple[str, np.ndarray]]:
    """Cut our weights back into theirs, one at a time, in the order of `their_shapes`."""
    for name, pieces in table.items():
        for piece, box in _placed(pieces):
            array = source.read(name, box)
            yield piece.name, np.ascontiguousarray(array.T if piece.transposed else array).reshape(piece.shape)


def check_shapes(found: Mapping[str, Shape], wanted: Mapping[str, Shape], where: str, described_by: str) -> None:
    """Refuse weights that are missing, left over or of another shape."""
    for name, shape in wanted.items():
        if name in found and tuple(found[name]) != shape:
            raise CheckpointError(
                f"{where}: {name} has shape {list(found[name])}, but {described_by} calls for {list(shape)}. "
                "Make the two describe the same model."
            )
    for names, fault in (
        ([name for name in wanted if name not in found], f"lacks weights that {described_by} calls for"),
        ([name for name in found if name not in wanted], f"has weights for which {described_by} has no place"),
    ):
        if names:
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            raise CheckpointError(
                f"{where} {fault}: {', '.join(names[:3])}{more}. Make the two describe the same model."
            )


class Weights:
    """A `TensorSource` whose tensors are each read by a function of their own."""

    def __init__(self) -> None:
        self.left_out: set[str] = set()
        """Names that are meant to start from their initialisers."""
        self._shapes: dict[str, Shape] = {}
        self._readers: dict[str, Callable[[Box], np.ndarray]] = {}

    def shapes(self) -> Mapping[str, Shape]:
        return self._shapes

    def read(self, name: str, box: Box) -> np.ndarray:
        return self._readers[name](box)

    def define(self, name: str, shape: Shape, read: Callable[[Box], np.ndarray]) -> None:
        self._shapes[name], self._readers[name] = tuple(shape), read

    def take(self, name: str, source: TensorSource, theirs: str | None = None, shape: Shape | None = None) -> None:
        """Offer a tensor of `source`, or its leading corner of `shape`."""
        self.define(name, shape or source.shapes()[theirs or name], lambda box: source.read(theirs or name, box))

    def join(self, name: str, source: TensorSource, pieces: Sequence[Piece], axis: int = -1) -> None:
        """Offer pieces of `source` as one tensor, reading only those that a region touches."""
        placed = list(_placed(pieces, axis))

        def read(box: Box) -> np.ndarray:
            parts = [
                (shared.within(box), piece.read(source, shared.within(place)))
                for piece, place in placed
                if (shared := box.overlap(place)) is not None
            ]
            if len(parts) == 1:
                return parts[0][1]
            joined = np.empty(box.shape, parts[0][1].dtype)
            for place, values in parts:
                place.cut(joined)[...] = values
            return joined

        self.define(name, _joined_shape(placed), read)


def assemble(table: WeightMap, source: TensorSource) -> Weights:
    weights = Weights()
    for name, pieces in table.items():
        weights.join(name, source, pieces)
    return weights


def _placed(pieces: Sequence[Piece], axis: int = -1) -> Iterator[tuple[Piece, Box]]:
    starts: Counter[int | None] = Counter()
    for piece in pieces:
        shape, expert = piece.our_shape, piece.expert if isinstance(piece, ExpertPiece) else None
        box = Box.whole(shape).along(axis % len(shape), starts[expert], shape[axis])
        yield piece, box if expert is None else box.along(0, expert, 1)
        starts[expert] += shape[axis]


def _joined_shape(placed: Sequence[tuple[Piece, Box]]) -> Shape:
    return tuple(part.stop for part in placed[-1][1].index())
