"""Generalised knowledge distillation."""

from ppfleetx.posttrain.distill.module import DistillModule

__all__ = ["DistillModule"]
