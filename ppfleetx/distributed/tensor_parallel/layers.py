"""Fleet's tensor-parallel layers, with their products through `ppfleetx.ops`. `splitting.py` puts them in."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding

from ppfleetx import ops
from ppfleetx import paddle_private as private
from ppfleetx.distributed.tensor_parallel import sequence
from ppfleetx.errors import ModuleError
from ppfleetx.ops import bounds
from ppfleetx.ops.reference import ACTIVATIONS


class ColumnLinear(ColumnParallelLinear):
    """Takes a whole input, and gives this rank's output features."""

    planned_name: str
    in_sequence: bool

    def __init__(self, in_features: int, out_features: int, has_bias: bool) -> None:
        super().__init__(in_features, out_features, has_bias=has_bias, gather_output=False)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        if x.shape[-1] != self.weight.shape[0]:
            raise ModuleError(
                f"{self.planned_name} needs a whole input of {self.weight.shape[0]} features, and got {x.shape[-1]}. "
                "The layer that takes a column layer's output belongs in Plan.row."
            )
        if self.in_sequence:
            x = sequence.gather_for_matmul(x, self.planned_name)
        else:
            x = private.mp_identity(x, group=self.model_parallel_group)
        return ops.linear(x, self.weight, self.bias, getattr(self, "activation", None))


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
            output = private.mp_all_reduce(part, group=self.model_parallel_group)
        if self.bias is not None:
            output = ops.add(output, self.bias)
        if activation := getattr(self, "activation", None):
            output = ACTIVATIONS[activation](ops.to_float32(output))
        return output


class VocabularyEmbedding(VocabParallelEmbedding):
    """Holds a range of the tokens. The last rank's range ends in padding, which no token reaches."""

    planned_name: str
    vocabulary_size: int

    def forward(self, x: paddle.Tensor) -> Any:
        self.num_embeddings = self.vocabulary_size
        # The kernel would take an id out of range for another rank's, and give zeros.
        x = bounds.checked(x, self.vocabulary_size, self._out_of_range)
        output = super().forward(x)
        if (padding_id := private.padding_id.of(self, None)) is not None:
            output = output * (x != padding_id % self.vocabulary_size).unsqueeze(-1).astype(output.dtype)
        return output

    def _out_of_range(self, lowest: int, highest: int) -> str:
        return (
            f"{self.planned_name} has {self.vocabulary_size} rows, but got ids from {lowest} to {highest}. "
            "Check that the data was made with this model's tokenizer."
        )
