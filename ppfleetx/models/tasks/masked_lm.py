"""Training an encoder to predict masked tokens, and at will whether one text follows another."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, ClassVar

import paddle
import paddle.nn.functional as F

from ppfleetx import ops
from ppfleetx.config.fleetx import has_binary_head
from ppfleetx.config.schema.encoders import MaskedLMKeys
from ppfleetx.core.learner import Learner
from ppfleetx.core.types import Loss, Update
from ppfleetx.data.loading.batches import GlobalBatch
from ppfleetx.distributed import topology
from ppfleetx.distributed.slices import TensorSource
from ppfleetx.errors import DataError, ModuleError
from ppfleetx.log import notice
from ppfleetx.models.bert.layers import Encoder
from ppfleetx.models.bert.model import BERT, encoder_spec
from ppfleetx.models.bert.weights import fit_encoder_weights
from ppfleetx.models.common.blocks import TRAINING_FLOPS_PER_PRODUCT, Execution
from ppfleetx.models.hf.pretrained import Pretrained, spec_of, starting_weights
from ppfleetx.models.tasks.padded_text import OF_THE_CLASSIFIER, PaddedTextModule, needed_part, part_of
from ppfleetx.ops import bounds


class MaskedLMModule(PaddedTextModule):
    """BERT or ERNIE. The loss is the mean over masked tokens, plus with `Model.binary_head` the mean over rows.

    `labels` stand under their tokens, and are negative where there is no loss. With `label_positions`, both have one
    entry for each masked token, and only those get logits.
    """

    config_schema: ClassVar[type[MaskedLMKeys]] = MaskedLMKeys
    model: Encoder
    _default_family = "BERT"
    _update: tuple[Any, int] | None = None
    """The masked tokens and the rows of the global batch in training."""

    def get_model(self) -> Encoder:
        keys = self._read_keys()
        base = None if self._pretrained is None else spec_of(self._pretrained, BERT)
        spec = encoder_spec(keys, base, self._default_family)
        spec = spec.with_heads(masked_lm=True, binary_head=has_binary_head(self.configs))
        carried = {key: value for key, value in spec.carried.items() if key not in OF_THE_CLASSIFIER}
        execution = Execution.from_config(self.configs or {}, spec.num_layers)
        return Encoder(dataclasses.replace(spec, carried=carried), execution)

    def _fitted(self, pretrained: Pretrained) -> TensorSource:
        return fit_encoder_weights(starting_weights(pretrained), spec_of(pretrained, BERT), self.model.spec)

    def run_update(self, learner: Learner, batch: GlobalBatch) -> Update:
        """The two means have their own denominators, and the engine divides by one. So their ratio is found first."""
        if not self.model.spec.binary_head:
            return learner.update(batch)
        counts = [self.loss_weight(micro.batch) * bool(micro.samples) for micro in batch.micro_batches]
        self._update = topology.current().data.reduce_(paddle.add_n(counts).reshape([1])).squeeze(0), batch.samples
        try:
            return learner.update(batch)
        finally:
            self._update = None

    def loss_weight(self, batch: Any) -> paddle.Tensor:
        self._last = None
        return (needed_part(batch, "labels") >= 0).cast("float32").sum()

    def loss_from_output(self, output: Any, batch: Any) -> Loss:
        """`output` is that of the last block."""
        outputs, losses, labels = self._score(output, batch)
        with ops.autocast("float32"):
            total, count = losses.sum(), (labels >= 0).cast("float32").sum()
            metrics: dict[str, Any] = {"accuracy": (outputs["logits"].argmax(-1) == labels).cast("float32").sum()}
            if not self.model.spec.binary_head:
                if part_of(batch, "next_sentence_label") is not None:
                    notice("The data's next_sentence_label has no effect until Model.binary_head is true.")
                return Loss(total, count, metrics)
            logits, rows = outputs["binary_logits"], len(labels)
            order = needed_part(batch, "next_sentence_label").cast("int64").reshape([rows])
            order = bounds.checked(order, 2, lambda *_: "A next_sentence_label is neither 0 nor 1. Fix it.")
            binary = F.cross_entropy(logits, order, reduction="sum")
            right = (logits.argmax(-1) == order).cast("float32").sum()
            metrics |= {"masked_loss": total, "binary_loss": (binary, rows), "binary_accuracy": (right, rows)}
            if self.model.training and self._update is None and paddle.is_grad_enabled():
                raise ModuleError("With Model.binary_head, train through module.run_update(learner, batch).")
            tokens, samples = self._update or (count, rows)
            return Loss(total + binary * (tokens / samples), count, metrics)

    def predict_from_output(self, output: Any, batch: Any) -> Any:
        """For each row, its masked positions, the likeliest token at each, and its mean loss."""
        outputs, losses, labels = self._score(output, batch)
        positions = part_of(batch, "label_positions")
        columns = [range(labels.shape[1])] * len(labels) if positions is None else positions.tolist()
        predictions: dict[str, list[Any]] = {"positions": [], "token_ids": [], "loss": []}
        found = zip(
            columns, outputs["logits"].argmax(-1).tolist(), labels.tolist(), losses.sum(1).tolist(), strict=True
        )
        for places, tokens, wanted, loss in found:
            masked = [index for index, label in enumerate(wanted) if label >= 0]
            predictions["positions"].append([places[index] for index in masked])
            predictions["token_ids"].append([tokens[index] for index in masked])
            predictions["loss"].append(loss / len(masked) if masked else None)
        return Loss(losses.sum(), (labels >= 0).cast("float32").sum(), predictions=predictions)

    def _score(
        self, hidden: paddle.Tensor, batch: Any
    ) -> tuple[dict[str, paddle.Tensor], paddle.Tensor, paddle.Tensor]:
        """The head's outputs, each label's loss, and the labels."""
        inputs, labels = self._inputs(batch)[0], needed_part(batch, "labels")
        positions, size = part_of(batch, "label_positions"), self.model.spec.vocab_size
        shape = list((inputs.ids if positions is None else positions).shape)
        if list(labels.shape) != shape or len(shape) != 2 or labels.is_floating_point():
            raise DataError(
                f"The batch's labels are {labels.dtype} of shape {list(labels.shape)}. Give ids of shape {shape}, "
                "with -100 where there is no loss."
            )
        if positions is not None:
            length = inputs.ids.shape[1]
            positions = bounds.checked(positions.cast("int64"), length, lambda *_: "A label's position is off its row.")
        outputs, labels = self.model.head(hidden, inputs, positions), labels.cast("int64")

        def message(_: int, highest: int) -> str:
            return f"Label {highest} is beyond the vocabulary of {size} tokens. Check the data's tokenizer."

        with ops.autocast("float32"):
            targets = bounds.checked(labels.clip(min=0), size, message).flatten()
            losses = F.cross_entropy(outputs["logits"].flatten(0, 1), targets, reduction="none").reshape(shape)
            return outputs, losses * (labels >= 0).cast("float32"), labels

    def count_flops(self, batch: Any) -> float:
        spec = self.model.spec
        head = int(needed_part(batch, "labels").size) * spec.hidden_size * (spec.hidden_size + spec.vocab_size)
        return super().count_flops(batch) + TRAINING_FLOPS_PER_PRODUCT * head

    def summarize(self, metrics: dict[str, float]) -> dict[str, float]:
        masked = metrics.get("masked_loss", metrics["loss"])
        figures = {"loss": masked + metrics["binary_loss"]} if "binary_loss" in metrics else {}
        return figures | ({"perplexity": math.exp(masked)} if masked < 700 else {})


class ErnieModule(MaskedLMModule):
    """PaddleFleetX's name. Its default family is ERNIE."""

    _default_family = "ERNIE"
