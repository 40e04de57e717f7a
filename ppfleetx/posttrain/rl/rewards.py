"""What rollouts are worth, and the models that give one number for each token: critics and reward models."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ppfleetx import device, ops
from ppfleetx.config import Config
from ppfleetx.config.schema.posttrain import RewardKeys
from ppfleetx.core import Learner
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.distributed import topology
from ppfleetx.distributed.plan import Plan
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
from ppfleetx.posttrain.rl.functions import RewardFunctions, finite
from ppfleetx.posttrain.roles import build_role
from ppfleetx.posttrain.rollout import Rollout
from ppfleetx.posttrain.rollout.experience import Experience
from ppfleetx.posttrain.rollout.scoring import join_shares, own_share, read_rows
from ppfleetx.posttrain.servers.command import Purpose
from ppfleetx.posttrain.servers.replicas import Replicas, logs_folder, servable


class ScoringModule(CausalLMModule):
    """A language model's backbone under a new layer of zeros."""

    def get_model(self) -> CausalLM:
        return _with_score(super().get_model())

    def scores(self, batch: Any) -> paddle.Tensor:
        """Of shape [batch, length]."""
        return self.scores_from_output(self._run_layers(batch))

    def pick_scores(self, output: Any, batch: Experience) -> paddle.Tensor:
        return batch.pick(self.scores_from_output(output))

    def scores_from_output(self, output: Any) -> paddle.Tensor:
        hidden = ops.to_float32(self.model.norm(output))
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

    def parallel_plan(self) -> Plan:
        """Data ranks score unequally many batches, so they cannot share experts."""
        plan = super().parallel_plan()
        return plan if topology.current().ep.size == 1 else dataclasses.replace(plan, experts=())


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
    """All ranks build and call it together."""

    def __init__(self, settings: RewardKeys, config: Config, tokenizer: Tokenizer | None) -> None:
        self._batch_size, self._policy_tokenizer = settings.batch_size, tokenizer
        self._functions = RewardFunctions(settings)
        self._weights = self._functions.weights | ({"model": settings.model_weight} if settings.pretrained else {})
        self._learner: Any = None
        self.servers: Replicas | None = None
        idle, reason = {"attn_implementation", "batch_size"}, "with Model.reward.server"
        if settings.pretrained is None:
            idle, reason = idle | {"model_weight"}, "without Model.reward.pretrained"
        elif settings.server is None:
            keys = written(settings.model_dump(include={"pretrained", "attn_implementation"}))
            self._learner, idle = Learner(build_role(RewardModule, config, "reward", keys), config), set()
            self._describe(self._learner.module.model.spec, self._learner.module.tokenizer)
        else:
            published = Pretrained(settings.pretrained, scoring=True)
            self._describe(spec_of(published, LanguageSpec), published.tokenizer)
            model = None if settings.server.url else servable(settings.pretrained, "Model.reward.pretrained")
            purpose = Purpose("reward", settings.server.engine, device.is_gpu())
            self.servers = Replicas(purpose, settings.server, logs_folder(config), model)
        for key in sorted(settings.model_fields_set & idle):
            notice(f"Model.reward.{key} has no effect {reason}.")

    def _describe(self, spec: LanguageSpec, theirs: Tokenizer | None) -> None:
        ours: Any = self._policy_tokenizer
        self._spec = spec
        self._tokenizer: Any = theirs
        if theirs is not None and ours is None:
            raise ConfigError("Model.reward reads text, but the model has no tokenizer. Set Model.tokenizer.")
        self._reads_text = theirs is not None and not theirs.agrees_with(ours)
        self._reads_chats = theirs and theirs.chat_template and (self._reads_text or not theirs.chats_like(ours))

    def __call__(self, rollouts: Sequence[Rollout], seeds: Sequence[int]) -> np.ndarray:
        return self.by_name(rollouts, seeds)["reward"]

    def by_name(self, rollouts: Sequence[Rollout], seeds: Sequence[int], group_size: int = 1) -> dict[str, np.ndarray]:
        """The `reward`, and each of its terms without its weight, under the names that the log gives them."""
        terms = self._functions(rollouts, seeds, group_size)
        if "model" in self._weights:
            scores = self._score(all_or_none(lambda: [self._tokens(rollout) for rollout in rollouts]))
            pairs = list(zip(scores, rollouts, strict=True))
            terms["model"] = np.array(all_or_none(lambda: [finite(*pair, "Model.reward.pretrained") for pair in pairs]))
        total = sum((self._weights[name] * values for name, values in terms.items()), np.zeros(len(rollouts)))
        is_plain = self._weights in ({"function": 1}, {"model": 1})
        return {"reward": total} | {f"reward_{name}": values for name, values in terms.items() if not is_plain}

    def _tokens(self, rollout: Rollout) -> list[int]:
        spec, ids = self._spec, rollout.token_ids
        if self._reads_chats and rollout.prompt.messages is not None:
            messages = list(rollout.prompt.messages)
            for index, turn in enumerate(rollout.turns):
                messages.append({"role": "assistant", "content": turn})
                messages += [{"role": "user", "content": reply} for reply in rollout.replies[index : index + 1]]
            _, text = self._tokenizer.template(rollout.prompt.variables).fit(messages)
            ids = self._tokenizer.encode(text, special_tokens=False)
        elif self._reads_text:
            assert self._policy_tokenizer is not None
            ids = self._tokenizer.encode(self._policy_tokenizer.decode(ids))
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
        if (servers := self.servers) is not None:
            mine = own_share(rows)
            return join_shares(servers.asking(lambda: servers.share_out(lambda api, ids: api.classify(ids), mine)))
        read = self._learner.module.pick_scores
        found = read_rows(self._learner, rows, self._batch_size, Experience.of_last_tokens, read)
        return [float(score) for (score,) in found]
