"""The `Model` keys of the post-training modules: rollouts, GRPO, PPO and distillation."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar, Literal, get_args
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

from ppfleetx.config.schema import limits
from ppfleetx.config.schema.model import Attention, LanguageKeys
from ppfleetx.config.schema.section import Section

ServerEngine = Literal["vllm", "sglang"]
SERVER_ENGINES: tuple[str, ...] = get_args(ServerEngine)


class ServerKeys(Section):
    """vLLM or SGLang: a running server, or one that the job starts and ends."""

    url: str | list[str] | None = None
    """A running server such as `http://127.0.0.1:8000`, or a list of replicas. Without it the job starts its own."""
    model: str | None = None
    """Its name on the server. Needed if the server has several."""
    api_key_env: str | None = None
    """The environment variable that holds the API key. The key itself stays out of configs and checkpoints."""
    timeout: PositiveFloat = 120.0
    """Seconds to wait for one answer."""
    retries: NonNegativeInt = 6
    """Retries after a temporary failure, or restarts of the job's own server. The pause doubles from 1 second."""
    concurrency: PositiveInt = 8
    """Requests in flight from each rank. Each holds one row."""
    python: str | None = None
    """The Python in which the engine is installed. By default the job's own."""
    tensor_parallel_size: PositiveInt = 1
    """Devices for each server that the job starts."""
    replicas: limits.Workers = 1
    """Servers that the job starts on each of its machines, or in all if [Ray](ray.md) places them apart."""
    devices: list[NonNegativeInt] | None = None
    """Their GPUs, replica after replica, among those that the job sees. By default the first ones."""
    memory_fraction: float | None = Field(default=None, gt=0, le=1)
    """The share of each device's memory that such a server takes. By default the engine's own choice."""
    args: list[str | int | float] = Field(default_factory=list)
    """Further arguments for its command line. They override ours."""
    env: dict[str, str | int | float] = Field(default_factory=dict)
    """Further environment variables for it."""
    start_timeout: PositiveFloat = 1200.0
    """Seconds to wait for it to start."""

    for_own_server: ClassVar[frozenset[str]] = frozenset(
        ("python", "tensor_parallel_size", "replicas", "devices", "memory_fraction", "args", "env", "start_timeout")
    )

    @property
    def urls(self) -> list[str]:
        return [self.url] if isinstance(self.url, str) else list(self.url or ())

    def changed(self, keys: Iterable[str]) -> list[str]:
        """Those of the keys that differ from their defaults."""
        fields = type(self).model_fields
        return sorted(key for key in keys if getattr(self, key) != fields[key].get_default(call_default_factory=True))

    @field_validator("url")
    @classmethod
    def _check_url(cls, given: str | list[str] | None) -> str | list[str] | None:
        for url in [given] if isinstance(given, str) else [] if given is None else given or [""]:
            parts = urlsplit(url)
            if parts.username or parts.password or parts.query:
                raise ValueError("must hold no user, password or query. Give a key through api_key_env")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or len(url.split()) > 1:
                raise ValueError("must be an address such as http://127.0.0.1:8000")
        return given

    @model_validator(mode="after")
    def _check_devices(self) -> ServerKeys:
        count = self.replicas * self.tensor_parallel_size
        if self.devices is not None and len(self.devices) != count:
            raise ValueError(f"needs replicas times tensor_parallel_size devices, which is {count}")
        return self


class RolloutKeys(ServerKeys):
    """How the model in training is sampled. The keys of a server are for the engines `vllm` and `sglang`."""

    max_new_tokens: limits.Positions = 128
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
    """`local`, `vllm`, `sglang`, or your own class with the methods of `RolloutEngine`."""
    cache_gb: PositiveFloat = 1.0
    """The `local` engine's most memory for keys and values on each rank. It limits the texts generated at once.
    With several turns, half of it keeps the earlier ones."""
    timeout: PositiveFloat = 1200.0
    """Seconds to wait for one answer, or for new weights to load."""
    concurrency: PositiveInt = 128
    """Requests in flight from each rank. Each holds one turn of one rollout."""
    sleep: bool | None = None
    """Have the server give its device memory back while the trainer runs. By default on, unless `ahead` or apart."""
    weights_dir: str | None = None
    """Where weights are written for the server, which must see it at the same path. By default in `output_dir`."""
    merge_lora: bool = False
    """Under LoRA, send the merged weights and not the adapter."""
    max_logprob_gap: PositiveFloat | None = None
    """A larger `logprob_gap` stops the run. With a server, 0.01 by default, or 0.3 in half precision."""
    ahead: bool = False
    """Have the server sample the next step's rollouts while this step trains. For GRPO and PPO."""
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
        if self.ahead and self.engine not in SERVER_ENGINES:
            raise ValueError("can sample ahead only with the engine vllm or sglang")
        if self.ahead and self.sleep:
            raise ValueError("cannot both sleep and sample ahead while the trainer runs. Turn one of them off")
        if self.url is not None and self.engine == "local":
            raise ValueError("has a url, so it needs the engine vllm or sglang")
        return self


class RewardFunctionKeys(Section):
    """One term of the reward."""

    function: Any
    """`path/file.py:name` or `package.module:name`, from a `Rollout` to a number. It may be `async`."""
    weight: float = 1.0
    """Its factor in the sum. At 0 it is only logged."""
    batched: bool = False
    """The function takes a list of rollouts, in complete groups, and gives a number for each."""


class RewardServerKeys(ServerKeys):
    """The reward model on vLLM or SGLang: a running server, or one that the job starts and ends."""

    engine: ServerEngine = "vllm"
    """`vllm` or `sglang`."""


class RewardKeys(Section):
    """What a finished rollout is worth: the weighted sum of the functions' values and the model's score."""

    function: Any = None
    """`path/file.py:name` or `package.module:name`, from a `Rollout` to a number. It may be `async`."""
    functions: dict[str, RewardFunctionKeys] = Field(default_factory=dict)
    """Several by name, each `{function, weight, batched}`. Each is logged as `reward_NAME`."""
    concurrency: PositiveInt = 64
    """Calls of `async` functions in flight from each rank."""
    pretrained: str | None = None
    """A run of `RewardModule`, or the folder or hub name of a `ForSequenceClassification` model with one label."""
    model_weight: float = 1.0
    """The factor of that model's score in the sum."""
    server: RewardServerKeys | None = None
    """Run that model on a server, and not in the job."""
    attn_implementation: Attention | None = None
    """The reward model's attention kernel."""
    batch_size: limits.Batch = 16
    """Rollouts that the reward model scores at once."""

    @model_validator(mode="after")
    def _check_given(self) -> RewardKeys:
        if self.server is not None and self.pretrained is None:
            raise ValueError("needs pretrained beside server, for the model's tokenizer and config")
        if self.function is None and self.pretrained is None and not self.functions:
            raise ValueError("needs a function, a pretrained reward model, or both")
        for name in self.functions:
            if not name.isidentifier() or name in ("function", "model"):
                raise ValueError(f"cannot log a function as {name!r}. Use another name, of letters, digits and _")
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
    clip_range_high: PositiveFloat | None = None
    """The same upwards, if that differs, as in DAPO."""
    importance_cap: float = Field(2.0, ge=1)
    """With `rollout.ahead`, the largest factor by which a token is corrected for the older weights that sampled it."""
    updates_per_rollout: PositiveInt = 1
    """Optimizer updates on each batch of rollouts. Together they are one step."""
    packing: bool = True
    """Join rollouts into sequences without padding. It does not change the result."""


class GRPOKeys(PolicyKeys):
    """Group-relative policy optimisation."""

    group_size: limits.Copies = Field(8, ge=2)
    """Rollouts for each prompt."""
    scale_advantages: bool = True
    """Divide a group's centred rewards by their standard deviation. Dr. GRPO does not."""
    loss_average: Literal["tokens", "rollouts", "fixed_length"] = "tokens"
    """Over all tokens; over each rollout's mean; or as if each rollout had the most tokens allowed, as in Dr. GRPO."""
    ratio: Literal["token", "sequence"] = "token"
    """`sequence` clips the geometric mean of a rollout's ratios, as in GSPO."""
    mask_truncated: bool = False
    """A rollout that ran out of tokens carries no loss. Its reward still counts in its group."""
    resample_equal_groups: NonNegativeInt = 0
    """Sample a group of equal rewards again up to this many times. If it stays equal, it is left out of the loss."""


class PPOKeys(PolicyKeys):
    """Proximal policy optimisation with a critic."""

    group_size: limits.Copies = 1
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


class TeacherServerKeys(ServerKeys):
    """A teacher on vLLM, SGLang or `ppfleetx serve`: a running server, or one that the job starts and ends."""

    engine: ServerEngine = "vllm"
    """`vllm`, which also stands for `ppfleetx serve`, or `sglang`."""
    pretrained: str | None = None
    """The Hugging Face folder or hub name that the job's own server is to load."""

    for_own_server: ClassVar[frozenset[str]] = ServerKeys.for_own_server | {"pretrained"}

    @model_validator(mode="after")
    def _check_given(self) -> TeacherServerKeys:
        if self.url is None and self.pretrained is None:
            raise ValueError("needs the url of a running server, or a pretrained model to start one with")
        return self


class DistillKeys(LanguageKeys):
    """Distillation. The other keys of `Model` describe the student. Dropout is off unless it is written."""

    teacher: LanguageKeys | None = None
    """A frozen model in the job, with the keys of `Model`. By default the model that the run started from."""
    teacher_server: TeacherServerKeys | None = None
    """A served teacher, in place of `teacher`. It needs `teacher_top_k`."""
    teacher_top_k: PositiveInt | None = None
    """Compare only the teacher's likeliest tokens, and all others as one. By default the full vocabulary."""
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
        if self.rollout.ahead:
            raise ValueError("cannot sample ahead, which is for GRPO and PPO. Turn rollout.ahead off")
        return self


class DPOKeys(LanguageKeys):
    """Direct preference optimisation on a `PreferenceDataset`. Dropout is off unless it is written."""

    beta: PositiveFloat = 0.1
    """Scales the margin. A higher value keeps the model nearer its reference. SimPO needs about 2 or more."""
    loss_type: Literal["sigmoid", "ipo", "simpo"] = "sigmoid"
    """DPO's own loss, IPO's square, or SimPO's, which has no reference."""
    simpo_gamma: NonNegativeFloat = 0.5
    """The margin that SimPO aims for."""
    reference: LanguageKeys | None = None
    """The frozen model, with the keys of `Model`. By default the model that the run started from."""


class RewardModelKeys(LanguageKeys):
    """A reward model, trained on a `PreferenceDataset`. Dropout is off unless it is written."""

    center_rewards_coefficient: NonNegativeFloat = 0.0
    """The weight of the square of a pair's summed rewards, which keeps rewards near 0."""
