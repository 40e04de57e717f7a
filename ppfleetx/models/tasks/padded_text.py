"""What masked-language pretraining and sequence classification share: batches of padded rows, as in transformers."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.static import InputSpec

from ppfleetx import device, ops
from ppfleetx.config.derived import value_at
from ppfleetx.config.fleetx import is_weights_file
from ppfleetx.core.module.basic_module import BasicModule
from ppfleetx.core.pretrained import weights_by_name
from ppfleetx.data.formats.corpus import corpus_tokenizer
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.distributed.plan import Plan
from ppfleetx.distributed.slices import TensorSource
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.log import notice
from ppfleetx.models.bert.model import BERT, ENCODER_KEYS
from ppfleetx.models.bert.weights import paddle_weights
from ppfleetx.models.common.blocks import TRAINING_FLOPS_PER_PRODUCT, Context, block_products, pairs_in_row, written
from ppfleetx.models.common.padding import PaddedInputs
from ppfleetx.models.common.spec import SIZE_KEYS
from ppfleetx.models.hf.pretrained import Pretrained, config_file, find_pretrained
from ppfleetx.models.tasks.language_modeling import find_tokenizer

OF_THE_CLASSIFIER = ("id2label", "label2id", "num_labels", "problem_type")
"""Keys of config.json."""
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_OTHER_NAMES = {"num_hidden_layers": "num_layers", "intermediate_size": "ffn_hidden_size"}
_SIZES = SIZE_KEYS | (ENCODER_KEYS - BERT.training_only)


class PaddedTextModule(BasicModule):
    """A batch maps `input_ids`, `labels`, and at will `attention_mask` and `token_type_ids`, to arrays."""

    lazy_init = True
    handles_recompute = True
    static_graph = True
    half_weights = True
    model: Any
    tokenizer: Tokenizer | None
    _pretrained: Pretrained | None
    _last: tuple[Any, PaddedInputs, Context] | None = None

    def _read_keys(self) -> dict[str, Any]:
        """The `Model` keys. It finds the pretrained model and the tokenizer, which may give the vocabulary's size."""
        configs = self.configs or {}
        self._keys = keys = written(configs.get("Model"))
        for older, key in _OTHER_NAMES.items():
            if older in keys and keys.setdefault(key, keys[older]) != keys.pop(older):
                notice(f"Model.{older} has no effect, because Model.{key} is set.")
        self._pretrained = find_pretrained(configs, described=bool(_SIZES & keys.keys()))
        self.tokenizer = find_tokenizer(configs, keys, self._pretrained)
        if self._pretrained is None and "vocab_size" not in keys:
            self.tokenizer = self.tokenizer or _tokenizer_of_data(value_at(configs, "Data.Train.dataset") or {})
            if self.tokenizer is not None:
                return keys | {"vocab_size": self.tokenizer.vocab_size}
        return keys

    def check_dataset(self, dataset: Any) -> None:
        theirs, spec = getattr(dataset, "tokenizer", None), self.model.spec
        if isinstance(theirs, Tokenizer):
            self.tokenizer = self.tokenizer or theirs
            if not self.tokenizer.agrees_with(theirs):
                raise ConfigError("The data has another tokenizer than the model, so its ids mean other text. Use one.")
        if hasattr(dataset, "check_fits"):
            dataset.check_fits(spec.vocab_size, spec.max_positions)

    # One step

    def training_step(self, batch: Any) -> Any:
        return self.loss_from_output(self._run_layers(batch), batch)

    def test_step(self, batch: Any) -> Any:
        return self.predict_from_output(self._run_layers(batch), batch)

    def run_unit(self, unit: nn.Layer, hidden: Any, batch: Any) -> Any:
        inputs, context = self._inputs(batch)
        return self.model.embed(inputs) if hidden is None else unit(hidden, context)

    def _run_layers(self, batch: Any) -> paddle.Tensor:
        self._last = None  # The caller may have changed the batch in place.
        inputs, context = self._inputs(batch)
        hidden = self.model.embed(inputs)
        for block in self.model.layers:
            hidden = block(hidden, context)
        return hidden

    def _inputs(self, batch: Any) -> tuple[PaddedInputs, Context]:
        if self._last is None or self._last[0] is not batch:  # A pipeline asks once for each unit.
            ids = needed_part(batch, "input_ids")
            parts = [part_of(batch, name) for name in _INPUTS]
            for name, part in zip(_INPUTS, parts, strict=True):
                is_float = part is not None and part.is_floating_point() and name != "attention_mask"
                if part is not None and (ids.ndim != 2 or part.shape != ids.shape or is_float):
                    raise DataError(
                        f"The batch's {name} is {part.dtype} of shape {list(part.shape)}. Give integers of shape "
                        "[batch, length], alike for input_ids, attention_mask and token_type_ids."
                    )
            if ids.shape[1] > self.model.spec.max_positions:
                raise DataError(
                    f"The batch is {ids.shape[1]} tokens long, but the model has {self.model.spec.max_positions} "
                    "positions. Cut its rows, or raise Model.max_position_embeddings."
                )
            with ops.autocast("float32"):
                types = None if parts[2] is None else parts[2].cast("int64")
                inputs = PaddedInputs(ids.cast("int64"), parts[1], types)
            self._last = batch, inputs, self.model.context_of(inputs)
        return self._last[1:]

    def count_tokens(self, batch: Any) -> Any:
        mask = part_of(batch, "attention_mask")
        return int(needed_part(batch, "input_ids").size) if mask is None else mask.cast("bool").cast("int64").sum()

    def count_flops(self, batch: Any) -> float:
        """Those of the blocks, with the padding."""
        spec, (rows, length) = self.model.spec, needed_part(batch, "input_ids").shape
        blocks = map(spec.block, range(spec.num_layers))
        products = sum(block_products(block, length, pairs_in_row(block, length)) for block in blocks)
        return TRAINING_FLOPS_PER_PRODUCT * rows * products

    def parallel_plan(self) -> Plan:
        return self.model.parallel_plan()

    # Weights and checkpoints

    def pretrained_weights(self) -> TensorSource | None:
        if is_weights_file(source := self._keys.get("pretrained")):
            return weights_by_name(self, source)
        return None if self._pretrained is None or source is None else self._fitted(self._pretrained)

    def _fitted(self, pretrained: Pretrained) -> TensorSource:
        raise NotImplementedError

    def foreign_weights(self, path: Path) -> TensorSource | None:
        return paddle_weights(path, self.model.spec)

    def architecture(self) -> dict[str, Any]:
        return self.model.spec.architecture()

    def checkpoint_files(self) -> Mapping[str, bytes]:
        return {"config.json": config_file(self.model.spec)} | (self.tokenizer.files() if self.tokenizer else {})

    def input_spec(self) -> list[InputSpec]:
        names = _INPUTS if getattr(self.model.spec, "type_vocab_size", 0) > 1 else _INPUTS[:2]
        return [InputSpec([None, None], "int64", name) for name in names]


def part_of(batch: Any, name: str) -> paddle.Tensor | None:
    if not isinstance(batch, Mapping):
        raise DataError(
            f"A batch for this module is a dictionary with input_ids and labels, not a {type(batch).__name__}. "
            "Use TextClassificationDataset, MaskedLMDataset or ErnieDataset, or have your own give dictionaries."
        )
    part = batch.get(name)
    return part if part is None or isinstance(part, paddle.Tensor) else device.to_tensor(np.asarray(part))


def needed_part(batch: Any, name: str) -> paddle.Tensor:
    if (part := part_of(batch, name)) is None:
        raise DataError(f"The batch has no {name}, only {', '.join(map(str, batch))}. Have the dataset give it.")
    return part


def _tokenizer_of_data(dataset: Mapping[str, Any]) -> Tokenizer | None:
    if dataset.get("tokenizer"):
        return Tokenizer.load(dataset["tokenizer"])
    return corpus_tokenizer(dataset["input_dir"]) if dataset.get("name") == "ErnieDataset" else None
