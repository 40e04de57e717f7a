"""A batch of tokens, checked and counted on the host before any kernel indexes with it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import paddle

from ppfleetx import device, ops
from ppfleetx import paddle_private as private
from ppfleetx.data.text.encoding import IGNORED
from ppfleetx.errors import DataError
from ppfleetx.ops.precision import cast, widened

_PARTS = ("tokens", "position_ids", "labels", "loss_mask")
_FORM = "A language batch is [tokens, position_ids, labels, loss_mask], each of shape [batch, length]"


def _named(index: int) -> property:
    return property(lambda batch: batch[index], lambda batch, part: batch.__setitem__(index, part))


def _copying(method: Any) -> Any:
    """A method of `list` that hands out items, which are first replaced by copies if they are the checked parts.

    So a write to one shows as a difference. `inplace_version` would miss `set_value`, `copy_` and NumPy's views.
    """

    def copying(batch: LanguageBatch, *arguments: Any) -> Any:
        for index, item in enumerate(list.copy(batch)):
            if batch._checked is not None and any(item is part for part in batch._checked.parts):
                batch[index] = _copy(item)
        return method(batch, *arguments)

    return copying


class LanguageBatch(list[Any]):
    """The list `[tokens, position_ids, labels, loss_mask]`, which remembers its check until someone changes it."""

    tokens, position_ids, labels, loss_mask = map(_named, range(4))

    _checked: CheckedBatch | None = None

    def __init__(self, parts: Iterable[Any] | CheckedBatch = (), extras: dict[str, Any] | None = None) -> None:
        if isinstance(parts, CheckedBatch):
            self._checked, parts = parts, parts.parts
        super().__init__(parts)
        self.extras = extras or {}
        """Further arrays by name, such as images. They are split and uploaded with the rest."""

    __getitem__, __iter__, __reversed__ = map(_copying, (list.__getitem__, list.__iter__, list.__reversed__))
    __add__, __mul__, __rmul__ = map(_copying, (list.__add__, list.__mul__, list.__rmul__))
    copy, pop = map(_copying, (list.copy, list.pop))
    __radd__ = _copying(lambda *_: NotImplemented)  # The other list then does the adding.

    def check_on_host(self) -> CheckedBatch | None:
        """A fault is left for `read_batch` to report: a user's own module may give the parts other meanings."""
        if all(isinstance(part, np.ndarray) for part in list.copy(self)):
            with contextlib.suppress(DataError):
                return check_batch(self)
        return None

    def uploaded(self, upload: Callable[[Any], Any]) -> LanguageBatch:
        if (checked := self.check_on_host()) is None:
            return self.mapped(upload)
        return type(self)(dataclasses.replace(checked, parts=upload(checked.parts)), upload(self.extras))

    def mapped(self, change: Callable[[Any], Any]) -> LanguageBatch:
        return type(self)(map(change, self), change(self.extras))


@dataclasses.dataclass(eq=False)
class CheckedBatch:
    """What a language model needs to know of a batch. The arrays are on the host. Nothing here may be written to."""

    parts: Sequence[Any]
    """The batch as it was when checked, in arrays or tensors that no hook holds."""
    tokens: np.ndarray
    position_ids: np.ndarray
    labels: np.ndarray
    """Negative where there is no loss."""
    loss_mask: np.ndarray
    starts: np.ndarray | None
    """The first token that each may see, if rows are packed."""
    weight: float
    token_count: int
    """Without the padding after a row's last label."""
    visible: np.ndarray
    """For each of those tokens, how many it may see. 0 in the padding."""
    extremes: dict[str, tuple[int, int]]
    """The lowest and highest token, position and scored label."""

    @functools.cached_property
    def tensors(self) -> list[paddle.Tensor]:
        """`tokens`, `position_ids`, `labels` and `loss_mask` on the device. What is there already is not sent again."""
        here = str(private.current_place())
        arrays = (self.tokens, self.position_ids, self.labels, self.loss_mask)
        *ids, mask = (
            part if isinstance(part, paddle.Tensor) and str(part.place) == here else device.to_tensor(array)
            for part, array in itertools.zip_longest(self.parts, arrays)
        )
        with ops.autocast("float32"):
            tokens, positions, labels = (cast(part, paddle.int64) for part in ids)
            if self.loss_mask.all():
                return [tokens, positions, labels, cast(mask, paddle.float32)]
            mask = cast(mask, paddle.float32) * (labels != paddle.full_like(labels, IGNORED)).cast("float32")
            return [tokens, positions, paddle.where(mask.cast("bool"), labels, paddle.full_like(labels, -1)), mask]

    def attention_pairs(self, window: int | None) -> int:
        return int((self.visible if window is None else np.minimum(self.visible, window)).sum())

    def describes(self, batch: Sequence[Any]) -> bool:
        """Free for a batch whose items nobody has taken. Otherwise an accelerator sends one answer."""
        items = list.copy(batch) if isinstance(batch, list) else batch
        if len(items) != len(self.parts):
            return False
        pairs = [(item, part) for item, part in zip(items, self.parts, strict=True) if item is not part]
        if any(type(a) is not type(b) or (a.shape, a.dtype) != (b.shape, b.dtype) for a, b in pairs):
            return False
        if not pairs or device.is_cpu() or any(isinstance(part, np.ndarray) for _, part in pairs):
            return all(np.array_equal(_on_host(item), _on_host(part)) for item, part in pairs)
        with ops.autocast("float32"):
            return bool(paddle.stack([item == part for item, part in pairs]).all())

    def check_fits(self, vocab_size: int, max_positions: int) -> None:
        for what in ("token", "label"):
            lowest, highest = self.extremes[what]
            if lowest < 0 or highest >= vocab_size:
                raise DataError(
                    f"The batch has the {what} {lowest if lowest < 0 else highest}, but the model's vocabulary is 0 to "
                    f"{vocab_size - 1}. Tokenize the data with the model's tokenizer, or raise Model.vocab_size."
                )
        if (longest := self.extremes["position"][1] + 1) > max_positions:
            raise DataError(
                f"The batch has a sequence of {longest} tokens, but the model has {max_positions} "
                "positions. Lower the dataset's max_seq_len, or raise Model.max_position_embeddings."
            )


def read_batch(batch: Any, spec: Any, earlier: CheckedBatch | None = None) -> CheckedBatch:
    """Checked also against a model's `spec`."""
    checked = check_batch(batch, earlier)
    checked.check_fits(spec.vocab_size, spec.max_positions)
    return checked


def check_batch(batch: Any, earlier: CheckedBatch | None = None) -> CheckedBatch:
    """Any list or tuple, as it is now. `earlier` is returned if it still holds."""
    if not isinstance(batch, list | tuple):
        raise DataError(f"{_FORM}. This one is a {type(batch).__name__}: give the loader a collate_fn that makes it.")
    if len(batch) not in (2, 4):
        raise DataError(f"{_FORM}. This one has {len(batch)} parts.")
    checked = batch._checked if isinstance(batch, LanguageBatch) else earlier
    if checked is None or not checked.describes(batch):
        checked = _summarize([_copy(part) for part in batch])
        if isinstance(batch, LanguageBatch):
            batch._checked = checked
    return checked


def last_check(batch: Any) -> CheckedBatch | None:
    return batch._checked if isinstance(batch, LanguageBatch) else None


def lost_targets(batch: Any, earlier: CheckedBatch | None) -> bool:
    """Whether its mask has more zeros and is otherwise the same. Scaling or removing a mask leaves a mean's weight."""
    if earlier is not None and len(batch) == 4:
        with contextlib.suppress(DataError):
            now, then = check_batch(batch).loss_mask, earlier.loss_mask
            return now.shape == then.shape and (now != then).any() and not now[now != then].any()
    return False


def _summarize(parts: Sequence[Any]) -> CheckedBatch:
    """A batch without labels and mask is scored on its own next tokens."""
    tokens, positions, *targets = _arrays(parts)
    if positions.min() < 0:
        raise DataError(f"The batch has the position {positions.min()}. Positions count from 0.")
    if not targets:
        continues = np.roll(positions, -1, axis=1) == positions + 1
        if not (continues | (np.roll(positions, -1, axis=1) == 0))[:, :-1].all():
            raise DataError(f"{_FORM}. This one has two parts, and the second is not positions.")
        continues[:, -1] = False
        targets = [np.roll(tokens, -1, axis=1), continues]
    mask = targets[1].astype(np.float32) if targets[1].dtype.kind in "biuf" else None
    if mask is None or not (np.isfinite(mask) & (mask >= 0)).all():
        raise DataError("The batch's loss_mask must hold finite weights of 0 or more.")
    mask[targets[0] == IGNORED] = 0
    ids = {"token": tokens, "position": positions, "label": np.where(mask > 0, targets[0], 0)}

    columns = np.arange(tokens.shape[1])
    # FlashMask needs starts that never fall along a row, also in the padding.
    starts = np.maximum.accumulate(np.where(positions == 0, columns, 0), axis=1)
    ends = ((mask > 0) * (columns + 1)).max(axis=1)
    # Positions in the padding may be anything, and must not keep attention from its fastest kernel.
    packed = (starts * (columns < ends[:, None])).any()
    return CheckedBatch(
        parts,
        tokens,
        positions,
        np.where(mask > 0, targets[0], -1),
        mask,
        starts if packed else None,
        float(mask.sum(dtype=np.float64)),
        int(ends.sum()),
        (columns - starts + 1) * (columns < ends[:, None]),
        {what: (int(values.min()), int(values.max())) for what, values in ids.items()},
    )


def _arrays(parts: Sequence[Any]) -> list[np.ndarray]:
    arrays = [_on_host(part) for part in parts]
    if any(array.shape != arrays[0].shape or array.ndim != 2 or not array.size for array in arrays):
        raise DataError(f"{_FORM}. This one has shapes {[list(array.shape) for array in arrays]}.")
    for name, array in zip(_PARTS[:3], arrays, strict=False):
        if array.dtype.kind not in "iu":
            raise DataError(f"The batch's {name} are {array.dtype}. Give integers, such as int64.")
    return [array.astype(np.int64, copy=False) for array in arrays[:3]] + arrays[3:]


def _copy(part: Any) -> Any:
    return part.detach().clone() if isinstance(part, paddle.Tensor) else np.array(part)


def _on_host(part: Any) -> np.ndarray:
    return device.host_array(widened(part)) if isinstance(part, paddle.Tensor) else part
