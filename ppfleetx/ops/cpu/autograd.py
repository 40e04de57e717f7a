"""What the kernels' backward passes share: saved tensors, gradients, and results that are computed again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import paddle

from ppfleetx import paddle_private as private
from ppfleetx.ops.cpu.memory import FLOAT32, empty
from ppfleetx.ops.precision import gradient_slot, takes_direct_gradient


def _register_hook(self: Any, hook: Any) -> Any:
    self._has_gradient_hook = True
    return paddle.Tensor.register_hook(self, hook)


# Paddle cannot be asked whether a weight has hooks, and adding straight to its gradient would pass them by.
private.Parameter.register_hook = _register_hook  # type: ignore[method-assign]


def needs_gradient(*tensors: paddle.Tensor | None) -> bool:
    return paddle.is_grad_enabled() and any(tensor is not None and not tensor.stop_gradient for tensor in tensors)


def _versions(tensors: Any) -> list[int]:
    return [t.inplace_version for t in tensors if t is not None and not isinstance(t, private.Parameter)]


def save(ctx: Any, *tensors: paddle.Tensor | None) -> None:
    """Keep tensors for the backward pass.

    A weight is kept as itself, because stage 3 frees and refills it in between. Anything else is kept as an alias,
    because a pipeline empties the tensors it has sent, and an output that its own context held would never be freed.
    """
    kept = [t if t is None or isinstance(t, private.Parameter) else t.detach() for t in tensors]
    ctx.versions = _versions(kept)
    ctx.save_for_backward(*kept)


def require_first_order() -> None:
    if paddle.is_grad_enabled():
        raise RuntimeError("ppfleetx's CPU kernels have no second derivative. PPFLEETX_KERNELS=off runs without them.")


def saved(ctx: Any, *, first_order_only: bool = True) -> Any:
    if first_order_only:
        require_first_order()
    tensors = ctx.saved_tensor()
    if _versions(tensors) != ctx.versions:
        raise RuntimeError("a tensor that the backward pass needs was changed in place after the forward pass")
    return tensors


class Sink:
    """Where a kernel writes a weight's gradient: its slot or `.grad` under `direct_gradients`, else a new tensor."""

    def __init__(self, weight: paddle.Tensor | None, wanted: bool = True, fresh: paddle.Tensor | None = None) -> None:
        self.tensor: paddle.Tensor | None = None
        self.accumulate = self.direct = self.in_slot = False
        self._weight = weight
        if weight is None or not wanted:
            return
        if (slot := gradient_slot(weight)) is not None:
            (self.tensor, self.accumulate), self.in_slot = slot, True
            return
        self.direct = takes_direct_gradient(weight) and weight.dtype == FLOAT32
        existing = private.grad(weight) if self.direct else None
        if existing is not None and private.has_memory(existing):
            usable = existing.is_dense() and existing.dtype == FLOAT32 and existing.is_contiguous()
            self.accumulate = self.direct = usable and existing.shape == weight.shape
        self.tensor = existing if self.accumulate else empty(weight.shape) if fresh is None else fresh

    def result(self) -> paddle.Tensor | None:
        """What `backward` returns for the weight, once the kernel has run."""
        if self.in_slot:
            return None
        if self._weight is None or not self.direct:
            return self.tensor
        if not self.accumulate:
            private.copy_gradient_from(self._weight, self.tensor)
        # After `clear_grad`, Paddle would replace the gradient with the next one that it gets, not add to it.
        private.unset_fake_empty(self._weight)
        return None


# Results that are cheaper to compute again than to keep: those of norms and activations.
#
# Their own backward pass keeps their input. A linear layer that takes such a result keeps that input too, in its place.


class Recipe(NamedTuple):
    make: Callable[[paddle.Tensor], paddle.Tensor]
    source: paddle.Tensor
    versions: tuple[int, int]
    """Of the result and the source. Once either is changed in place, the recipe no longer holds."""


def attach(result: Any, make: Callable[[paddle.Tensor], paddle.Tensor], source: paddle.Tensor) -> paddle.Tensor:
    result._recipe = Recipe(make, source.detach(), (result.inplace_version, source.inplace_version))
    return result


def recipe_of(x: paddle.Tensor) -> Recipe | None:
    recipe = getattr(x, "_recipe", None)
    return recipe if recipe and recipe.versions == (x.inplace_version, recipe.source.inplace_version) else None
