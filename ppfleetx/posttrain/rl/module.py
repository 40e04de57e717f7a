"""What GRPO and PPO share (sample, score, and update by the clipped ratio), and GRPO, which adds little."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from ppfleetx import ops
from ppfleetx.checkpoint import Checkpoint
from ppfleetx.config.schema.posttrain import GRPOKeys, PPOKeys
from ppfleetx.core import Learner, Loss, Run
from ppfleetx.core.types import Hook, Totals, Update
from ppfleetx.data.datasets.prompts import Prompt, PromptDataset
from ppfleetx.data.loading.batches import GlobalBatch
from ppfleetx.distributed import topology
from ppfleetx.distributed.rng import derive_seed
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.log import notice
from ppfleetx.models.tasks.language_modeling import CausalLMModule
from ppfleetx.posttrain.rl.formulas import group_advantages, importance_weights, kl_estimate, policy_loss
from ppfleetx.posttrain.rl.rewards import Rewards
from ppfleetx.posttrain.roles import FrozenRole, PostTrainingModule, check_reads_same_tokens, continued_checkpoint
from ppfleetx.posttrain.rollout import Rollout
from ppfleetx.posttrain.rollout.ahead import SampledAhead
from ppfleetx.posttrain.rollout.experience import Experience
from ppfleetx.posttrain.rollout.record import rollout_totals
from ppfleetx.posttrain.rollout.scoring import logprobs_from_output, read_batches
from ppfleetx.posttrain.servers.replicas import Closing

_FILLER = Rollout(Prompt((0,), {}, "a filler"), [0, 0], [False, True], [0.0], trainer_logprobs=[0.0])
_LEFT_OUT = Rollout(_FILLER.prompt, [0, 0], [False, False])


@dataclasses.dataclass
class _Sampled:
    """A data rank's rollouts for a global batch, with each prompt's in a row."""

    prompts: list[Prompt]
    seeds: list[int]
    samples: list[int]
    """The place of each one's prompt in the dataset."""
    parts: list[slice]
    """Which are each micro-batch's."""
    rollouts: list[Rollout] = dataclasses.field(default_factory=list)
    rewards: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def split(self, values: Any) -> list[Any]:
        return [values[part] for part in self.parts]

    def totals(self) -> Totals:
        sums = {name: (float(values.sum()), len(values)) for name, values in self.rewards.items()}
        return rollout_totals(self.rollouts, **sums)


class PolicyModule(PostTrainingModule):
    """A batch is prompts. A step samples `group_size` rollouts for each, and weighs all their tokens alike."""

    settings: GRPOKeys | PPOKeys
    frozen_role = "reference"
    _reference: Learner | None = None
    _ahead: SampledAhead | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if isinstance(keys := vars(cls).get("keys"), type):  # The first release's name for it.
            cls.config_schema = keys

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
                self._reference.module._compact_like(self)
                self._frozen_record = role.record
                check_reads_same_tokens(self._reference.module, self, "reference")
            elif self.settings.reference is not None:
                notice("Model.reference has no effect while Model.kl_coef is 0.")
            readers += [learner for learner in (self._reference, self.build_critic(engine, continued)) if learner]
        self._max_positions = min(learner.module.model.spec.max_positions for learner in readers)
        self._start_sampling(engine, self.settings.rollout, self._max_positions, self.settings.group_size)
        self._rewards = Rewards(self.settings.reward, engine.configs, self.tokenizer)
        self._peek_batch = engine._peek_batch
        if self._rewards.servers is not None:
            engine.callbacks.append(Closing(self._rewards.servers))
        if "importance_cap" in self.settings.model_fields_set and not self.settings.rollout.ahead:
            notice("Model.importance_cap has no effect without Model.rollout.ahead.")
        if self.settings.updates_per_rollout == 1:
            idle = {"clip_range", "clip_range_high"}
            if getattr(self.settings, "ratio", "token") == "sequence" and not self.settings.rollout.ahead:
                idle.add("ratio")  # Ahead, it also averages a rollout's importance weights in the gradient.
            for key in sorted(idle & self.settings.model_fields_set):
                notice(f"Model.{key} has no effect while Model.updates_per_rollout is 1, as every ratio is then 1.")

    def check_dataset(self, dataset: Any) -> None:
        super().check_dataset(dataset)
        prompts = map(dataset.__getitem__, range(len(dataset))) if isinstance(dataset, PromptDataset) else ()
        if (prompt := next((one for one in prompts if one.images), None)) is not None:
            self._check_image_is_seen(prompt)

    def _check_image_is_seen(self, prompt: Prompt) -> None:
        if (engine := self.settings.rollout.engine) != "local":
            raise ConfigError(
                f"{prompt.place} has an image, and Model.rollout.engine: {engine} is sent only token ids. Use local."
            )
        if self.settings.reward.pretrained is not None:
            raise ConfigError(
                f"{prompt.place} has an image, which Model.reward.pretrained cannot see. Use a reward function."
            )

    def build_critic(self, engine: Run, continued: Checkpoint | None) -> Learner | None:
        return None

    def find_advantages(self, batch: GlobalBatch, rewards: Sequence[np.ndarray]) -> Totals:
        """Give each micro-batch's `Experience` its `advantages`. Returns metrics to log, over all ranks."""
        raise NotImplementedError

    def update_critic(self, batch: GlobalBatch) -> Totals:
        return Totals()

    def run_update(self, learner: Learner, batch: GlobalBatch) -> Update:
        settings, sampled = self.settings, self._plan(batch, self.settings.group_size)
        kept = None
        if self._ahead is not None:
            kept = self._ahead.take(batch.position["samples"], sampled.samples, sampled.prompts, settings.group_size)
        sampled.rollouts = self._collector.collect(sampled.prompts, sampled.seeds) if kept is None else kept
        # The server can begin at once, unless this step may need it again.
        resamples = getattr(settings, "resample_equal_groups", 0)
        finish = None if resamples else self._sample_ahead()
        sampled.rewards = self._rewards.by_name(sampled.rollouts, sampled.seeds, settings.group_size)
        metrics = sampled.totals()  # Before resampling, which would favour the groups that teach.
        learnt = self._choose(sampled, metrics)
        finish = finish or self._sample_ahead()
        self._plots.rollouts = sampled.rollouts

        batch = self._experience(batch, sampled.split(learnt))
        metrics.include(self.find_advantages(batch, sampled.split(sampled.rewards["reward"])))
        following: list[SampledAhead | None] = []
        update = repeat_updates(learner, batch, settings.updates_per_rollout, lambda: following.append(finish()))
        self._ahead = following[0]
        update.totals.include(Totals.of([metrics, self.update_critic(batch)]))
        return update

    def run_evaluation(self, learner: Learner, batch: GlobalBatch, hook: Hook) -> tuple[Totals, list[tuple[int, Any]]]:
        """Greedy rollouts. The loss is minus the reward, so that the best checkpoint has the lowest."""
        sampled = self._plan(batch, 1)
        sampled.rollouts = self._collector.collect(sampled.prompts, sampled.seeds, greedy=True)
        sampled.rewards = rewards = self._rewards.by_name(sampled.rollouts, sampled.seeds)
        totals = sampled.totals()
        totals.add("loss", -totals.sums["reward"][0], totals.sums["reward"][1])
        rows = [
            (sample, {"completion": rollout.completion, **{name: float(rewards[name][index]) for name in rewards}})
            for index, (sample, rollout) in enumerate(zip(sampled.samples, sampled.rollouts, strict=True))
        ]
        gathered = topology.current().data.gather(rows) if hook == "test_step" else []
        return totals, sorted((row for part in gathered for row in part), key=lambda row: row[0])

    def loss_from_output(self, output: Any, batch: Experience) -> Loss:
        settings = self.settings
        logprobs = logprobs_from_output(self, output, batch, settings.rollout.temperature)
        # The first update on a batch runs on the weights that sampled it, or with `rollout.ahead` on the next ones.
        batch.per_token.setdefault("old", logprobs.numpy())
        old, advantages = batch.tensor("old"), batch.tensor("advantages")
        lengths = batch.lengths if getattr(settings, "ratio", "token") == "sequence" else None
        with ops.autocast("float32"):
            losses, clipped = policy_loss(
                logprobs, old, advantages, settings.clip_range, settings.clip_range_high, lengths
            )
        metrics = {"entropy": -old, "clipped": clipped.astype("float32")}
        if settings.rollout.temperature == 1 and not self._collector.checks_gap:
            metrics["logprob_gap"] = (old - batch.tensor("sampled")).abs()
        if settings.rollout.ahead:
            metrics["importance"] = importance_weights(old, batch.tensor("behaviour"), settings.importance_cap)
            losses = losses * metrics["importance"]
        if "reference" in batch.per_token:
            metrics["kl"] = kl_estimate(logprobs, batch.tensor("reference"))
            losses = losses + settings.kl_coef * metrics["kl"]
        return batch.loss(losses * batch.tensor("scale") if "scale" in batch.per_token else losses, **metrics)

    def extra_state(self) -> dict[str, Any]:
        return super().extra_state() | ({"ahead": self._ahead.state()} if self._ahead else {})

    def load_extra_state(self, state: dict[str, Any]) -> None:
        super().load_extra_state(state)
        self._ahead = SampledAhead(**state["ahead"]) if "ahead" in state and self.settings.rollout.ahead else None

    def sample_texts(self) -> Mapping[str, str]:
        return super().sample_texts() if self.settings.sample_prompts else {}

    def _plan(self, batch: GlobalBatch, count: int) -> _Sampled:
        """`count` rollouts for each prompt, still to be sampled."""
        prompts, seeds, samples, ends = [], [], [], [0]
        for micro in batch.micro_batches:
            if not isinstance(micro.batch, list) or not all(isinstance(item, Prompt) for item in micro.batch):
                raise DataError(f"{type(self).__name__} learns from prompts. Set the dataset's name to PromptDataset.")
            for sample, prompt in zip(micro.sample_ids, micro.batch, strict=False):  # A filler has no ids.
                if prompt.images:  # A dataset of the user's own was not looked through.
                    self._check_image_is_seen(prompt)
                keys = (self._seed, "rollout", batch.position["samples"], int(sample))
                prompts += [prompt] * count
                seeds += [derive_seed(*keys, copy) for copy in range(count)]
                samples += [int(sample)] * count
            ends.append(len(prompts))
        return _Sampled(prompts, seeds, samples, [slice(start, stop) for start, stop in itertools.pairwise(ends)])

    def _sample_ahead(self) -> Callable[[], SampledAhead | None]:
        """Begin the next batch's rollouts, if that is asked for. The result waits for them."""
        if not self.settings.rollout.ahead or (batch := self._peek_batch()) is None:
            return lambda: None
        plan = self._plan(batch, self.settings.group_size)
        finish = self._collector.collect_ahead(plan.prompts, plan.seeds)
        return lambda: SampledAhead.of(batch.position["samples"], plan.samples, finish(), self.settings.group_size)

    def _choose(self, sampled: _Sampled, metrics: Totals) -> list[Rollout]:
        """The rollouts to learn from, with `_LEFT_OUT` in the places of the others."""
        return sampled.rollouts

    def _experience(self, batch: GlobalBatch, groups: Sequence[Sequence[Rollout]]) -> GlobalBatch:
        groups, packed = [group or [_FILLER] for group in groups], self._packed_length(groups)
        batches = [Experience.of(group, packed) for group in groups]
        for one, group in zip(batches, groups, strict=True):
            one.per_token["sampled"] = np.concatenate([rollout.logprobs for rollout in group])
            one.per_token["behaviour"] = np.concatenate([rollout.trainer_logprobs for rollout in group])
        if (reference := self._reference) is not None:
            temperature = self.settings.rollout.temperature
            read = functools.partial(logprobs_from_output, reference.module, temperature=temperature)
            for one, logprobs in zip(batches, read_batches(reference, batches, read), strict=True):
                one.per_token["reference"] = logprobs
        return batch.holding(batches)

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
        if self.settings.loss_average != "tokens":
            self._scale_losses(batch)
        return Totals.of(topology.current().data.gather(mine))

    def _scale_losses(self, batch: GlobalBatch) -> None:
        """Factors that turn the mean over the global batch's tokens into the mean that is asked for."""
        mine = [length for micro in batch.micro_batches if micro.samples for length in micro.batch.lengths if length]
        tokens, count = np.sum(topology.current().data.gather([sum(mine), len(mine)]), axis=0)
        longest = self.settings.rollout.max_new_tokens * self.settings.rollout.max_turns
        for micro in batch.micro_batches:
            lengths = np.repeat(micro.batch.lengths, micro.batch.lengths)
            divisors = lengths if self.settings.loss_average == "rollouts" else np.full_like(lengths, longest)
            micro.batch.per_token["scale"] = tokens / max(count, 1) / divisors

    def _choose(self, sampled: _Sampled, metrics: Totals) -> list[Rollout]:
        settings = self.settings
        left_out = np.zeros(len(sampled.rollouts), bool)
        if settings.resample_equal_groups:
            left_out = self._resample(sampled, metrics)
        return [
            _LEFT_OUT if is_equal or (settings.mask_truncated and rollout.truncated) else rollout
            for rollout, is_equal in zip(sampled.rollouts, left_out, strict=True)
        ]

    def _resample(self, sampled: _Sampled, metrics: Totals) -> np.ndarray:
        """For each rollout, whether its group's rewards are still equal afterwards."""
        size, data, count = self.settings.group_size, topology.current().data, 0
        sampled.rollouts, rewards = list(sampled.rollouts), sampled.rewards["reward"]

        def equal() -> np.ndarray:
            return np.repeat(~group_advantages(rewards.reshape(-1, size), scale=False).any(axis=1), size)

        for attempt in range(self.settings.resample_equal_groups):
            places = np.flatnonzero(equal()).tolist()
            if not any(data.gather(bool(places))):
                break
            seeds = [derive_seed(sampled.seeds[place], "again", attempt) for place in places]
            rollouts = self._collector.collect([sampled.prompts[place] for place in places], seeds)
            rewards[places] = self._rewards.by_name(rollouts, seeds, size)["reward"]
            for place, rollout in zip(places, rollouts, strict=True):
                sampled.rollouts[place] = rollout
            count += len(places)
        metrics.add("resampled", *np.sum(data.gather([count, len(rewards)]), axis=0).tolist())
        return equal()


def token_logprobs(module: Any, experience: Experience, temperature: float) -> paddle.Tensor:
    """Of the own tokens, for a subclass's `training_step`."""
    return logprobs_from_output(module, module._run_layers(experience), experience, temperature)


def repeat_updates(
    learner: Learner, batch: GlobalBatch, count: int, before_change: Callable[[], None] = lambda: None
) -> Update:
    """They are one step: the schedule advances once, if any of them is applied."""
    updates: list[Update] = []
    for _ in range(count):
        learner.backward(batch)
        if not updates:
            before_change()
        updates.append(learner.step(advance_schedule=False))
    applied = [update for update in updates if not update.skipped]
    if not applied:
        return updates[-1]
    learner.rate.after_update()
    totals = Totals.of(update.totals for update in applied)
    totals.tokens = applied[0].totals.tokens
    return dataclasses.replace(applied[-1], totals=totals)
