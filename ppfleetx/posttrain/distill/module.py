"""Training a student on its teacher's distribution, over written responses and its own."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppfleetx import device, ops
from ppfleetx.config.schema.posttrain import DistillKeys
from ppfleetx.core import Learner, Loss, Run
from ppfleetx.core.types import Hook, Totals, Update
from ppfleetx.data.datasets.distill import DistillDataset, Examples
from ppfleetx.data.datasets.prompts import PromptDataset
from ppfleetx.data.loading.batches import GlobalBatch
from ppfleetx.distributed import topology
from ppfleetx.distributed.rng import derive_seed
from ppfleetx.errors import ConfigError, DataError, ModuleError
from ppfleetx.log import notice
from ppfleetx.posttrain.distill.loss import Divergence, token_losses, weighted_loss
from ppfleetx.posttrain.distill.served import ServedTeacher
from ppfleetx.posttrain.distill.teacher import DistillBatch, LocalTeacher, Teacher, as_sampled, as_written
from ppfleetx.posttrain.roles import FrozenRole, PostTrainingModule, continued_checkpoint
from ppfleetx.posttrain.rollout import Rollout
from ppfleetx.posttrain.rollout.record import rollout_totals
from ppfleetx.posttrain.rollout.served import ServedEngine
from ppfleetx.posttrain.servers.replicas import Closing, logs_folder

_KL = Divergence("forward_kl")


class DistillModule(PostTrainingModule):
    """The loss is the mean divergence over the response tokens of the global batch. Checkpoints hold the student."""

    config_schema = DistillKeys
    settings: DistillKeys
    frozen_role = "teacher"

    def setup(self, engine: Run) -> None:
        super().setup(engine)
        if engine.mode in ("export", "inference"):
            return
        settings, self._seed = self.settings, engine.configs.Global.seed
        self._divergence = Divergence(settings.divergence, settings.jsd_beta, settings.temperature)
        if "jsd_beta" in settings.model_fields_set and settings.divergence != "jsd":
            notice(f"Model.jsd_beta has no effect while Model.divergence is {settings.divergence}.")
        if "rollout" in settings.model_fields_set and not settings.sampled_share:
            notice("Model.rollout has no effect while Model.sampled_share is 0.")
        if settings.sampled_share:
            self._start_sampling(engine, settings.rollout, self.model.spec.max_positions)
        self._teacher: Teacher
        if settings.teacher_server is not None and settings.teacher_top_k is not None:
            served = ServedTeacher(settings.teacher_server, settings.teacher_top_k, self, logs_folder(engine.configs))
            self._teacher = served
            engine.callbacks.append(Closing(served.servers))
            if settings.sampled_share and isinstance(sampler := self._collector.engine, ServedEngine):
                for api in served.servers.apis:
                    sampler.check_may_teach(api.client.url)
        else:
            role = FrozenRole(engine.configs, "teacher", continued_checkpoint(engine))
            self._teacher = LocalTeacher(role, settings.teacher_top_k)
            self._frozen_record = role.record
        self._teacher.check_student(self)
        self._trains = engine.mode == "train"

    def check_dataset(self, dataset: Any) -> None:
        if isinstance(dataset, PromptDataset):
            raise ConfigError("DistillModule reads prompts from DistillDataset. Change the dataset's name to that.")
        tokenizer, teacher, settings = self.tokenizer, self._teacher, self.settings
        super().check_dataset(dataset)
        if self.tokenizer is not tokenizer:
            teacher.check_student(self)
        privileged = False
        if isinstance(dataset, DistillDataset):
            dataset.check_fits(teacher.vocab_size, teacher.max_positions, "teacher")
            privileged = any(student is not theirs for student, theirs in dataset.examples)
            self._check_responses(dataset)
        elif hasattr(dataset, "check_fits"):
            try:
                dataset.check_fits(teacher.vocab_size, teacher.max_positions)
            except DataError as error:
                raise DataError(f"The data does not fit the teacher. {error}") from None
        is_own_teacher = settings.teacher_server is None and not (settings.teacher and settings.teacher.pretrained)
        if self._trains and is_own_teacher and not privileged:
            notice(
                "The teacher is the model that the run started from, and this data has no prompts for it, so it has "
                "nothing to teach. Set Model.teacher.pretrained, or give DistillDataset's rows a teacher_prompt."
            )

    def _check_responses(self, dataset: DistillDataset) -> None:
        share = self.settings.sampled_share
        bare = next((student.prompt for student, _ in dataset.examples if student.response is None), None)
        if bare is not None and not share:
            raise DataError(f"{bare.place}: the row has no response. Add one, or set Model.sampled_share.")
        if bare is not None and share < 1:
            notice(f"{bare.place} has no response. Such rows are always sampled, whatever Model.sampled_share is.")

    # A global batch

    def run_update(self, learner: Learner, batch: GlobalBatch) -> Update:
        taught, metrics = self._prepare(batch, training=True)
        update = learner.update(taught)
        update.totals.include(metrics)
        return update

    def run_evaluation(self, learner: Learner, batch: GlobalBatch, hook: Hook) -> tuple[Totals, list[tuple[int, Any]]]:
        """On the written responses. A row without one is continued greedily."""
        return learner.evaluate(self._prepare(batch, training=False)[0], hook)

    def _prepare(self, batch: GlobalBatch, training: bool) -> tuple[GlobalBatch, Totals]:
        """The student's batches with their targets, and metrics on what was sampled."""
        metrics = Totals()
        if isinstance(batch.micro_batches[0].batch, Examples):
            sampled: dict[int, Rollout] = {}
            if self.settings.sampled_share:
                sampled = self._sample(batch, training)
                rows = sum(micro.samples for micro in batch.micro_batches)
                metrics = rollout_totals(list(sampled.values()), sampled=(len(sampled), rows))
            ours, theirs = self._lay_out(batch, sampled)
        elif training and self.settings.sampled_share:
            raise ConfigError("Model.sampled_share needs prompts. Set the dataset's name to DistillDataset.")
        else:
            spec = self.model.spec
            ours = theirs = [
                DistillBatch.of_batch(micro.batch, spec, not micro.samples) for micro in batch.micro_batches
            ]
        self._teacher.teach(batch.holding(theirs))
        for one, taught in zip(ours, theirs, strict=True):
            one.targets = taught.targets
        return batch.holding(ours), metrics

    def _sample(self, batch: GlobalBatch, training: bool) -> dict[int, Rollout]:
        """By sample id. Which rows are sampled, and from what seeds, is the same in every layout."""
        keys = (self._seed, "distill", batch.position["samples"])
        prompts = {
            int(sample): example.student
            for micro in batch.micro_batches
            for sample, example in zip(micro.sample_ids, micro.batch.rows, strict=False)  # A filler has no ids.
        }
        chosen: set[int] = set()
        if training:
            everyones = {sample for part in topology.current().data.gather(list(prompts)) for sample in part}
            # Rounded up by chance, so that a share of less than one row is met on average.
            count = math.floor(self.settings.sampled_share * len(everyones) + derive_seed(*keys) % 2**20 / 2**20)
            chosen = set(sorted(everyones, key=lambda sample: derive_seed(*keys, "choice", sample))[:count])
        mine = [sample for sample, row in prompts.items() if sample in chosen or row.response is None]
        rollouts = []
        if any(topology.current().data.gather(bool(mine))):  # Otherwise no weights need gathering.
            seeds = [derive_seed(*keys, sample) for sample in mine]
            rollouts = self._collector.collect([prompts[sample].prompt for sample in mine], seeds, greedy=not training)
        if training:
            self._plots.rollouts = rollouts
        return dict(zip(mine, rollouts, strict=True))

    def _lay_out(
        self, batch: GlobalBatch, sampled: Mapping[int, Rollout]
    ) -> tuple[list[DistillBatch], list[DistillBatch]]:
        """The student's batches, and the teacher's."""
        ours: list[DistillBatch] = []
        theirs: list[DistillBatch] = []
        for micro in batch.micro_batches:
            pairs = [
                as_sampled(example, sampled[int(sample)], self._teacher.max_positions)
                if int(sample) in sampled
                else (as_written(example.student), as_written(example.teacher))
                for sample, example in zip(micro.sample_ids, micro.batch.rows, strict=False)
            ]
            if not pairs:
                pairs = [(filler := Rollout.start(micro.batch.rows[0].student.prompt), filler)]
                del filler.token_ids[1:], filler.own[1:]
            for batches, rollouts in zip((ours, theirs), zip(*pairs, strict=True), strict=True):
                longest = max(len(rollout.token_ids) for rollout in rollouts)
                batches.append(DistillBatch.of(rollouts, 2 * longest if micro.batch.packing else None))
        return ours, theirs

    # A micro-batch

    def loss_from_output(self, output: Any, batch: Any) -> Loss:
        hidden, on_host = self._pick(output, batch), batch.weights()
        weights = device.to_tensor(on_host)
        total = weighted_loss(self.model.head, hidden, weights, batch.targets, self._divergence)
        metrics = {}
        if not self.training:
            is_kl = self.settings.divergence == "forward_kl" and self.settings.temperature == 1
            metrics["kl"] = total if is_kl else weighted_loss(self.model.head, hidden, weights, batch.targets, _KL)
        return Loss(total, float(on_host.sum(dtype=np.float64)), metrics)

    def predict_from_output(self, output: Any, batch: Any) -> Loss:
        """Each row's mean divergence, and the weight of the tokens that it is taken over."""
        losses = token_losses(self.model.head, self._pick(output, batch), batch.targets, self._divergence)
        on_host = batch.weights()
        losses = losses * device.to_tensor(on_host)
        sums, weights = ([float(row.sum()) for row in batch.by_row(values)] for values in (losses.numpy(), on_host))
        means = [total / weight if weight else None for total, weight in zip(sums, weights, strict=True)]
        return Loss(losses.sum(), sum(weights), predictions={"loss": means, "tokens": weights})

    def _pick(self, output: Any, batch: Any) -> Any:
        if not isinstance(batch, DistillBatch):
            raise ModuleError("DistillModule needs its teacher's targets. Run it with an EagerEngine.")
        return batch.pick(ops.to_float32(self.model.norm(output)))
