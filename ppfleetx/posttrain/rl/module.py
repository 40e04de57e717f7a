"""What GRPO and PPO share (sample, score, and update by the clipped ratio), and GRPO, which adds little."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from ppfleetx import ops
from ppfleetx.checkpoint import Checkpoint
from ppfleetx.config.schema.posttrain import GRPOKeys, PPOKeys
from ppfleetx.core import Learner, Loss, Run
from ppfleetx.core.types import Hook, Totals, Update
from ppfleetx.data.datasets.prompts import Prompt
from ppfleetx.data.loading.batches import GlobalBatch
from ppfleetx.distributed import topology
from ppfleetx.distributed.rng import derive_seed
from ppfleetx.errors import DataError
from ppfleetx.log import notice
from ppfleetx.models.tasks.language_modeling import CausalLMModule
from ppfleetx.posttrain.rl.experience import Experience
from ppfleetx.posttrain.rl.formulas import group_advantages, kl_estimate, policy_loss
from ppfleetx.posttrain.rl.rewards import Rewards
from ppfleetx.posttrain.roles import FrozenRole, PostTrainingModule, check_reads_same_tokens, continued_checkpoint
from ppfleetx.posttrain.rollout import Rollout
from ppfleetx.posttrain.rollout.record import rollout_totals

_FILLER = Rollout(Prompt((0,), {}, "a filler"), [0, 0], [False, True], [0.0])


class PolicyModule(PostTrainingModule):
    """A batch is prompts. A step samples `group_size` rollouts for each, and weighs all their tokens alike."""

    settings: GRPOKeys | PPOKeys
    frozen_role = "reference"
    _reference: Learner | None = None

    def setup(self, engine: Run) -> None:
        super().setup(engine)
        if engine.mode in ("export", "inference"):
            return
        self._seed = engine.configs.Global.seed
        readers = [engine.learner]
        if engine.mode == "train":
            continued = continued_checkpoint(engine)
            if self.settings.kl_coef:
                role = FrozenRole(engine.configs, "reference", continued)
                self._reference = role.build(CausalLMModule)
                self._frozen_record = role.record
                check_reads_same_tokens(self._reference.module, self, "reference")
            elif self.settings.reference is not None:
                notice("Model.reference has no effect while Model.kl_coef is 0.")
            readers += [learner for learner in (self._reference, self.build_critic(engine, continued)) if learner]
        self._max_positions = min(learner.module.model.spec.max_positions for learner in readers)
        self._start_sampling(engine, self.settings.rollout, self._max_positions)
        self._rewards = Rewards(self.settings.reward, engine.configs, self.tokenizer)

    def build_critic(self, engine: Run, continued: Checkpoint | None) -> Learner | None:
        return None

    def find_advantages(self, batch: GlobalBatch, rewards: Sequence[np.ndarray]) -> Totals:
        """Give each micro-batch's `Experience` its `advantages`. Returns metrics to log, over all ranks."""
        raise NotImplementedError

    def run_update(self, learner: Learner, batch: GlobalBatch) -> Update:
        groups, rewards = self._sample(batch, self.settings.group_size, greedy=False)
        self._plots.rollouts = [rollout for group in groups for rollout in group]
        packed = self._packed_length(groups)
        batch = batch.holding([Experience.of(group or [_FILLER], packed) for group in groups])
        for micro, group in zip(batch.micro_batches, groups, strict=True):
            micro.batch.per_token["sampled"] = np.concatenate([rollout.logprobs for rollout in group or [_FILLER]])
            if self._reference is not None:
                with self._reference.predicting():
                    reference = token_logprobs(self._reference.module, micro.batch, self.settings.rollout.temperature)
                micro.batch.per_token["reference"] = reference.numpy()
        metrics = Totals.of([self.find_advantages(batch, rewards), _rollout_metrics(groups, rewards)])
        update = repeat_updates(learner, batch, self.settings.updates_per_rollout)
        update.totals.include(metrics)
        return update

    def run_evaluation(self, learner: Learner, batch: GlobalBatch, hook: Hook) -> tuple[Totals, list[tuple[int, Any]]]:
        """Greedy rollouts. The loss is minus the reward, so that the best checkpoint has the lowest."""
        groups, rewards = self._sample(batch, 1, greedy=True)
        totals = _rollout_metrics(groups, rewards)
        totals.add("loss", -totals.sums["reward"][0], totals.sums["reward"][1])
        rows = [
            (int(sample), {"completion": rollout.completion, "reward": float(reward)})
            for micro, group, part in zip(batch.micro_batches, groups, rewards, strict=True)
            for sample, rollout, reward in zip(micro.sample_ids, group, part, strict=True)
        ]
        gathered = topology.current().data.gather(rows) if hook == "test_step" else []
        return totals, sorted((row for part in gathered for row in part), key=lambda row: row[0])

    def training_step(self, batch: Experience) -> Loss:
        settings = self.settings
        logprobs = token_logprobs(self, batch, settings.rollout.temperature)
        # The first update on a batch runs on the weights that sampled it.
        batch.per_token.setdefault("old", logprobs.numpy())
        old = batch.tensor("old")
        losses, clipped = policy_loss(logprobs, old, batch.tensor("advantages"), settings.clip_range)
        metrics = {"entropy": -old, "clipped": clipped.astype("float32")}
        if settings.rollout.temperature == 1:
            metrics["logprob_gap"] = (old - batch.tensor("sampled")).abs()
        if "reference" in batch.per_token:
            metrics["kl"] = kl_estimate(logprobs, batch.tensor("reference"))
            losses = losses + settings.kl_coef * metrics["kl"]
        return batch.loss(losses, **metrics)

    def sample_texts(self) -> Mapping[str, str]:
        return super().sample_texts() if self.settings.sample_prompts else {}

    def _sample(self, batch: GlobalBatch, count: int, greedy: bool) -> tuple[list[list[Rollout]], list[np.ndarray]]:
        """For each micro-batch, `count` rollouts for each of its prompts in turn, and their rewards."""
        prompts, seeds, ends = [], [], [0]
        for micro in batch.micro_batches:
            if not isinstance(micro.batch, list) or not all(isinstance(item, Prompt) for item in micro.batch):
                raise DataError(f"{type(self).__name__} learns from prompts. Set the dataset's name to PromptDataset.")
            for sample, prompt in zip(micro.sample_ids, micro.batch, strict=False):  # A filler has no ids.
                keys = (self._seed, "rollout", batch.position["samples"], int(sample))
                prompts += [prompt] * count
                seeds += [derive_seed(*keys, copy) for copy in range(count)]
            ends.append(len(prompts))
        rollouts = self._collector.collect(prompts, seeds, greedy)
        rewards = self._rewards(rollouts, seeds)
        parts = [slice(start, stop) for start, stop in itertools.pairwise(ends)]
        return [rollouts[part] for part in parts], [rewards[part] for part in parts]

    def _packed_length(self, groups: Sequence[Sequence[Rollout]]) -> int | None:
        """Attention may cost the square of this, so it is kept near the longest rollout."""
        longest = max((len(rollout.token_ids) for group in groups for rollout in group), default=2)
        return min(self._max_positions, 2 * longest) if self.settings.packing else None


class GRPOModule(PolicyModule):
    """A rollout's advantage is its reward against the others of its prompt."""

    config_schema = GRPOKeys
    settings: GRPOKeys

    def find_advantages(self, batch: GlobalBatch, rewards: Sequence[np.ndarray]) -> Totals:
        mine = Totals()
        for micro, part in zip(batch.micro_batches, rewards, strict=True):
            advantages = group_advantages(part.reshape(-1, self.settings.group_size), self.settings.scale_advantages)
            mine.add("equal_groups", float((~advantages.any(axis=1)).sum()), len(advantages))
            each = advantages.reshape(-1) if micro.samples else np.zeros(1)
            micro.batch.per_token["advantages"] = np.repeat(each, micro.batch.lengths)
        return Totals.of(topology.current().data.gather(mine))


def token_logprobs(module: Any, experience: Experience, temperature: float) -> paddle.Tensor:
    """Of the own tokens, under the distribution that sampling at `temperature` draws from. The head is chunked."""
    hidden = module.model.norm(module._run_layers(experience))
    if temperature != 1:  # The head has no bias, so this divides the logits.
        hidden = ops.to_float32(hidden) / temperature
    return -experience.pick(module._token_losses(hidden, experience))


def repeat_updates(learner: Learner, batch: GlobalBatch, count: int) -> Update:
    """They are one step: the schedule advances once, if any of them is applied."""
    updates = []
    for _ in range(count):
        learner.backward(batch)
        updates.append(learner.step(advance_schedule=False))
    applied = [update for update in updates if not update.skipped]
    if not applied:
        return updates[-1]
    learner.rate.after_update()
    totals = Totals.of(update.totals for update in applied)
    totals.tokens = applied[0].totals.tokens
    return dataclasses.replace(applied[-1], totals=totals)


def _rollout_metrics(groups: Sequence[Sequence[Rollout]], rewards: Sequence[np.ndarray]) -> Totals:
    rollouts = [rollout for group in groups for rollout in group]
    return rollout_totals(rollouts, reward=(float(sum(part.sum() for part in rewards)), len(rollouts)))
