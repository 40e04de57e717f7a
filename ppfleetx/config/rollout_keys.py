"""The `Model` keys of the modules that learn from their own samples."""

from __future__ import annotations

from typing import Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ppfleetx.config.model_keys import Attention, LanguageKeys
from ppfleetx.config.section import Section


class RolloutKeys(Section):
    """How the model in training is sampled."""

    max_new_tokens: PositiveInt = 128
    """In each turn."""
    temperature: PositiveFloat = 1.0
    """Evaluation is greedy."""
    top_k: NonNegativeInt = 0
    """0 keeps every token."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """1 keeps every token."""
    stop: list[str] = Field(default_factory=list)
    """Texts that end a turn, besides the model's own end token."""
    scheduler: Any = None
    """Answers each turn: `follow_ups`, or your own function or class. Without one there is a single turn."""
    max_turns: PositiveInt = 1
    """The model's turns in one rollout."""
    engine: Any = "local"
    """`local`, or your own class with the methods of `RolloutEngine`."""
    cache_gb: PositiveFloat = 1.0
    """The most memory for keys and values on each rank. It limits how many texts are generated at once."""
    offload_optimizer: bool = False
    """Keep the optimizer's state in host memory during rollouts."""
    plot_every: NonNegativeInt = 10
    """Steps between histograms of lengths and sample completions in VisualDL. 0 is never."""

    @model_validator(mode="after")
    def _check_turns(self) -> RolloutKeys:
        if (self.scheduler is None) != (self.max_turns == 1):
            raise ValueError("needs both a scheduler and max_turns above 1, or neither")
        if not all(self.stop):
            raise ValueError("must have no empty text in stop")
        return self


class RewardKeys(Section):
    """What a finished rollout is worth: the function's value plus the model's score, of those that are given."""

    function: Any = None
    """`path/file.py:name` or `package.module:name`, from a `Rollout` to a number."""
    pretrained: str | None = None
    """A Hugging Face folder or hub name of a `ForSequenceClassification` model with one label."""
    attn_implementation: Attention | None = None
    """The reward model's attention kernel."""
    batch_size: PositiveInt = 16
    """Rollouts that the reward model scores at once."""

    @model_validator(mode="after")
    def _check_given(self) -> RewardKeys:
        if self.function is None and self.pretrained is None:
            raise ValueError("needs a function, a pretrained reward model, or both")
        return self


class PolicyKeys(LanguageKeys):
    """What GRPO and PPO share. Dropout is off unless it is written."""

    rollout: RolloutKeys = Field(default_factory=RolloutKeys)
    reward: RewardKeys
    reference: LanguageKeys | None = None
    """The frozen model of the KL term, with the keys of `Model`. By default the model that the run started from."""
    kl_coef: NonNegativeFloat = 0.02
    """The weight of the KL term. At 0 no reference model is built."""
    clip_range: PositiveFloat = 0.2
    """How far a token's probability ratio may move from 1 before it stops counting."""
    updates_per_rollout: PositiveInt = 1
    """Optimizer updates on each batch of rollouts. Together they are one step."""
    packing: bool = True
    """Join rollouts into sequences without padding. It does not change the result."""


class GRPOKeys(PolicyKeys):
    """Group-relative policy optimisation."""

    group_size: int = Field(8, ge=2)
    """Rollouts for each prompt."""
    scale_advantages: bool = True
    """Divide a group's centred rewards by their standard deviation."""


class PPOKeys(PolicyKeys):
    """Proximal policy optimisation with a critic."""

    group_size: PositiveInt = 1
    """Rollouts for each prompt."""
    critic: LanguageKeys | None = None
    """The value model's backbone, with the keys of `Model`. By default the model that the run started from."""
    critic_lr: PositiveFloat | None = None
    """A constant rate for the critic. By default it follows `Optimizer.lr`."""
    gamma: float = Field(1.0, gt=0, le=1)
    """The discount for each token."""
    gae_lambda: float = Field(0.95, ge=0, le=1)
    """1 takes advantages from the reward alone; lower values trust the critic more."""
    value_clip_range: PositiveFloat = 0.2
    """How far a value may move from its estimate at the time of the rollout."""
