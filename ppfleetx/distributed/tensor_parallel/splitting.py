"""Tensor parallelism: turning the layers that a plan names into fleet's, each holding this rank's slice.

Their matmuls go through `ppfleetx.ops`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import paddle
from paddle import nn
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding

from ppfleetx import ops
from ppfleetx import paddle_private as private
from ppfleetx.config import Config
from ppfleetx.distributed import topology
from ppfleetx.distributed.expert.splitting import split_experts
from ppfleetx.distributed.parameters import Entry, ModelState
from ppfleetx.distributed.plan import Plan, find_layers, is_within
from ppfleetx.distributed.slices import Slicing
from ppfleetx.distributed.tensor_parallel import overlap, sequence
from ppfleetx.distributed.tensor_parallel.messages import narrowed
from ppfleetx.errors import ConfigError, ModuleError
from ppfleetx.ops import bounds, functional
from ppfleetx.ops.layers import Embedding, Linear, OutputHead, VocabularyShard
from ppfleetx.ops.precision import cast, on_cpu
from ppfleetx.ops.reference import ACTIVATIONS


def apply_plan(model: Any, plan: Plan | None, state: ModelState, config: Config, half_hidden: bool = False) -> None:
    """Split `model` in place. Its layers keep their names, hooks and ties; `state` learns each new slice.

    Under mixed precision, what a matmul rounds anyway travels in half precision. With `half_hidden`, so does the rest:
    the embedding's output, and the hidden state where the sequence is split and joined.
    """
    degree = topology.current().mp.size
    if plan is None or not (plan.column or plan.row or plan.vocabulary or plan.experts):
        # A stage of the user's own `PipelineLayer` may have no split layer.
        if any(topology.current().pp.gather(any("mp" in entry.split for entry in state.entries.values()))):
            return
        raise ModuleError(
            f"Distributed.mp_degree is {degree}, but the module does not say what to split. "
            "Return a Plan with column and row layers from its parallel_plan(), or set mp_degree to 1."
        )
    for what, count in plan.divisible.items():
        _require_divisible(count, f"{what} is {count}")

    blocks = sequence.find_blocks(model, plan) if config.Distributed.sequence_parallel else {}
    splitter = _Splitter(state, list(blocks), half_hidden)
    columns = find_layers(model, plan.column, "column")
    sections = {name: widths for key, widths in plan.sections.items() for name in find_layers(model, [key], "sections")}
    if stray := sections.keys() - columns.keys():
        raise ModuleError(f"Plan.sections names {min(stray)}, which is not in Plan.column. Add it there.")
    for name, layer in columns.items():
        splitter.by_column(name, layer, sections.get(name))
    for name, layer in find_layers(model, plan.row, "row").items():
        splitter.by_row(name, layer)
    for name, layer in find_layers(model, plan.vocabulary, "vocabulary").items():
        splitter.by_vocabulary(name, layer)
    splitter.check_ties(model)
    split_experts(model, plan, state, config)
    _share_out_heads(model)

    sequence.mark_partial(model, [*blocks, *find_layers(model, plan.partial, "partial")], state)
    sequence.split_blocks(blocks, half_hidden)


class _Splitter:
    def __init__(self, state: ModelState, blocks: list[str], half_hidden: bool) -> None:
        self._state = state
        self._blocks = blocks
        self._half_hidden = half_hidden
        self._mp = topology.current().mp
        self._fields: dict[int, str] = {}
        """The plan's field for each layer that has been split, by the layer's identity."""
        self._split: dict[Entry, str] = {}
        """The first layer that split each weight."""

    def by_column(self, name: str, layer: nn.Layer, sections: Sequence[int] | None) -> None:
        if not self._claim(name, layer, "column", nn.Linear):
            return
        inputs, outputs = self._shape(layer.weight)
        if sections is not None and sum(sections) != outputs:
            raise ModuleError(f"Plan.sections gives {name} the widths {list(sections)}, but it has {outputs} outputs.")
        for width in sections or [outputs]:
            _require_divisible(width, f"{name} has {'a section of ' if sections else ''}{width} outputs")
        ranges = self._ranges(sections or [outputs])
        self._cut(name, layer.weight, 1, ranges)
        self._cut(name, layer.bias, 0, ranges)
        self._convert(name, layer, ColumnLinear, inputs, outputs, layer.bias is not None)

    def by_row(self, name: str, layer: nn.Layer) -> None:
        if not self._claim(name, layer, "row", nn.Linear):
            return
        inputs, outputs = self._shape(layer.weight)
        _require_divisible(inputs, f"{name} has {inputs} inputs")
        self._cut(name, layer.weight, 0, self._ranges([inputs]))
        self._convert(name, layer, RowLinear, inputs, outputs)

    def by_vocabulary(self, name: str, layer: nn.Layer) -> None:
        if not self._claim(name, layer, "vocabulary", nn.Embedding, OutputHead, nn.Linear):
            return
        if self._in_sequence(name):
            raise ModuleError(f"{name} is in Plan.vocabulary, so it cannot lie inside a block of Plan.sequence.")
        axis = 1 if isinstance(layer, nn.Linear) else 0
        shape = self._shape(layer.weight)
        size, width = shape[axis], shape[1 - axis]
        # Every rank holds as many rows, as fleet's layers and its sharding expect.
        each = -(-size // self._mp.size)
        if each * (self._mp.size - 1) >= size:
            raise ConfigError(
                f"{name} has only {size} entries, too few for Distributed.mp_degree={self._mp.size}. "
                "Leave it out of Plan.vocabulary, or lower mp_degree."
            )
        start = self._mp.rank * each
        rows = min(each, size - start)
        ranges = ((start, start + rows),)
        self._cut(name, layer.weight, axis, ranges, each - rows)
        if isinstance(layer, OutputHead):
            layer.shard = VocabularyShard(self._mp.group, start, rows, size)
            return
        if isinstance(layer, nn.Linear):
            self._cut(name, layer.bias, 0, ranges, each - rows)
            self._convert(name, layer, VocabularyLinear, width, each * self._mp.size, layer.bias is not None)
        else:
            self._convert(name, layer, VocabularyEmbedding, each * self._mp.size, width)
            layer.half_output = self._half_hidden
        layer.vocabulary_size = size

    def check_ties(self, model: nn.Layer) -> None:
        """A layer outside the plan would take a slice for the whole weight."""
        for name, layer in model.named_sublayers(include_self=True):
            if id(layer) in self._fields:
                continue
            for parameter in layer.parameters(include_sublayers=False):
                if (splitter := self._split.get(self._state.entry_of(parameter))) is not None:
                    raise ModuleError(
                        f"{name or 'The model'} shares a weight with {splitter}, which the plan splits. "
                        "Name both in the plan, or neither. A tied output layer is a ppfleetx.ops.layers.OutputHead."
                    )

    def _claim(self, name: str, layer: nn.Layer, field: str, *kinds: Any) -> bool:
        """Whether the layer is still to be split. A shared layer comes up under each of its names."""
        if (earlier := self._fields.get(id(layer))) is not None:
            if earlier != field:
                raise ModuleError(f"{name} is in both Plan.{earlier} and Plan.{field}. Keep it in one.")
            return False
        if not isinstance(layer, kinds):
            wanted = " or ".join(kind.__name__ for kind in kinds)
            raise ModuleError(f"Plan.{field} names {name}, a {type(layer).__name__}. It can split only: {wanted}.")
        known: tuple[Any, ...] = (nn.Linear, nn.Embedding, Linear, Embedding, OutputHead)
        if type(layer).forward not in [kind.forward for kind in known] or "forward" in vars(layer):
            raise ModuleError(
                f"{name} is a {type(layer).__name__} with a forward of its own, which splitting it would lose. "
                f"Give it a plain sublayer for the weight, and name that in Plan.{field}."
            )
        if "weight" not in private.own_parameters.of(layer) or private.max_norm.of(layer, None) is not None:
            raise ModuleError(f"{name} rewrites its weight as it runs, so it cannot be split. Take it out of the plan.")
        self._fields[id(layer)] = field
        return True

    def _shape(self, weight: paddle.Tensor) -> tuple[int, ...]:
        return self._state.entry_of(weight).slicing.global_shape

    def _ranges(self, widths: Sequence[int]) -> tuple[tuple[int, int], ...]:
        ranges, offset = [], 0
        for width in widths:
            each = width // self._mp.size
            ranges.append((offset + self._mp.rank * each, offset + (self._mp.rank + 1) * each))
            offset += width
        return tuple(ranges)

    def _cut(
        self, name: str, weight: paddle.Tensor | None, axis: int, ranges: tuple[tuple[int, int], ...], padding: int = 0
    ) -> None:
        """Put a parameter for this rank's slice, without memory as yet, in the weight's place."""
        if weight is None:
            return
        entry = self._state.entry_of(weight)
        slicing = Slicing(entry.slicing.global_shape, axis, ranges, padding)
        if entry in self._split:
            if entry.slicing != slicing:
                raise ModuleError(f"{name} and {self._split[entry]} share a weight, but the plan splits it two ways.")
            return
        part = private.Parameter(list(slicing.local_shape), weight.dtype, is_distributed=True)
        part.split_axis = axis
        self._state.replace(weight, part, slicing, "mp")
        self._split[entry] = name

    def _in_sequence(self, name: str) -> bool:
        return any(is_within(name, block) for block in self._blocks)

    def _convert(self, name: str, layer: nn.Layer, kind: type, *arguments: Any) -> None:
        """Change the layer's class, where a new layer would lose its hooks and whatever else refers to it."""
        with paddle.LazyGuard():
            fleet_layer = kind(*arguments)
        for attribute, value in vars(fleet_layer).items():
            if attribute not in private.own_parameters.of(layer):
                vars(layer).setdefault(attribute, value)
        layer.__class__ = type(kind.__name__, (kind, type(layer)), {})
        layer.planned_name, layer.in_sequence = name, self._in_sequence(name)


def _share_out_heads(model: nn.Layer) -> None:
    """Paddle's own attention reshapes by a count that it keeps, where others can read the tensor's shape."""
    for name, layer in model.named_sublayers(include_self=True):
        if isinstance(layer, nn.MultiHeadAttention) and isinstance(layer.q_proj, ColumnLinear):
            _require_divisible(layer.num_heads, f"{name or 'The model'} has {layer.num_heads} heads")
            layer.num_heads //= topology.current().mp.size


def _require_divisible(count: int, subject: str) -> None:
    degree = topology.current().mp.size
    if count % degree:
        raise ConfigError(
            f"{subject}, which Distributed.mp_degree={degree} does not divide. Choose an mp_degree that does."
        )


class ColumnLinear(ColumnParallelLinear):
    """Takes a whole input, and gives this rank's output features."""

    planned_name: str
    in_sequence: bool

    def __init__(self, in_features: int, out_features: int, has_bias: bool) -> None:
        super().__init__(in_features, out_features, has_bias=has_bias, gather_output=False)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        if x.shape[-1] != self.weight.shape[0]:
            raise ModuleError(
                f"{self.planned_name} needs an unsharded input of {self.weight.shape[0]} features, "
                f"and got {x.shape[-1]}. The layer that takes a column layer's output belongs in Plan.row."
            )
        if self.in_sequence:
            sequence.check_is_part(x, f"The input of {self.planned_name}")
        activation = getattr(self, "activation", None)
        if not on_cpu(x):
            return ACTIVATIONS[activation](overlap.column_linear(x, self.weight, self.bias, self.in_sequence))
        if self.in_sequence:
            x = sequence.gather(x)
        else:
            x = narrowed(partial(private.mp_identity, group=self.model_parallel_group), x)
        return ops.linear(x, self.weight, self.bias, activation)


class VocabularyLinear(ColumnLinear):
    """A plain linear layer as an output head: it gives whole logits, without the padding."""

    vocabulary_size: int

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        logits = private.mp_concat(ops.to_float32(super().forward(x)), group=self.model_parallel_group)
        return logits if logits.shape[-1] == self.vocabulary_size else logits[..., : self.vocabulary_size]


class RowLinear(RowParallelLinear):
    """Takes this rank's input features, and gives the whole output."""

    planned_name: str
    in_sequence: bool

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, has_bias=False, input_is_parallel=True)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        if x.shape[-1] != self.weight.shape[0]:
            raise ModuleError(
                f"{self.planned_name} needs this rank's {self.weight.shape[0]} input features, and got {x.shape[-1]}. "
                "The layer that feeds a row layer belongs in Plan.column."
            )
        part = ops.linear(x, self.weight)
        if self.in_sequence:
            output = sequence.sum_and_scatter(part)
        else:
            output = narrowed(partial(private.mp_all_reduce, group=self.model_parallel_group), part)
        if self.bias is not None:
            output = ops.add(output, self.bias)
        if activation := getattr(self, "activation", None):
            output = ACTIVATIONS[activation](ops.to_float32(output))
        return output


class VocabularyEmbedding(VocabParallelEmbedding):
    """Holds a range of the tokens. The last rank's range ends in padding, which no token reaches."""

    planned_name: str
    vocabulary_size: int
    half_output: bool

    def forward(self, x: paddle.Tensor) -> Any:
        """Fleet's own lookup would pass `ops.embedding` by, which knows weights in half precision."""
        # An id out of range would be no rank's, and give zeros.
        x, rows = bounds.checked(x, self.vocabulary_size, self._out_of_range), self.weight.shape[0]
        mine = x // rows == self.vocab_start_index // rows
        if (padding_id := private.padding_id.of(self, None)) is not None:
            mine = paddle.logical_and(mine, x != padding_id % self.vocabulary_size)
        with bounds.deferred(None):
            found = functional.embedding(x % rows, self.weight)
        part = ops.to_float32(found)
        part = cast(part * mine.unsqueeze(-1).cast(part.dtype), found.dtype)
        return narrowed(partial(private.mp_all_reduce, group=self.model_parallel_group), part, self.half_output)

    def _out_of_range(self, lowest: int, highest: int) -> str:
        return (
            f"{self.planned_name} has {self.vocabulary_size} rows, but got ids from {lowest} to {highest}. "
            "Check that the data was made with this model's tokenizer."
        )
