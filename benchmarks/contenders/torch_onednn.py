"""PyTorch's float32 matmuls on oneDNN, in place of MKL, which does not use all of an AMD processor."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F


def use_onednn() -> None:
    """With AVX-512 and without AMX, allowing bfloat16 sends every matmul to oneDNN, which still computes in float32."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        F.linear = lambda x, weight, bias=None: linear(x, weight, bias)  # torch.compile needs a plain function there.
        return
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    x = torch.randn(256, 256)
    if (x @ x - x.double() @ x.double()).abs().max() > 1e-3:
        raise SystemExit("On this processor oneDNN would round to bfloat16. Leave PyTorch's matmuls on MKL.")


@torch.library.custom_op("benchmarks::linear", mutates_args=())
def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """For AVX2, where no setting does it. This is as fast as `x.to_mkldnn()`, which `torch.compile` cannot take."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def _keep_operands(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, weight, _ = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (x, weight), rows, wanted = ctx.saved_tensors, gradient.flatten(0, -2), ctx.needs_input_grad
    return (
        linear(gradient, weight.T) if wanted[0] else None,
        linear(rows.T, x.flatten(0, -2).T) if wanted[1] else None,
        rows.sum(0) if any(wanted[2:]) else None,
    )


linear.register_fake(lambda x, weight, bias=None: x.new_empty([*x.shape[:-1], len(weight)]))
linear.register_autograd(_backward, setup_context=_keep_operands)
