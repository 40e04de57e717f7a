"""The `Model` keys of the post-training modules: rollouts, GRPO, PPO and distillation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ppfleetx.config.schema.model import Attention, LanguageKeys
from ppfleetx.config.schema.section import Section
from ppfleetx.errors import ConfigError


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

    @classmethod
    def check_layout(cls, module: str, model: Mapping[str, Any], distributed: Mapping[str, Any]) -> None:
        if (stages := distributed.get("pp_degree")) not in (None, 1):
            raise ConfigError(
                f"Model.module: {module} cannot be combined with Distributed.pp_degree={stages}: "
                "its reference model and critic are not run through a pipeline. Use sharding or mp_degree."
            )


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


DivergenceName = Literal["forward_kl", "reverse_kl", "jsd"]


class TeacherServerKeys(Section):
    """A teacher behind `ppfleetx serve`, or another server that gives `prompt_logprobs` as vLLM does."""

    url: str
    """Such as `http://127.0.0.1:8000`, with or without `/v1`."""
    model: str | None = None
    """Its name on the server. Needed if the server has several."""
    api_key_env: str | None = None
    """The environment variable that holds the API key. The key itself stays out of configs and checkpoints."""
    timeout: PositiveFloat = 120.0
    """Seconds to wait for one answer."""
    retries: NonNegativeInt = 6
    """Further attempts after a passing fault. The pause doubles from 1 second, up to 30."""
    concurrency: PositiveInt = 8
    """Requests in flight from each data rank. Each holds one row."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.username or parts.password or parts.query:
            raise ValueError("must hold no user, password or query. Give a key through api_key_env")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or len(url.split()) > 1:
            raise ValueError("must be an address such as http://127.0.0.1:8000")
        return url


class DistillKeys(LanguageKeys):
    """Distillation. The other keys of `Model` describe the student. Dropout is off unless it is written."""

    teacher: LanguageKeys | None = None
    """A frozen model in the job, with the keys of `Model`. By default the model that the run started from."""
    teacher_server: TeacherServerKeys | None = None
    """A served teacher, in place of `teacher`. It needs `teacher_top_k`."""
    teacher_top_k: PositiveInt | None = None
    """Compare only the teacher's likeliest tokens, and all others as one. By default the whole vocabulary."""
    divergence: DivergenceName = "forward_kl"
    """`forward_kl` is KL(teacher, student), and `jsd` the generalised Jensen-Shannon divergence."""
    jsd_beta: float = Field(0.5, gt=0, lt=1)
    """The teacher's share of the mixture. Near 0 `jsd` acts as `forward_kl`, and near 1 as `reverse_kl`."""
    temperature: PositiveFloat = 1.0
    """Softens both distributions. The loss is not multiplied by its square."""
    sampled_share: float = Field(0.0, ge=0, le=1)
    """The share of each batch whose response the student writes itself. It needs `DistillDataset`."""
    rollout: RolloutKeys = Field(default_factory=RolloutKeys)

    @model_validator(mode="after")
    def _check_teacher(self) -> DistillKeys:
        if self.teacher_server is not None and self.teacher is not None:
            raise ValueError("has both teacher and teacher_server. Set one of them to null")
        if self.teacher_server is not None and self.teacher_top_k is None:
            raise ValueError("needs teacher_top_k with teacher_server, as a server gives only the likeliest tokens")
        return self

    @classmethod
    def check_layout(cls, module: str, model: Mapping[str, Any], distributed: Mapping[str, Any]) -> None:
        if (stages := distributed.get("pp_degree")) not in (None, 1) and model.get("sampled_share"):
            raise ConfigError(
                f"Model.sampled_share cannot be combined with Distributed.pp_degree={stages}: no rank of a "
                "pipeline has the whole student to sample from. Use sharding or mp_degree, or set sampled_share to 0."
            )
