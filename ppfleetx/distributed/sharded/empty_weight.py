"""A stage-3 weight while it has no memory. Paddle would read such a tensor as an empty one, and say nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import paddle

from ppfleetx import paddle_private as private
from ppfleetx.errors import ModuleError

_METHODS = "numpy detach clone cpu cuda to astype item tolist set_value copy_".split()  # noqa: SIM905
_SPECIAL = [f"__{name}__" for name in ("array", "deepcopy", "getitem", "setitem", "neg")]
_OPERATORS = [f"__{side}{name}__" for name in ("add", "sub", "mul", "truediv", "matmul", "pow") for side in ("", "r")]
_WITHOUT_VALUES = ("is_", "numel", "rank", "shape")


def _require_values(tensor: Any) -> None:
    if hasattr(tensor, "structural_name") and not private.has_memory(tensor):
        raise ModuleError(
            f"{tensor.structural_name} has no values here, as sharding stage 3 leaves each rank a slice. "
            "Read or change it within `with engine.learner.unsharded():`, on every rank."
        )


def _checking(method: Callable[..., Any], position: int = 0) -> Callable[..., Any]:
    def checked(*args: Any, **kwargs: Any) -> Any:
        _require_values(args[position])
        return method(*args, **kwargs)

    return checked


@functools.cache
def guarded_class() -> type:
    """Paddle's functions refuse such a tensor by themselves, but for `copy_`, which would copy nothing from it."""
    paddle.Tensor.copy_ = _checking(paddle.Tensor.copy_, position=1)
    names = [*_METHODS, *_SPECIAL, *_OPERATORS, *paddle.tensor.tensor_method_func]
    methods = {name: getattr(private.Parameter, name, None) for name in names if not name.startswith(_WITHOUT_VALUES)}
    members = {name: _checking(method) for name, method in methods.items() if callable(method)}
    data = property(_checking(private.Parameter.data.__get__), _checking(private.Parameter.data.__set__))
    return type("ShardedWeight", (private.Parameter,), {**members, "data": data})
