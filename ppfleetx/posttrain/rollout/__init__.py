"""Sampling from the model in training."""

from ppfleetx.posttrain.rollout.collector import Collector
from ppfleetx.posttrain.rollout.engine import LocalEngine, RolloutEngine
from ppfleetx.posttrain.rollout.record import Rollout

__all__ = ["Collector", "LocalEngine", "Rollout", "RolloutEngine"]
