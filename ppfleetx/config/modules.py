"""The built-in modules by name, and those of PaddleFleetX that are refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from ppfleetx.config.naming import is_users_own
from ppfleetx.config.schema.model import ClassifierKeys, LanguageKeys
from ppfleetx.config.schema.posttrain import DistillKeys, GRPOKeys, PPOKeys

MODULES: dict[str, type[BaseModel]] = {
    "CausalLMModule": LanguageKeys,
    "GPTModule": LanguageKeys,
    "GPTGenerationModule": LanguageKeys,
    "GPTEvalModule": LanguageKeys,
    "GeneralClsModule": ClassifierKeys,
    "DistillModule": DistillKeys,
    "GRPOModule": GRPOKeys,
    "PPOModule": PPOKeys,
}

_OWN_MODULE = "Write it as a module of your own, and name it as path/file.py:Class."
REFUSED_MODULES: dict[str, str] = {
    "ErnieModule": f"ERNIE is not implemented. {_OWN_MODULE}",
    "ErnieSeqClsModule": f"ERNIE is not implemented. {_OWN_MODULE}",
    "GPTFinetuneModule": "Its GLUE tasks are not implemented. To fine-tune on text, use GPTModule with JsonlDataset.",
    "MoEModule": f"Mixtures of experts are not implemented. {_OWN_MODULE}",
}


def has_own_module(config: Mapping[str, Any]) -> bool:
    """Without a name, the module is one that the user's script builds."""
    name = config["Model"].get("module")
    return name is None or is_users_own(name)
