"""A language model's cached decoding step: as a function to export, and as a decoder over the exported program."""

from __future__ import annotations

from typing import Any

import paddle

from ppfleetx.errors import CheckpointError
from ppfleetx.export.folder import DECODE, Export, LanguageInfo, TensorInfo
from ppfleetx.export.predictor import Predictor
from ppfleetx.generation.cache import Cache
from ppfleetx.generation.decoder import Decoder, wanted_logits


def step_inputs(language: LanguageInfo) -> list[TensorInfo]:
    past = [-1, -1, language.kv_heads, language.head_dim]
    return [
        *(TensorInfo(name=name, dtype="int64", shape=[-1, -1]) for name in ("input_ids", "position_ids", "starts")),
        TensorInfo(name="wanted", dtype="int64", shape=[-1]),
        *(
            TensorInfo(name=f"past_{kind}_{layer}", dtype="float32", shape=past)
            for layer in range(language.num_layers)
            for kind in ("keys", "values")
        ),
    ]


def decoding_step(model: Any, inputs: list[paddle.Tensor]) -> list[paddle.Tensor]:
    """From `step_inputs` to the wanted logits, and each layer's keys and values for the new tokens only."""
    cache = _GivenPast(inputs[4:])
    logits = wanted_logits(model, inputs[0], inputs[1], inputs[2], inputs[3], cache)
    return [logits, *cache.fresh]


class _GivenPast:
    def __init__(self, past: list[paddle.Tensor]) -> None:
        self._past = past
        self.fresh: list[paddle.Tensor] = []

    def extend(self, layer: int, keys: paddle.Tensor, values: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        self.fresh += [keys, values]
        return paddle.concat([self._past[2 * layer], keys], 1), paddle.concat([self._past[2 * layer + 1], values], 1)


class ExportedDecoder(Decoder):
    def __init__(self, export: Export) -> None:
        if export.manifest.language is None:
            raise CheckpointError(f"{export.path} cannot generate text: it is not an export of a GPT or Llama model.")
        self._language = export.manifest.language
        self._predictor = Predictor(*export.files_of(DECODE))
        self.vocab_size = self._language.vocab_size
        self.max_positions = self._language.max_positions
        self.eos_ids = tuple(self._language.eos_ids)

    def logits(
        self,
        input_ids: paddle.Tensor,
        position_ids: paddle.Tensor,
        starts: paddle.Tensor,
        wanted: paddle.Tensor,
        cache: Cache,
    ) -> paddle.Tensor:
        layers = range(self._language.num_layers)
        nothing = paddle.zeros([input_ids.shape[0], 0, self._language.kv_heads, self._language.head_dim], "float32")
        past = [tensor for layer in layers for tensor in cache.past(layer) or (nothing, nothing)]
        logits, *fresh = self._predictor.run([input_ids, position_ids, starts, wanted, *past])
        for layer in layers:
            cache.extend(layer, fresh[2 * layer], fresh[2 * layer + 1])
        return logits
