"""The `Model` keys of `DistillModule`."""

from __future__ import annotations

from typing import Literal
from urllib.parse import urlsplit

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from ppfleetx.config.model_keys import LanguageKeys
from ppfleetx.config.rollout_keys import RolloutKeys
from ppfleetx.config.section import Section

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
