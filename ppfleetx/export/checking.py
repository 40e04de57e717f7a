"""Comparing a freshly written export with the model that it was made from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import nn

from ppfleetx.errors import ModuleError, RunError
from ppfleetx.export.folder import LanguageInfo, TensorInfo
from ppfleetx.export.inference import summary
from ppfleetx.export.tracing import named_outputs
from ppfleetx.generation.decoder import Cache, Decoder, StepInputs

TOLERANCE = 1e-4
"""Of the largest output, or of 1 if that is smaller."""

# Batch size and the size of every other free axis. A model may reject small ones, as strided convolutions do.
_SIZES = (((2, 5), (3, 12)), ((2, 32), (3, 64)), ((1, 224), (2, 224)))


@dataclass(frozen=True)
class Example:
    inputs: list[np.ndarray]
    outputs: dict[str, np.ndarray]


def run_examples(module: nn.Layer, inputs: Sequence[TensorInfo], language: LanguageInfo | None) -> list[Example]:
    """Two inputs of different sizes, so that a size frozen into the program shows, and the module's outputs."""
    failure: Exception | None = None
    for sizes in _SIZES:
        try:
            examples = [run_example(module, _make_inputs(inputs, language, *size)) for size in sizes]
        except Exception as error:
            failure = failure or error
            continue
        if any(np.isnan(output).any() for example in examples for output in example.outputs.values()):
            raise RunError("The model's outputs are NaN, so nothing was published. Its run may have diverged.")
        return examples
    assert failure is not None
    raise ModuleError(
        f"{type(module).__name__} fails on inputs made from its input_spec: {summary(failure)} "
        "Give each input its dtype, and None only for sizes that may vary."
    ) from failure


def _make_inputs(
    inputs: Sequence[TensorInfo], language: LanguageInfo | None, batch: int, other: int
) -> list[np.ndarray]:
    random = np.random.default_rng(batch)
    other = other if language is None else min(other, language.max_positions)
    arrays = []
    values: np.ndarray
    for index, info in enumerate(inputs):
        shape = [size if size >= 0 else other if axis else batch for axis, size in enumerate(info.shape)]
        if np.dtype(info.dtype).kind == "f":
            values = random.random(shape) + 0.01  # Positive, in case the model takes a root or a logarithm.
        elif language is not None and index == 0:
            values = random.integers(0, language.vocab_size, shape)
        elif language is not None and info.name in ("ids", "position_ids"):
            values = np.broadcast_to(np.arange(shape[-1]), shape)
        else:  # Nothing says how large an index may be. A mask must not be all zero.
            values = random.integers(0, 2, shape)
            if shape:
                values[..., 0] = 1
        arrays.append(np.array(values, info.dtype, order="C"))
    return arrays


def run_example(module: nn.Layer, inputs: list[np.ndarray]) -> Example:
    with paddle.no_grad():
        outputs = named_outputs(module(*map(paddle.to_tensor, inputs)), "")
    if not outputs or not all(isinstance(output, paddle.Tensor) for output in outputs.values()):
        raise TypeError("forward must return tensors, alone or in lists or dictionaries")
    return Example(inputs, {name: output.numpy() for name, output in outputs.items()})


def difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    finite = np.isfinite(theirs)
    return float(np.abs(ours[finite].astype(np.float64) - theirs[finite]).max(initial=0))


def compare(
    what: str, got: Sequence[np.ndarray], expected: Sequence[np.ndarray], why: Callable[[float], str] = lambda _: ""
) -> float:
    """The largest difference. If it is beyond the tolerance, this raises with what `why` makes of it."""
    shapes = [[list(array.shape) for array in arrays] for arrays in (got, expected)]
    if shapes[0] != shapes[1]:
        raise RunError(
            f"{what} gives outputs of shapes {shapes[0]} where the model gives {shapes[1]}, so nothing was published."
        )
    largest = 0.0
    for ours, theirs in zip(got, expected, strict=True):
        finite, found = np.isfinite(theirs), difference(ours, theirs)
        allowed = TOLERANCE * float(np.abs(theirs[finite]).max(initial=1)) if theirs.dtype.kind == "f" else 0
        if not found <= allowed or not np.array_equal(ours[~finite], theirs[~finite]):
            raise RunError(
                f"{what} differs from the model by {found:.2g}, where {allowed:.2g} is allowed, "
                f"so nothing was published. {why(found)}".rstrip()
            )
        largest = max(largest, found)
    return largest


def compare_decoding(decoder: Decoder, model: nn.Layer) -> float:
    """Run a prompt and two more steps through the cache, against the model's uncached forward pass."""
    length, padding = min(7, decoder.max_positions), 2
    tokens = np.random.default_rng(0).integers(0, decoder.vocab_size, (2, length))
    starts = np.minimum(np.array([[0], [padding]]), np.arange(length))  # The second row is two texts.
    starts[1, :padding] = 0
    positions = np.arange(length) - starts
    with paddle.no_grad():
        rows = (tokens[:1], tokens[1:, :padding], tokens[1:, padding:])
        expected = np.concatenate([model(paddle.to_tensor(row)).numpy()[0] for row in rows if row.size])
    cache, got = Cache(2, length), []
    for columns in filter(len, np.split(np.arange(length), [max(length - 2, 0), length - 1])):
        cache.begin_step(2, 0, len(columns))
        inputs = [paddle.to_tensor(np.ascontiguousarray(array[:, columns])) for array in (tokens, positions, starts)]
        logits = decoder.logits(StepInputs(inputs[0], inputs[1], inputs[2], paddle.arange(2 * len(columns))), cache)
        got.append(logits.numpy().reshape(2, len(columns), -1))
    return compare("The exported decoding step", [np.concatenate(got, 1).reshape(2 * length, -1)], [expected])
