"""The fused operations of an accelerator, by the names that switch them off."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator

from ppfleetx import device, log
from ppfleetx.errors import ConfigError, suggestion
from ppfleetx.ops.precision import state

VARIABLE = "PPFLEETX_DISABLE_FUSED"
CUDA_ONLY = ("rms_norm", "rotary", "swiglu", "flashmask", "sdpa")
NAMES = ("linear", "layer_norm", "cross_entropy", *CUDA_ONLY)


def disabled() -> frozenset[str]:
    """Those that the user has switched off."""
    text = os.environ.get(VARIABLE)
    return _parse(text) if text else frozenset()


@functools.cache
def _parse(text: str) -> frozenset[str]:
    names = text.replace(",", " ").split()
    for name in names:
        if name not in (*NAMES, "all"):
            raise ConfigError(f"{VARIABLE} names {name!r}, which is no fused operation. {suggestion(name, NAMES)}")
    if device.is_cpu():
        log.notice(f"{VARIABLE} has no effect on CPU. PPFLEETX_KERNELS=off switches its kernels off.")
    else:
        log.notice(f"{VARIABLE} switches off: {', '.join(names)}. Their plain forms take more time and memory.")
    return frozenset(NAMES if "all" in names else names)


def is_on(name: str) -> bool:
    return name not in state.unfused and name not in disabled()


@contextlib.contextmanager
def only(*names: str) -> Iterator[None]:
    """Run every other operation in its plain form."""
    before, state.unfused = state.unfused, frozenset(NAMES).difference(names)
    try:
        yield
    finally:
        state.unfused = before
