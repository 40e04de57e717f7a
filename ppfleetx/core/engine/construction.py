"""Choosing an engine's optimizer and callbacks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler

from ppfleetx.config import Config, construct, load_named
from ppfleetx.core.callbacks import Callback
from ppfleetx.core.hooks import ModuleHooks, needs_optimizer_name
from ppfleetx.errors import ModuleError
from ppfleetx.log import notice
from ppfleetx.optims.binding import unwrap
from ppfleetx.optims.lr_scheduler import use_rate
from ppfleetx.optims.optimizer import create_optimizer, optimizer_settings


def choose_optimizer(
    module: ModuleHooks, config: Config, optimizer: Any, lr: LRScheduler | float | None
) -> tuple[Optimizer | dict[str, Optimizer], Mapping[str, Any] | None]:
    """The one passed, else the configured one, else the module's. With it, the schedule that is still to be built."""
    if optimizer is None and config.Optimizer is None:
        optimizer, own_lr = _with_schedule(module.configure_optimizers())
        lr = own_lr if lr is None else lr
    elif optimizer is None and type(module).configure_optimizers is not ModuleHooks.configure_optimizers:
        notice(f"{type(module).__name__}.configure_optimizers is not called, as the config has an Optimizer section.")
    if not isinstance(lr, LRScheduler | int | float | None):
        raise ModuleError(f"lr must be a number or a paddle.optimizer.lr.LRScheduler, not {type(lr).__name__}.")

    if optimizer is None:
        if needs_optimizer_name(module):
            raise ModuleError(
                f"{type(module).__name__}.training_step takes an optimizer's name. Return a dictionary of optimizers "
                "from configure_optimizers, and remove the config's Optimizer section."
            )
        settings = optimizer_settings(config)
        if config.Optimizer is None and lr is None:
            notice(f"No optimizer is given, so AdamW is used at a rate of {settings.lr.learning_rate:g}.")
        return create_optimizer(settings, module, 0.0 if lr is None else lr), settings.lr if lr is None else None
    if isinstance(optimizer, Mapping):
        return _several(config, optimizer, lr), None
    optimizer = unwrap(optimizer)
    if config.Optimizer is not None and not getattr(optimizer, "built_from_config", False):
        notice("The config's Optimizer section, with its grad_clip, is not used, as an optimizer was passed.")
    if lr is not None:
        use_rate(optimizer, lr)
    return optimizer, None


def users_callbacks(config: Config, passed: Iterable[Any] | None) -> list[Callback]:
    callbacks = []
    for index, entry in enumerate(config["Engine"]["callbacks"]):
        key = f"Engine.callbacks.{index}"
        arguments = {name: value for name, value in entry.items() if name != "name"}
        callbacks.append(construct(load_named(entry["name"], {}, f"{key}.name"), arguments, key))
    callbacks.extend(passed or ())
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise ModuleError(f"{callback!r} is not an instance of a class derived from ppfleetx.core.Callback.")
    return callbacks


def _several(config: Config, given: Mapping[Any, Any], lr: Any) -> dict[str, Optimizer]:
    if lr is not None or not given or not all(isinstance(name, str) and name for name in given):
        raise ModuleError("Give several optimizers as a dictionary by name, each alone or with its own schedule.")
    if config.Optimizer is not None:
        notice("The config's Optimizer section, with its grad_clip, is not used, as optimizers were passed.")
    optimizers = {}
    for name, (optimizer, rate) in zip(given, map(_with_schedule, given.values()), strict=True):
        optimizers[name] = unwrap(optimizer)
        if rate is not None:
            use_rate(optimizers[name], rate)
    return optimizers


def _with_schedule(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, list | tuple):
        return result, None
    if len(result) not in (1, 2) or (len(result) == 2 and isinstance(result[1], Optimizer)):
        raise ModuleError(
            "configure_optimizers must return an optimizer, or an optimizer and its schedule. "
            "Return several as a dictionary by name."
        )
    return result[0], result[1] if len(result) == 2 else None
