"""The built-in models and their modules. Each is imported when it is first used, so that a config needs no Paddle."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppfleetx.models.build import build_module as build_module
    from ppfleetx.models.common.blocks import MLP as MLP
    from ppfleetx.models.common.experts import WithExperts as WithExperts
    from ppfleetx.models.common.spec import LanguageSpec as LanguageSpec
    from ppfleetx.models.llama.model import Llama as Llama
    from ppfleetx.models.registry import register_family as register_family
    from ppfleetx.models.tasks.image_classification import GeneralClsModule as GeneralClsModule
    from ppfleetx.models.tasks.language_modeling import CausalLMModule as CausalLMModule
    from ppfleetx.models.tasks.language_modeling import GPTModule as GPTModule
    from ppfleetx.models.tasks.masked_lm import MaskedLMModule as MaskedLMModule
    from ppfleetx.models.tasks.sequence_classification import (
        SequenceClassificationModule as SequenceClassificationModule,
    )

_FILES = {
    "Llama": "llama.model",
    "MLP": "common.blocks",
    "CausalLMModule": "tasks.language_modeling",
    "GPTModule": "tasks.language_modeling",
    "GeneralClsModule": "tasks.image_classification",
    "LanguageSpec": "common.spec",
    "MaskedLMModule": "tasks.masked_lm",
    "SequenceClassificationModule": "tasks.sequence_classification",
    "WithExperts": "common.experts",
    "build_module": "build",
    "register_family": "registry",
}
__all__ = list(_FILES)


def __getattr__(name: str) -> Any:
    if name not in _FILES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_FILES[name]}"), name)
