"""Turning a decoder that is made of the built-in parts into the form that generates in one call to the CPU kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from ppfleetx import device
from ppfleetx import paddle_private as private
from ppfleetx.log import notice
from ppfleetx.models.common.blocks import MLP, Attention, Block, Dropout, DropPath, Embeddings
from ppfleetx.models.common.lora import LoraLinear, factor_names, first_column
from ppfleetx.models.common.rotary import attention_factor
from ppfleetx.ops.cpu.decoder import Layer, Model, Norm, Packed, PackedModel
from ppfleetx.ops.layers import Embedding, LayerNorm, Linear, OffsetRMSNorm, OutputHead, RMSNorm, is_plain
from ppfleetx.ops.native.library import kernels, why_no_kernels

Read = Callable[[paddle.Tensor], np.ndarray]

_NORMS = (LayerNorm, RMSNorm, OffsetRMSNorm)
_LINEAR = (Linear, LoraLinear)
_BLOCK_NORMS = ("attention_norm", "attention_out_norm", "mlp_norm", "mlp_out_norm")
_PARTS: dict[type, dict[str, tuple[type, ...]]] = {
    Embeddings: {"tokens": (Embedding,), "positions": (Embedding,), "dropout": (Dropout,)},
    Block: {"attention": (Attention,), "mlp": (MLP,), "dropout": (Dropout,), "drop_path": (DropPath,)}
    | dict.fromkeys(_BLOCK_NORMS, _NORMS),
    Attention: {"qkv": _LINEAR, "out": _LINEAR, "q_norm": _NORMS, "k_norm": _NORMS, "dropout": (Dropout,)},
    MLP: {"up": _LINEAR, "down": _LINEAR},
}
"""The classes that the kernels know in each place. A subclass may compute anything."""


def obstacle(model: Any, dtype: str) -> str | None:
    """Why the kernels cannot run this model."""
    if not device.is_cpu():
        return f"the device is {paddle.get_device()}, and not cpu"
    if dtype == "float16":
        return "the dtype is float16"
    if kernels() is None:
        return f"the fast CPU kernels are unavailable ({why_no_kernels()})"
    if not is_plain(model, type(model)) or not len(model.layers):
        return "the model has hooks or code of its own"
    parts: list[tuple[str, Any, tuple[type, ...]]] = [("embeddings", model.embeddings, (Embeddings,))]
    parts += [("norm", model.norm, _NORMS), ("head", model.head, (OutputHead,))]
    parts += [(f"layers.{index}", block, (Block,)) for index, block in enumerate(model.layers)]
    for path, layer, kinds in parts:  # It grows.
        if not is_plain(layer, *kinds):
            return f"its {path} ({type(layer).__name__}) is no plain part of a dense decoder"
        known = _PARTS.get(type(layer), {})
        for name, child in layer.named_children():
            parts.append((f"{path}.{name}", child, known.get(name, (Linear, Dropout) * (type(layer) is LoraLinear))))
    return None if _has_one_shape(model) else "its layers differ in size or in their attention, or are split over ranks"


def _has_one_shape(model: Any) -> bool:
    """The kernels trust these."""
    first, vocabulary = model.layers[0].attention._spec, model.spec.vocab_size
    width, ffn_width, dim = first.width, first.ffn_width, first.head_dim
    shapes = [(model.embeddings.tokens, [vocabulary, width]), (model.head, [vocabulary, width]), (model.norm, [width])]
    if model.embeddings._learned_positions:
        shapes.append((model.embeddings.positions, [model.spec.max_positions, width]))
    for index, block in enumerate(model.layers):
        attention, mlp, spec = block.attention, block.mlp, block.attention._spec
        is_usual = spec.causal and attention._implementation != "eager" and attention._index == index
        if not is_usual or (spec.qkv_widths, spec.head_dim) != (first.qkv_widths, dim) or dim != model.spec.head_dim:
            return False
        if mlp._gate and mlp.up.activation:
            return False
        shapes += [(attention.qkv, [width, sum(first.qkv_widths)]), (attention.out, [first.qkv_widths[0], width])]
        shapes += [(mlp.up, [width, ffn_width * (2 if mlp._gate else 1)]), (mlp.down, [ffn_width, width])]
        shapes += [(norm, [width]) for name in _BLOCK_NORMS if (norm := getattr(block, name)) is not None]
        shapes += [(attention.q_norm, [dim]), (attention.k_norm, [dim])] if spec.qk_norm else []
    for layer, shape in shapes:
        layer = layer.base if isinstance(layer, LoraLinear) else layer
        bias = getattr(layer, "bias", None)
        if layer.weight.shape != shape or (bias is not None and bias.shape != shape[-1:]):
            return False
    return model.head.shard is None


def copy_of(model: Any, dtype: str) -> PackedModel | None:
    if obstacle(model, dtype) is not None:
        return None
    weights = model.parameters()
    known = (paddle.float32, paddle.bfloat16)
    if not all(one.dtype in known and private.has_memory(one) and one.place.is_cpu_place() for one in weights):
        return None
    is_wide = dtype == "float32" or any(isinstance(layer, LoraLinear) for layer in model.layers.sublayers())
    size = sum(math.prod(weight.shape) for weight in weights) * (4 if is_wide else 2)
    if size > (device.available_memory() or math.inf):
        notice(f"Generation is slower: there is no room for a copy of the weights, of {size / 2**30:.2g} GB.")
        return None
    return pack(model, dtype, device.host_array)


def pack(model: Any, storage: str, read: Read) -> PackedModel:
    """Ask `obstacle` first. `read` gives a weight's values."""
    return PackedModel(lambda owner: _Packer(owner, storage, read).model(model))


class _Packer:
    def __init__(self, owner: PackedModel, storage: str, read: Read) -> None:
        self._owner, self._storage, self._read = owner, storage, read

    def model(self, model: Any) -> Model:
        embeddings, first, owner = model.embeddings, model.layers[0].attention._spec, self._owner
        tokens = self._table(embeddings.tokens, self._storage)
        is_tied = model.head.weight is embeddings.tokens.weight
        head = tokens if is_tied else self._table(model.head, self._storage)
        rotations = {theta: (radians, 1.0) for theta, radians in model._own_radians.items()}
        if model._radians is not None:
            rotations[None] = model._radians, attention_factor(model.spec.rope_scaling)
        layers = [self._layer(block, list(rotations)) for block in model.layers]
        return Model(
            *(first.width, first.ffn_width, first.heads, first.kv_heads, first.head_dim, len(layers), len(rotations)),
            layers=(Layer * len(layers))(*layers),
            radians=owner.vector(np.array([radians for radians, _ in rotations.values()])),
            factors=owner.vector(np.array([factor for _, factor in rotations.values()])),
            tokens=tokens,
            positions=self._table(embeddings.positions, "float32") if embeddings._learned_positions else Packed(),
            head=head,
            embedding_scale=embeddings._scale,
            norm=self._norm(model.norm),
        )

    def _layer(self, block: Block, thetas: list[float | None]) -> Layer:
        attention, spec = block.attention, block.attention._spec
        theta = spec.own_rope_theta or None
        return Layer(
            **{name: self._norm(getattr(block, name)) for name in _BLOCK_NORMS},
            q_norm=self._norm(attention.q_norm if spec.qk_norm else None),
            k_norm=self._norm(attention.k_norm if spec.qk_norm else None),
            qkv=self._linear(attention.qkv),
            out=self._linear(attention.out),
            up=self._linear(block.mlp.up, block.mlp._gate),
            down=self._linear(block.mlp.down),
            window=spec.window or 0,
            rotation=thetas.index(theta) if theta in thetas else -1,
            interleaved=spec.interleaved_rotary,
            scale=spec.attention_scale or spec.head_dim**-0.5,
        )

    def _floats(self, weight: paddle.Tensor) -> np.ndarray:
        values = self._read(weight)
        return (values.astype(np.uint32) << 16).view(np.float32) if values.dtype == np.uint16 else values

    def _bias(self, layer: Any) -> int | None:
        return None if getattr(layer, "bias", None) is None else self._owner.vector(self._floats(layer.bias))

    def _norm(self, layer: Any) -> Norm:
        if layer is None:
            return Norm()
        scales = self._floats(layer.weight) + isinstance(layer, OffsetRMSNorm)
        is_centred = not isinstance(layer, OffsetRMSNorm) and layer.centred
        return Norm(self._owner.vector(scales), self._bias(layer), layer.epsilon, is_centred)

    def _table(self, layer: Any, storage: str) -> Packed:
        return self._owner.matrix(self._read(layer.weight), storage, transposed=True)

    def _linear(self, layer: Any, gate: str | None = None) -> Packed:
        is_adapted = isinstance(layer, LoraLinear)
        base, factors = layer.base if is_adapted else layer, None
        if is_adapted and layer.enabled:
            factors = self._factors(layer)
        return self._owner.matrix(
            self._read(base.weight),
            "float32" if factors else self._storage,  # Rounding the sum would lose a small correction.
            gated=bool(gate),
            activation=gate or layer.activation,
            bias=self._bias(base),
            factors=factors,
        )

    def _factors(self, layer: LoraLinear) -> tuple[np.ndarray, np.ndarray]:
        """Of all sections together."""
        downs, ups, outputs = [], [], layer.base.weight.shape[1]
        for section, width in layer.sections.items():
            down, up = (self._floats(getattr(layer, name).weight) for name in factor_names(section))
            start = first_column(section, width, outputs)
            downs.append(down * layer.scale)
            ups.append(np.zeros((len(up), outputs), np.float32))
            ups[-1][:, start : start + width] = up
        return np.concatenate(downs, axis=1), np.concatenate(ups)
