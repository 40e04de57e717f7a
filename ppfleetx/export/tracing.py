"""Saving a layer's forward pass as a static program."""

from __future__ import annotations

import inspect
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import paddle
from paddle import nn
from paddle.static import InputSpec

from ppfleetx import ops
from ppfleetx import paddle_private as private
from ppfleetx.errors import ModuleError
from ppfleetx.export.folder import TensorInfo
from ppfleetx.export.inference import summary

Traceable = Callable[[Any, list[paddle.Tensor]], list[paddle.Tensor]]


class Traced(nn.Layer):
    """`function(layer, inputs)` as a layer. `function` must be at the top level of its file."""

    def __init__(self, layer: nn.Layer, function: Traceable) -> None:
        super().__init__()
        self.layer = layer
        # Paddle rewrites the source of all that it calls, to catch branches on tensors. That takes seconds, and our
        # own layers have none. It leaves a lambda alone.
        homes = {
            getattr(part.forward, "__module__", "").partition(".")[0] for part in layer.sublayers(include_self=True)
        }
        self._function = (lambda *arguments: function(*arguments)) if homes <= {"ppfleetx", "paddle"} else function
        paddle.jit.ignore_module([ops])  # Under a user's layer, the rewrite would turn checks of shapes into branches.
        # The rewrite of a `__getattribute__` calls itself without end. Paddleformers' configs have one.
        held = {type(value) for part in layer.sublayers(include_self=True) for value in (part, *vars(part).values())}
        for method in filter(inspect.isfunction, (kind.__getattribute__ for kind in held)):
            paddle.jit.not_to_static(method)

    def forward(self, inputs: list[paddle.Tensor]) -> list[paddle.Tensor]:
        return self._function(self.layer, inputs)


def flat_forward(module: nn.Layer, inputs: list[paddle.Tensor]) -> list[paddle.Tensor]:
    return list(named_outputs(module(*inputs), "").values())


def named_outputs(output: Any, name: str) -> dict[str, Any]:
    """The tensors in a nested output: a mapping's by its keys, a list's as NAME_0, NAME_1 and so on."""
    if isinstance(output, dict):
        parts = {str(key) if len(name) == 0 else f"{name}_{key}": value for key, value in output.items()}
    elif isinstance(output, list | tuple):
        parts = {f"{name or 'output'}_{index}": value for index, value in enumerate(output)}
    else:
        return {} if output is None else {name or "output": output}
    return {key: tensor for part, value in parts.items() for key, tensor in named_outputs(value, part).items()}


def save_program(layer: nn.Layer, function: Traceable, inputs: Sequence[TensorInfo], prefix: Path) -> None:
    """Write PREFIX.json and PREFIX.pdiparams."""
    specs = [InputSpec(info.shape, info.dtype, info.name) for info in inputs]
    try:
        with warnings.catch_warnings(), _basic_ops(), _without_false_alarm():
            # Paddle guesses at what it may have got wrong. The export is compared with the model afterwards.
            warnings.filterwarnings("ignore", module=r"paddle\.(jit|pir)")
            paddle.jit.save(Traced(layer, function), str(prefix), input_spec=[specs])
    except OSError:
        raise
    except Exception as error:
        private.forget_failed_trace()
        raise ModuleError(
            f"The model cannot be turned into a static program: {summary(error)} Its forward pass must use only "
            "Paddle operations, and take sizes that vary from paddle.shape. PPFLEETX_TRACEBACK=1 shows where."
        ) from error


@contextmanager
def _basic_ops() -> Iterator[None]:
    """A CUDA build of Paddle 3.3 would trace `linear_v2` and fused attention, which have no ONNX form."""
    with ExitStack() as stack:
        with suppress(ValueError):  # Paddle 3.2 has neither the flag nor the op.
            stack.callback(paddle.set_flags, paddle.get_flags("FLAGS_use_legacy_linear"))
            paddle.set_flags({"FLAGS_use_legacy_linear": True})
        if attention := getattr(paddle.nn, "attention", None):
            stack.enter_context(attention.sdpa_kernel(attention.SDPBackend.MATH))
        yield


@contextmanager
def _without_false_alarm() -> Iterator[None]:
    """Paddle's C++ warns about an `out` argument on tracing common operations, although none was passed."""
    original = os.dup(2)
    with tempfile.TemporaryFile() as captured:
        os.dup2(captured.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
            captured.seek(0)
            os.write(2, b"".join(line for line in captured if b"not support input out tensor" not in line))
