"""The AdamW that configs build."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import paddle

from ppfleetx import ops


class AdamW(paddle.optimizer.AdamW):
    """Paddle's AdamW, through one kernel that also scales the gradient where the CPU kernels are built."""

    gradient_scale = 1.0
    """Applied to each gradient, if `scales_gradients`."""

    own_decays: Mapping[str, float] = {}
    """By a weight's `name`, what takes the place of `weight_decay`."""

    _weight_decay: float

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

    def decay_of(self, weight: paddle.Tensor) -> float:
        decays = self._apply_decay_param_fun is None or self._apply_decay_param_fun(weight.name)
        return self.own_decays.get(weight.name, self._weight_decay) if decays else 0.0

    def _append_optimize_op(self, block: Any, param_and_grad: Any) -> None:
        if isinstance(param_and_grad, dict):
            super()._append_optimize_op(block, param_and_grad)
            return
        parameter, gradient = param_and_grad
        if not self._is_fused:
            usual, self._weight_decay = self._weight_decay, self.decay_of(parameter)
            super()._append_optimize_op(block, param_and_grad)
            self._weight_decay = usual
            return
        moment1, moment2, beta1_pow, beta2_pow = (
            self._get_accumulator_master(slot, parameter)
            for slot in (self._moment1_acc_str, self._moment2_acc_str, self._beta1_pow_acc_str, self._beta2_pow_acc_str)
        )
        ops.adamw_(
            parameter,
            gradient,
            moment1,
            moment2,
            lr=self._create_param_lr(param_and_grad).item(),
            beta1=self._beta1,
            beta2=self._beta2,
            epsilon=self._epsilon,
            decay=self.decay_of(parameter),
            beta1_pow=beta1_pow.item(),
            beta2_pow=beta2_pow.item(),
            gradient_scale=self.gradient_scale,
        )
        beta1_pow.scale_(self._beta1)
        beta2_pow.scale_(self._beta2)
