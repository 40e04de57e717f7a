"""The built-in models and their modules. Each is imported when it is first used, so that a config needs no Paddle."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppfleetx.models.build import build_module
    from ppfleetx.models.common.spec import LanguageSpec
    from ppfleetx.models.registry import register_family
    from ppfleetx.models.tasks.image_classification import GeneralClsModule
    from ppfleetx.models.tasks.language_modeling import CausalLMModule, GPTModule

__all__ = ["CausalLMModule", "GPTModule", "GeneralClsModule", "LanguageSpec", "build_module", "register_family"]
_FILES = {
    "CausalLMModule": "tasks.language_modeling",
    "GPTModule": "tasks.language_modeling",
    "GeneralClsModule": "tasks.image_classification",
    "LanguageSpec": "common.spec",
    "build_module": "build",
    "register_family": "registry",
}


def __getattr__(name: str) -> Any:
    if name not in _FILES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_FILES[name]}"), name)
