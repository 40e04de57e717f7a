"""How fast a device multiplies matrices, in floating-point operations a second."""

from __future__ import annotations

import functools
import re
import time

import paddle

from ppfleetx import device
from ppfleetx.ops import reference
from ppfleetx.ops.cpu import linear
from ppfleetx.ops.cpu.memory import takes
from ppfleetx.ops.precision import widened

# NVIDIA's figures for dense half-precision products, in TFLOP/s. The first pattern that matches a name counts.
_GPU_PEAKS = {
    r"\bB200\b": 2250,
    r"\bH100\b.*NVL|\bH200\b.*NVL": 835,
    r"\bH[18]00\b.*PCIe": 756,
    r"\bH[128]00\b": 989,
    r"\bL40S\b": 362,
    r"\bA[18]00\b": 312,
    r"\bV100\b.*PCIE": 112,
    r"\bV100\b|\bA10\b": 125,
    r"\bL4\b": 121,
    r"\bT4\b": 65,
}


def gpu_peak(name: str, dtype: str) -> float | None:
    """None for an unknown GPU, and in float32, whose peak depends on whether products may round to TF32."""
    if dtype == "float32":
        return None
    return next((peak * 1e12 for pattern, peak in _GPU_PEAKS.items() if re.search(pattern, name, re.IGNORECASE)), None)


def peak_rate(dtype: str) -> float | None:
    """Of this rank's device: measured on a CPU, and the maker's figure on a known GPU."""
    if device.is_cpu():
        return matrix_rate(dtype)
    is_gpu = paddle.get_device().startswith("gpu")
    return gpu_peak(paddle.device.cuda.get_device_name(), dtype) if is_gpu else None


@functools.cache
def matrix_rate(dtype: str) -> float:
    """The best of a few large products on this process's threads."""
    side = 1024 if device.is_cpu() else 8192
    # Operands that need no cast leave only the product to be timed.
    x = paddle.ones([side, side]).cast(dtype if dtype == "bfloat16" or not device.is_cpu() else "float32")
    if takes(x):
        product = functools.partial(linear.forward, x, x, None, linear.Form(None, False, x.dtype, paddle.float32))
    else:
        x = widened(x) if device.is_cpu() else x
        product = functools.partial(reference.matmul, x, x)
    times = []
    for _ in range(5):
        started = time.perf_counter()
        product()
        device.synchronize()
        times.append(time.perf_counter() - started)
    return 2 * side**3 / min(times)
