"""One saved program, loaded in Paddle Inference."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import paddle
from paddle import inference

from ppfleetx import device
from ppfleetx.errors import CheckpointError


class Predictor:
    """Runs on Paddle's current device."""

    def __init__(self, program: Path, weights: Path) -> None:
        device.prepare_process()
        try:
            config = inference.Config(str(program), str(weights))
            config.disable_glog_info()
            _place(config)
            self._predictor = inference.create_predictor(config)
        except (RuntimeError, ValueError, OSError) as error:
            raise CheckpointError(
                f"Paddle {paddle.__version__} cannot load {program}: {summary(error)} "
                "If another version wrote it, export again."
            ) from error

    def run(self, inputs: Sequence[paddle.Tensor]) -> list[paddle.Tensor]:
        """The outputs are the predictor's own memory, which its next run overwrites."""
        try:
            return self._predictor.run([tensor.contiguous() for tensor in inputs])
        finally:
            device.prepare_process()  # A predictor leaves the whole process with one thread.


def _place(config: inference.Config) -> None:
    kind, _, index = paddle.get_device().partition(":")
    if kind == "cpu":
        config.disable_gpu()
        config.disable_onednn()
        config.set_cpu_math_library_num_threads(device.threads())
    elif kind == "gpu":
        config.enable_use_gpu(256, int(index))  # The first number is the starting pool in MB; it grows.
    elif kind == "xpu":
        config.enable_xpu()
        config.set_xpu_device_id(int(index))
    else:
        config.enable_custom_device(kind, int(index))


def summary(error: BaseException) -> str:
    """The sentence that says what went wrong, out of Paddle's many lines."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    cause = next((line for line in reversed(lines) if "Error:" in line or line.startswith("(")), lines[0])
    return cause.rstrip(".") + "."
