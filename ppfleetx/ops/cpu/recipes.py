"""Results that are cheaper to compute again than to keep: those of norms and activations.

Their own backward pass keeps their input. A linear layer that takes such a result keeps that input too, in its place.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import paddle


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
