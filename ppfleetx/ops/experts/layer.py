"""A stack of MLPs, of which each token goes through those that a router has chosen for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ppfleetx import device
from ppfleetx.errors import ModuleError
from ppfleetx.ops import functional, reference
from ppfleetx.ops.experts.grouped import grouped_linear
from ppfleetx.ops.experts.permutation import Permutation, combine, spread
from ppfleetx.ops.mixed_precision import once
from ppfleetx.ops.paddle_amp import matmul_dtype, unrounded
from ppfleetx.ops.precision import cast, on_cpu, widened


class Stack(nn.Layer):
    """A linear layer for each expert: `weight` is [experts, in, out], and `bias` [experts, out]."""

    bias_share = 1.0
    """Under tensor parallelism, each rank's term of a sum has a part of the bias."""

    def __init__(self, count: int, inputs: int, outputs: int, bias: bool, weight_attr: Any) -> None:
        super().__init__()
        initializer = nn.initializer.XavierUniform(inputs, outputs)
        self.weight = self.create_parameter([count, inputs, outputs], weight_attr, default_initializer=initializer)
        self.bias = self.create_parameter([count, outputs], is_bias=True) if bias else None
        if self.bias is not None:
            self.bias.holds_vectors = True

    def forward(self, x: paddle.Tensor, sizes: Sequence[int] | None, activation: str | None = None) -> paddle.Tensor:
        """Without `sizes`, every expert takes every row, and gives [experts, rows, out]."""
        bias = self.bias
        if bias is not None and self.bias_share != 1:
            with unrounded():
                bias = bias * self.bias_share
        if sizes is not None:
            return grouped_linear(x, self.weight, bias, sizes, activation)
        y = reference.matmul(x, self.weight)
        return reference.ACTIVATIONS[activation](y if bias is None else y + bias.unsqueeze(1))


class Experts(nn.Layer):
    """No token is dropped. When `gated`, `up` holds the gate's columns and then its own."""

    def __init__(
        self,
        count: int,
        width: int,
        ffn_width: int,
        activation: str = "silu",
        gated: bool = True,
        bias: bool = False,
        up_attr: Any = None,
        down_attr: Any = None,
    ) -> None:
        super().__init__()
        if activation not in reference.ACTIVATIONS:
            raise ValueError(f"unknown activation {activation!r}; use one of {list(reference.ACTIVATIONS)}")
        self.count, self.width, self.activation, self.gated = count, width, activation, gated
        self.up = Stack(count, width, ffn_width * (2 if gated else 1), bias, up_attr)
        self.down = Stack(count, ffn_width, width, bias, down_attr)

    def forward(self, x: paddle.Tensor, chosen: paddle.Tensor, gates: paddle.Tensor) -> paddle.Tensor:
        """The float32 sum of `gates[..., j] * expert(chosen[..., j], x)` over j. `x` is [..., width]."""
        if not paddle.in_dynamic_mode():
            return self._through_all(x, chosen, gates)
        if chosen.shape != gates.shape or x.shape != [*chosen.shape[:-1], self.width] or 0 in chosen.shape:
            raise ModuleError(
                f"Experts takes tokens of shape [..., {self.width}], and their chosen experts and gates as [..., k]. "
                f"It got {x.shape}, {chosen.shape} and {gates.shape}."
            )
        return self._mix(x, chosen, widened(gates))

    def _mix(self, x: paddle.Tensor, chosen: paddle.Tensor, gates: paddle.Tensor) -> paddle.Tensor:
        k = gates.shape[-1]
        permutation, route = once(lambda: self._route(chosen.reshape([-1, k])))
        tokens = x if on_cpu(x) else cast(x, matmul_dtype(x))
        with unrounded():
            tokens, gates = tokens.reshape([-1, self.width]), gates.reshape([-1, k])
        mixed = combine(self._run(spread(tokens, permutation), route), gates, permutation)
        with unrounded():
            return mixed.reshape(x.shape)

    def _route(self, chosen: paddle.Tensor) -> tuple[Permutation, Any]:
        """And what `_run` must know on the host. This is the layer's one download."""
        permutation = Permutation.of(chosen, self.count)
        return permutation, self._sizes(device.host_array(permutation.borders), permutation).tolist()

    def _sizes(self, borders: np.ndarray, permutation: Permutation) -> np.ndarray:
        if borders[0] or borders[-1] != permutation.choices.shape[0]:
            raise ModuleError(f"A token has chosen an expert outside 0 to {self.count - 1}. Check the router's width.")
        return np.diff(borders)

    def _run(self, rows: paddle.Tensor, sizes: Any) -> paddle.Tensor:
        if self.gated:
            return self.down(functional.glu(self.up(rows, sizes), self.activation), sizes)
        return self.down(self.up(rows, sizes, self.activation), sizes)

    def _through_all(self, x: paddle.Tensor, chosen: paddle.Tensor, gates: paddle.Tensor) -> paddle.Tensor:
        """For a static program, whose shapes cannot follow the choices."""
        k = gates.shape[-1]
        is_chosen = chosen.reshape([1, -1, k]) == paddle.arange(self.count, dtype=chosen.dtype).reshape([-1, 1, 1])
        weights = (is_chosen.cast(gates.dtype) * gates.reshape([1, -1, k])).sum(-1, keepdim=True)
        return (self._run(x.reshape([1, -1, self.width]), None) * weights).sum(0).reshape(paddle.shape(x))
