"""A trained model in one process, without a config or an engine."""

from __future__ import annotations

import dataclasses
import os
from typing import TypeVar

import paddle
from paddle import nn

from ppfleetx import ops
from ppfleetx import paddle_private as private
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.distributed.slices import Box, TensorSource
from ppfleetx.errors import ConfigError
from ppfleetx.models.common.causal_lm import CausalLM
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.hf.pretrained import Pretrained

L = TypeVar("L", bound=nn.Layer)


def load_language_model(source: str | os.PathLike[str]) -> tuple[CausalLM, Tokenizer | None]:
    """From a run folder, a checkpoint, a Hugging Face folder or a hub name. The model is in evaluation mode."""
    pretrained = Pretrained(source)
    spec, tokenizer = pretrained.spec, pretrained.tokenizer
    if not isinstance(spec, LanguageSpec):
        raise ConfigError(f"{source} is a {spec.name}, and not a language model.")
    with paddle.LazyGuard():
        model = CausalLM(with_tokenizer(spec, tokenizer))
    return fill(model, pretrained.weights()), tokenizer


def with_tokenizer(spec: LanguageSpec, tokenizer: Tokenizer | None) -> LanguageSpec:
    """A model's text also ends where its tokenizer says so."""
    if tokenizer is None or tokenizer.eos_id is None or tokenizer.eos_id in spec.eos_ids:
        return spec
    return dataclasses.replace(spec, eos_ids=(*spec.eos_ids, tokenizer.eos_id))


def fill(model: L, weights: TensorSource) -> L:
    """Give a model that was built lazily all of its weights, for evaluation."""
    for name, parameter in model.named_parameters():
        values = weights.read(name, Box.whole(tuple(parameter.shape))).astype("float32", order="C", copy=False)
        private.set_values(parameter, values)
    ops.weights_changed()
    # `eval` would also change the mode of Paddle's tracer, for every model in the process.
    for layer in model.sublayers(include_self=True):
        layer.training = False
    return model
