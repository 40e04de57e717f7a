"""A trained model in one process, without a config or an engine."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable
from typing import TypeVar

import numpy as np
import paddle
from paddle import nn

from ppfleetx import device, ops
from ppfleetx import paddle_private as private
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.distributed.slices import Box, TensorSource
from ppfleetx.errors import ConfigError
from ppfleetx.models.common.causal_lm import CausalLM
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.hf.pretrained import Pretrained
from ppfleetx.ops import layers

L = TypeVar("L", bound=nn.Layer)


def load_language_model(source: str | os.PathLike[str], dtype: str = "float32") -> tuple[CausalLM, Tokenizer | None]:
    """From a run folder, a checkpoint, a Hugging Face folder or a hub name, in evaluation mode, to run in `dtype`."""
    ops.check_precision(dtype)
    pretrained = Pretrained(source)
    spec, tokenizer = pretrained.spec, pretrained.tokenizer
    if not isinstance(spec, LanguageSpec):
        raise ConfigError(f"{source} is a {spec.name}, and not a language model.")
    with paddle.LazyGuard():
        model = CausalLM(with_tokenizer(spec, tokenizer))
    return fill(model, pretrained.weights(), dtype), tokenizer


def with_tokenizer(spec: LanguageSpec, tokenizer: Tokenizer | None) -> LanguageSpec:
    """A model's text also ends where its tokenizer says so."""
    if tokenizer is None or tokenizer.eos_id is None or tokenizer.eos_id in spec.eos_ids:
        return spec
    return dataclasses.replace(spec, eos_ids=(*spec.eos_ids, tokenizer.eos_id))


def set_weights(model: nn.Layer, weights: Iterable[tuple[str, np.ndarray | paddle.Tensor]], dtype: str) -> None:
    """For a model that will only run, in `dtype`. On an accelerator its matrices are kept in nothing wider."""
    parameters = dict(model.named_parameters())
    kinds = (layers.Linear, layers.Embedding, layers.OutputHead)
    matrices = {id(layer.weight) for layer in model.sublayers() if type(layer) in kinds}
    for name, values in weights:
        if (parameter := parameters.get(name)) is None:
            continue
        narrow = dtype != "float32" and id(parameter) in matrices and not device.is_cpu()
        if isinstance(values, np.ndarray) and not narrow:
            private.set_values(parameter, values)
        else:
            tensor = device.to_tensor(values) if isinstance(values, np.ndarray) else values
            tensor = tensor.astype(dtype) if narrow else tensor
            private.share_data_with(parameter.get_tensor(), tensor.get_tensor())
    ops.weights_changed()


def fill(model: L, weights: TensorSource, dtype: str = "float32") -> L:
    """Give a model that was built lazily all of its weights, for evaluation."""
    each = (
        (name, weights.read(name, Box.whole(tuple(parameter.shape))).astype("float32", order="C", copy=False))
        for name, parameter in model.named_parameters()
    )
    set_weights(model, each, dtype)
    # `eval` would also change the mode of Paddle's tracer, for every model in the process.
    for layer in model.sublayers(include_self=True):
        layer.training = False
    return model
