"""Saving a layer's forward pass as a static program, and leaving the layer as it was."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import paddle
from paddle import nn
from paddle.static import InputSpec

from ppfleetx.errors import ModuleError
from ppfleetx.export.folder import TensorInfo
from ppfleetx.export.predictor import summary


class Forward(nn.Layer):
    """A module's forward pass with its outputs as a flat list."""

    def __init__(self, module: nn.Layer) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: list[paddle.Tensor]) -> list[paddle.Tensor]:
        return list(named_outputs(self.module(*inputs), "").values())


def named_outputs(output: Any, name: str) -> dict[str, Any]:
    """The tensors in a nested output: a mapping's by its keys, a list's as NAME_0, NAME_1 and so on."""
    if isinstance(output, dict):
        parts = {str(key) if len(name) == 0 else f"{name}_{key}": value for key, value in output.items()}
    elif isinstance(output, list | tuple):
        parts = {f"{name or 'output'}_{index}": value for index, value in enumerate(output)}
    else:
        return {} if output is None else {name or "output": output}
    return {key: tensor for part, value in parts.items() for key, tensor in named_outputs(value, part).items()}


def save_program(layer: nn.Layer, inputs: Sequence[TensorInfo], prefix: Path) -> None:
    """Write PREFIX.json and PREFIX.pdiparams. `layer.forward` takes one list of all the inputs."""
    specs = [InputSpec(info.shape, info.dtype, info.name) for info in inputs]
    try:
        with _original_forwards(layer):
            paddle.jit.save(layer, str(prefix), input_spec=[specs])
    except OSError:
        raise
    except Exception as error:
        raise ModuleError(
            f"The model cannot be turned into a static program: {summary(error)} Its forward pass must use only "
            "Paddle operations, and take sizes that vary from paddle.shape. PPFLEETX_TRACEBACK=1 shows where."
        ) from error


@contextmanager
def _original_forwards(layer: nn.Layer) -> Iterator[None]:
    """Paddle puts its rewritten, slower `forward` on every layer that it passes through."""
    before = [(sublayer, vars(sublayer).get("forward")) for sublayer in layer.sublayers(include_self=True)]
    try:
        yield
    finally:
        for sublayer, forward in before:
            vars(sublayer).pop("forward", None)
            if forward is not None:
                vars(sublayer)["forward"] = forward
