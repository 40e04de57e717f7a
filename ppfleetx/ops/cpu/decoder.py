"""A dense decoder in the form that runs in one call to the kernels: native/decoder.cc and packed.h."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, Structure, c_double, c_int64, c_void_p
from typing import Any

import numpy as np

from ppfleetx import device
from ppfleetx.ops.native.library import Array, kernels
from ppfleetx.ops.reference import ACTIVATIONS

STORAGES = ("float32", "bfloat16", "int8", "upper halves")
_LINE, _LARGEST_BLOCK = 64, 2**26
_BYTE = np.dtype(np.uint8)


def fits_bfloat16(weight: np.ndarray) -> bool:
    """As most published weights do. The first row settles it for a trained one."""
    return weight.dtype == np.uint16 or not any(part.view(np.uint16)[:, ::2].any() for part in (weight[:1], weight))


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Packed(Structure):
    _fields_ = (("data", c_void_p), *_fields(c_int64, "storage inputs outputs gated activation"), ("bias", c_void_p))


class Norm(Structure):
    _fields_ = (*_fields(c_void_p, "weight bias"), ("epsilon", c_double), ("centred", c_int64))


class Layer(Structure):
    _fields_ = (
        *_fields(Norm, "attention_norm q_norm k_norm attention_out_norm mlp_norm mlp_out_norm"),
        *_fields(Packed, "qkv out up down"),
        *_fields(c_int64, "window rotation interleaved"),
        ("scale", c_double),
    )


class Model(Structure):
    _fields_ = (
        *_fields(c_int64, "width ffn_width heads kv_heads dim layer_count rotations"),
        ("layers", POINTER(Layer)),
        *_fields(c_void_p, "radians factors"),
        *_fields(Packed, "tokens positions head"),
        ("embedding_scale", c_double),
        ("norm", Norm),
    )


class Page:
    """The keys and values of a few positions, for all layers."""

    def __init__(self, size: int, original: Page | None = None) -> None:
        self.memory = device.host_block([size], _BYTE)
        self.address = self.memory.ctypes.data
        self.memory[:] = 0 if original is None else original.memory


class PackedModel:
    """It owns all memory that `model` points to. `describe(self)` makes that from `vector` and `matrix`."""

    def __init__(self, describe: Callable[[PackedModel], Model]) -> None:
        self._memory: list[np.ndarray] = []
        self._free = self._end = self.page_tokens = 0
        self.nbytes = 0
        """Of the matrices."""
        self._model = model = describe(self)
        padded = -(-model.dim // self.page_tokens) * self.page_tokens
        self.page_bytes = 4 * model.layer_count * model.kv_heads * (model.dim + padded) * self.page_tokens

    def vector(self, values: np.ndarray) -> int:
        self._memory.append(np.array(values, np.float32, order="C"))
        return self._memory[-1].ctypes.data

    def matrix(
        self,
        weight: np.ndarray,
        storage: str,
        *,
        transposed: bool = False,
        gated: bool = False,
        activation: str | None = None,
        bias: int | None = None,
        factors: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> Packed:
        """`weight` is float32, or the bits of bfloat16. The product of the `factors` is added to it."""
        weight = np.ascontiguousarray(weight, np.uint16 if weight.dtype == np.uint16 else np.float32)
        inputs, columns = weight.T.shape if transposed else weight.shape
        down, up = (np.ascontiguousarray(one, np.float32) for one in factors or np.zeros((2, 0, 0)))
        if factors and (len(down), down.shape[1], up.shape[1]) != (inputs, len(up), columns):
            raise ValueError(f"factors of shapes {down.shape} and {up.shape} cannot correct a weight of {weight.shape}")
        if storage == "float32" and not factors and fits_bfloat16(weight):
            storage = "upper halves"  # The same results, from half the memory traffic.
        code = list(ACTIVATIONS).index(activation)
        packed = Packed(None, STORAGES.index(storage), inputs, columns // (1 + gated), gated, code, bias)
        sizes = (c_int64 * 2)()
        kernels().packed_sizes(ctypes.byref(packed), sizes)
        self.page_tokens = sizes[0]
        packed.data = self._allocate(sizes[1])
        source = Array(weight.ctypes.data, weight.dtype == np.uint16)
        kernels().pack_matrix(ctypes.byref(packed), source, transposed, down.ctypes.data, up.ctypes.data, len(up))
        return packed

    def _allocate(self, size: int) -> int:
        """From large blocks, which get huge pages. They grow with the model."""
        size += -size % _LINE
        if size > self._end - self._free:
            self._memory.append(block := device.host_block([max(size, min(self.nbytes, _LARGEST_BLOCK))], _BYTE))
            self._free, self._end = block.ctypes.data, block.ctypes.data + len(block)
        self._free += size
        self.nbytes += size
        return self._free - size

    def logits(
        self,
        parts: Sequence[tuple[list[Page], int, Sequence[int]]],
        wanted: Sequence[int],
        embeddings: np.ndarray | None = None,
    ) -> np.ndarray:
        """Each part is a sequence's pages, how many tokens those hold, and its next ids. The pages grow to fit.

        An id below zero stands for row `-1 - id` of `embeddings`. `wanted` rises, and counts through all parts' ids.
        """
        model, rows = self._model, []
        addresses: list[int] = []
        given = np.ascontiguousarray(np.zeros((0, model.width)) if embeddings is None else embeddings, np.float32)
        for pages, start, ids in parts:
            while len(pages) * self.page_tokens < start + len(ids):
                pages.append(Page(self.page_bytes))
            rows += [(token, position, len(addresses)) for position, token in enumerate(ids, start)]
            addresses += [page.address for page in pages]
        tokens, table, chosen = np.array(rows, np.int64), np.array(addresses, np.uint64), np.array(wanted, np.int64)
        highest, last, _ = tokens.max(0)
        fits = (
            -len(given) <= tokens[:, 0].min() and highest < model.tokens.outputs and given.shape[1:] == (model.width,)
        )
        if not fits or (model.positions.data and last >= model.positions.outputs):
            raise ValueError("a token or a position lies outside the model's embeddings")
        logits = np.empty((len(chosen), model.head.outputs), np.float32)
        pointers = [array.ctypes.data for array in (table, given, chosen)]
        kernels().decoder_pass(
            ctypes.byref(model), tokens.ctypes.data, len(rows), *pointers, len(chosen), logits.ctypes.data
        )
        return logits
