"""Small functions and classes that PaddleFleetX's scripts import. `_fleetx_paths` says under which paths."""

from __future__ import annotations

import datetime
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ppfleetx import __version__, device, log
from ppfleetx.errors import DataError
from ppfleetx.optims.lr_scheduler import build_lr_scheduler
from ppfleetx.optims.optimizer import AdamW


def advertise() -> None:
    log.logger.info("ppfleetx %s", __version__)


def get_timestamp() -> float:
    """The time, once the device has finished its work."""
    device.synchronize()
    return time.time()


def convert_timestamp_to_data(seconds: float) -> str:
    return str(datetime.timedelta(seconds=int(seconds)))


class Stack:
    """A collator for one field of the samples."""

    def __init__(self, axis: int = 0, dtype: Any = None) -> None:
        self._axis, self._dtype = axis, dtype

    def __call__(self, values: Sequence[Any]) -> np.ndarray:
        return np.asarray(np.stack(values, self._axis), self._dtype)


class Tuple:
    """A collator made of one for each field."""

    def __init__(self, *collators: Any) -> None:
        self._collators = collators[0] if isinstance(collators[0], list | tuple) else collators

    def __call__(self, samples: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
        if len(samples[0]) != len(self._collators):
            raise DataError(f"A sample has {len(samples[0])} fields, but Tuple has {len(self._collators)} collators.")
        return tuple(collate([sample[at] for sample in samples]) for at, collate in enumerate(self._collators))


def FusedAdamW(learning_rate: Any, parameters: Sequence[Any], grad_clip: Any = None, **options: Any) -> AdamW:
    """AdamW without decay on biases and norms."""
    options.pop("tensor_fusion", None)  # Gradients are always fused.
    decayed = {parameter.name for parameter in parameters if len(parameter.shape) > 1}
    options = {"apply_decay_param_fun": decayed.__contains__, "grad_clip": grad_clip} | options
    return AdamW(learning_rate=learning_rate, parameters=parameters, **options)


def _schedule(name: str, *order: str) -> Callable[..., Any]:
    def build(*values: Any, **keys: Any) -> Any:
        return build_lr_scheduler({"name": name, **dict(zip(order[: len(values)], values, strict=True)), **keys})

    return build


_RUN = ("learning_rate", "step_each_epoch", "epochs")
CosineAnnealingWithWarmupDecay = _schedule(
    "CosineAnnealingWithWarmupDecay", "max_lr", "min_lr", "warmup_rate", "decay_steps"
)
LinearDecayWithWarmup = _schedule("LinearDecayWithWarmup", *_RUN, "warmup")
ViTLRScheduler = _schedule("ViTLRScheduler", *_RUN, "decay_type", "linear_end", "warmup_steps")
MultiStepDecay = _schedule("MultiStepDecay", *_RUN, "milestones", "gamma")
CosineDecay = _schedule("CosineDecay", *_RUN, "update_unit", "warmups")
