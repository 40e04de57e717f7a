"""What generates rollouts, and the engine that is our own generation."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
import paddle

from ppfleetx import ops
from ppfleetx.config import axes
from ppfleetx.config.schema.posttrain import RolloutKeys
from ppfleetx.core import Learner
from ppfleetx.distributed import topology
from ppfleetx.errors import ConfigError, ModuleError
from ppfleetx.generation import Completion, Generator, Sampling
from ppfleetx.models.common.blocks import Execution
from ppfleetx.models.common.causal_lm import CausalLM
from ppfleetx.models.hf.loading import set_weights


class RolloutEngine(Protocol):
    """Each rank builds one as `Class(learner, settings)`. A batch is `wake`, `update_weights`, `generate`, `sleep`."""

    def wake(self) -> None: ...

    def update_weights(self, weights: Iterable[tuple[str, np.ndarray]]) -> None:
        """Whole weights, gathered from the ranks as they are read. All ranks must read equally many."""

    def generate(self, prompts: Sequence[Sequence[int]], samplings: Sequence[Sampling]) -> list[Completion]:
        """Each needs `token_ids`, `text`, `logprobs` and `finish_reason`. Ranks may call it unequally often."""

    def sleep(self) -> None:
        """Give back what memory it can."""


class LocalEngine:
    """Our own generation: on the learner's weights where a rank has them all, else on a copy that sleep frees."""

    def __init__(self, learner: Learner, settings: RolloutKeys) -> None:
        is_split = axes.splits_weights(learner.config) or topology.current().pp.size > 1
        self._shared = None if is_split else learner.module.model
        self._module: Any = learner.module
        self._dtype = learner.precision.dtype
        self._budget = settings.cache_gb * 2**30
        self._prefix_cache_gb = settings.cache_gb / 2 if settings.max_turns > 1 else 0.0
        self._generator: Generator | None = None
        """It holds the earlier turns, and lasts until the weights are updated."""
        self.model: Any = None
        """None while asleep."""

    def wake(self) -> None:
        self.model, self._generator = self._shared, None
        if self.model is None:
            execution = Execution.from_config(self._module.configs, self._module.model.spec.num_layers)
            with paddle.LazyGuard():
                self.model = CausalLM(self._module.model.spec, execution)

    def update_weights(self, weights: Iterable[tuple[str, np.ndarray | paddle.Tensor]]) -> None:
        self._generator = None
        if self._shared is None:
            set_weights(self._awake(), weights, self._dtype)

    def generate(self, prompts: Sequence[Sequence[int]], samplings: Sequence[Sampling]) -> list[Completion]:
        model = self._awake()
        pairs = zip(prompts, samplings, strict=True)
        longest = max(len(prompt) + (sampling.max_new_tokens or model.spec.max_positions) for prompt, sampling in pairs)
        if self._generator is None:
            tokenizer = self._module.tokenizer
            self._generator = Generator(model, tokenizer, dtype=self._dtype, prefix_cache_gb=self._prefix_cache_gb)
        self._generator.max_batch_size = self.rows_in_budget(min(longest, model.spec.max_positions))
        return self._generator.generate(prompts, samplings)

    def sleep(self) -> None:
        self.model = self._generator = None
        ops.weights_changed()  # Forget the copy's casts.

    def rows_in_budget(self, length: int) -> int:
        spec = self._module.model.spec
        size = 4 if self._dtype != "bfloat16" else 2
        # Keys and values; twice, as prompts have a cache of their own while they join the batch.
        row_bytes = 2 * 2 * spec.num_layers * length * spec.kv_heads * spec.head_dim * size
        if row_bytes > self._budget:
            raise ConfigError(
                f"One text of {length} tokens needs {row_bytes / 2**30:.2g} GB of cache. Raise Model.rollout.cache_gb."
            )
        return max(int((self._budget - self._prefix_cache_gb * 2**30) // row_bytes), 1)

    def _awake(self) -> Any:
        if self.model is None:
            raise ModuleError("The rollout engine is asleep. Call wake, and then update_weights.")
        return self.model
