"""A batch of tokens, checked before any kernel indexes with it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import paddle

from ppfleetx import device
from ppfleetx.errors import DataError
from ppfleetx.models.common.spec import LanguageSpec

_PARTS = ("tokens", "position_ids", "labels", "loss_mask")
_FORM = "A language batch is [tokens, position_ids, labels, loss_mask], each of shape [batch, length]"


class LanguageBatch(NamedTuple):
    tokens: paddle.Tensor
    position_ids: paddle.Tensor
    labels: paddle.Tensor
    """Negative where there is no loss."""
    loss_mask: paddle.Tensor
    starts: paddle.Tensor | None
    """The first token that each may see, if rows are packed."""
    weight: float
    token_count: int
    """Without the padding after a row's last label."""
    attention_pairs: int
    """Those tokens, each counted once for every token that it may see."""


def read_batch(batch: Any, spec: LanguageSpec) -> LanguageBatch:
    """A batch without labels and mask is scored on its own next tokens."""
    tokens, positions, *targets = _arrays(batch)
    _check_range(tokens, spec.vocab_size, "token")
    if positions.min() < 0:
        raise DataError(f"The batch has the position {positions.min()}. Positions count from 0.")
    if positions.max() >= spec.max_positions:
        raise DataError(
            f"The batch has a sequence of {positions.max() + 1} tokens, but the model has {spec.max_positions} "
            "positions. Lower the dataset's max_seq_len, or raise Model.max_position_embeddings."
        )
    if not targets:
        continues = np.roll(positions, -1, axis=1) == positions + 1
        if not (continues | (np.roll(positions, -1, axis=1) == 0))[:, :-1].all():
            raise DataError(f"{_FORM}. This one has two parts, and the second is not positions.")
        continues[:, -1] = False
        targets = [np.roll(tokens, -1, axis=1), continues]
    mask = targets[1].astype(np.float32)
    if not (np.isfinite(mask) & (mask >= 0)).all():
        raise DataError("The batch's loss_mask must hold finite weights of 0 or more.")
    mask[targets[0] == -100] = 0
    _check_range(targets[0][mask > 0], spec.vocab_size, "label")

    columns = np.arange(tokens.shape[1])
    # FlashMask needs starts that never fall along a row, also in the padding.
    starts = np.maximum.accumulate(np.where(positions == 0, columns, 0), axis=1)
    ends = ((mask > 0) * (columns + 1)).max(axis=1)
    # Positions in the padding may be anything, and must not keep attention from its fastest kernel.
    packed = (starts * (columns < ends[:, None])).any()
    return LanguageBatch(
        device.to_tensor(tokens),
        device.to_tensor(positions),
        device.to_tensor(np.where(mask > 0, targets[0], -1)),
        device.to_tensor(mask),
        device.to_tensor(starts) if packed else None,
        float(mask.sum(dtype=np.float64)),
        int(ends.sum()),
        int(((columns - starts + 1) * (columns < ends[:, None])).sum()),
    )


def _arrays(batch: Any) -> list[np.ndarray]:
    if not isinstance(batch, list | tuple):
        raise DataError(f"{_FORM}. This one is a {type(batch).__name__}: give the loader a collate_fn that makes it.")
    if len(batch) not in (2, 4):
        raise DataError(f"{_FORM}. This one has {len(batch)} parts.")
    arrays = [device.host_array(part) if isinstance(part, paddle.Tensor) else np.asarray(part) for part in batch]
    if any(array.shape != arrays[0].shape or array.ndim != 2 or not array.size for array in arrays):
        raise DataError(f"{_FORM}. This one has shapes {[list(array.shape) for array in arrays]}.")
    for name, array in zip(_PARTS[:3], arrays, strict=False):
        if array.dtype.kind not in "iu":
            raise DataError(f"The batch's {name} are {array.dtype}. Give whole numbers, such as int64.")
    return [array.astype(np.int64) for array in arrays[:3]] + arrays[3:]


def _check_range(ids: np.ndarray, vocab_size: int, what: str) -> None:
    if ids.size and (ids.min() < 0 or ids.max() >= vocab_size):
        wrong = ids.min() if ids.min() < 0 else ids.max()
        raise DataError(
            f"The batch has the {what} {wrong}, but the model's vocabulary is 0 to {vocab_size - 1}. "
            "Tokenize the data with the model's tokenizer, or raise Model.vocab_size."
        )
