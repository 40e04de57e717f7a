"""Learning from pairs of a chosen and a rejected answer."""

from ppfleetx.posttrain.preference.dpo import DPOModule
from ppfleetx.posttrain.preference.reward import RewardModule

__all__ = ["DPOModule", "RewardModule"]
