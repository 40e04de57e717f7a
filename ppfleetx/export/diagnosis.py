"""Why a converted model gives other outputs than the module that it was made from."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ppfleetx import device
from ppfleetx.export.checking import Example, difference, run_example
from ppfleetx.export.tracing import named_outputs

_LARGEST_ONNX_FILE = 2**30
_TANH_GELU = '"D":true},"N":"approximate"'
"""The operator's attribute, as a saved program has it."""


def from_rounding(module: nn.Layer, example: Example, found: float) -> str | None:
    """Says so if disturbing the last bit of each layer's output moves the module's own outputs about as far."""
    random = np.random.default_rng(0)

    def disturb(_name: str, _layer: nn.Layer, output: Any) -> Any:
        if not isinstance(output, paddle.Tensor) or output.dtype != paddle.float32:
            return None
        return output * device.to_tensor((1 + random.integers(-1, 2, output.shape) * 2.0**-23).astype("float32"))

    with _after_each_layer(module, disturb):
        disturbed = run_example(module, example.inputs).outputs
    moved = max(difference(disturbed[name], output) for name, output in example.outputs.items())
    if not found <= 10 * moved:
        return None
    return (
        f"The model magnifies rounding: changing the last bit of its layers' outputs moves its own by {moved:.2g}. "
        "Batch norms whose statistics have not settled do that, as do very large weights. Train it further."
    )


def from_conversion(module: nn.Layer, example: Example, file: Path, run: Callable[[bytes], Sequence[Any]]) -> str:
    """Names the first layer whose output is none of the ONNX model's values. `run` gives all of a model's outputs."""
    import onnx

    if sum(path.stat().st_size for path in file.parent.glob(f"{file.name}*")) > _LARGEST_ONNX_FILE:
        return "paddle2onnx has converted some operator wrongly. A smaller model of the same kind will say which."
    model = onnx.load(file)
    names = {name for node in model.graph.node for name in node.output} - {"", *(o.name for o in model.graph.output)}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in sorted(names))
    values = [value for value in run(model.SerializeToString()) if isinstance(value, np.ndarray)]
    wrong: list[tuple[str, nn.Layer]] = []

    def look_up(name: str, layer: nn.Layer, output: Any) -> None:
        for tensor in named_outputs(output, "").values():
            if isinstance(tensor, paddle.Tensor) and not any(_is_close(value, tensor.numpy()) for value in values):
                wrong.append((name, layer))
            break  # Further outputs, such as a last state, may be unused and so absent.

    with _after_each_layer(module, look_up):
        run_example(module, example.inputs)
    name, layer = wrong[0] if wrong else ("", module)
    advice = "Write that part with other operations, or export without Export.onnx."
    if isinstance(layer, nn.LSTM | nn.GRU | nn.SimpleRNN):
        advice = f"paddle2onnx leaves out a recurrent layer's sequence_length. {advice}"
    elif _TANH_GELU in file.with_suffix(".json").read_text(encoding="utf-8"):
        advice = "paddle2onnx turns gelu(approximate=True) into the exact GELU; write the tanh formula in its place."
    place = f"in or just before {name} ({type(layer).__name__})" if name else "in the module's own forward"
    return f"The first wrong values arise {place}. {advice}"


def _is_close(value: np.ndarray, wanted: np.ndarray) -> bool:
    if value.shape != wanted.shape:
        return False
    return bool(np.allclose(value, wanted, rtol=0, atol=2e-5 * np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-3)))


@contextlib.contextmanager
def _after_each_layer(module: nn.Layer, hook: Callable[[str, nn.Layer, Any], Any]) -> Iterator[None]:
    def after(name: str, layer: nn.Layer, _inputs: Any, output: Any) -> Any:
        return hook(name, layer, output)

    with contextlib.ExitStack() as stack:
        for name, layer in module.named_sublayers():
            stack.callback(layer.register_forward_post_hook(functools.partial(after, name)).remove)
        yield
