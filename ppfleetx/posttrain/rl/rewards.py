"""What rollouts are worth, and the models that give one number for each token: critics and reward models."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ppfleetx import ops
from ppfleetx.config import Config
from ppfleetx.config.schema.posttrain import RewardKeys
from ppfleetx.core import Learner
from ppfleetx.data.datasets.collate import gpt_collate_fn, next_token_sample
from ppfleetx.data.loading.fetcher import blame
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.distributed import topology
from ppfleetx.distributed.plan import Plan
from ppfleetx.distributed.rng import preserved_streams, seed_streams
from ppfleetx.distributed.slices import TensorSource
from ppfleetx.distributed.topology import all_or_none
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.log import notice
from ppfleetx.models.common.blocks import Execution, written
from ppfleetx.models.common.causal_lm import CausalLM
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.hf.pretrained import Pretrained, spec_of
from ppfleetx.models.hf.weight_names import Weights
from ppfleetx.models.tasks.language_modeling import CausalLMModule
from ppfleetx.posttrain.roles import build_role
from ppfleetx.posttrain.rollout import Rollout
from ppfleetx.posttrain.rollout.collector import load_function


class ScoringModule(CausalLMModule):
    """A language model's backbone under a new layer of zeros."""

    def get_model(self) -> CausalLM:
        return _with_score(super().get_model())

    def scores(self, batch: Any) -> paddle.Tensor:
        """Of shape [batch, length]."""
        hidden = ops.to_float32(self.model.norm(self._run_layers(batch)))
        with ops.autocast("float32"):  # Advantages are small differences of these.
            return self.model.score(hidden).squeeze(-1)

    def parallel_plan(self) -> Plan:
        return dataclasses.replace(super().parallel_plan(), vocabulary=["embeddings.tokens"], head=["norm", "score"])

    def pretrained_weights(self) -> TensorSource | None:
        if (source := super().pretrained_weights()) is None:
            return None
        weights = Weights()
        weights.left_out = set(getattr(source, "left_out", ()))
        for name in source.shapes().keys() - {"head.weight"}:
            weights.take(name, source)
        weights.define("score.weight", (self.model.spec.hidden_size, 1), lambda box: np.zeros(box.shape, np.float32))
        return weights


class RewardModule(ScoringModule):
    """A published model for sequence classification, with one label."""

    def get_model(self) -> CausalLM:
        self._keys = written(self.configs["Model"])
        self._published = Pretrained(self._keys["pretrained"], scoring=True)
        self.tokenizer = self._published.tokenizer
        spec = spec_of(self._published, LanguageSpec)
        return _with_score(CausalLM(spec, Execution.from_config(self.configs, spec.num_layers)))

    def pretrained_weights(self) -> TensorSource:
        return self._published.weights()


class _Score(nn.Layer):
    """Not a `Linear`, whose weight would be kept in half precision."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = self.create_parameter([width, 1], default_initializer=nn.initializer.Constant(0.0))

    def forward(self, hidden: paddle.Tensor) -> paddle.Tensor:
        return ops.linear(hidden, self.weight)


def _with_score(model: CausalLM) -> CausalLM:
    del model.head
    model.score = _Score(model.spec.hidden_size)
    return model


class Rewards:
    def __init__(self, settings: RewardKeys, config: Config, tokenizer: Tokenizer | None) -> None:
        self._batch_size, self._policy_tokenizer = settings.batch_size, tokenizer
        self._function: Any = None
        if settings.function is not None:
            self._function = load_function(settings.function, {}, "Model.reward.function")
        self._learner: Any = None
        if settings.pretrained is not None:
            keys = written(settings.model_dump(include={"pretrained", "attn_implementation"}))
            self._learner = Learner(build_role(RewardModule, config, "reward", keys), config)
            theirs = self._learner.module.tokenizer
            if theirs is not None and tokenizer is None:
                raise ConfigError("Model.reward reads text, but the model has no tokenizer. Set Model.tokenizer.")
            self._reads_text = theirs is not None and not theirs.agrees_with(tokenizer)
            has_template = theirs is not None and theirs.chat_template
            self._reads_chats = has_template and (self._reads_text or not theirs.chats_like(tokenizer))
        else:
            for key in sorted(settings.model_fields_set & {"attn_implementation", "batch_size"}):
                notice(f"Model.reward.{key} has no effect without Model.reward.pretrained.")

    def __call__(self, rollouts: Sequence[Rollout], seeds: Sequence[int]) -> np.ndarray:
        """All ranks call this together."""
        rewards = np.zeros(len(rollouts))
        if self._function is not None:
            # Once for each tensor-parallel group, since a function may be slow, or answer differently each time.
            group = topology.current().same_samples
            mine = list(zip(rollouts, seeds, strict=True))[group.rank :: group.size]
            with preserved_streams():
                values = all_or_none(lambda: [self._call(rollout, seed) for rollout, seed in mine])
            for rank, part in enumerate(group.gather(values)):
                rewards[rank :: group.size] += part
        if self._learner is not None:
            scores = self._score(all_or_none(lambda: [self._tokens(rollout) for rollout in rollouts]))
            rewards += all_or_none(
                lambda: [_finite(score, one, "pretrained") for score, one in zip(scores, rollouts, strict=True)]
            )
        return rewards

    def _call(self, rollout: Rollout, seed: int) -> float:
        seed_streams(seed, "reward")
        try:
            value = self._function(rollout)
        except Exception as error:
            raise blame(f"Model.reward.function failed on {rollout.prompt.place}", error) from error
        return _finite(value, rollout, "function")

    def _tokens(self, rollout: Rollout) -> list[int]:
        module, ids = self._learner.module, rollout.token_ids
        if self._reads_chats and rollout.prompt.messages is not None:
            messages = list(rollout.prompt.messages)
            for index, turn in enumerate(rollout.turns):
                messages.append({"role": "assistant", "content": turn})
                messages += [{"role": "user", "content": reply} for reply in rollout.replies[index : index + 1]]
            _, text = module.tokenizer.template(rollout.prompt.variables).fit(messages)
            ids = module.tokenizer.encode(text, special_tokens=False)
        elif self._reads_text:
            assert self._policy_tokenizer is not None
            ids = module.tokenizer.encode(self._policy_tokenizer.decode(ids))
        spec = module.model.spec
        # transformers trains the score at the last token that is not padding, and many pad with their end token.
        while len(ids) > 1 and ids[-1] == spec.carried.get("pad_token_id"):
            ids = ids[:-1]
        if not 0 < len(ids) <= spec.max_positions or max(ids) >= spec.vocab_size:
            raise DataError(
                f"{rollout.prompt.place}: Model.reward cannot read a rollout of {len(ids)} tokens. It has "
                f"{spec.max_positions} positions and {spec.vocab_size} tokens. Lower Model.rollout.max_new_tokens."
            )
        return ids

    def _score(self, rows: list[list[int]]) -> list[float]:
        """The model's output at each row's last token."""
        scores: list[float] = []
        with self._learner.predicting():
            for start in range(0, len(rows), self._batch_size):
                part = [np.array(ids) for ids in rows[start : start + self._batch_size]]
                batch = gpt_collate_fn([next_token_sample(ids, ids, np.ones(len(ids))) for ids in part])
                found = self._learner.module.scores(batch).numpy()
                scores += [float(found[row, len(ids) - 1]) for row, ids in enumerate(part)]
        return scores


def _finite(value: Any, rollout: Rollout, key: str) -> float:
    if not isinstance(value, int | float | np.number | np.bool_) or not math.isfinite(value):
        raise DataError(
            f"Model.reward.{key} gave {value!r:.60} for {rollout.prompt.place}, where the model wrote "
            f"{rollout.completion!r:.200}. A reward must be a finite number."
        )
    return float(value)
