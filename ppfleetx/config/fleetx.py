"""PaddleFleetX's older keys, read into ours. Those that do nothing here are in each schema's `without_effect`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Literal, get_args

from pydantic import PositiveInt

from ppfleetx import log
from ppfleetx.config.axes import data_ranks
from ppfleetx.config.degrees import ranks_in_words
from ppfleetx.config.derived import set_derived, value_at
from ppfleetx.config.messages import as_mapping, check
from ppfleetx.config.modules import MODULES, has_own_module
from ppfleetx.config.schema import Config
from ppfleetx.config.schema.data import MODES, GlueTask
from ppfleetx.config.schema.section import Section
from ppfleetx.errors import ConfigError

GPT2 = "openai-community/gpt2"
_SAMPLER_BATCH = "Data.Train.sampler.batch_size"
_PADDING = ("ErnieDataset", "ErnieSeqClsDataset", "MaskedLMDataset", "TextClassificationDataset", "GlueDataset")
_OLDER_PLACES = {
    "Engine.mix_precision.enable": ("Engine.mix_precision", "use_pure_fp16"),
    "Distributed.virtual_pp_degree": ("Model", "virtual_pp_degree"),
    "Distributed.sequence_parallel": ("Model", "sequence_parallel"),
    "Distributed.tensor_fusion": ("Optimizer", "tensor_fusion"),
}


def is_weights_file(source: Any) -> bool:
    """Whether `Model.pretrained` names weights alone, without a config or a tokenizer."""
    return str(source).endswith((".pdparams", ".safetensors"))


def has_binary_head(config: Mapping[str, Any]) -> bool:
    written = value_at(config, "Model.binary_head")
    return bool(value_at(config, "Global.binary_head") if written is None else written)


def translate(written: dict[str, Any]) -> None:
    """Rewrite the names and forms of its recipes that we have others for. What is malformed is left to the schemas."""
    _move_fused_section(written)
    model = written["Model"] if isinstance(written.get("Model"), dict) else {}
    name = model.get("module")
    if isinstance(name, str) and name not in MODULES and (plain := name.removesuffix("Auto")) in MODULES:
        log.notice(f"Model.module: {name} runs as {plain}. The layout is that of Distributed; nothing is searched for.")
        name = model["module"] = plain
        for key in ("loss", "metric"):  # One for both modes.
            if isinstance(model.get(key), dict) and "name" in model[key]:
                model[key] = {"train": model[key], "eval": dict(model[key])}
    if name == "MoEModule":
        name = model["module"] = "GPTModule"
        _translate_experts(written, model)
    if isinstance(name, str) and name in MODULES:
        _refuse_compression(written)
        if written.pop("Tuning", None) is not None:
            log.notice("Tuning has no effect: `ppfleetx plan` ranks layouts and recomputation without running them.")
    for mode in MODES:
        if isinstance(section := value_at(written, f"Data.{mode}"), dict):
            _translate_loader(section, f"Data.{mode}")
            if isinstance(section.get("dataset"), dict):
                _translate_dataset(section["dataset"], f"Data.{mode}.dataset", model)


class _GateKeys(Section):
    expert_mode: bool = True
    gate: Literal["gshard", "switch", "naive"] = "gshard"
    top_k: PositiveInt = 2
    num_experts: PositiveInt = 1


def _translate_experts(written: dict[str, Any], model: dict[str, Any]) -> None:
    """A key of ours that is written too stands."""
    gate = check(_GateKeys, model.pop("moe_configs", None), "Model.moe_configs")
    weight = written["Engine"].pop("balance_loss_weight", None) if isinstance(written.get("Engine"), dict) else None
    if model.get("name") == "MoE":
        model["name"] = "GPT"
    if value_at(written, "Optimizer.grad_clip.name") == "ClipGradForMOEByGlobalNorm":
        written["Optimizer"]["grad_clip"]["name"] = "ClipGradByGlobalNorm"  # Ours counts every expert.
    if not gate.expert_mode:
        return
    ours = {
        "num_experts": gate.num_experts,
        "num_experts_per_tok": 1 if gate.gate == "switch" else gate.top_k,
        "norm_topk_prob": gate.gate != "switch" and gate.top_k > 1,  # One gate of 1 would leave the router untrained.
        "router_aux_loss_coef": 0.0 if gate.gate == "naive" else weight or 0.0,
    }
    model.update({key: value for key, value in ours.items() if model.get(key) is None})
    log.notice(
        f"Model.moe_configs.gate: {gate.gate} runs as top-{model['num_experts_per_tok']} routing that drops no token. "
        f"A layer has {model['num_experts']} experts in all, where PaddleFleetX has as many on each rank."
    )


def _refuse_compression(written: dict[str, Any]) -> None:
    parts = {f"Compress.{name}": part for name, part in as_mapping(written.get("Compress"), "Compress").items()}
    for key, part in {**parts, "Quantization": written.get("Quantization")}.items():
        if part and not (isinstance(part, dict) and part.get("enable") is False):
            raise ConfigError(
                f"{key}: compression (quantization and pruning) is not implemented. Remove the section, or set its "
                "enable to false, to run the uncompressed model."
            )
    for name in ("Compress", "Quantization"):
        written.pop(name, None)


def _translate_loader(section: dict[str, Any], key: str) -> None:
    if section.pop("sample_split", None) is not None:
        log.notice(f"{key}.sample_split has no effect: the module knows a batch's inputs from its labels.")
    if "collate_fn" in section:
        section["loader"] = {"collate_fn": section.pop("collate_fn"), **as_mapping(section.get("loader"), key)}
    name = value_at(section, "loader.collate_fn.name") or value_at(section, "loader.collate_fn")
    if name in ("ErnieCollateData", "DataCollatorWithPadding") and value_at(section, "dataset.name") in _PADDING:
        log.notice(f"{key}.loader.collate_fn has no effect: in place of {name}, the dataset pads its own batches.")
        del section["loader"]["collate_fn"]


def _translate_dataset(dataset: dict[str, Any], key: str, model: Mapping[str, Any]) -> None:
    def rename(older: str, name: str) -> None:
        if (value := dataset.pop(older, None)) is not None and dataset.get(name) is None:
            dataset[name] = value
        elif value not in (None, dataset.get(name)):
            log.notice(f"{key}.{older} has no effect, because {key}.{name} is set.")

    name = dataset.get("name")
    if name in get_args(GlueTask):
        dataset.update(name="GlueDataset", task=name)
        rename("max_length", "max_seq_len")
    elif name == "ErnieDataset":
        rename("max_seq_length", "max_seq_len")
    elif name == "ErnieSeqClsDataset":
        dataset["name"] = "TextClassificationDataset"
        if dataset.get("path") is None and _is_paddlenlp_name(dataset.get("dataset_type")):
            log.notice(
                f"{key}.dataset_type: nothing is fetched from PaddleNLP. Name a folder of train.tsv and dev.tsv."
            )
        rename("dataset_type", "path")
    if name in ("ErnieDataset", "ErnieSeqClsDataset") and dataset.get("tokenizer_type") is not None:
        is_absent = _is_paddlenlp_name(dataset["tokenizer_type"])
        if model.get("tokenizer") or (
            is_absent and model.get("pretrained") and not is_weights_file(model["pretrained"])
        ):
            log.notice(f"{key}.tokenizer_type has no effect: the model's tokenizer is used.")
            del dataset["tokenizer_type"]
        elif is_absent and dataset.get("tokenizer") is None:
            log.notice(f"{key}.tokenizer_type: nothing is fetched from PaddleNLP. Name a folder with its vocab.txt.")
        rename("tokenizer_type", "tokenizer")


def _is_paddlenlp_name(name: Any) -> bool:
    return isinstance(name, str) and "/" not in name and not os.path.exists(name)


def weights_at(prefix: str) -> str:
    """The recipes name a .pdparams file without its ending. A folder or a hub name stays as it is."""
    path = os.path.expanduser(prefix)
    is_missing = prefix.startswith((".", "/", "~")) and not os.path.exists(path) and not is_weights_file(prefix)
    return f"{prefix}.pdparams" if is_missing or os.path.isfile(f"{path}.pdparams") else prefix


def name_pretrained_files(config: Config) -> None:
    model = config.Model
    if model.get("module") == "GeneralClsModule" and (prefix := value_at(model, "model.pretrained.prefix_path")):
        if model.get("pretrained") is None:
            set_derived(config, "Model.pretrained", weights_at(prefix))
        else:
            log.notice("Model.model.pretrained.prefix_path has no effect, because Model.pretrained is set.")
    elif model.get("module") == "GPTFinetuneModule":
        if model.get("pretrained"):
            model.pretrained = weights_at(model.pretrained)
        if model.get("tokenizer") is None and is_weights_file(model.get("pretrained") or ".pdparams"):
            names = [value_at(config, f"Data.{mode}.dataset.tokenizer") for mode in MODES]
            if not any(names):
                log.notice(f"Model.tokenizer is not set, so it is {GPT2}, as in PaddleFleetX.")
                set_derived(config, "Model.tokenizer", GPT2)


def _move_fused_section(written: dict[str, Any]) -> None:
    """The vision recipes have a section for this one key."""
    if not isinstance(written.get("Fused"), dict) or list(written["Fused"]) != ["tensor_fusion"]:
        return
    fused = written.pop("Fused")["tensor_fusion"]
    if fused and value_at(written, "Distributed.tensor_fusion") is not None:
        log.notice("Fused.tensor_fusion has no effect, because Distributed.tensor_fusion is set.")
    elif fused:
        written["Distributed"] = {**as_mapping(written.get("Distributed"), "Distributed"), "tensor_fusion": fused}


def drop_older_layout(written: dict[str, Any]) -> None:
    for key, (section, name) in _OLDER_PLACES.items():
        if key.startswith("Distributed.") and value_at(written, f"{section}.{name}") is not None:
            written[section][name] = 1 if name == "virtual_pp_degree" else False


def take_from_older_places(config: Config, written: dict[str, Any]) -> None:
    for key, (section, name) in _OLDER_PLACES.items():
        values = value_at(config, section) or {}
        stays = section == "Model" and has_own_module(config)  # The user's module may read it there.
        old_value = values.get(name) if stays else values.pop(name, None)
        if value_at(written, key) is not None:
            if old_value not in (None, value_at(config, key)):
                log.notice(f"{section}.{name} has no effect, because {key} is set.")
        elif old_value is None or stays:
            set_derived(config, key, value_at(config, key) if old_value is None else old_value)
        else:
            new_section, _, new_name = key.rpartition(".")
            value_at(config, new_section)[new_name] = old_value


def follow_the_sampler(config: Config) -> None:
    """The vision recipes give the batch size to the sampler, beside a `Global` that says 1."""
    sizes, size, ranks = config.Global, value_at(config, _SAMPLER_BATCH), data_ranks(config)
    if size is None or size == sizes.local_batch_size:
        return
    if sizes.global_batch_size not in (None, size * ranks):
        raise ConfigError(
            f"{_SAMPLER_BATCH}={size} on {ranks_in_words(ranks, 'data ')} does not give "
            f"Global.global_batch_size={sizes.global_batch_size}. Remove the sampler's."
        )
    if sizes.local_batch_size is not None:
        log.notice(f"Global.local_batch_size has no effect: {_SAMPLER_BATCH} is {size}.")
        if sizes.micro_batch_size == sizes.local_batch_size:
            config["Global"]["micro_batch_size"] = None
    set_derived(config, "Global.local_batch_size", size)
