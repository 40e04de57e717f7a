"""LoRA: frozen weights, each with a trained correction of low rank that is merged into it afterwards."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import nn

from ppfleetx import device, ops
from ppfleetx import paddle_private as private
from ppfleetx.checkpoint import Checkpoint
from ppfleetx.config.schema.model import LORA_SECTIONS, LoraKeys
from ppfleetx.distributed.plan import Plan, find_layers
from ppfleetx.distributed.rng import split_stream
from ppfleetx.distributed.slices import ArraySource, Box, TensorSource
from ppfleetx.errors import ConfigError
from ppfleetx.log import notice
from ppfleetx.models.common.blocks import BlockSpec, Dropout, normal
from ppfleetx.models.hf.weight_names import Weights
from ppfleetx.ops import precision
from ppfleetx.ops.cpu.autograd import needs_gradient
from ppfleetx.ops.cpu.lora import corrected_linear
from ppfleetx.ops.cpu.memory import takes
from ppfleetx.ops.layers import Embedding, Linear, OutputHead, VocabularyShard, is_plain
from ppfleetx.ops.reference import ACTIVATIONS

ROWS = "lora_rows.weight"
_PART = re.compile(r"(.*?)\.((?:base\.|lora_\w+\.)?\w+)")


def factor_names(section: str) -> tuple[str, str]:
    """The two sublayers that correct one projection of a fused layer, such as `q`, or without one the whole layer."""
    return (f"lora_a_{section}", f"lora_b_{section}") if section else ("lora_a", "lora_b")


def first_column(section: str, width: int, outputs: int) -> int:
    """Where a section of this width starts in its layer's output. k is as wide as v."""
    return outputs - width * {"k": 2, "v": 1, "up": 1}[section] if section in ("k", "v", "up") else 0


class LoraLinear(nn.Layer):
    """Plain layers, so that a plan can split them. `sections` are the projections to correct, with their widths."""

    def __init__(
        self, base: Linear, settings: LoraKeys, sections: Mapping[str, int] | None = None, split_input: bool = False
    ) -> None:
        super().__init__()
        inputs, outputs = base.weight.shape
        self.activation, base.activation = base.activation, None
        self.base = base
        self.sections = dict(sections or {"": outputs})
        first, second = nn.initializer.Uniform(-1 / math.sqrt(inputs), 1 / math.sqrt(inputs)), _zeros()
        for section, width in self.sections.items():
            down, up = factor_names(section)
            self.add_sublayer(down, Linear(inputs, settings.rank, bias=False, weight_attr=first))
            self.add_sublayer(up, Linear(settings.rank, width, bias=False, weight_attr=second))
        self.dropout = Dropout(settings.dropout)
        self.rank, self.scale, self.enabled = settings.rank, settings.scale, True
        self._split_input = split_input

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        if (total := self._fused(x)) is not None:
            return ACTIVATIONS[self.activation](total)
        output = self.base(x)
        total = ops.add(output, self._correction(x, output.shape[-1])) if self.enabled else ops.to_float32(output)
        return ACTIVATIONS[self.activation](total)

    def _fused(self, x: paddle.Tensor) -> paddle.Tensor | None:
        """In one operation on CPU, unless a plan or a hook has a say in what the sublayers do."""
        base, operands = self.base, precision.state.policy.product
        pairs = [[getattr(self, name) for name in factor_names(section)] for section in self.sections]
        layers = [base, *itertools.chain(*pairs)]
        are_plain = is_plain(self.dropout, Dropout) and all(is_plain(layer, Linear) for layer in layers)
        if operands == paddle.float16 or not are_plain:
            return None
        if not takes(x, base.bias, *(layer.weight for layer in layers)) or needs_gradient(base.weight, base.bias):
            return None
        starts = [first_column(*section, base.weight.shape[1]) for section in self.sections.items()]
        factors = [(down.weight, up.weight, start) for (down, up), start in zip(pairs, starts, strict=True)]
        if not self.enabled:  # It must still round as it does with a correction of zero: DPO takes their difference.
            return corrected_linear(x, base.weight, base.bias, [], operands, self.scale, 0.0)
        with self._stream():
            return corrected_linear(x, base.weight, base.bias, factors, operands, self.scale, self.dropout.rate)

    def _stream(self) -> contextlib.AbstractContextManager[Any]:
        return split_stream() if self._split_input and self.dropout.rate else contextlib.nullcontext()

    def _correction(self, x: paddle.Tensor, outputs: int) -> paddle.Tensor:
        """`outputs` are this rank's, which has the same share of each section."""
        parts, end = [], 0
        for section in self.sections:
            down, up = (getattr(self, name) for name in factor_names(section))
            with self._stream():
                kept = self.dropout(x)
            part = up(ops.to_float32(down(kept)) * self.scale)
            if not section:
                return part
            *rows, width = part.shape
            start = first_column(section, width, outputs)
            parts += [paddle.zeros([*rows, start - end])] if start > end else []
            parts.append(ops.to_float32(part))
            end = start + width
        parts += [paddle.zeros([*rows, outputs - end])] if outputs > end else []
        return paddle.concat(parts, axis=-1)


class TokenRows(nn.Layer):
    """Trained vectors that take the place of some rows of a frozen embedding or output layer."""

    def __init__(self, ids: Sequence[int], spec: Any, weight: paddle.Tensor | None = None) -> None:
        super().__init__()
        self.ids, self.enabled, self._vocab_size = np.array(ids, np.int64), True, spec.vocab_size
        shape = [len(ids), spec.hidden_size]
        self.weight = self.create_parameter(shape, attr=normal(spec.initializer_range)) if weight is None else weight

    def forward(
        self, frozen: paddle.Tensor, ids: paddle.Tensor | None = None, shard: VocabularyShard | None = None
    ) -> paddle.Tensor:
        """`frozen` is what an embedding found for `ids`, or else this rank's part of the matrix."""
        if not self.enabled:
            return frozen
        with ops.autocast("float32"):
            frozen = ops.to_float32(frozen)
            return self._in_matrix(frozen, shard) if ids is None else self._in_vectors(frozen, ids, self.weight)

    def _in_vectors(self, vectors: paddle.Tensor, ids: paddle.Tensor, rows: paddle.Tensor) -> paddle.Tensor:
        slots = paddle.gather(self._slots, ids.flatten())
        own = paddle.gather(rows, slots.clip(min=0)).reshape(vectors.shape)
        return paddle.where((slots >= 0).reshape([*ids.shape, 1]), own, vectors)

    def _in_matrix(self, matrix: paddle.Tensor, shard: VocabularyShard | None) -> paddle.Tensor:
        if shard is None:
            return paddle.scatter(matrix, device.to_tensor(self.ids), self.weight)
        # Each rank finds the gradient of its own tokens' rows. All must build the same graph, or their backward
        # passes would sum in different orders, so each also passes its first row through, whoever's it is.
        own = self.ids[(self.ids > shard.start) & (self.ids < shard.start + shard.rows)]
        ids = device.to_tensor(np.append(shard.start, own))
        places, rows = ids - shard.start, private.mp_identity(self.weight, group=shard.group)
        return paddle.scatter(matrix, places, self._in_vectors(paddle.gather(matrix, places), ids, rows))

    @functools.cached_property
    def _slots(self) -> paddle.Tensor:
        slots = np.full(self._vocab_size, -1, np.int64)
        slots[self.ids] = np.arange(len(self.ids))
        return device.to_tensor(slots)


class _HeadWithRows(OutputHead):
    def matrix(self) -> paddle.Tensor:
        return self.lora_rows(self.weight, shard=self.shard)


# Building


def add_adapters(model: Any, settings: LoraKeys) -> None:
    for parameter in model.parameters():
        parameter.stop_gradient = True
    count = len(model.layers)
    if settings.layers and max(settings.layers) >= count:
        raise ConfigError(f"Model.lora.layers names layer {max(settings.layers)}, but the layers are 0 to {count - 1}.")
    found: set[str] = set()
    left_out: set[str] = set()
    for index in sorted(set(settings.layers or range(count))):
        for path in LORA_SECTIONS:
            owner, name = path.split(".")
            layer = getattr(holder := getattr(model.layers[index], owner), name, None)
            if not isinstance(layer, Linear):
                left_out |= {path} if {path, "all-linear", *LORA_SECTIONS[path]} & set(settings.targets) else set()
                continue
            widths = _section_widths(path, model.spec.block(index), layer)
            chosen = {part: width for part, width in widths.items() if {part, "all-linear"} & set(settings.targets)}
            if chosen or path in settings.targets:
                sections = chosen if len(widths) > 1 else None
                setattr(holder, name, LoraLinear(layer, settings, sections, path in ("attention.out", "mlp.down")))
                found |= {path, "all-linear", *chosen}
    missing = [target for target in settings.targets if target not in found]
    if missing and ("targets" in settings.model_fields_set or not found):
        lack = f"the blocks of this {model.spec.name} have no plain layer {' or '.join(missing)}"
        raise ConfigError(f"Model.lora.targets: {lack}. Choose others.")
    if left_out:
        notice(f"LoRA leaves out {' and '.join(sorted(left_out))} in blocks that have experts or another layer there.")
    if settings.trainable_tokens:
        _add_rows(model, settings.trainable_tokens)


def _section_widths(path: str, block: BlockSpec, layer: Linear) -> dict[str, int]:
    sections, outputs = LORA_SECTIONS[path], layer.weight.shape[1]
    if path == "attention.qkv":
        return dict(zip(sections, block.qkv_widths, strict=True))
    return dict.fromkeys(sections, outputs // 2) if path == "mlp.up" and block.gated else {sections[-1]: outputs}


def _add_rows(model: Any, ids: Sequence[Any]) -> None:
    """The layers keep their names and their `forward`, so plans split them as they would without."""
    tokens, head = model.embeddings.tokens, model.head
    tokens.lora_rows = TokenRows(ids, model.spec)
    tokens.register_forward_post_hook(lambda layer, inputs, vectors: layer.lora_rows(vectors, inputs[0]))
    model.head = _HeadWithRows(model.spec.vocab_size, model.spec.hidden_size, head.weight, chunk_size=head.chunk_size)
    model.head.lora_rows = TokenRows(ids, model.spec, tokens.lora_rows.weight if head.weight is tokens.weight else None)


def _zeros() -> Any:
    return nn.initializer.Constant(0.0)


def adapted_plan(plan: Plan, model: nn.Layer) -> Plan:
    """The factor on the split side of a layer is split with it. The other is whole on every rank."""

    def parts(pattern: str, side: int, fused_only: bool = False) -> list[str]:
        by_layer = {
            name: ("",)
            if not isinstance(layer, LoraLinear)
            else (".base", *(f".{factor_names(part)[side]}" for part in layer.sections if not (fused_only and part)))
            for name, layer in find_layers(model, [pattern], "column").items()
        }
        if len(kinds := set(by_layer.values())) == 1:
            by_layer = {pattern: kinds.pop()}
        return [name + suffix for name, suffixes in by_layer.items() for suffix in suffixes]

    return dataclasses.replace(
        plan,
        column=[part for pattern in plan.column for part in parts(pattern, 1)],
        row=[part for pattern in plan.row for part in parts(pattern, 0)],
        sections={part: widths for pattern, widths in plan.sections.items() for part in parts(pattern, 1, True)},
    )


@contextlib.contextmanager
def disabled(model: nn.Layer) -> Iterator[None]:
    """For the length of the block, the model computes what its frozen weights alone do."""
    with contextlib.ExitStack() as stack:
        for layer in model.sublayers():
            if isinstance(layer, LoraLinear | TokenRows):
                stack.callback(setattr, layer, "enabled", layer.enabled)
                layer.enabled = False
        yield


def under_adapters(source: TensorSource, model: nn.Layer) -> Weights:
    """A plain model's weights, by the names that they have in `model`."""
    layers, weights = dict(model.named_sublayers()), Weights()
    for name in source.shapes():
        layer, _, kind = name.rpartition(".")
        weights.take(f"{layer}.base.{kind}" if isinstance(layers.get(layer), LoraLinear) else name, source, name)
        rows = layers.get(f"{layer}.lora_rows")
        if isinstance(rows, TokenRows) and kind == "weight":
            weights.define(f"{layer}.{ROWS}", rows.weight.shape, functools.partial(read_rows, source, name, rows.ids))
    weights.left_out = {name for name, _ in model.named_parameters() if re.search(r"\.lora_[ab]", name)}
    return weights


def read_rows(source: TensorSource, name: str, ids: Sequence[int] | np.ndarray, box: Box) -> np.ndarray:
    """A region of the matrix that consists of those rows of a tensor."""
    return np.concatenate([source.read(name, box.along(0, int(row), 1)) for row in ids[box.index()[0]]])


# Merging


class Correction(NamedTuple):
    """The names of two factors, and the columns of their layer's weight that the product corrects."""

    down: str
    up: str
    start: int
    width: int


def split_name(name: str) -> tuple[str, str]:
    """The plain model's layer that a weight belongs to, and the rest of its name, such as `base.weight`."""
    match = _PART.fullmatch(name)
    return (match[1], match[2]) if match else ("", name)


def plain_name(name: str) -> str | None:
    """What a weight is called in the plain model. None for one of the adapter's."""
    layer, part = split_name(name)
    return None if part.startswith("lora_") else f"{layer}.{part[5:]}" if part.startswith("base.") else name


def corrections(source: TensorSource, layer: str) -> list[Correction]:
    shapes, found = source.shapes(), []
    for section in ("", *itertools.chain(*LORA_SECTIONS.values())):
        down, up = (f"{layer}.{factor}.weight" for factor in factor_names(section))
        if up in shapes:
            start = first_column(section, shapes[up][1], shapes[f"{layer}.base.weight"][1])
            found.append(Correction(down, up, start, shapes[up][1]))
    return found


def saved_settings(checkpoint: Checkpoint) -> LoraKeys | None:
    settings = (checkpoint.architecture or {}).get("lora")
    return None if settings is None else LoraKeys.model_validate(settings)


def merged(checkpoint: Checkpoint, source: TensorSource | None = None) -> TensorSource:
    """The weights of the plain model that computes the same. `source` stands for the checkpoint's own."""
    source, settings = source or checkpoint.weights(), saved_settings(checkpoint)
    return source if settings is None else merge(source, settings.scale, settings.trainable_tokens or ())


def merge(source: TensorSource, scale: float, ids: Sequence[Any]) -> Weights:
    """`ids` are those of the trained tokens."""
    weights = Weights()
    for name, shape in source.shapes().items():
        (layer, part), plain = split_name(name), plain_name(name)
        if part == "base.weight":
            weights.define(f"{layer}.weight", shape, functools.partial(_corrected, source, layer, scale))
        elif part == "weight" and f"{layer}.{ROWS}" in source.shapes():
            weights.define(name, shape, functools.partial(_with_rows, source, layer, np.array(ids)))
        elif plain is not None:
            weights.take(plain, source, name)
    return weights


def merge_each(weights: Iterator[tuple[str, np.ndarray]], settings: LoraKeys) -> Iterator[tuple[str, np.ndarray]]:
    """`merge`, for weights that arrive one at a time, a layer's together."""
    for _, of_layer in itertools.groupby(weights, lambda pair: split_name(pair[0])[0]):
        plain = merge(ArraySource(dict(of_layer)), settings.scale, settings.trainable_tokens or ())
        for name, shape in plain.shapes().items():
            yield name, plain.read(name, Box.whole(shape))


@contextlib.contextmanager
def merged_in_place(model: nn.Layer) -> Iterator[None]:
    """For the length of the block, each adapted layer is a plain one with the merged weight."""
    tied: dict[int, paddle.Tensor] = {}
    with contextlib.ExitStack() as stack:
        for owner in model.sublayers(include_self=True):
            for name, layer in list(owner.named_children()):
                if isinstance(layer, LoraLinear) or hasattr(layer, "lora_rows"):
                    stack.callback(setattr, owner, name, layer)
                    setattr(owner, name, _plain(layer) if isinstance(layer, LoraLinear) else _plain_table(layer, tied))
        yield


def _plain(layer: LoraLinear) -> Linear:
    inputs, outputs = layer.base.weight.shape
    with paddle.LazyGuard():
        plain = Linear(inputs, outputs, bias=False, activation=layer.activation)
    private.set_values(plain.weight, _corrected(_arrays(layer), "", layer.scale, Box.whole((inputs, outputs))))
    plain.bias, plain.training = layer.base.bias, layer.training
    return plain


def _plain_table(layer: Any, tied: dict[int, paddle.Tensor]) -> nn.Layer:
    shape = rows, width = tuple(layer.weight.shape)
    with paddle.LazyGuard():
        plain = (OutputHead if isinstance(layer, OutputHead) else Embedding)(rows, width)
    if id(layer.weight) not in tied:
        private.set_values(plain.weight, _with_rows(_arrays(layer), "", layer.lora_rows.ids, Box.whole(shape)))
    plain.weight, plain.training = tied.setdefault(id(layer.weight), plain.weight), layer.training
    return plain


def _arrays(layer: nn.Layer) -> ArraySource:
    return ArraySource({f".{name}": device.host_array(tensor) for name, tensor in layer.state_dict().items()})


def _corrected(source: TensorSource, layer: str, scale: float, box: Box) -> np.ndarray:
    weight = np.array(source.read(f"{layer}.base.weight", box))
    for down, up, start, width in corrections(source, layer):
        if (shared := box.overlap(box.along(1, start, width))) is not None:
            rank = source.shapes()[down][1]
            first = source.read(down, box.along(1, 0, rank))
            second = source.read(up, Box((0, shared.offset[1] - start), (rank, shared.shape[1])))
            shared.within(box).cut(weight)[...] += (first * scale) @ second
    return weight


def _with_rows(source: TensorSource, layer: str, ids: np.ndarray, box: Box) -> np.ndarray:
    weight = np.array(source.read(f"{layer}.weight", box))
    rows, places = source.read(f"{layer}.{ROWS}", box.along(0, 0, len(ids))), ids - box.offset[0]
    inside = (places >= 0) & (places < box.shape[0])
    weight[places[inside]] = rows[inside]
    return weight
