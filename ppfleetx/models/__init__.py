"""The built-in models and their modules."""

from ppfleetx.models.build import build_module
from ppfleetx.models.language_module import CausalLMModule, GPTModule
from ppfleetx.models.vit.module import GeneralClsModule

__all__ = ["CausalLMModule", "GPTModule", "GeneralClsModule", "build_module"]
