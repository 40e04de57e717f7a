"""Direct preference optimisation, with the sigmoid, IPO and SimPO losses."""

from __future__ import annotations

import contextlib
from typing import Any

import paddle
import paddle.nn.functional as F

from ppfleetx import device, ops
from ppfleetx.config.schema.posttrain import DPOKeys
from ppfleetx.core import Learner, Loss, Run
from ppfleetx.core.types import Hook, Totals, Update
from ppfleetx.data.datasets.preference import PairBatch
from ppfleetx.data.loading.batches import GlobalBatch
from ppfleetx.errors import DataError, ModuleError
from ppfleetx.log import notice
from ppfleetx.models.common import lora
from ppfleetx.models.tasks.language_modeling import CausalLMModule
from ppfleetx.posttrain.preference.pairs import PairModule, by_side
from ppfleetx.posttrain.roles import FrozenRole, check_reads_same_tokens, continued_checkpoint


class DPOModule(PairModule):
    """An answer's reward is `beta` times its log-probability less the reference's; for SimPO, its mean per token."""

    config_schema = DPOKeys
    settings: DPOKeys
    frozen_role = "reference"
    _reference: Learner | None = None
    """It is this module's own learner where the reference is the model with its adapter off."""
    _as_reference = False

    def setup(self, engine: Run) -> None:
        super().setup(engine)
        settings = self.settings
        if engine.mode in ("export", "inference"):
            return
        if settings.loss_type == "simpo":
            if settings.reference is not None:
                notice("Model.reference has no effect while Model.loss_type is simpo.")
            return
        if "simpo_gamma" in settings.model_fields_set:
            notice(f"Model.simpo_gamma has no effect while Model.loss_type is {settings.loss_type}.")
        role = FrozenRole(engine.configs, "reference", continued_checkpoint(engine))
        if self._is_under_adapter(role):
            self._reference = engine.learner
            return
        self._reference = role.build(_ReferenceModule)
        self._reference.module._compact_like(self)
        self._frozen_record = role.record
        check_reads_same_tokens(self._reference.module, self, "reference")

    def _is_under_adapter(self, role: FrozenRole) -> bool:
        """Whether the frozen weights are the model that the run started from, so that no copy is needed."""
        settings = self.settings
        is_new = self._lora is not None and (settings.adapter is None or bool(settings.merge_adapter))
        is_start = settings.reference is None and role.keys.get("pretrained") == settings.pretrained is not None
        # A subclass may train further weights.
        moves = any(weight.trainable and lora.plain_name(name) for name, weight in self.model.named_parameters())
        return is_new and is_start and not moves and role.record is None

    def check_dataset(self, dataset: Any) -> None:
        super().check_dataset(dataset)
        if self._reference is not None and hasattr(dataset, "check_fits"):
            spec = self._reference.module.model.spec
            try:
                dataset.check_fits(spec.vocab_size, spec.max_positions)
            except DataError as error:
                raise DataError(f"The data does not fit Model.reference. {error}") from None

    # A global batch

    def run_update(self, learner: Learner, batch: GlobalBatch) -> Update:
        self._ask_reference(batch)
        return learner.update(batch)

    def run_evaluation(self, learner: Learner, batch: GlobalBatch, hook: Hook) -> tuple[Totals, list[tuple[int, Any]]]:
        self._ask_reference(batch)
        return learner.evaluate(batch, hook)

    def _ask_reference(self, batch: GlobalBatch) -> None:
        """An evaluation that leaves its results in the batch. Unlike a call of the model, it can be a pipeline."""
        for micro in batch.micro_batches:
            self._counted(micro.batch)
        if (reference := self._reference) is None:
            return
        with reference.evaluating(), contextlib.ExitStack() as stack:
            if reference.module is self:
                stack.enter_context(lora.disabled(self.model))
                stack.callback(setattr, self, "_as_reference", False)
                self._as_reference = True
            reference.evaluate(batch)

    # A micro-batch

    def loss_from_output(self, output: Any, batch: Any) -> Loss:
        return _note_reference(self, output, batch) if self._as_reference else super().loss_from_output(output, batch)

    def rewards(self, hidden: paddle.Tensor, batch: PairBatch) -> tuple[paddle.Tensor, dict[str, paddle.Tensor]]:
        logprobs, is_simpo = _logprobs(self, hidden, batch), self.settings.loss_type == "simpo"
        if not is_simpo and batch.reference is None:
            raise ModuleError(
                "DPOModule needs its reference's log-probabilities. Run it with an EagerEngine, and have "
                "pretreating_batch return the batch that it was given."
            )
        with ops.autocast("float32"):
            scores = logprobs / self._lengths(batch) if is_simpo else logprobs - batch.reference
            return self.settings.beta * scores, {"logprob": logprobs}

    def pair_losses(self, chosen: paddle.Tensor, rejected: paddle.Tensor, batch: PairBatch) -> paddle.Tensor:
        settings = self.settings
        if settings.loss_type == "ipo":
            chosen_length, rejected_length = by_side(self._lengths(batch))
            return ((chosen / chosen_length - rejected / rejected_length - 0.5) / settings.beta).square()
        return -F.log_sigmoid(chosen - rejected - (settings.simpo_gamma if settings.loss_type == "simpo" else 0.0))

    def _lengths(self, batch: PairBatch) -> paddle.Tensor:
        return device.to_tensor(self._read(batch).loss_mask.sum(axis=1).clip(min=1), "float32")


class _ReferenceModule(CausalLMModule):
    def loss_from_output(self, output: Any, batch: PairBatch) -> Loss:
        return _note_reference(self, output, batch)


def _note_reference(module: CausalLMModule, output: paddle.Tensor, batch: PairBatch) -> Loss:
    batch.reference = _logprobs(module, module.model.norm(output), batch).detach()
    return Loss(paddle.zeros([]), 0.0)


def _logprobs(module: CausalLMModule, hidden: paddle.Tensor, batch: PairBatch) -> paddle.Tensor:
    """Of each answer. The head is chunked, so all the logits never exist at once."""
    losses = module._token_losses(hidden, batch)
    with ops.autocast("float32"):
        return -(losses * module._read(batch).tensors[3]).sum(axis=1)
