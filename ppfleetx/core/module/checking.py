"""Refusing a module that the engine could not run."""

from __future__ import annotations

from typing import Any

from ppfleetx.core.module.basic_module import BasicModule
from ppfleetx.errors import ModuleError


def check_module(module: Any) -> BasicModule:
    if not isinstance(module, BasicModule):
        found = f"the class {module.__name__}" if isinstance(module, type) else f"a {type(module).__name__}"
        raise ModuleError(f"The module must be an instance of a class derived from BasicModule, not {found}.")
    name = type(module).__name__
    if "_parameters" not in vars(module):
        raise ModuleError(f"{name}.__init__ must call super().__init__(configs).")
    model = getattr(module, "model", None)
    has_own_steps = type(module).forward is not BasicModule.forward or (
        type(module).training_step is not BasicModule.training_step
    )
    if isinstance(model, type) or not (callable(model) or (model is None and has_own_steps and module.parameters())):
        raise ModuleError(f"{name}.model is {model!r}. Have get_model return an nn.Layer or another callable.")
    if getattr(module, "loss_fn", None) is None and (loss_fn := module.get_loss_fn()) is not None:
        module.loss_fn = loss_fn
    loss_fn = getattr(module, "loss_fn", None)
    if loss_fn is not None and (isinstance(loss_fn, type) or not callable(loss_fn)):
        raise ModuleError(f"{name}.loss_fn is {loss_fn!r}. It must be a function or an instance of an nn.Layer.")
    return module
