"""Building the optimizer that a config describes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import paddle
from paddle import nn
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler

from ppfleetx import ops
from ppfleetx.config import Config, construct, load_named, resolve
from ppfleetx.config.attrdict import plain
from ppfleetx.config.derived import is_derived
from ppfleetx.config.schema.optimizer import OptimizerKeys
from ppfleetx.errors import ModuleError
from ppfleetx.optims.lr_scheduler import build_lr_scheduler

_NOT_ARGUMENTS = ("name", "lr", "grad_clip")


class AdamW(paddle.optimizer.AdamW):
    """Paddle's AdamW, through one kernel that also scales the gradient where the CPU kernels are built."""

    gradient_scale = 1.0
    """Applied to each gradient, if `scales_gradients`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        entries = self._parameter_list
        self._is_plain = not any(isinstance(entry, dict) or getattr(entry, "regularizer", None) for entry in entries)

    @property
    def scales_gradients(self) -> bool:
        """Not if a gradient is first clipped or regularised, or goes to Paddle's kernel as a group's does."""
        return self._is_fused and self._is_plain and self._grad_clip is None

    @property
    def _is_fused(self) -> bool:
        return self._dtype == paddle.float32 and not self._amsgrad and ops.has_fused_adamw()

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> None:
        if isinstance(param_and_grad, dict) or not self._is_fused:
            super()._append_optimize_op(block, param_and_grad)
            return
        parameter, gradient = param_and_grad
        moment1, moment2, beta1_pow, beta2_pow = (
            self._get_accumulator_master(slot, parameter)
            for slot in (self._moment1_acc_str, self._moment2_acc_str, self._beta1_pow_acc_str, self._beta2_pow_acc_str)
        )
        decays = self._apply_decay_param_fun is None or self._apply_decay_param_fun(parameter.name)
        ops.adamw_(
            parameter,
            gradient,
            moment1,
            moment2,
            lr=self._create_param_lr(param_and_grad).item(),
            beta1=self._beta1,
            beta2=self._beta2,
            epsilon=self._epsilon,
            decay=self._weight_decay if decays else 0.0,
            beta1_pow=beta1_pow.item(),
            beta2_pow=beta2_pow.item(),
            gradient_scale=self.gradient_scale,
        )
        beta1_pow.scale_(self._beta1)
        beta2_pow.scale_(self._beta2)


_OPTIMIZERS = {
    "AdamW": AdamW,
    "FusedAdamW": AdamW,
    "Adam": paddle.optimizer.Adam,
    "Momentum": paddle.optimizer.Momentum,
    "SGD": paddle.optimizer.SGD,
}


def build_optimizer(
    config: Mapping[str, Any] | None, model: nn.Layer, lr_scheduler: LRScheduler | float | None = None
) -> Optimizer:
    """The optimizer of a config's `Optimizer` section, over the trainable parameters of `model`."""
    settings = resolve({"Optimizer": plain(config or {})}, world_size=1)["Optimizer"]
    return create_optimizer(settings, model, lr_scheduler)


def optimizer_settings(config: Config) -> OptimizerKeys:
    """A copy of the `Optimizer` section, or without one the defaults, for a run that will give its own length."""
    config = resolve(config) if config.Optimizer else resolve({"Optimizer": {}}, world_size=1)
    if is_derived(config, "Optimizer.lr.decay_steps"):  # A limit on the epochs may end the run before `max_steps`.
        del config["Optimizer"].lr.decay_steps
    return config["Optimizer"]


def create_optimizer(settings: OptimizerKeys, model: nn.Layer, lr_scheduler: LRScheduler | float | None) -> Optimizer:
    parameters = [parameter for parameter in model.parameters() if parameter.trainable]
    if not parameters:
        raise ModuleError(f"{type(model).__name__} has no trainable parameters. Keep its layers as attributes.")
    rate = build_lr_scheduler(settings.lr) if lr_scheduler is None else lr_scheduler
    arguments = {key: value for key, value in dict(settings).items() if key not in _NOT_ARGUMENTS}
    arguments.update(parameters=parameters, learning_rate=rate if isinstance(rate, LRScheduler) else float(rate))
    if settings.grad_clip:
        arguments["grad_clip"] = nn.ClipGradByGlobalNorm(settings.grad_clip.clip_norm)
    if settings.name == "FusedAdamW":
        exempt = {parameter.name for parameter in parameters if len(parameter.shape) < 2}
        exempt |= {
            parameter.name for parameter in parameters if hasattr(parameter, "holds_vectors")
        }  # Experts' biases.
        arguments["apply_decay_param_fun"] = lambda name: name not in exempt
    elif settings.name in ("Adam", "Momentum", "SGD") and not arguments["weight_decay"]:
        arguments["weight_decay"] = None  # Paddle would add a term of zeros to each gradient.
    optimizer = construct(load_named(settings.name, _OPTIMIZERS, "Optimizer.name"), arguments, "Optimizer")
    optimizer.built_from_config = True
    return optimizer
