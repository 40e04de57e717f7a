"""Building the optimizer that a config describes."""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import paddle
from paddle import nn
from paddle.optimizer import Optimizer
from paddle.optimizer.lr import LRScheduler

from ppfleetx import _fleetx_paths
from ppfleetx.config import Config, construct, load_named, resolve
from ppfleetx.config.attrdict import plain
from ppfleetx.config.derived import is_derived
from ppfleetx.config.schema.optimizer import OptimizerKeys
from ppfleetx.errors import ConfigError, ModuleError
from ppfleetx.log import notice
from ppfleetx.optims.adamw import AdamW
from ppfleetx.optims.lr_scheduler import build_lr_scheduler
from ppfleetx.optims.muon import Muon, hidden_matrices

_NOT_ARGUMENTS = ("name", "lr", "grad_clip", "groups")


_OPTIMIZERS = {
    "AdamW": AdamW,
    "FusedAdamW": AdamW,
    "Muon": Muon,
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
    inner = getattr(model, "model", None) if hasattr(model, "parallel_plan") else None
    root = inner if isinstance(inner, nn.Layer) else model
    decays = _apply_groups(dict(settings).get("groups") or [], _trained_weights(model, root))
    if settings.name == "Muon":
        arguments["matrices"] = hidden_matrices(root, getattr(model, "parallel_plan", lambda: None)())
        if not any(parameter.name in arguments["matrices"] for parameter in parameters):
            notice("Muon finds no hidden linear layer to train, so every weight takes AdamW's update.")
    if settings.name in ("FusedAdamW", "Muon"):
        vectors = (one for one in parameters if len(one.shape) < 2 or hasattr(one, "holds_vectors"))
        exempt = {parameter.name for parameter in vectors} - decays.keys()
        arguments["apply_decay_param_fun"] = lambda name: name not in exempt
    elif settings.name in ("Adam", "Momentum", "SGD") and not arguments["weight_decay"]:
        arguments["weight_decay"] = None  # Paddle would add a term of zeros to each gradient.
    optimizer = construct(load_named(settings.name, _OPTIMIZERS, "Optimizer.name"), arguments, "Optimizer")
    if isinstance(optimizer, AdamW):
        optimizer.own_decays = decays
    elif decays and settings.name not in _OPTIMIZERS:
        raise ConfigError("Optimizer.groups can set weight_decay only for a built-in optimizer. Remove it there.")
    else:
        for parameter in (parameter for parameter in parameters if parameter.name in decays):
            parameter.regularizer = paddle.regularizer.L2Decay(float(decays[parameter.name]))
    optimizer.built_from_config = True
    return optimizer


def _trained_weights(module: nn.Layer, model: nn.Layer) -> dict[str, paddle.Tensor]:
    """By the names that checkpoints use."""
    weights, within = dict(model.named_parameters()), set(map(id, model.parameters()))
    weights |= {f"module:{name}": weight for name, weight in module.named_parameters() if id(weight) not in within}
    return {name: weight for name, weight in weights.items() if weight.trainable}


def _apply_groups(groups: list[Mapping[str, Any]], weights: Mapping[str, paddle.Tensor]) -> dict[str, float]:
    """Scale the rates, and return the decays by each weight's `name`. Of several groups, the last sets each."""
    decays: dict[str, float] = {}
    for index, group in enumerate(groups):
        for pattern in [group["match"]] if isinstance(group["match"], str) else group["match"]:
            if not (matched := [weight for name, weight in weights.items() if fnmatchcase(name, pattern)]):
                notice(
                    f"Optimizer.groups.{index}: {pattern!r} matches no trained weight. "
                    f"Their names are such as {', '.join(list(weights)[:3])}."
                )
            for weight in matched:
                if group["lr_scale"] is not None:
                    weight.optimize_attr = {**weight.optimize_attr, "learning_rate": float(group["lr_scale"])}
                if group["weight_decay"] is not None:
                    decays[weight.name] = float(group["weight_decay"])
    return decays


_fleetx_paths.add_names(globals())
