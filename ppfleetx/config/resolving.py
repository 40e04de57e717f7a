"""From a config as it is written to one that is checked and complete."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, get_type_hints

from pydantic import BaseModel, ConfigDict

from ppfleetx import log
from ppfleetx.config import fleetx
from ppfleetx.config.attrdict import AttrDict, copied, is_unchanged
from ppfleetx.config.degrees import check_layout, derive_batch_sizes, derive_degrees
from ppfleetx.config.derived import (
    DERIVED,
    derive_if_unset,
    forget_derived,
    listing_derived,
    pin_global_batch,
    set_derived,
    value_at,
)
from ppfleetx.config.ineffective import notice_held_out, notice_idle_keys, notice_shared_documents
from ppfleetx.config.messages import as_mapping, check, schema_named, unknown_key, usual_place
from ppfleetx.config.modules import check_named_module, first_schema, has_own_module
from ppfleetx.config.naming import is_users_own
from ppfleetx.config.schema import Config
from ppfleetx.config.schema.data import DATASETS, MODES, LoaderKeys, SamplerKeys
from ppfleetx.config.schema.engine import DistributedKeys
from ppfleetx.config.schema.optimizer import (
    OPTIMIZERS,
    SCHEDULES,
    ConstantKeys,
    OwnOptimizerKeys,
    OwnScheduleKeys,
    ScheduleKeys,
)
from ppfleetx.config.schema.section import Section
from ppfleetx.config.schema.serving import OfflineEvalKeys
from ppfleetx.errors import ConfigError, nearest

DEFAULT_MAX_STEPS = 500_000
_TYPES = {name: kind for name, kind in get_type_hints(Config).items() if not name.startswith("_")}
SECTIONS = list(_TYPES)
FIXED_SECTIONS = {name: kind for name, kind in _TYPES.items() if isinstance(kind, type) and issubclass(kind, Section)}
"""Those that every config has, with the same keys."""


class OwnDatasetKeys(Section):
    model_config = ConfigDict(extra="allow")

    name: Any


def resolve(configs: Mapping[str, Any] | None, *, world_size: int | None = None, one_process: bool = False) -> Config:
    """Check a config, and return a copy with every default and every derived value filled in.

    `world_size` is by default the launcher's. `one_process` drops the layout and keeps the global batch.
    A result that has not changed since, and is for as many ranks, is only copied.
    """
    if isinstance(configs, Config) and "_checked" in vars(configs) and not one_process:
        ranks, earlier = vars(configs)["_checked"]
        if ranks == (launched_ranks() if world_size is None else world_size) and is_unchanged(configs, earlier):
            return _as_checked(copied(earlier), ranks, earlier)
    return Resolver(configs).resolve(world_size, one_process)


def _as_checked(config: Config, ranks: int, earlier: Config) -> Config:
    vars(config)["_checked"] = ranks, earlier  # Not a key, and not kept by `copy` or pickle.
    return config


def check_schedule(lr: Any) -> ScheduleKeys:
    values = {"learning_rate": lr} if isinstance(lr, int | float | str) else as_mapping(lr, "Optimizer.lr")
    if values.get("name") is not None:
        schema = schema_named(values["name"], SCHEDULES, OwnScheduleKeys, "Optimizer.lr.name")
        return check(schema, values, "Optimizer.lr")
    for key in values:
        owners = [name for name, schema in SCHEDULES.items() if key in schema.model_fields]
        if owners and key not in ConstantKeys.model_fields:
            raise ConfigError(f"Optimizer.lr.{key} needs a schedule. Set Optimizer.lr.name to {' or '.join(owners)}.")
    return check(ConstantKeys, values, "Optimizer.lr")


class Resolver:
    def __init__(self, configs: Mapping[str, Any] | None) -> None:
        self.written = listing_derived(as_mapping(configs, "A config"))
        self.config = Config(dict.fromkeys(SECTIONS))
        self.unchecked: set[str] = set()
        """The keys that were passed on as they are, because the user's own code defines them."""

    @log.summarizing_unused()
    def resolve(self, world_size: int | None, one_process: bool) -> Config:
        fleetx.translate(self.written)
        if one_process:
            _drop_layout(self.written)
        forget_derived(self.written)

        self._model()
        self._own_sections()
        for name, schema in FIXED_SECTIONS.items():
            self.config[name] = check(schema, self.written.get(name), name).model_dump()
        if self.written.get("Offline_Eval") is not None:
            keys = check(OfflineEvalKeys, self.written["Offline_Eval"], "Offline_Eval")
            self.config["Offline_Eval"] = keys.model_dump()
        self._data()
        self._optimizer()
        config = self.config
        fleetx.take_from_older_places(config, self.written)
        fleetx.name_pretrained_files(config)
        self._run_length()
        self._monitor()

        ranks = 1 if one_process else launched_ranks() if world_size is None else world_size
        derive_degrees(config, ranks)
        fleetx.follow_the_sampler(config)
        derive_batch_sizes(config)
        self._fill_in_data()
        check_layout(config)
        self.unchecked -= check_named_module(config)
        notice_idle_keys(config, self.written)
        notice_shared_documents(config.Data)
        notice_held_out(config.Data)
        return _as_checked(config, ranks, copied(config))

    def _check(self, schema: type[BaseModel], values: Any, key: str, *, defaults: bool) -> dict[str, Any]:
        keys = check(schema, values, key)
        extra = keys.model_extra or {}
        self.unchecked.update(f"{key}.{name}" for name in extra)
        return keys.model_dump(exclude_unset=not defaults, exclude=set(extra)) | extra

    def _model(self) -> None:
        values = as_mapping(self.written.get("Model"), "Model")
        self.config["Model"] = self._check(first_schema(values), values, "Model", defaults=False)

    def _own_sections(self) -> None:
        for name, values in self.written.items():
            if name not in SECTIONS:
                if not has_own_module(self.config) or _is_misspelt_section(name, values):
                    raise unknown_key("", name, SECTIONS)
                if usual := usual_place(name):
                    log.notice(f"The top-level key {name} is left to your own module. The engine reads {usual}.")
                self.config[name] = values
                self.unchecked.add(name)

    def _data(self) -> None:
        data = self.config.Data = AttrDict()
        for mode, values in as_mapping(self.written.get("Data"), "Data").items():
            if mode in MODES:
                if values is not None:
                    data[mode] = self._data_mode(as_mapping(values, f"Data.{mode}"), f"Data.{mode}")
            elif mode == "EvalSets":
                data[mode] = {
                    _set_name(name): self._data_mode(as_mapping(part, f"Data.{mode}.{name}"), f"Data.{mode}.{name}")
                    for name, part in as_mapping(values, f"Data.{mode}").items()
                    if part is not None
                }
            elif has_own_module(self.config) and not (isinstance(values, dict) and "dataset" in values):
                data[mode] = values
                self.unchecked.add(f"Data.{mode}")
            else:
                raise unknown_key("Data", mode, [*MODES, "EvalSets"])

    def _data_mode(self, values: dict[str, Any], key: str) -> dict[str, Any]:
        parts = ["dataset", "sampler", "loader"]
        for part in values:
            if part not in parts:
                raise unknown_key(key, part, parts)
        dataset = as_mapping(values.get("dataset"), f"{key}.dataset")
        if dataset.get("name") is None:
            raise ConfigError(f"{key}.dataset.name is missing. Name one of {', '.join(DATASETS)}, or your own.")
        schema = schema_named(dataset["name"], DATASETS, OwnDatasetKeys, f"{key}.dataset.name")
        return {
            "dataset": self._check(schema, dataset, f"{key}.dataset", defaults=True),
            "sampler": self._check(SamplerKeys, values.get("sampler"), f"{key}.sampler", defaults=False),
            "loader": self._check(LoaderKeys, values.get("loader"), f"{key}.loader", defaults=False),
        }

    def _fill_in_data(self) -> None:
        model, seed = self.config.Model, self.config.Global.seed
        folder = None if fleetx.is_weights_file(model.get("pretrained")) else model.get("pretrained")
        sections = {f"Data.{mode}": mode for mode in MODES if mode in self.config.Data}
        sections |= {f"Data.EvalSets.{name}": "Eval" for name in self.config.Data.get("EvalSets", ())}
        for section, mode in sections.items():
            derive_if_unset(self.config, f"{section}.sampler.batch_size", self.config.Global.local_batch_size)
            derive_if_unset(self.config, f"{section}.sampler.seed", seed)
            dataset = value_at(self.config, f"{section}.dataset")
            if is_users_own(dataset["name"]):
                continue
            filled = {"mode": mode, "seed": seed, "tokenizer": model.get("tokenizer") or folder}
            filled |= {"image_longest_edge": edge} if (edge := model.get("image_longest_edge")) else {}
            filled["binary_head"] = fleetx.has_binary_head(self.config)
            for name, value in filled.items():
                key = f"{section}.dataset.{name}"
                if name in dataset and value_at(self.written, key) is None:
                    set_derived(self.config, key, value)

    def _optimizer(self) -> None:
        if self.written.get("Optimizer") is None:
            return
        values = as_mapping(self.written["Optimizer"], "Optimizer")
        name = "AdamW" if values.get("name") is None else values["name"]
        schema = schema_named(name, OPTIMIZERS, OwnOptimizerKeys, "Optimizer.name")
        if schema is not OwnOptimizerKeys:
            # A recipe may choose another optimizer than its base, whose keys it still inherits.
            others = {key for other in OPTIMIZERS.values() for key in other.model_fields} - set(schema.model_fields)
            for key in sorted(others & set(values)):
                if values.pop(key) is not None:
                    log.notice(f"Optimizer.{key} has no effect: {name} does not use it.")
        optimizer = self.config["Optimizer"] = AttrDict(self._check(schema, values, "Optimizer", defaults=True))
        for key in schema.model_fields.keys() - OwnOptimizerKeys.model_fields.keys():
            if values.get(key) is None:  # Defaults differ between optimizers.
                set_derived(self.config, f"Optimizer.{key}", optimizer[key])
        if optimizer.grad_clip and optimizer.grad_clip.clip_norm == 0:
            optimizer.grad_clip = None

        schedule = check_schedule(values.get("lr"))
        extra = schedule.model_extra or {}
        self.unchecked.update(f"Optimizer.lr.{key}" for key in extra)
        optimizer.lr = schedule.model_dump(exclude_none=True, exclude=set(extra)) | extra

    def _monitor(self) -> None:
        monitor = self.config.Engine.monitor
        if monitor.mode is None and not monitor.metric.endswith(("loss", "perplexity")):
            raise ConfigError(f"Set Engine.monitor.mode to max if a higher {monitor.metric} is better, or else to min.")
        derive_if_unset(self.config, "Engine.monitor.mode", "min")

    def _run_length(self) -> None:
        engine = self.config.Engine
        derive_if_unset(self.config, "Engine.test_iters", 10 * engine.eval_iters)
        if engine.run_mode == "step":
            if value_at(self.written, "Engine.max_steps") == -1:
                raise ConfigError("Engine.max_steps must be above 0, unless Engine.run_mode is epoch.")
            derive_if_unset(self.config, "Engine.max_steps", DEFAULT_MAX_STEPS)
        lr = value_at(self.config, "Optimizer.lr") or {}
        is_cosine = lr.get("name") == "CosineAnnealingWithWarmupDecay"
        is_length_written = value_at(self.written, "Engine.max_steps") is not None
        if is_cosine and is_length_written and engine.run_mode == lr["run_mode"] == "step":
            derive_if_unset(self.config, "Optimizer.lr.decay_steps", engine.max_steps)


def _set_name(name: Any) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
        raise ConfigError(f"Data.EvalSets has a set named {name!r}. Use text of letters, digits, - and _.")
    return name


def _is_misspelt_section(name: Any, values: Any) -> bool:
    """A user's own section may be named like one of ours, but then it does not hold our keys."""
    if str(name).partition(".")[0] in SECTIONS:
        return True
    meant = nearest(name, SECTIONS, cutoff=0.75)
    if meant is None or not isinstance(values, dict):
        return False
    usual_keys = {"Model": ["module", "pretrained"], "Data": MODES, "Optimizer": ["name", "lr", "grad_clip"]}
    known = FIXED_SECTIONS[meant].model_fields if meant in FIXED_SECTIONS else usual_keys.get(meant, ())
    return any(key in known for key in values)


def _drop_layout(written: dict[str, Any]) -> None:
    if value_at(written, "Global.global_batch_size") is not None:
        written[DERIVED] = as_mapping(written.get(DERIVED), DERIVED)
        pin_global_batch(written)
        written[DERIVED].pop("Global.micro_batch_size", None)
    check(DistributedKeys, written.get("Distributed"), "Distributed")  # A mistake in it is still one.
    written["Distributed"] = {"timeout": value_at(written, "Distributed.timeout")}
    fleetx.drop_older_layout(written)


def launched_ranks() -> int:
    text = os.environ.get("PADDLE_TRAINERS_NUM") or "1"
    if not text.isdecimal() or int(text) < 1:
        raise ConfigError(f"The environment variable PADDLE_TRAINERS_NUM must be a number of ranks, not {text!r}.")
    return int(text)
