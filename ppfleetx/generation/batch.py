"""Decoding many completions together. They join between steps, and leave as soon as they are finished."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from ppfleetx import device
from ppfleetx.data.text.images import PlacedImage, image_slots, images_of
from ppfleetx.generation.completion import Completion
from ppfleetx.generation.decoder import Cache, Decoder, StepInputs
from ppfleetx.generation.picking import Pick, pick
from ppfleetx.ops.precision import holding_casts

PROMPT_CHUNK = 512
"""Prompt tokens in one forward pass. It bounds the memory for activations and logits."""
RESERVE = 256
"""The cache is allocated for this many further tokens, or for as many as it holds, unless fewer can come."""


class Batch:
    def __init__(self, decoder: Decoder, max_rows: int) -> None:
        self._decoder: Any = decoder
        self._max_rows = max_rows
        self._waiting: deque[Completion] = deque()
        self._running: list[Completion] = []  # in the order of the cache's rows
        self._cache = Cache(0, 0)
        self._casts: dict[Any, Any] = {}  # of float32 weights, kept for as long as any row runs

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, completion: Completion) -> None:
        self._waiting.append(completion)

    def drop(self, completion: Completion) -> None:
        """Give up on a completion that is not finished."""
        if completion in self._waiting:
            self._waiting.remove(completion)
        elif completion in self._running:
            self._vacate(self._running.index(completion))

    def step(self) -> list[Completion]:
        """Start waiting completions if there is room, or else continue the running ones. Returns who advanced."""
        joining = [self._waiting.popleft() for _ in range(min(len(self._waiting), self._max_rows - len(self._running)))]
        if joining:
            self._start(joining)
            return joining
        advanced = list(self._running)
        if advanced:
            self._continue()
        return advanced

    def _start(self, joining: list[Completion]) -> None:
        """Run the prompts end to end as one row, so that none is padded and equal ones are run once."""
        prompts = {one: (tuple(one.prompt_ids), images_of(one.prompt_ids)) for one in joining}
        spans: dict[tuple[tuple[int, ...], tuple[PlacedImage, ...]], range] = {}
        total = 0
        for ids, images in dict.fromkeys(prompts.values()):
            spans[ids, images] = range(total, total + len(ids))
            total += len(ids)
        span_of = {completion: spans[prompt] for completion, prompt in prompts.items()}
        tokens = np.concatenate([ids for ids, _ in spans])
        placed = [one.moved(span.start) for (_, images), span in spans.items() for one in images]
        pictures, slots = image_slots([placed], total)
        with holding_casts(self._casts):
            features = self._decoder.image_features(pictures) if pictures else None
        starts = np.concatenate([np.full(len(span), span.start) for span in spans.values()])
        positions = np.arange(total) - starts

        readers: dict[int, list[Completion]] = {}  # who needs the logits of a column
        for completion, span in span_of.items():
            for column in span[-1:] if completion.sampling.prompt_logprobs is None else span:
                readers.setdefault(column, []).append(completion)

        packed = Cache(1, total)
        for begin in range(0, total, PROMPT_CHUNK):
            chunk = range(begin, min(begin + PROMPT_CHUNK, total))
            wanted = [column for column in chunk if column in readers] or [begin]
            first = int(starts[begin])
            packed.begin_step(1, first, len(chunk))
            inputs = tokens[None, chunk], positions[None, chunk], starts[None, chunk] - first
            seen: dict[str, Any] = {} if features is None else {"image_features": (features, slots[:, chunk])}
            logits = self._logits(*inputs, np.array(wanted) - begin, packed, **seen)
            picks = []
            for row, column in enumerate(wanted):
                for completion in readers.get(column, ()):
                    if column != span_of[completion][-1]:
                        given = Pick(row, int(tokens[column + 1]), completion.sampling.prompt_logprobs)
                        picks.append((completion, given))
                    elif completion.remaining:
                        picks.append((completion, _next_token(row, completion)))
                    else:  # Only the prompt's scores were wanted.
                        completion.finish_reason = "length"
            _advance(logits, picks)

        if unfinished := [completion for completion in joining if not completion.finish_reason]:
            self._make_room(unfinished)
            self._cache.insert(len(self._running), packed, [span_of[completion] for completion in unfinished])
            self._running += unfinished

    def _continue(self) -> None:
        self._make_room()
        tokens = np.array([[completion.token_ids[-1]] for completion in self._running])
        lengths = np.array([[_cached_length(completion)] for completion in self._running])
        longest = int(lengths.max())
        self._cache.begin_step(len(tokens), self._cache.end - longest, 1)
        logits = self._logits(tokens, lengths, longest - lengths, np.arange(len(tokens)), self._cache)
        _advance(logits, [(completion, _next_token(row, completion)) for row, completion in enumerate(self._running)])
        for index in reversed(range(len(self._running))):
            if self._running[index].finish_reason:
                self._vacate(index)

    def _logits(
        self,
        tokens: np.ndarray,
        positions: np.ndarray,
        starts: np.ndarray,
        wanted: np.ndarray,
        cache: Cache,
        **images: Any,
    ) -> paddle.Tensor:
        step = StepInputs(*(device.to_tensor(array, "int64") for array in (tokens, positions, starts, wanted)))
        with holding_casts(self._casts):
            return self._decoder.logits(step, cache, **images)

    def _make_room(self, joining: Sequence[Completion] = ()) -> None:
        """Make the cache fit the running and the joining rows, and one more token of each."""
        rows, cache = [*self._running, *joining], self._cache
        longest = max(map(_cached_length, rows))
        if len(rows) <= cache.slots and longest <= cache.end < cache.capacity:
            return
        ahead = min(max(completion.remaining for completion in rows), max(RESERVE, longest))
        kept = max(map(_cached_length, self._running), default=0)
        self._cache = cache.resized(len(rows), longest + ahead, longest, rows=len(self._running), length=kept)

    def _vacate(self, index: int) -> None:
        last = self._running.pop()
        if index < len(self._running):
            self._cache.move(len(self._running), index, _cached_length(last))
            self._running[index] = last
        if not self._running:
            self._cache = Cache(0, 0)
            self._casts.clear()


def _next_token(row: int, completion: Completion) -> Pick:
    return Pick(row, completion.sampler, completion.sampling.logprobs)


def _advance(logits: paddle.Tensor, picks: Sequence[tuple[Completion, Pick]]) -> None:
    for (completion, one), (token, score) in zip(picks, pick(logits, [one for _, one in picks]), strict=True):
        if one.token is completion.sampler:
            completion.advance(token, score)
        elif score is not None:
            completion.prompt_logprobs.append(score)


def _cached_length(completion: Completion) -> int:
    """The newest token has been chosen, but not yet run."""
    return len(completion.prompt_ids) + len(completion.token_ids) - 1
