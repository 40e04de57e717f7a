"""Mixed precision on every device, and recomputation that keeps it."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import paddle
from paddle import nn

from ppfleetx import device, log
from ppfleetx import paddle_private as private
from ppfleetx.errors import ConfigError
from ppfleetx.ops import fusion, paddle_amp
from ppfleetx.ops.cpu import amp
from ppfleetx.ops.precision import HALF_TYPES, LISTABLE_ON_CPU, Policy, state

T = TypeVar("T")
_once: contextvars.ContextVar[Callable[[Callable[[], Any]], Any]] = contextvars.ContextVar(
    "once", default=lambda f: f()
)


def _check(dtype: str, level: str, white: tuple[str, ...], black: tuple[str, ...]) -> None:
    if dtype != "float32" and dtype not in HALF_TYPES:
        raise ConfigError(f"Engine.mix_precision.dtype is {dtype!r}. Use bfloat16 or float16.")
    if level not in ("O1", "O2"):
        raise ConfigError(f"Engine.mix_precision.level is {level!r}. Use O1 or O2.")
    if both := sorted(set(white) & set(black)):
        raise ConfigError(
            f"Engine.mix_precision: {', '.join(both)} is in both custom_white_list and custom_black_list. Keep one."
        )
    fusion.disabled()


def check_precision(dtype: str) -> None:
    """Raise now what a forward pass in `dtype` would raise on this device."""
    _check(dtype, "O2", (), ())
    if not paddle_amp.supports(dtype):
        raise paddle_amp.refusal(dtype)


@contextlib.contextmanager
def autocast(dtype: str, level: str = "O2", white: Iterable[str] = (), black: Iterable[str] = ()) -> Iterator[None]:
    """Run the forward pass's products in `dtype`. Run the backward pass outside: it uses the forward's precision."""
    white, black = tuple(white or ()), tuple(black or ())
    _check(dtype, level, white, black)
    before = state.policy, state.settings
    inner: contextlib.AbstractContextManager[Any]
    if device.is_cpu():
        if dtype != "float32" and (unmet := sorted(set(white) - LISTABLE_ON_CPU)):
            log.notice_unused(
                "Engine.mix_precision.custom_white_list",
                f"Engine.mix_precision.custom_white_list: {', '.join(unmet)} will compute in float32, "
                f"because on CPU only matmuls, convolutions and attention run in {dtype}.",
            )
        state.policy = Policy.of(dtype, level, frozenset(black))
        inner = amp.routed()
    else:
        inner = paddle_amp.autocast(dtype, level, white, black)
    state.settings = dtype, level, white, black
    try:
        with inner:
            yield
    finally:
        state.policy, state.settings = before


def once(function: Callable[[], T]) -> T:
    """Call `function`, whose result needs no gradient. Recomputation gets that result again, without a call."""
    return _once.get()(function)  # type: ignore[no-any-return]


def recompute(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` without keeping its activations, and call it again in the backward pass."""
    if not (paddle.in_dynamic_mode() and paddle.is_grad_enabled()):
        return function(*args, **kwargs)
    from paddle.distributed.fleet.recompute import recompute as fleet_recompute

    settings, variables = state.settings, contextvars.copy_context()
    before = [(table, key, _copy(table[key])) for table, key in _running_state(getattr(function, "__self__", function))]
    inputs: list[paddle.Tensor] = []
    arguments = _take_tensors((args, kwargs), inputs)
    results: list[Any] = []
    outer, kept = _once.get(), list[Any]()

    def keep(part: Callable[[], Any]) -> Any:
        kept.append(outer(part))
        return kept[-1]

    def call(positional: Any, named: Any) -> Any:
        again = iter(kept)
        token = _once.set((lambda _: next(again)) if results else keep)
        try:
            return function(*positional, **named)
        finally:
            _once.reset(token)

    def run(_anchor: paddle.Tensor, *tensors: paddle.Tensor) -> tuple[paddle.Tensor, ...]:
        positional, named = _put_tensors(arguments, tensors)
        # Fleet restores the state of `paddle.amp`, which the caller may have changed inside `autocast`.
        precision = autocast(*settings) if settings and device.is_cpu() else paddle_amp.attention_kernels()
        with precision, _standing_in(before if results else []):
            # Other micro-batches may have set the context variables since the first call.
            result = variables.copy().run(call, positional, named) if results else call(positional, named)
        outputs: list[paddle.Tensor] = []
        is_repeat, results[:] = bool(results), [_take_tensors(result, outputs)]
        if is_repeat and all(output.stop_gradient for output in outputs):
            # Its weights and all before it are frozen, which fleet takes for an error.
            outputs = [output.detach() for output in outputs]
            for output in outputs:
                output.stop_gradient = not output.is_floating_point()
        return tuple(outputs)

    # Fleet gives the weights no gradient unless some input needs one.
    anchor = paddle.zeros([1])
    anchor.stop_gradient = False
    outputs = fleet_recompute(run, anchor, *inputs)
    return _put_tensors(results[0], outputs if isinstance(outputs, tuple | list) else [outputs])


def _running_state(layer: Any) -> Iterator[tuple[dict[str, paddle.Tensor], str]]:
    """Where the tensors are that a forward pass may change: buffers that are saved, and norms' running statistics."""
    for part in layer.sublayers(include_self=True) if isinstance(layer, nn.Layer) else ():
        buffers, weights = private.own_buffers.of(part), private.own_parameters.of(part)
        unsaved = private.unsaved_buffer_names.of(part)
        yield from ((buffers, key) for key, buffer in buffers.items() if buffer is not None and key not in unsaved)
        if isinstance(part, private.BatchNorm | nn.BatchNorm):
            yield from ((weights, name.name) for name in (private.running_mean, private.running_variance))
        elif isinstance(part, nn.SpectralNorm):
            yield from ((weights, key) for key in weights)


def _copy(tensor: paddle.Tensor) -> paddle.Tensor:
    return tensor.detach().clone()


@contextlib.contextmanager
def _standing_in(copies: list[tuple[dict[str, paddle.Tensor], str, paddle.Tensor]]) -> Iterator[None]:
    """The second call starts from the state that the first found, and what it changes is dropped."""
    with contextlib.ExitStack() as undo:
        for table, key, copy in copies:
            undo.callback(table.__setitem__, key, table[key])
            table[key] = copy
        yield


class _Slot(int):
    """Where a tensor stood in a nested structure: its index in the flat list."""


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: _map_leaves(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_leaves(function, item) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(_map_leaves(function, item) for item in value))
    return function(value)


def _take_tensors(value: Any, tensors: list[paddle.Tensor]) -> Any:
    def take(leaf: Any) -> Any:
        if not isinstance(leaf, paddle.Tensor):
            return leaf
        tensors.append(leaf)
        return _Slot(len(tensors) - 1)

    return _map_leaves(take, value)


def _put_tensors(value: Any, tensors: Any) -> Any:
    return _map_leaves(lambda leaf: tensors[leaf] if isinstance(leaf, _Slot) else leaf, value)
