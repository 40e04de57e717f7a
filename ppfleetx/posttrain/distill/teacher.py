"""What a teacher is given and what it offers, and the one that is a frozen model in the job."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import paddle

from ppfleetx import ops
from ppfleetx.config import axes
from ppfleetx.core import Loss
from ppfleetx.data.datasets.distill import EncodedRow, Example
from ppfleetx.data.loading.batches import GlobalBatch
from ppfleetx.data.loading.language_batch import read_batch
from ppfleetx.errors import ConfigError
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.tasks.language_modeling import CausalLMModule
from ppfleetx.ops import loss
from ppfleetx.posttrain.distill.loss import Targets, TopTargets, WholeTargets, chunks, softmax
from ppfleetx.posttrain.roles import FrozenRole, check_reads_same_tokens
from ppfleetx.posttrain.rollout import Rollout
from ppfleetx.posttrain.rollout.experience import Experience


class DistillBatch(Experience):
    """The places at which student and teacher are compared. The nth of each predicts the same token."""

    targets: Targets | None = None
    """Set by the teacher, on the ranks that compute the loss."""

    @staticmethod
    def of_batch(batch: Any, spec: LanguageSpec, filler: bool) -> DistillBatch:
        checked = read_batch(batch, spec)
        checked = replace(checked, parts=checked.tensors)  # Hooks get four parts, with labels of -1 where no loss is.
        scored = (checked.loss_mask > 0) & (not filler)
        ours = DistillBatch(checked, np.flatnonzero(scored), scored.sum(axis=1).tolist())
        ours.extras = getattr(batch, "extras", {})
        return ours


def as_written(row: EncodedRow) -> Rollout:
    assert row.response is not None
    return Rollout(row.prompt, row.token_ids.tolist(), row.response.tolist())


def as_sampled(example: Example, rollout: Rollout, teachers_positions: int | None) -> tuple[Rollout, Rollout]:
    """The student's rollout, and the same after the teacher's prompt. Both end where the teacher's positions do."""
    ours, theirs = (Rollout.start(row.prompt) for row in example)
    start = len(ours.token_ids)
    stop = None if teachers_positions is None else start + teachers_positions - len(theirs.token_ids)
    for side in (ours, theirs):
        side.token_ids += rollout.token_ids[start:stop]
        side.own += rollout.own[start:stop]
    return ours, theirs


class Teacher(Protocol):
    """All ranks call each method together."""

    vocab_size: int
    max_positions: int | None

    def check_student(self, student: CausalLMModule) -> None:
        """Refuse one for which the same ids are other tokens."""

    def teach(self, batch: GlobalBatch) -> None:
        """Give each micro-batch, which is a `DistillBatch`, its targets."""


class LocalTeacher:
    """It has the run's layout, so its last stage and its part of the vocabulary lie where the student's do."""

    def __init__(self, role: FrozenRole, top_k: int | None) -> None:
        if "pretrained" not in role.keys:
            raise ConfigError(
                "There is no teacher. Set Model.teacher.pretrained or Model.teacher_server, "
                "or start from Model.pretrained to distil that model into itself."
            )
        self._learner = role.build(_TeacherModule)
        self._module = module = self._learner.module
        self.vocab_size: int = module.model.spec.vocab_size
        self.max_positions: int | None = module.model.spec.max_positions
        check_top_k(top_k, self.vocab_size)
        module.top_k = top_k
        module.sliced = axes.sharding_stage(self._learner.config) == 3

    def check_student(self, student: CausalLMModule) -> None:
        check_reads_same_tokens(self._module, student, "teacher")

    def teach(self, batch: GlobalBatch) -> None:
        with self._learner.evaluating():
            self._learner.evaluate(batch)


def check_top_k(top_k: int | None, vocab_size: int) -> None:
    if top_k is not None and top_k > vocab_size:
        raise ConfigError(f"Model.teacher_top_k is {top_k}, but the teacher has {vocab_size} tokens. Lower it.")


class _TeacherModule(CausalLMModule):
    """An evaluation that leaves targets in its batch. Unlike a call of the model, it also runs as a pipeline."""

    top_k: int | None = None
    sliced = False

    def get_model(self) -> Any:
        self._kept: list[paddle.Tensor] = []
        return super().get_model()

    def loss_from_output(self, output: Any, batch: DistillBatch) -> Loss:
        head, hidden = self.model.head, batch.pick(ops.to_float32(self.model.norm(output)))
        if self.top_k is None:
            batch.targets = WholeTargets(hidden, head(hidden, fused=self._output_weight), head.shard)
        else:
            logprobs, ids = head(hidden, fused=self._likeliest)
            batch.targets = TopTargets(ids, logprobs, self.top_k < self.model.spec.vocab_size)
        return Loss(paddle.zeros([]), 0.0)

    def _output_weight(self, _: paddle.Tensor, weight: paddle.Tensor) -> paddle.Tensor:
        """The student's pass uses it, when stage 3 has long freed the original."""
        if not self._kept:
            self._kept.append(weight.detach().clone() if self.sliced else weight.detach())
        return self._kept[0]

    def _likeliest(self, hidden: paddle.Tensor, weight: paddle.Tensor) -> Any:
        head = self.model.head
        tops = [
            paddle.topk(softmax(loss.logits(hidden[span], weight, head.shard))[1], self.top_k)
            for span in chunks(head, hidden.shape[0])
        ]
        return [paddle.concat(parts) for parts in zip(*tops, strict=True)]
