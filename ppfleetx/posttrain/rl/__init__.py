"""Reinforcement learning: GRPO and PPO."""

from ppfleetx.posttrain.rl.module import GRPOModule
from ppfleetx.posttrain.rl.ppo import PPOModule

__all__ = ["GRPOModule", "PPOModule"]
