"""What `ppfleetx inspect` prints: samples as the model sees them, and counts over the dataset."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ppfleetx.data.datasets.distill import Example
from ppfleetx.data.datasets.prompts import Prompt
from ppfleetx.data.loading.loader import is_endless, is_stream
from ppfleetx.data.text.spans import shared_length
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import DataError

_MOST_COUNTED = 200_000
_COUNTED_WITHOUT_END = 1_000
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")

Sequences = dict[str, tuple[np.ndarray, np.ndarray | None]]
"""A sample's token sequences by name, each with whether each token carries loss, if any can."""


def describe_dataset(
    title: str, dataset: Any, tokenizer: Tokenizer | None, shown: int | Sequence[int], tokens: bool = False
) -> Iterator[str]:
    """`shown` is a number of samples from the start, or their indices."""
    if is_stream(dataset) or is_endless(dataset):
        source = iter(dataset) if is_stream(dataset) else map(dataset.__getitem__, itertools.count())
        dataset_size, samples = None, list(itertools.islice(source, _COUNTED_WITHOUT_END))
    else:
        dataset_size, samples = len(dataset), dataset
    yield f"{title}: {type(dataset).__name__}" + ("" if dataset_size is None else f", {dataset_size:,} samples")
    for index in range(min(shown, len(samples))) if isinstance(shown, int) else shown:
        if index >= len(samples):
            raise DataError(f"--index is {index}, but only samples 0 to {len(samples) - 1} of {title} can be shown.")
        sequences = _sequences(sample := samples[index])
        for name, (ids, loss) in sequences.items():
            with_loss = "" if loss is None else f", {int(loss.sum()):,} with loss"
            yield f"\n--- sample {index}{name and ', '}{name}: {len(ids):,} tokens{with_loss}"
            marks = np.zeros(len(ids), bool) if loss is None else loss
            yield _printable((_listed if tokens else _marked)(ids.tolist(), marks.tolist(), tokenizer))
        if sequences and isinstance(sample, Mapping) and "labels" in sample:
            yield f"labels: {_outline(np.asarray(sample['labels']).tolist())}"
        if not sequences:
            yield f"\n--- sample {index}\n{_printable(_outline(sample))}"
    yield ""
    yield from _counts(samples, dataset_size, getattr(dataset, "summary", None))
    yield ""


def _sequences(sample: Any) -> Sequences:
    if isinstance(sample, Prompt):
        return {"": (np.array(sample.token_ids), None)}
    if isinstance(sample, Example):
        sides = {"": sample.student} if sample.student is sample.teacher else sample._asdict()
        return {name: (side.token_ids, side.response) for name, side in sides.items()}
    if isinstance(sample, Mapping) and np.ndim(sample.get("input_ids", 0)) == 1:  # An encoder's.
        ids, chosen = np.asarray(sample["input_ids"]), sample.get("label_positions")
        return {"": (ids, None if chosen is None else np.isin(np.arange(len(ids)), chosen))}
    if hasattr(sample, "_asdict") and all(isinstance(part, list | tuple) for part in sample):  # A preference pair.
        return {name: one for name, part in sample._asdict().items() for one in _sequences(part).values()}
    is_language = isinstance(sample, list | tuple) and len(sample) == 4 and np.ndim(sample[0]) == 1
    if not is_language or len({np.shape(part) for part in sample}) > 1 or np.asarray(sample[0]).dtype.kind not in "iu":
        return {}
    ids, _, labels, mask = map(np.asarray, sample)
    # Labels are shifted: each stands under the token before it. A window's last has no token of its own.
    loss = np.append(False, mask > 0)
    return {"": (np.append(ids, labels[-1]), loss) if loss[-1] else (ids, loss[:-1])}


def _marked(ids: list[int], loss: list[bool], tokenizer: Tokenizer | None) -> str:
    def decode(part: list[int]) -> str:
        return " ".join(map(str, part)) if tokenizer is None else tokenizer.decode(part, special_tokens=True)

    # Each run is cut from the whole text, since a token alone may read without its space.
    text, pieces, start, count = decode(ids), [], 0, 0
    for has_loss, run in itertools.groupby(loss):
        count += len(list(run))
        end = max(shared_length(decode(ids[:count]), text), start)
        pieces.append(f"⟦{text[start:end]}⟧" if has_loss else text[start:end])
        start = end
    return "".join(pieces)


def _listed(ids: list[int], loss: list[bool], tokenizer: Tokenizer | None) -> str:
    words = ("" if tokenizer is None else repr(tokenizer.backend.id_to_token(token)) for token in ids)
    return "\n".join(
        f"{token:>7} {'loss' if has else '    '} {word}" for token, has, word in zip(ids, loss, words, strict=True)
    )


def _outline(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {_outline(item)}" for key, item in value.items())
    if isinstance(value, list | tuple) and len(value) <= 8:
        return f"[{', '.join(map(_outline, value))}]"
    if isinstance(value, np.ndarray) and value.size > 8 and value.dtype.kind in "iuf":
        return f"{value.dtype} of shape {list(value.shape)} from {value.min():.4g} to {value.max():.4g}"
    return f"{value!s:.200}"


def _printable(text: str) -> str:
    """Data must not drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _counts(samples: Any, size: int | None, summary: Any) -> Iterator[str]:
    if not len(samples) or not _sequences(samples[0]):
        return
    indices = range(0, len(samples), -(-len(samples) // _MOST_COUNTED))
    lengths: dict[str, list[int]] = defaultdict(list)
    with_loss, without_target, has_targets = 0, 0, False
    for index in indices:
        sequences = _sequences(samples[index])
        for name, (ids, _) in sequences.items():
            lengths[name].append(len(ids))
        if targets := [int(loss.sum()) for _, loss in sequences.values() if loss is not None]:
            with_loss, without_target, has_targets = with_loss + sum(targets), without_target + (0 in targets), True
    if len(indices) != size:
        yield f"Tokens are counted in {len(indices):,} of the samples."
    for name, values in lengths.items():
        median, high = (int(np.percentile(values, share, method="higher")) for share in (50, 95))
        figures = f"shortest {min(values):,}, median {median:,}, 95th percentile {high:,}, longest {max(values):,}"
        yield f"Length{name and ' of '}{name}: {figures}"
    total = sum(map(sum, lengths.values()))
    yield f"Tokens: {total:,}" + (f", {with_loss:,} with loss ({with_loss / total:.1%})" if has_targets else "")
    unit = "Rows" if size is None or getattr(summary, "rows", size) == size else "Answers"
    if hasattr(summary, "cut_rows"):
        first = f", losing {summary.cut_tokens:,} tokens. The first is {summary.first_cut_row}"
        yield _printable(f"Cut {unit.lower()}: {summary.cut_rows:,}{first if summary.cut_rows else ''}")
        first = f". The first is {summary.first_row_without_target}" if summary.rows_without_target else ""
        yield _printable(f"{unit} without a target: {summary.rows_without_target:,}{first}")
    elif has_targets:
        yield f"Rows without a target: {without_target:,}"
