"""Mixed precision on an accelerator. Its state is Paddle's, which a user's own `paddle.amp.auto_cast` changes too."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import paddle

from ppfleetx import device
from ppfleetx import paddle_private as private
from ppfleetx.errors import ConfigError
from ppfleetx.ops.precision import HALF_TYPES, KINDS, on_cpu, state, with_synonyms

# Losses and reductions that Paddle's own list for O1 lacks. `sum` is its name for `add_n`.
_ALSO_FLOAT32 = {
    *("bce_loss", "kldiv_loss", "logsigmoid", "log1p", "logsumexp", "logcumsumexp", "elementwise_pow"),
    *("p_norm", "l1_norm", "squared_l2_norm", "dot", "trace", "sum"),
}
_NORMS = {"layer_norm", "group_norm"}


def _is_on() -> bool:
    return private.amp_level.of(private.amp_attributes()) != private.core.AmpLevel.O0


def _is_listed(kind: str) -> bool:
    return not KINDS[kind].isdisjoint(private.amp_lists()[1])


def dtype_of(kind: str) -> paddle.dtype:
    """The type in which a "product" or "attention" computes here and now."""
    return (
        HALF_TYPES[private.amp_dtype.of(private.amp_attributes())]
        if _is_on() and not _is_listed(kind)
        else paddle.float32
    )


def matmul_dtype(x: paddle.Tensor) -> paddle.dtype:
    """The type to which a matmul would round `x` here and now, on any device."""
    if x.dtype == paddle.float64:
        return x.dtype
    return state.policy.product if on_cpu(x) else dtype_of("product")


def unrounded() -> contextlib.AbstractContextManager[Any]:
    """Paddle's operations keep their inputs' types. This costs next to nothing where they do so anyway."""
    return paddle.amp.auto_cast(enable=False) if paddle.in_dynamic_mode() and _is_on() else contextlib.nullcontext()


def supports(dtype: str) -> bool:
    """Only trying tells: `paddle.amp.is_bfloat16_supported` asks the kernels, and `auto_cast` has its own rules."""
    if dtype == "float32" or device.is_cpu():
        return True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with paddle.amp.auto_cast(dtype=dtype):
            return _is_on()


def refusal(dtype: str) -> ConfigError:
    other = next((name for name in HALF_TYPES if name != dtype and supports(name)), None)
    fix = f"Set Engine.mix_precision.dtype (or --dtype) to {other}, or compute" if other else "Compute"
    return ConfigError(
        f"Paddle cannot compute in {dtype} on {device.describe()}. "
        f"{fix} in float32 with Engine.mix_precision.enable: false (or --dtype float32)."
    )


@contextlib.contextmanager
def autocast(dtype: str, level: str, white: tuple[str, ...], black: tuple[str, ...]) -> Iterator[None]:
    if dtype == "float32":
        with paddle.amp.auto_cast(enable=False):
            yield
        return
    # At O2 Paddle would keep no loss in float32, and a float16 sum ends at 65,504 whatever the loss scale.
    unsafe = (paddle.amp.black_list()[dtype]["O1"] | _ALSO_FLOAT32) - (_NORMS if level == "O2" else set())
    # Recipes name `matmul_v2`, and Paddle now runs a linear layer under another name.
    kept = with_synonyms(frozenset(black)) | unsafe.difference(white)
    with paddle.amp.auto_cast(True, list(set(white) - kept), list(kept), level=level, dtype=dtype):
        if not _is_on():
            raise refusal(dtype)
        with attention_kernels():
            yield


def attention_kernels() -> contextlib.AbstractContextManager[Any]:
    """Paddle's SDPA picks the half-only flash kernel before a black list widens its inputs. This rules it out."""
    if not (_is_on() and _is_listed("attention") and hasattr(paddle.nn, "attention")):
        return contextlib.nullcontext()
    backends = paddle.nn.attention.SDPBackend
    return paddle.nn.attention.sdpa_kernel([backends.EFFICIENT_ATTENTION, backends.MATH])
