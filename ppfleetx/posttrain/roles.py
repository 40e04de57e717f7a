"""The further models of a run, such as a teacher, a reference or a critic, each with `Model` keys of its own."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, TypeVar

import paddle

from ppfleetx.config import AttrDict
from ppfleetx.core import BasicModule, Learner
from ppfleetx.errors import ConfigError, UserError
from ppfleetx.models.blocks import written
from ppfleetx.models.language_module import CausalLMModule
from ppfleetx.models.spec import SPEC_KEYS

M = TypeVar("M", bound=BasicModule)

_DESCRIBE_A_MODEL = SPEC_KEYS | {"pretrained", "tokenizer", "vocab_size_divisible_unit"}
_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def without_dropout(configs: Mapping[str, Any]) -> Any:
    """Dropout that is written stays."""
    changed: Any = copy.copy(configs)
    changed["Model"] = AttrDict(_DROPOUT | written(configs.get("Model")))
    return changed


def role_keys(config: Any, role: str) -> dict[str, Any]:
    """`Model.<role>`. Unless it names a pretrained model, it describes the one that the run started from."""
    own = written(config.Model.get(role))
    if "pretrained" in own:
        return _DROPOUT | own
    start = {key: value for key, value in written(config.Model).items() if key in _DESCRIBE_A_MODEL}
    if config.Engine.save_load.weights_only:
        start["pretrained"] = config.Engine.save_load.ckpt_dir
    return start | _DROPOUT | own


def build_role(kind: type[M], config: Any, role: str, keys: Mapping[str, Any]) -> M:
    # Without the run's folders, whose checkpoints hold the model in training.
    configs = AttrDict({"Global": config.Global, "Distributed": config.Distributed, "Model": dict(keys)})
    try:
        with paddle.LazyGuard():
            return kind(configs)
    except UserError as error:
        raise type(error)(f"Model.{role}: {error}") from None


def frozen_language_model(config: Any, role: str, student: CausalLMModule) -> Learner:
    """A model that scores the student's tokens, in the run's layout."""
    module = build_role(CausalLMModule, config, role, role_keys(config, role))
    check_reads_same_tokens(module, student, role)
    return Learner(module, config)


def check_reads_same_tokens(module: CausalLMModule, student: CausalLMModule, role: str) -> None:
    if module.tokenizer and student.tokenizer and not module.tokenizer.agrees_with(student.tokenizer):
        raise ConfigError(f"Model.{role} has another tokenizer than the model in training. Choose one with the same.")
    theirs, ours = module.model.spec.vocab_size, student.model.spec.vocab_size
    if theirs < ours:
        raise ConfigError(f"Model.{role} knows {theirs} tokens, and the model in training {ours}. Choose another.")


def refuse_loss_fn(module: BasicModule) -> None:
    if getattr(module, "loss_fn", None) is not None:
        raise ConfigError(f"{type(module).__name__} has a loss of its own, and would not use get_loss_fn. Remove it.")
