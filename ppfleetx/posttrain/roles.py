"""The further models of a run, such as a teacher, a reference or a critic, each with `Model` keys of its own."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
import paddle

from ppfleetx.checkpoint import Checkpoint, is_checkpoint
from ppfleetx.config import AttrDict, Config
from ppfleetx.config.modules import module_keys
from ppfleetx.config.schema.posttrain import RolloutKeys
from ppfleetx.core import BasicModule, Learner, Run
from ppfleetx.distributed import topology
from ppfleetx.distributed.gathering import on_host
from ppfleetx.errors import ConfigError, UserError
from ppfleetx.log import logger, notice
from ppfleetx.models.common.blocks import written
from ppfleetx.models.common.spec import spec_keys
from ppfleetx.models.gpt.fleetx import is_fleetx_checkpoint
from ppfleetx.models.hf.pretrained import peek_checkpoint
from ppfleetx.models.tasks.language_modeling import CausalLMModule
from ppfleetx.posttrain.rollout import Collector
from ppfleetx.posttrain.rollout.record import RolloutPlots
from ppfleetx.posttrain.rollout.served import ServedEngine
from ppfleetx.posttrain.servers.replicas import Closing

M = TypeVar("M", bound=BasicModule)

_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_NEVER_READ = {
    "module": "this role has a module of its own",
    "sample_prompts": "only the model in training writes samples",
    "save_adapter_only": "it holds only for the model in training",
    **dict.fromkeys(("sequence_parallel", "virtual_pp_degree"), "all models share the layout in Distributed"),
}
_IDLE_IN_CRITIC = _NEVER_READ | {"loss_chunk_size": "a critic computes no logits"}
_IDLE_IF_FROZEN = _NEVER_READ | dict.fromkeys(
    ("lora", "use_recompute", "recompute_granularity", "no_recompute_layers", *_DROPOUT), "this model is not trained"
)


class PostTrainingModule(CausalLMModule):
    """Trains beside a frozen model, on rollouts if it has any, and with no dropout but what is written."""

    frozen_role: ClassVar[str]
    _frozen_record: dict[str, Any] | None = None
    _inherits_dropout = False

    def process_configs(self, configs: Any) -> Any:
        self.settings = module_keys(type(self), configs["Model"])
        configs = copy.copy(configs)
        configs["Model"] = AttrDict(_DROPOUT | written(configs["Model"]))
        return configs

    def setup(self, engine: Run) -> None:
        if getattr(self, "loss_fn", None) is not None:
            raise ConfigError(f"{type(self).__name__} has a loss of its own, and would not use get_loss_fn. Remove it.")

    def _start_sampling(self, engine: Run, settings: RolloutKeys, max_positions: int, group_size: int = 1) -> None:
        if engine.configs.Engine.ema_decay is not None:
            raise ConfigError(f"{type(self).__name__} samples from the weights in training. Unset Engine.ema_decay.")
        self._collector = Collector(engine.learner, settings, max_positions, group_size)
        self._plots = RolloutPlots(settings.plot_every)
        engine.callbacks.append(self._plots)
        if isinstance(served := self._collector.engine, ServedEngine):
            engine.callbacks.append(Closing(served.servers, served.close))

    def extra_state(self) -> dict[str, Any]:
        return {self.frozen_role: self._frozen_record}

    def load_extra_state(self, state: dict[str, Any]) -> None:
        # With a served teacher or without a KL term for now, it is handed on.
        self._frozen_record = self._frozen_record or state.get(self.frozen_role)

    def count_flops(self, batch: Any) -> None:
        """None: much of a step is generation or the frozen model's, which a count for training would misrepresent."""

    def summarize(self, metrics: dict[str, float]) -> dict[str, float]:
        """These losses have no perplexity."""
        return {}


def role_keys(config: Config, role: str, start_from: str | None = None) -> dict[str, Any]:
    """`Model.<role>`. Unless it names a pretrained model, it describes `start_from`, or the config's starting point."""
    own = written(config.Model.get(role))
    for key, reason in (_IDLE_IN_CRITIC if role == "critic" else _IDLE_IF_FROZEN).items():
        if own.pop(key, None):
            notice(f"Model.{role}.{key} has no effect: {reason}.")
    if "pretrained" in own:
        return _DROPOUT | own
    describing = spec_keys() | {"pretrained", "tokenizer", "vocab_size_divisible_unit"}
    start = {key: value for key, value in written(config.Model).items() if key in describing}
    settings = config.Engine.save_load
    if not start_from and settings.ckpt_dir and is_fleetx_checkpoint(Path(settings.ckpt_dir).expanduser()):
        raise ConfigError(
            f"Model.{role} cannot be read from {settings.ckpt_dir}, a PaddleFleetX checkpoint. Train that with "
            f"GPTModule for one step at a rate of 0, and name the run as Model.pretrained."
        )
    if source := start_from or (settings.weights_only and settings.ckpt_dir):
        start["pretrained"] = source
    elif config.Model.get("adapter"):
        # A frozen model keeps the form of the one in training, and so rounds as that does.
        merges = role == "critic" or bool(config.Model.get("merge_adapter"))
        start |= {"adapter": config.Model.adapter, "merge_adapter": merges}
    return start | _DROPOUT | own


def continued_checkpoint(engine: Run) -> Checkpoint | None:
    """The one whose whole state the engine will take over, if there is one."""
    settings = engine.configs.Engine.save_load
    folders: list[str | None] = [settings.ckpt_dir or settings.output_dir]
    if engine.mode == "train":
        folders = [settings.output_dir, None if settings.weights_only else settings.ckpt_dir]
    return next(filter(None, map(peek_checkpoint, filter(None, folders))), None)


def build_role(kind: type[M], config: Config, role: str, keys: Mapping[str, Any]) -> M:
    # Without the run's folders, whose checkpoints hold the model in training.
    configs = AttrDict({"Global": config.Global, "Distributed": config.Distributed, "Model": dict(keys)})
    try:
        with paddle.LazyGuard():
            return kind(configs)
    except UserError as error:
        raise type(error)(f"Model.{role}: {error}") from None


def check_reads_same_tokens(module: CausalLMModule, student: CausalLMModule, role: str) -> None:
    if module.tokenizer and student.tokenizer and not module.tokenizer.agrees_with(student.tokenizer):
        raise ConfigError(f"Model.{role} has another tokenizer than the model in training. Choose one with the same.")
    theirs, ours = module.model.spec.vocab_size, student.model.spec.vocab_size
    if theirs < ours:
        raise ConfigError(f"Model.{role} knows {theirs} tokens, and the model in training {ours}. Choose another.")


# A reference or a teacher. Checkpoints do not hold it, but say where it came from and what it was.


class FrozenRole:
    """A module keeps `record` in its extra state, under the role's name."""

    def __init__(self, config: Config, role: str, continued: Checkpoint | None) -> None:
        self._config, self._role = config, role
        self.record: dict[str, Any] | None = None
        start_from = None
        if continued is not None:
            self.record = (continued.state().get("module") or {}).get(role)
            if self.record is None and _is_of_another_module(continued, config):
                start_from = str(continued.path)
        if self.record is not None and self.record["is_start"] and is_checkpoint(self.record["source"]):
            start_from = self.record["source"]  # The config may no longer name it, or name a folder with a newer one.
        self.keys = role_keys(config, role, start_from)

    def build(self, kind: type[CausalLMModule]) -> Learner:
        saved = self.record
        try:
            module = build_role(kind, self._config, self._role, self.keys)
        except UserError as error:
            if saved is None:
                raise
            raise type(error)(f"{error} {self._how_to_keep(saved)}") from None
        learner = Learner(module, self._config)

        source = self.keys.get("pretrained", "")
        if source and module._pretrained is not None and is_checkpoint(source):
            source = str(module._pretrained.folder.resolve())
        is_start = bool(source) and not (self._config.Model.get(self._role) or {}).get("pretrained")
        is_start = is_start and "adapter" not in self.keys  # `source` alone would lack it.
        self.record = {"source": source, "is_start": is_start, "checksum": _checksum(learner)}
        if saved is not None and saved["checksum"] != self.record["checksum"]:
            logger.warning(
                "The %s model has changed, and the new one is used. %s", self._role, self._how_to_keep(saved)
            )
        return learner

    def _how_to_keep(self, saved: dict[str, Any]) -> str:
        if not saved["source"]:
            return "Until now it had the initial weights of the run's Global.seed."
        key = f"Model.{self._role}.pretrained"
        return f"Until now it was read from {saved['source']}. To keep that model, name it as {key}."


def _is_of_another_module(checkpoint: Checkpoint, config: Config) -> bool:
    return bool((checkpoint.config.get("Model") or {}).get("module") != config.Model.get("module"))


def _checksum(learner: Learner) -> str:
    """A sum of the weights' bits, which is the same in any layout."""
    parts = (on_host(held.tensor, held.slicing) for held in learner.executor.weights() if held.primary)
    views = (view for part in parts for _, view in part.slicing.views(part.array))
    mine = sum(int(view.view(np.uint32).sum(dtype=np.uint64)) for view in views)
    return f"{sum(topology.current().world.gather(mine)) % 2**64:x}"
