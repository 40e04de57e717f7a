"""Attaching an optimizer, built over the whole model, to the tensors that this rank updates."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import paddle
from paddle import nn
from paddle.optimizer import Optimizer

from ppfleetx import paddle_private as private
from ppfleetx.distributed.parameters import ModelState
from ppfleetx.errors import ModuleError
from ppfleetx.log import notice

_SLICE_CLIPS = (nn.ClipGradByGlobalNorm, nn.ClipGradByValue, type(None))


def unwrap(optimizer: Any) -> Optimizer:
    """The plain optimizer inside any wrapper that a script got from fleet."""
    while private.inner_optimizer.name in getattr(optimizer, "__dict__", {}):
        optimizer = private.inner_optimizer.of(optimizer)
    if not isinstance(optimizer, Optimizer):
        raise ModuleError(f"The optimizer must be a paddle.optimizer.Optimizer, not {type(optimizer).__name__}.")
    return optimizer


def check_optimizer(optimizer: Optimizer) -> None:
    kind = type(optimizer)
    if isinstance(optimizer, paddle.optimizer.LBFGS):
        raise ModuleError("LBFGS needs several passes over a batch for one update. Use another optimizer.")
    if not all(method.__module__.startswith("paddle.optimizer.") for method in (kind.step, kind.state_dict)):
        notice(
            f"Checkpoints hold only the accumulators of {kind.__name__}. If it has other state, "
            "keep that through the module's extra_state, or a resumed run will differ."
        )


def parameters_of(optimizer: Optimizer) -> list[paddle.Tensor]:
    groups = _groups(optimizer)
    return [weight for group in groups for weight in group["params"]] or list(private.parameter_list.of(optimizer))


def lift_clipping(optimizer: Optimizer, weights_are_split: bool) -> float | None:
    """Take clipping by the global norm out of the optimizer, which would see only this rank's gradients."""
    if hasattr(optimizer, "lifted_clip_norm"):  # An earlier engine has used this optimizer.
        return optimizer.lifted_clip_norm
    groups = _groups(optimizer)
    clips = [group.get("grad_clip") for group in groups] or [private.grad_clip.of(optimizer)]
    clips = [private.inner_clip.of(clip, clip) for clip in clips]  # Fleet wraps it.
    if weights_are_split and any(isinstance(clip, nn.ClipGradByNorm) for clip in clips):
        raise ModuleError("ClipGradByNorm cannot clip a weight that this layout splits. Use ClipGradByGlobalNorm.")
    optimizer.clips_each_weight = any(not isinstance(clip, _SLICE_CLIPS) for clip in clips)
    norms = {clip.clip_norm if isinstance(clip, nn.ClipGradByGlobalNorm) else None for clip in clips}
    if len(norms) > 1:
        raise ModuleError("The optimizer's groups clip by different global norms. Give the optimizer one grad_clip.")
    optimizer.lifted_clip_norm = norm = norms.pop()
    if norm is not None:
        private.grad_clip.set(optimizer, None)
        for group in groups:
            group["grad_clip"] = None
    return norm


def rebind(optimizer: Optimizer, state: ModelState, parameters: Iterable[paddle.Tensor]) -> Optimizer:
    """Point the optimizer at those of `parameters` whose weights it was built for."""
    wanted = {state.entry_of(parameter).name for parameter in parameters_of(optimizer)}
    groups = _groups(optimizer)
    private.set_parameters(optimizer, [weight for weight in parameters if state.entry_of(weight).name in wanted])
    if groups:
        _apply_in_groups(optimizer, groups)
    return optimizer


def _groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [group for group in private.param_groups.of(optimizer) if isinstance(group, dict)]


def _apply_in_groups(optimizer: Optimizer, groups: list[dict[str, Any]]) -> None:
    """A rank's parts of the weights come as a flat list, so sort their gradients into groups only then."""
    apply = private.apply_optimize.of(optimizer)
    members = [{parameter.name for parameter in group["params"]} for group in groups]

    def apply_in_groups(loss: Any, startup_program: Any, params_grads: list[Any], param_group_idx: int = 0) -> None:
        for index, (group, names) in enumerate(zip(groups, members, strict=True)):
            if pairs := [pair for pair in params_grads if pair[0].name in names]:
                apply(loss, startup_program, {**group, "params": pairs}, index)

    private.apply_optimize.set(optimizer, apply_in_groups)
