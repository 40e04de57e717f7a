"""What a teacher offers, and the one that is a frozen model in the job."""

from __future__ import annotations

from typing import Any, Protocol

import paddle

from ppfleetx import ops
from ppfleetx.config import axes
from ppfleetx.core import Loss
from ppfleetx.data.loading.batches import GlobalBatch
from ppfleetx.errors import ConfigError
from ppfleetx.models.tasks.language_modeling import CausalLMModule
from ppfleetx.ops import loss
from ppfleetx.posttrain.distill.batch import DistillBatch
from ppfleetx.posttrain.distill.loss import TopTargets, WholeTargets, chunks, softmax
from ppfleetx.posttrain.roles import FrozenRole, check_reads_same_tokens


class Teacher(Protocol):
    """All ranks call each method together."""

    vocab_size: int
    max_positions: int | None

    def check_student(self, student: CausalLMModule) -> None:
        """Refuse one for which the same ids are other tokens."""
        ...

    def teach(self, batch: GlobalBatch) -> None:
        """Give each micro-batch, which is a `DistillBatch`, its targets."""
        ...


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
