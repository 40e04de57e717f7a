"""The built-in models and their modules."""

from ppfleetx.models.build import build_module
from ppfleetx.models.tasks.image_classification import GeneralClsModule
from ppfleetx.models.tasks.language_modeling import CausalLMModule, GPTModule

__all__ = ["CausalLMModule", "GPTModule", "GeneralClsModule", "build_module"]
