"""Warnings about settings that do nothing, or not what was meant, beside the config's other settings.

A key at its default is never reported, since a resolved config has them all and may be resolved again.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from ppfleetx import log
from ppfleetx.config.attrdict import AttrDict
from ppfleetx.config.derived import is_derived, value_at
from ppfleetx.config.schema import Config
from ppfleetx.config.schema.data import MODES
from ppfleetx.config.schema.engine import EarlyStoppingKeys, PrecisionKeys, ProfilerKeys, SaveLoadKeys
from ppfleetx.config.schema.optimizer import ViTScheduleKeys
from ppfleetx.config.schema.serving import GenerationKeys, OfflineEvalKeys

_CORPORA = ("GPTDataset", "ErnieDataset")
Idle = Iterator[tuple[str, str]]
"""Keys, each with the end of the sentence "KEY has no effect"."""


def notice_idle_keys(config: Config, written: Mapping[str, Any]) -> None:
    """A feature that is switched off in writing may keep its settings without a notice."""
    groups = (_layout(config), _engine(config, written), _schedule(config), _data(config))
    for group in groups:
        for key, reason in group:
            log.notice(f"{key} has no effect {reason}.")
    for key, reason in _stock_settings(config):
        log.notice_unused(key, f"{key} has no effect {reason}.")


def _changed(config: Config, section: str, schema: type[BaseModel], *names: str) -> list[str]:
    """Those of the section's keys, by default all, that are not at their defaults."""
    values = value_at(config, section) or {}
    changed = []
    for name in names or schema.model_fields:
        default = schema.model_fields[name].get_default(call_default_factory=True)
        if values.get(name) not in (None, default.model_dump() if isinstance(default, BaseModel) else default):
            changed.append(f"{section}.{name}")
    return changed


def _layout(config: Config) -> Idle:
    layout = config.Distributed
    if layout.sequence_parallel and layout.mp_degree == 1:
        yield "Distributed.sequence_parallel", "while Distributed.mp_degree is 1"
    if layout.virtual_pp_degree > 1 and layout.pp_degree == 1:
        yield "Distributed.virtual_pp_degree", "while Distributed.pp_degree is 1"
    if (shards := layout.sharding.sharding_degree) % layout.ep_degree and layout.ep_degree % shards:
        yield "Distributed.sharding", "on the experts, as neither of sharding_degree and ep_degree divides the other"
    if layout.sharding.sharding_stage > 1 and layout.sharding.sharding_degree == 1 and layout.dp_degree > 1:
        yield "Distributed.sharding.sharding_stage", "while sharding_degree is 1: nothing is sharded"


def _engine(config: Config, written: Mapping[str, Any]) -> Idle:
    section, saving = "Engine.mix_precision", config.Engine.save_load
    if is_derived(config, f"{section}.enable"):
        for key in _changed(config, section, PrecisionKeys):
            yield key, f"until {section}.enable is true"
    elif config.Engine.mix_precision.enable and config.Engine.mix_precision.dtype == "bfloat16":
        for key in _changed(config, section, PrecisionKeys, "scale_loss", "scale_growth_interval", "min_scale"):
            yield key, "in bfloat16, which needs no loss scaling"
    if saving.save_epoch > 1 and config.Engine.run_mode == "step":
        yield "Engine.save_load.save_epoch", "until Engine.run_mode is epoch. In step mode, set save_steps"
    if saving.weights_only and saving.ckpt_dir is None:
        yield "Engine.save_load.weights_only", "without Engine.save_load.ckpt_dir"
    if saving.mirror is None:
        for key in _changed(config, "Engine.save_load", SaveLoadKeys, "mirror_timeout"):
            yield key, "without Engine.save_load.mirror"
    if not config.Engine.early_stopping.patience:
        for key in _changed(config, "Engine.early_stopping", EarlyStoppingKeys):
            yield key, "without Engine.early_stopping.patience"
    elif not config.Engine.eval_freq:
        yield "Engine.early_stopping", "without Engine.eval_freq"
    if config.Engine.monitor.metric != "loss" and not config.Engine.eval_freq:
        yield "Engine.monitor", "without Engine.eval_freq"
    if value_at(written, "Profiler.enable") is None:
        for key in _changed(config, "Profiler", ProfilerKeys):
            yield key, "until Profiler.enable is true"


def _schedule(config: Config) -> Idle:
    lr = value_at(config, "Optimizer.lr") or {}
    if lr.get("use_increments") and lr.get("name") != "CosineAnnealingWithWarmupDecay":
        yield "Optimizer.lr.use_increments", "on any schedule but CosineAnnealingWithWarmupDecay"
    if lr.get("name") == "ViTLRScheduler" and lr["decay_type"] == "cosine":
        for key in _changed(config, "Optimizer.lr", ViTScheduleKeys, "linear_end"):
            yield key, "until Optimizer.lr.decay_type is linear: the cosine ends at 0"


def notice_idle_in_module(config: Config, module: str, is_read: Callable[[str], bool]) -> None:
    """For a built-in module, or for a subclass of it, which may read such a key itself."""
    for key, reason in _module(config, module):
        if not is_read(key.rpartition(".")[2]):
            log.notice(f"{key} has no effect {reason}.")


def _module(config: Config, module: str) -> Idle:
    model = config.Model
    if model.get("use_flash_attn") and model.get("attn_implementation") not in (None, "flash", "flash_attention_2"):
        yield "Model.use_flash_attn", "while Model.attn_implementation is set"

    if config.Global.binary_head is not None and module not in ("MaskedLMModule", "ErnieModule"):
        yield "Global.binary_head", f"on {module}: only masked-language pretraining has that head"
    elif config.Global.binary_head is not None and model.get("binary_head") not in (None, config.Global.binary_head):
        yield "Global.binary_head", "while Model.binary_head is set"

    if module != "GPTGenerationModule":
        if _changed(config, "Generation", GenerationKeys):
            yield "Generation", f"on {module}: only GPTGenerationModule reads it"
    elif config.Generation.decode_strategy == "greedy_search":
        for key in _changed(config, "Generation", GenerationKeys, "temperature", "top_k", "top_p"):
            yield key, "while Generation.decode_strategy is greedy_search"

    if config.Offline_Eval is None:
        return
    if module != "GPTEvalModule":
        yield "Offline_Eval", f"on {module}: only GPTEvalModule reads it"
        return
    if "Eval" in config.Data:
        yield "Data.Eval", "on GPTEvalModule, which scores Offline_Eval.eval_path"
    if config.Offline_Eval.cloze_eval:
        for key in _changed(config, "Offline_Eval", OfflineEvalKeys, "overlapping_eval", "detokenize"):
            yield key, "while Offline_Eval.cloze_eval is true"


def _data(config: Config) -> Idle:
    training = config.Data.get("Train")
    if training is None or (name := training.dataset.name) not in _CORPORA or training.dataset.mode != "Train":
        return
    if config.Engine.num_train_epochs != 1:
        yield from _epochs(config)
    if not is_derived(config, "Data.Train.sampler.seed") and training.sampler.seed != training.dataset.seed:
        yield "Data.Train.sampler.seed", f"on {name}, which is shuffled by Data.Train.dataset.seed"


def _epochs(config: Config) -> Idle:
    name, mode = (value_at(config, f"Data.Train.dataset.{key}") for key in ("name", "mode"))
    if config.Engine.num_train_epochs and config.Engine.run_mode == "step" and name in _CORPORA and mode == "Train":
        yield "Engine.num_train_epochs", f"in step mode, where {name} repeats until Engine.max_steps"


def _stock_settings(config: Config) -> Idle:
    """Keys that usually work, at the values that PaddleFleetX's base recipes give them."""
    if config.Engine.num_train_epochs == 1:
        yield from _epochs(config)
    name, mode = (value_at(config, f"Data.Train.dataset.{key}") for key in ("name", "mode"))
    if name in _CORPORA and mode == "Train" and value_at(config, "Data.Train.sampler.shuffle") is False:
        yield "Data.Train.sampler.shuffle", f"on {name}, which shuffles every pass itself"
    if value_at(config, "Data.Eval.sampler.drop_last"):
        yield "Data.Eval.sampler.drop_last", "outside training: evaluation uses every sample"
    precision = config.Engine.mix_precision
    lists_only_embeddings = set(precision.custom_white_list or ()) == {"lookup_table", "lookup_table_v2"}
    if precision.enable and config.Global.device == "cpu" and lists_only_embeddings:
        yield "Engine.mix_precision.custom_white_list", "on CPU, where embeddings stay in float32"


def notice_shared_documents(data: AttrDict) -> None:
    """Each section has its own `split`, and one that is changed alone lets the evaluation see training text."""
    datasets = {mode: data[mode].dataset for mode in MODES if value_at(data, f"{mode}.dataset.name") in _CORPORA}
    training = datasets.pop("Train", None)
    if training is None:
        return
    start, stop = _part_of_corpus(training)
    for mode, dataset in datasets.items():
        first, last = _part_of_corpus(dataset)
        if _corpora(training) & _corpora(dataset) and min(stop, last) - max(start, first) > 1e-9:
            log.notice(
                f"Data.{mode} reads documents that Data.Train reads too, so they are not held out. "
                "Give both the same split, and each its own mode."
            )


def notice_held_out(data: AttrDict) -> None:
    """Each section has its own `held_out`, and they must agree for the rows to be held out and used."""
    datasets = {mode: value_at(data, f"{mode}.dataset") or {} for mode in MODES}
    named = data.get("EvalSets") or {}
    datasets |= {f"EvalSets.{name}": value_at(section, "dataset") or {} for name, section in named.items()}
    training = datasets.pop("Train")
    if "held_out" not in training:
        return
    keys = ("path", "subset", "split")
    same = {mode: one for mode, one in datasets.items() if all(one.get(key) == training.get(key) for key in keys)}
    for mode, dataset in same.items():
        if dataset.get("held_out") != training["held_out"] or (training["held_out"] and dataset.get("mode") == "Train"):
            log.notice(
                f"Data.{mode} reads rows that Data.Train reads too, so they are not held out. "
                "Give both the same held_out, and each its own mode."
            )
    for mode, dataset in datasets.items():
        if mode not in same and dataset.get("held_out"):
            log.notice(
                f"Data.{mode} reads only its held_out share, and of other files than Data.Train's. Rows are counted "
                "across a path, so Data.Train may read these too. Give both the same path, or remove held_out here."
            )
    if training["held_out"] and not same:
        log.notice("Data.Train holds rows out that no section evaluates. Give Data.Eval the same dataset.")


def _corpora(dataset: AttrDict) -> set[str]:
    names = [dataset.input_dir] if isinstance(dataset.input_dir, str) else dataset.input_dir
    return {os.path.normpath(os.path.expanduser(name)) for name in names}


def _part_of_corpus(dataset: AttrDict) -> tuple[float, float]:
    which, whole = MODES.index(dataset.mode), sum(dataset.split)
    return sum(dataset.split[:which]) / whole, sum(dataset.split[: which + 1]) / whole
