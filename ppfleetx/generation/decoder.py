"""The one call that generation makes to a model, whether that is live or exported."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import paddle
from paddle import nn

from ppfleetx import ops
from ppfleetx.errors import ModuleError
from ppfleetx.generation.cache import Cache
from ppfleetx.ops import bounds


class Decoder(ABC):
    vocab_size: int
    max_positions: int
    eos_ids: tuple[int, ...]

    @abstractmethod
    def logits(
        self,
        input_ids: paddle.Tensor,
        position_ids: paddle.Tensor,
        starts: paddle.Tensor,
        wanted: paddle.Tensor,
        cache: Cache,
    ) -> paddle.Tensor:
        """Add [rows, length] tokens to `cache`. Returns float32 logits for `wanted`, indices into the flat tokens."""


class EagerDecoder(Decoder):
    def __init__(self, model: Any, dtype: str) -> None:
        if not is_language_model(model):
            raise ModuleError(f"{type(model).__name__} cannot generate text: that needs a family's language model.")
        ops.check_precision(dtype)
        self._model = model
        self._dtype: Any = dtype
        self.vocab_size = model.spec.vocab_size
        self.max_positions = model.spec.max_positions
        self.eos_ids = tuple(model.spec.eos_ids)

    def logits(
        self,
        input_ids: paddle.Tensor,
        position_ids: paddle.Tensor,
        starts: paddle.Tensor,
        wanted: paddle.Tensor,
        cache: Cache,
    ) -> paddle.Tensor:
        # Walking the layers for every token is worth avoiding.
        mode = evaluating(self._model) if self._model.training else nullcontext()
        # The generator has checked the ids on the host.
        with mode, paddle.no_grad(), ops.autocast(self._dtype), bounds.deferred(None):
            return wanted_logits(self._model, input_ids, position_ids, starts, wanted, cache)


def is_language_model(model: Any) -> bool:
    return all(hasattr(model, name) for name in ("spec", "hidden_states", "head"))


def wanted_logits(
    model: Any,
    input_ids: paddle.Tensor,
    position_ids: paddle.Tensor,
    starts: paddle.Tensor,
    wanted: paddle.Tensor,
    cache: Any,
) -> paddle.Tensor:
    hidden = model.hidden_states(input_ids, position_ids, starts=starts, cache=cache)
    return model.head(paddle.gather(hidden.flatten(0, 1), wanted))


@contextmanager
def evaluating(model: nn.Layer) -> Iterator[None]:
    """Turn dropout off for a while, in a model that may be in training."""
    training = [layer for layer in model.sublayers(include_self=True) if layer.training]
    for layer in training:
        layer.training = False
    try:
        yield
    finally:
        for layer in training:
            layer.training = True
