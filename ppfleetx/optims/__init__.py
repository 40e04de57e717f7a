"""Optimizers, schedules and mixed precision."""

from ppfleetx.optims.lr_scheduler import build_lr_scheduler
from ppfleetx.optims.optimizer import build_optimizer

__all__ = ["build_lr_scheduler", "build_optimizer"]
