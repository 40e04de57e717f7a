"""A stand-in accelerator: a Paddle device whose memory is the host's. docs/accelerators.md describes it.

Importing this package does not import Paddle, which reads the plugin's variables only when it is imported.
"""

import ctypes
import os
from collections import defaultdict
from typing import NamedTuple

from tests.standin.build import LIBRARY, SOURCES, build, unavailable

__all__ = ["NAME", "Count", "counts", "environment", "unavailable"]

# `paddle.amp` allows bfloat16 only on devices that it knows by name. This one has the fewest other special cases.
NAME = "intel_hpu"


class Count(NamedTuple):
    calls: int = 0
    bytes: int = 0


def environment(*, name=NAME, cuda=False, devices=4, memory_mb=4096, timeout=90, delay_us=0, kernels=False):
    """The variables with which a new process finds the stand-in. It is built first if need be."""
    variables = {
        "CUSTOM_DEVICE_ROOT": build(),
        "FLAGS_enable_api_kernel_fallback": 0,  # A kernel that the device lacks would otherwise run on the CPU.
        "STANDIN_NAME": name,
        "STANDIN_DEVICES": devices,
        "STANDIN_MEMORY_MB": memory_mb,
        "STANDIN_TIMEOUT": timeout,
        "STANDIN_DELAY_US": delay_us,
    }
    if kernels:
        variables["STANDIN_KERNELS"] = 1
    if cuda:
        variables["STANDIN_CUDA"] = 1
        paths = [str(SOURCES / "site"), str(SOURCES.parents[1]), os.environ.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return {key: str(value) for key, value in variables.items()}


def counts():
    """What this process has asked of the device so far, by kind: `d2h`, `h2d`, `kernel`, and each collective."""
    read = ctypes.CDLL(os.path.join(os.environ["CUSTOM_DEVICE_ROOT"], LIBRARY)).standin_counts
    read.restype = ctypes.c_char_p
    rows = [line.split() for line in read().decode().splitlines()]
    return defaultdict(Count, {kind: Count(int(calls), int(size)) for kind, calls, size in rows})
