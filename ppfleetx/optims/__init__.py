"""Optimizers, schedules and mixed precision."""

from ppfleetx.optims.optimizers import build_optimizer
from ppfleetx.optims.schedules import build_lr_scheduler

__all__ = ["build_lr_scheduler", "build_optimizer"]
