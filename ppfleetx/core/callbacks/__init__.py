"""When to log, evaluate, save and stop."""

from ppfleetx.core.callbacks.base import Callback, Run
from ppfleetx.core.types import Step

__all__ = ["Callback", "Run", "Step"]
