"""The precision in force, and what else the caller has promised the kernels."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import paddle

from ppfleetx import paddle_private as private

HALF_TYPES = {"bfloat16": paddle.bfloat16, "float16": paddle.float16}

# The names by which `custom_white_list` and `custom_black_list` know each kind of operation: Paddle's own.
KINDS = {
    "product": {"matmul", "matmul_v2", "mul", "linear", "linear_v2", "bmm", "fused_gemm_epilogue"},
    "attention": {"flash_attn", "flashmask_attention", "memory_efficient_attention", "scaled_dot_product_attention"},
    "convolution": {"conv2d"},
}
LISTABLE_ON_CPU = frozenset().union(*KINDS.values())


def with_synonyms(names: frozenset[str]) -> frozenset[str]:
    return names.union(*(kind for kind in KINDS.values() if kind & names))


@dataclass(frozen=True)
class Policy:
    """How operations on CPU round. Under the default, everything is float32."""

    product: paddle.dtype = paddle.float32
    attention: paddle.dtype = paddle.float32
    convolution: paddle.dtype = paddle.float32
    activation: paddle.dtype = paddle.float32
    """How a result is stored on its way to the next of our operations."""

    @classmethod
    def of(cls, dtype: str, level: str, black: frozenset[str]) -> Policy:
        half = HALF_TYPES.get(dtype, paddle.float32)
        kinds = {kind: paddle.float32 if names & black else half for kind, names in KINDS.items()}
        # float16 is only rounded: no processor that we target multiplies it faster than float32.
        stored = level == "O2" and kinds["product"] == paddle.bfloat16
        return cls(**kinds, activation=paddle.bfloat16 if stored else paddle.float32)


Slots = Callable[[paddle.Tensor], tuple[paddle.Tensor, bool] | None]
"""For a weight, a float32 tensor for its gradient, and whether to add to what is there."""


class _State(threading.local):
    policy = Policy()
    settings: tuple[str, str, tuple[str, ...], tuple[str, ...]] | None = None
    """The arguments of the innermost `autocast`."""
    direct_gradients = False
    slot_of: Slots | None = None
    cast_holder: dict[Any, Any] | None = None
    unfused: frozenset[str] = frozenset()


state = _State()
kept_casts: dict[Any, Any] = {}
"""Casts of weights, under keys made of the weight's `id`."""
weights_version = 0
"""Counts the calls of `weights_changed`."""


def weights_changed() -> None:
    """Say that weights were updated or loaded, so that no cast of the old values is used again."""
    global weights_version
    weights_version += 1
    kept_casts.clear()


@contextlib.contextmanager
def holding_casts(holder: dict[Any, Any]) -> Iterator[None]:
    """An accelerator's casts of weights last, and serve only `holder`. Otherwise a backward pass keeps them alive."""
    before, state.cast_holder = state.cast_holder, holder
    try:
        yield
    finally:
        state.cast_holder = before


@contextlib.contextmanager
def direct_gradients() -> Iterator[None]:
    """Let backward passes add straight into a weight's existing gradient. `paddle.grad` would not see that."""
    before, state.direct_gradients = state.direct_gradients, True
    try:
        yield
    finally:
        state.direct_gradients = before


@contextlib.contextmanager
def gradient_slots(slot_of: Slots) -> Iterator[None]:
    """Under `direct_gradients`, our backward passes write there in place of the weight's `grad`."""
    before, state.slot_of = state.slot_of, slot_of
    try:
        yield
    finally:
        state.slot_of = before


def takes_direct_gradient(weight: paddle.Tensor) -> bool:
    return (
        state.direct_gradients and isinstance(weight, private.Parameter) and not hasattr(weight, "_has_gradient_hook")
    )


def gradient_slot(weight: paddle.Tensor) -> tuple[paddle.Tensor, bool] | None:
    """The caller must write the gradient there, and return None for it."""
    return state.slot_of(weight) if state.slot_of is not None and takes_direct_gradient(weight) else None


def is_whole_parameter(weight: paddle.Tensor) -> bool:
    """Stage 3 marks its weights. It is there to save the memory that a kept cast would take."""
    return isinstance(weight, private.Parameter) and not hasattr(weight, "is_transient")


def on_cpu(tensor: paddle.Tensor) -> bool:
    """Whether `tensor` is computed eagerly on CPU, where `Policy` stands in for `paddle.amp`."""
    return paddle.in_dynamic_mode() and tensor.place.is_cpu_place()


def cast(tensor: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
    return tensor if tensor.dtype == dtype else tensor.cast(dtype)


def widened(tensor: paddle.Tensor) -> paddle.Tensor:
    """Half precision as float32; any other tensor as it is."""
    return tensor.cast("float32") if tensor.dtype in (paddle.bfloat16, paddle.float16) else tensor


def rounded(tensor: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
    """The values that `dtype` can hold, as float32. The gradient is rounded too, and overflows likewise."""
    return widened(tensor if dtype == paddle.float32 else cast(tensor, dtype))
