"""A stand-in accelerator: a Paddle device whose memory is the host's. docs/accelerators.md describes it.

Importing this package does not import Paddle, which looks for plugins only when it is imported.
"""

import os

from tests.standin.build import ROOT, build, unavailable
from tests.standin.inside import Count, allow_tf32, counts, link, observing

__all__ = ["NAME", "Count", "allow_tf32", "counts", "environment", "link", "observing", "unavailable"]

# `paddle.amp` allows bfloat16 only on devices that it knows by name. This one has the fewest other special cases.
NAME = "intel_hpu"


def environment(
    *,
    name=NAME,
    cuda=False,
    replaces_gpu=False,
    devices=4,
    memory_mb=4096,
    latency_us=0,
    bandwidth_gb_s=0,
    delay_us=0,
    timeout=90,
    hang=False,
    kernels=False,
):
    """The variables with which a new process finds the stand-in. It is built first if need be."""
    variables = {
        "CUSTOM_DEVICE_ROOT": build(),
        "FLAGS_enable_api_kernel_fallback": 0,  # A kernel that the device lacks would otherwise run on the CPU.
        "STANDIN_NAME": name,
        "STANDIN_DEVICES": devices,
        "STANDIN_MEMORY_MB": memory_mb,
        "STANDIN_LATENCY_US": latency_us,
        "STANDIN_BANDWIDTH_GB_S": bandwidth_gb_s,
        "STANDIN_DELAY_US": delay_us,
        "STANDIN_TIMEOUT": timeout,
        "STANDIN_HANG": int(hang),
        "STANDIN_KERNELS": int(kernels),
        "STANDIN_CUDA": int(cuda),
        "STANDIN_REPLACES_GPU": int(replaces_gpu),
    }
    if cuda or replaces_gpu:
        paths = [ROOT / "tests" / "standin" / "site", ROOT, os.environ.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    return {key: str(value) for key, value in variables.items()}
