"""PaddleFleetX's older keys, read into ours. Those that do nothing here are in each schema's `without_effect`."""

from __future__ import annotations

from typing import Any

from ppfleetx import log
from ppfleetx.config.axes import data_ranks
from ppfleetx.config.degrees import ranks_in_words
from ppfleetx.config.derived import set_derived, value_at
from ppfleetx.config.messages import as_mapping
from ppfleetx.config.modules import has_own_module
from ppfleetx.config.schema import Config
from ppfleetx.errors import ConfigError

_SAMPLER_BATCH = "Data.Train.sampler.batch_size"
_OLDER_PLACES = {
    "Engine.mix_precision.enable": ("Engine.mix_precision", "use_pure_fp16"),
    "Distributed.virtual_pp_degree": ("Model", "virtual_pp_degree"),
    "Distributed.sequence_parallel": ("Model", "sequence_parallel"),
    "Distributed.tensor_fusion": ("Optimizer", "tensor_fusion"),
}


def is_weights_file(source: Any) -> bool:
    """Whether `Model.pretrained` names weights alone, without a config or a tokenizer."""
    return str(source).endswith((".pdparams", ".safetensors"))


def move_fused_section(written: dict[str, Any]) -> None:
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
