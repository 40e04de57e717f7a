"""What changes in a config for the comparison. This file does not import Paddle."""

from __future__ import annotations

import copy

from ppfleetx.config import Config, axes, resolve
from ppfleetx.config.derived import is_derived
from ppfleetx.config.modules import MODULES
from ppfleetx.config.schema.model import ClassifierKeys
from ppfleetx.errors import ConfigError
from ppfleetx.log import notice

_TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 2e-2}
_SHRUNKEN_HEAD_WIDTH = 16


def default_tolerance(config: Config) -> float:
    precision = config.Engine.mix_precision
    return _TOLERANCES[precision.dtype if precision.enable else "float32"]


def for_comparison(config: Config, shrink: bool, world_size: int | None = None) -> Config:
    """A copy that starts from the model's first weights, and has no dropout among its `Model` keys."""
    config = copy.deepcopy(config)
    if config.Engine.save_load.ckpt_dir is not None:
        notice("verify starts from the model's first weights, and does not read Engine.save_load.ckpt_dir.")
    config.Engine.save_load.ckpt_dir = None
    config.Engine.save_load.mirror = config.Engine.save_load.mirror_timeout = None  # type: ignore[assignment]
    config.Engine.callbacks = []
    for key, value in config.Model.items():
        if is_dropout_rate(key, value):
            config.Model[key] = 0.0
    if shrink:
        _shrink_model(config)
        _shrink_batch(config)
    return resolve(config, world_size=world_size)


def in_one_process(config: Config, keeps_micro_batch: bool) -> Config:
    """What `train` does without the layout. The layout's micro-batch saves memory, where it changes nothing."""
    alone = resolve(config, one_process=True)
    if is_derived(config, "Global.micro_batch_size") and not keeps_micro_batch:
        alone["Global"]["micro_batch_size"] = None
    return resolve(alone, one_process=True)


def is_dropout_rate(name: object, value: object) -> bool:
    return "drop" in str(name).lower() and isinstance(value, float) and 0 < value <= 1


def _shrink_model(config: Config) -> None:
    """Keep one block for each pipeline chunk, and every count that tensor parallelism divides."""
    model, layout = config.Model, config.Distributed
    layers = max(2, layout.pp_degree * layout.virtual_pp_degree)
    schema = MODULES[model.module].schema if model.get("module") in MODULES else None
    if schema is None and not isinstance(model.get("num_layers"), int):
        raise ConfigError(
            "--shrink knows the built-in modules, and others that read Model.num_layers. "
            "Make this model smaller with -o instead."
        )
    if schema is ClassifierKeys:
        sizes = model.get("model") or {}
        model.model = {**sizes, "depth": min(layers, sizes.get("depth") or layers)}
    else:
        model.num_layers = min(layers, model.get("num_layers") or layers)
    for key in ("no_recompute_layers", "dense_layers", "full_attention_layers"):
        if model.get(key):
            model[key] = [index for index in model[key] if index < layers]
    if len(set(model.get("dense_layers") or ())) == layers:  # One sparse layer must remain.
        model.dense_layers = list(range(layers - 1))
    heads = model.get("num_attention_heads")
    if schema is not None and heads and not model.get("pretrained"):
        model.hidden_size = min(heads * _SHRUNKEN_HEAD_WIDTH, model.get("hidden_size") or heads * _SHRUNKEN_HEAD_WIDTH)
        model.ffn_hidden_size = 4 * model.hidden_size
        model.pop("head_dim", None)
        if model.get("moe_ffn_hidden_size"):
            model.moe_ffn_hidden_size = min(model.moe_ffn_hidden_size, model.hidden_size)


def _shrink_batch(config: Config) -> None:
    """Keep enough micro-batches for a pipeline to reach its steady state."""
    sizes, layout = config.Global, config.Distributed
    local = sizes.micro_batch_size * 2 * layout.pp_degree
    if local < sizes.local_batch_size:
        sizes.micro_batch_size = sizes.micro_batch_size  # An assigned value is no longer derived from the others.
        sizes.local_batch_size = local
        sizes.global_batch_size = local * axes.data_ranks(config)
