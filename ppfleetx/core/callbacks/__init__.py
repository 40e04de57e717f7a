"""Policy: when to log, evaluate, save and stop."""

from ppfleetx.core.callbacks.base import Callback, Step

__all__ = ["Callback", "Step"]
