"""The devices that a test can take as a parameter.

cpu           The CPU, under the adapter in ppfleetx/distributed/cpu_backend.
standin       The plugin in tests/standin, under unpatched fleet and real `paddle.amp`.
standin-cuda  The same, made to take the branches that only CUDA reaches.
gpu           Real GPUs, under NCCL.
"""

import paddle
import pytest

from tests import standin

NAMES = ("cpu", "standin", "standin-cuda", "gpu")


def paddle_name(device):
    """The value for `Global.device`."""
    return standin.NAME if device.startswith("standin") else device


def environment(device, ranks=1):
    """The variables to add to `os.environ` for a job of so many ranks on the device."""
    assert device in NAMES, f"{device!r} is not one of {NAMES}"
    if device.startswith("standin"):
        # Jobs of up to four ranks get equal variables, and so share a fork server.
        return standin.environment(cuda=device == "standin-cuda", devices=max(ranks, 4))
    if device == "cpu":
        return {}
    # TF32 rounds the factors of a matmul to 10 bits, and atomic sums would differ between two runs.
    return {"NVIDIA_TF32_OVERRIDE": "0", "FLAGS_cudnn_deterministic": "1", "FLAGS_embedding_deterministic": "1"}


def absence(device, ranks=1):
    """Why this machine cannot run so many ranks on the device, or None."""
    if device == "gpu":
        count = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
        return f"needs {ranks} GPU{'s' * (ranks > 1)}, and Paddle finds {count}" if count < ranks else None
    return None if device == "cpu" else standin.unavailable()


def require(device, ranks=1):
    if reason := absence(device, ranks):
        pytest.skip(reason)


def param(device, *values, marks=(), id=None):
    """A pytest param of a device and further values, which skips where the device is absent."""
    marks = [*marks, pytest.mark.gpu] if device == "gpu" else list(marks)
    if reason := absence(device):
        marks.append(pytest.mark.skip(reason=reason))
    return pytest.param(device, *values, marks=marks, id=id)


DEVICES = [param(name) for name in NAMES]
ACCELERATORS = DEVICES[1:]
