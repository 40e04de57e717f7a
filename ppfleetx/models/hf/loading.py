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
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.distributed import half_weights
from ppfleetx.distributed.slices import Box, TensorSource
from ppfleetx.errors import ConfigError
from ppfleetx.models.common import native_decoder
from ppfleetx.models.common.causal_lm import CausalLM
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.hf.adapters import open_model
from ppfleetx.ops.cpu.decoder import PackedModel
from ppfleetx.ops.precision import HALF_TYPES

L = TypeVar("L", bound=nn.Layer)


def load_language_model(source: str | os.PathLike[str], dtype: str = "float32") -> tuple[CausalLM, Tokenizer | None]:
    """From a run folder, a checkpoint, a Hugging Face folder or a hub name, in evaluation mode, to run in `dtype`."""
    ops.check_precision(dtype)
    model, weights, tokenizer = open_language_model(source)
    return fill(model, weights, dtype), tokenizer


def open_language_model(source: str | os.PathLike[str]) -> tuple[CausalLM, TensorSource, Tokenizer | None]:
    """A model that has no weights yet, and where to read them."""
    pretrained = open_model(source)
    spec, tokenizer = pretrained.spec, pretrained.tokenizer
    if not isinstance(spec, LanguageSpec):
        raise ConfigError(f"{source} is a {spec.name}, and not a language model.")
    with paddle.LazyGuard():
        model = CausalLM(with_tokenizer(spec, tokenizer))
    return model, pretrained.weights(), tokenizer


def with_tokenizer(spec: LanguageSpec, tokenizer: Tokenizer | None) -> LanguageSpec:
    """A model's text also ends where its tokenizer says so."""
    spec = spec if tokenizer is None else spec.for_tokenizer(tokenizer)
    if tokenizer is None or tokenizer.eos_id is None or tokenizer.eos_id in spec.eos_ids:
        return spec
    return dataclasses.replace(spec, eos_ids=(*spec.eos_ids, tokenizer.eos_id))


def set_weights(model: nn.Layer, weights: Iterable[tuple[str, np.ndarray | paddle.Tensor]], dtype: str) -> None:
    """For a model that will only run, in `dtype`. Its matrices are kept in that type, but for a CPU's float16."""
    parameters = dict(model.named_parameters())
    stays_float32 = dtype == "float32" or (dtype == "float16" and device.is_cpu())
    matrices = set() if stays_float32 else half_weights.matrices(model)
    for name, values in weights:
        if (parameter := parameters.get(name)) is not None:
            tensor = device.to_tensor(values) if isinstance(values, np.ndarray) else values
            if id(parameter) in matrices:
                tensor = half_weights.converted(tensor, HALF_TYPES[dtype])
            half_weights.share(parameter, tensor)
    ops.weights_changed()


def fill(model: L, weights: TensorSource, dtype: str = "float32", under: str = "") -> L:
    """Give a model that was built lazily its weights, or those whose names begin with `under`, for evaluation."""
    named = [(name, parameter) for name, parameter in model.named_parameters() if name.startswith(under)]
    set_weights(model, ((name, _read(weights, name, parameter)) for name, parameter in named), dtype)
    # `eval` would also change the mode of Paddle's tracer, for every model in the process.
    for layer in model.sublayers(include_self=True):
        layer.training = False
    return model


def read_packed(model: CausalLM, weights: TensorSource, dtype: str, storage: str) -> PackedModel:
    """One weight at a time, so that they are never all there in float32. `model` gets only a vision tower's."""
    fill(model, weights, dtype, under="vision.")
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    return native_decoder.pack(model, storage, lambda parameter: _read(weights, names[id(parameter)], parameter))


def _read(weights: TensorSource, name: str, parameter: paddle.Tensor) -> np.ndarray:
    return weights.read(name, Box.whole(tuple(parameter.shape))).astype("float32", order="C", copy=False)
