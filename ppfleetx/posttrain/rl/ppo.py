"""PPO: a token's advantage comes from the reward and a critic, which learns beside the policy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppfleetx.checkpoint import Checkpoint
from ppfleetx.config.schema.posttrain import PPOKeys
from ppfleetx.core import Learner, Loss, Run, loops
from ppfleetx.core.types import Totals
from ppfleetx.data.loading.batches import GlobalBatch
from ppfleetx.errors import CheckpointError
from ppfleetx.log import logger
from ppfleetx.optims.optimizer import create_optimizer, optimizer_settings
from ppfleetx.posttrain.rl.formulas import generalised_advantages, value_loss, whitened
from ppfleetx.posttrain.rl.module import PolicyModule, repeat_updates
from ppfleetx.posttrain.rl.rewards import ScoringModule
from ppfleetx.posttrain.roles import build_role, check_reads_same_tokens, role_keys
from ppfleetx.posttrain.rollout.experience import Experience
from ppfleetx.posttrain.rollout.scoring import read_batches


class CriticModule(ScoringModule):
    clip_range: float
    _learns_added_tokens = False

    def loss_from_output(self, output: Any, batch: Experience) -> Loss:
        values = self.pick_scores(output, batch)
        return batch.loss(value_loss(values, batch.tensor("values"), batch.tensor("returns"), self.clip_range))

    def count_tokens(self, batch: Any) -> int:
        return 0

    def count_flops(self, batch: Any) -> float:
        return 0.0


class PPOModule(PolicyModule):
    config_schema = PPOKeys
    settings: PPOKeys

    def build_critic(self, engine: Run, continued: Checkpoint | None) -> Learner:
        config, rate = engine.configs, self.settings.critic_lr
        if continued is not None:
            _require_critic(continued)
        # The checkpoint has the critic's weights, so the model that the run started from may be gone.
        keys = role_keys(config, "critic", None if continued is None else str(continued.path))
        module = build_role(CriticModule, config, "critic", keys)
        check_reads_same_tokens(module, self, "critic")
        module.clip_range = self.settings.value_clip_range
        settings = optimizer_settings(config)
        optimizer = create_optimizer(settings, module, rate or 0.0)
        schedule = None if rate else settings.lr
        self._critic = Learner(
            module, config, optimizer, schedule=schedule, pretrained=continued is None, averaged=False
        )
        if self.settings.rollout.offload_optimizer:
            self._critic.offload_optimizer("Model.rollout.offload_optimizer")
        engine.learners["critic"] = self._critic
        return self._critic

    def find_advantages(self, batch: GlobalBatch, rewards: Sequence[np.ndarray]) -> Totals:
        settings = self.settings
        batches = [micro.batch for micro in batch.micro_batches]
        estimates = read_batches(self._critic, batches, self._critic.module.pick_scores)
        for micro, part, estimate in zip(batch.micro_batches, rewards, estimates, strict=True):
            experience, per_token = micro.batch, micro.batch.per_token
            per_token["values"] = estimate
            pairs = zip(part if micro.samples else [0.0], experience.by_row(per_token["values"]), strict=True)
            per_token["advantages"] = np.concatenate(
                [
                    generalised_advantages(reward, values, settings.gamma, settings.gae_lambda)
                    for reward, values in pairs
                ]
            )
            per_token["returns"] = per_token["advantages"] + per_token["values"]

        real = [micro.batch.per_token["advantages"] for micro in batch.micro_batches if micro.samples]
        everyones = loops.gather(np.concatenate([np.zeros(0), *real]))
        for micro in batch.micro_batches:
            per_token = micro.batch.per_token
            per_token["advantages"] = whitened(per_token["advantages"], everyones.mean(), everyones.var())
        return Totals()

    def update_critic(self, batch: GlobalBatch) -> Totals:
        update, totals = repeat_updates(self._critic, batch, self.settings.updates_per_rollout), Totals()
        if update.skipped:
            logger.warning("The critic's update is skipped: %s.", update.skipped)
        else:
            totals.add("value_loss", *update.totals.sums["loss"])
        return totals


def _require_critic(checkpoint: Checkpoint) -> None:
    try:
        checkpoint.meta("critic")
    except CheckpointError:
        raise CheckpointError(
            f"{checkpoint.path} has no critic, so PPO cannot continue its run. To start from its weights, name it as "
            "Model.pretrained, and choose an Engine.save_load.output_dir of its own."
        ) from None
