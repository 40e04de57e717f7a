"""The keys and values of the running sequences, and the forward passes that add to them.

`Padded` works with any `Decoder` on any device. `Paged` works with a model that the CPU kernels run whole.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import paddle

from ppfleetx import device, ops
from ppfleetx.data.text.images import Picture
from ppfleetx.errors import ModuleError
from ppfleetx.generation.decoder import Cache, StepInputs
from ppfleetx.ops.cpu.decoder import PackedModel, Page
from ppfleetx.ops.precision import holding_casts

PROMPT_CHUNK = 512
"""Prompt tokens in one forward pass. It bounds the memory for activations and logits."""
RESERVE = 256
"""A padded cache is allocated for this many further tokens, or for as many as it holds, unless fewer can come."""


@dataclass(eq=False)
class Prefill:
    """A prompt to run. Afterwards `past` holds all of it."""

    ids: np.ndarray
    slots: np.ndarray
    """For each token, the row of the images' features that replaces it, or -1."""
    first_wanted: int
    """The logits are needed from this position on."""
    past: Any
    reused: int
    """How many of its tokens `past` begins with. They are never all."""

    @property
    def new(self) -> int:
        return len(self.ids) - self.reused


Passes = Iterator[tuple[Any, list[tuple[Prefill, int]]]]
"""The logits of each forward pass, with the prompt and the position of each of their rows."""


class Columns(NamedTuple):
    """One text in a padded cache, whose columns are counted through its rows."""

    cache: Cache
    span: range

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes

    def kept(self) -> Columns:
        """In memory of its own."""
        own = Cache(1, len(self.span))
        own.end = own.capacity
        own.insert(0, self.cache, [self.span])
        return Columns(own, range(own.end))


class Padded:
    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder
        self._cache = Cache(0, 0)
        self._lengths: list[int] = []
        self._casts: dict[Any, Any] = {}  # of float32 weights

    def refresh(self) -> None:
        """The weights have changed."""
        self._casts.clear()

    def prefill(self, prompts: Sequence[Prefill], pictures: Sequence[Picture]) -> Passes:
        with holding_casts(self._casts):
            features = self._decoder.image_features(pictures) if pictures else None
        # Sorted, the rows of a pass need little padding.
        begun = sorted((prompt for prompt in prompts if prompt.reused), key=lambda prompt: -prompt.new)
        if whole := [prompt for prompt in prompts if not prompt.reused]:
            yield from self._end_to_end(whole, features)
        while begun:
            most = min(PROMPT_CHUNK // begun[0].new, sum(2 * prompt.new > begun[0].new for prompt in begun)) or 1
            yield from self._side_by_side(begun[:most], features)
            del begun[:most]

    def _end_to_end(self, prompts: list[Prefill], features: Any) -> Passes:
        """As one row, so that none is padded."""
        places = [(prompt, position) for prompt in prompts for position in range(len(prompt.ids))]
        cache = Cache(1, len(places))
        starts = np.arange(len(places)) - np.array([[position for _, position in places]])
        yield from self._run(cache, [places], starts, features)
        for prompt, end in zip(prompts, itertools.accumulate(len(prompt.ids) for prompt in prompts), strict=True):
            prompt.past = Columns(cache, range(end - len(prompt.ids), end))

    def _side_by_side(self, prompts: list[Prefill], features: Any) -> Passes:
        """A row for each, with what is known of it ending at one column."""
        known, new = max(prompt.reused for prompt in prompts), prompts[0].new
        cache = Cache(len(prompts), known + new)
        cache.end = known
        for row, prompt in enumerate(prompts):
            cache.insert(row, prompt.past.cache, [prompt.past.span[: prompt.reused]])
        places = [[(prompt, prompt.reused + column) for column in range(new)] for prompt in prompts]
        starts = np.array([[known - prompt.reused] * new for prompt in prompts])
        yield from self._run(cache, places, starts, features)
        for row, prompt in enumerate(prompts):
            first = row * cache.capacity + known - prompt.reused
            prompt.past = Columns(cache, range(first, first + len(prompt.ids)))

    def _run(self, cache: Cache, places: list[list[tuple[Prefill, int]]], starts: np.ndarray, features: Any) -> Passes:
        """A place past its prompt's end is padding, and repeats the last token."""
        for begin in range(0, starts.shape[1], PROMPT_CHUNK):
            chunk = slice(begin, begin + PROMPT_CHUNK)
            flat = [place for row in places for place in row[chunk]]
            within = [(prompt, min(position, len(prompt.ids) - 1)) for prompt, position in flat]
            table = np.array([(prompt.ids[at], at, prompt.slots[at]) for prompt, at in within])
            tokens, positions, slots = table.T.reshape(3, len(places), -1)
            wanted = [index for index, (prompt, at) in enumerate(flat) if prompt.first_wanted <= at < len(prompt.ids)]
            first = int(starts[:, begin].min())
            cache.begin_step(len(places), first, tokens.shape[1])
            seen: dict[str, Any] = {} if features is None else {"image_features": (features, slots)}
            logits = self._logits(tokens, positions, starts[:, chunk] - first, np.array(wanted or [0]), cache, **seen)
            yield logits, [flat[index] for index in wanted]

    def join(self, pasts: Sequence[Columns], remaining: int) -> None:
        """`remaining` is the most tokens that any sequence can still get."""
        self._make_room([len(past.span) for past in pasts], remaining)
        for cache, together in itertools.groupby(pasts, lambda past: past.cache):
            spans = [past.span for past in together]
            self._cache.insert(len(self._lengths), cache, spans)
            self._lengths += map(len, spans)

    def step(self, tokens: Sequence[int], remaining: int) -> paddle.Tensor:
        self._make_room([], remaining)
        lengths, longest = np.array(self._lengths)[:, None], max(self._lengths)
        self._cache.begin_step(len(tokens), self._cache.end - longest, 1)
        self._lengths = [length + 1 for length in self._lengths]
        return self._logits(np.array(tokens)[:, None], lengths, longest - lengths, np.arange(len(tokens)), self._cache)

    def past(self, index: int) -> Columns:
        end = index * self._cache.capacity + self._cache.end
        return Columns(self._cache, range(end - self._lengths[index], end))

    def leave(self, index: int, running: list[Any]) -> None:
        """`running` has an entry for each sequence, and follows. Here the last takes the free place."""
        running[index] = running[-1]
        running.pop()
        length = self._lengths.pop()
        if index < len(self._lengths):
            self._cache.move(len(self._lengths), index, length)
            self._lengths[index] = length
        if not self._lengths:
            self._cache = Cache(0, 0)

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

    def _make_room(self, joining: list[int], remaining: int) -> None:
        """Make the cache fit the running and the joining rows, and one more token of each."""
        lengths, cache = self._lengths + joining, self._cache
        longest = max(lengths)
        if len(lengths) <= cache.slots and longest <= cache.end < cache.capacity:
            return
        capacity, kept = longest + min(remaining, max(RESERVE, longest)), max(self._lengths, default=0)
        self._cache = cache.resized(len(lengths), capacity, longest, rows=len(self._lengths), length=kept)


@dataclass
class Pages:
    """One text. Only a page that is not full is ever written to, and only by the sequence that made it."""

    pages: list[Page]
    length: int

    @property
    def nbytes(self) -> int:
        return sum(page.memory.nbytes for page in self.pages)

    def kept(self) -> Pages:
        return self


class Paged:
    """Sequences share the full pages of what they have in common."""

    def __init__(self, decoder: Any, model: PackedModel) -> None:
        self._decoder, self._page_bytes = decoder, model.page_bytes
        self._model: Any = model
        self._rows: list[Pages] = []

    def refresh(self) -> None:
        self._model = None  # Two copies may not fit.
        model = self._decoder.packed()
        if model is None or model.page_bytes != self._page_bytes:
            raise ModuleError(
                "The model changed during generation, and the CPU kernels cannot continue its texts. "
                "Add hooks and layers between calls."
            )
        self._model = model

    def prefill(self, prompts: Sequence[Prefill], pictures: Sequence[Picture]) -> Passes:
        features = device.host_array(ops.to_float32(self._decoder.image_features(pictures))) if pictures else None
        for prompt in prompts:
            prompt.past = self._branch(prompt.past, prompt.reused) if prompt.reused else Pages([], 0)
        places = [(prompt, position) for prompt in prompts for position in range(prompt.reused, len(prompt.ids))]
        for begin in range(0, len(places), PROMPT_CHUNK):
            chunk, parts = places[begin : begin + PROMPT_CHUNK], []
            for prompt, together in itertools.groupby(chunk, lambda place: place[0]):
                span = slice(prompt.past.length, prompt.past.length + len(list(together)))
                ids = np.where(prompt.slots[span] < 0, prompt.ids[span], -1 - prompt.slots[span])
                parts.append((prompt.past.pages, span.start, ids.tolist()))
                prompt.past.length = span.stop
            wanted = [index for index, (prompt, position) in enumerate(chunk) if position >= prompt.first_wanted]
            yield self._model.logits(parts, wanted, features), [chunk[index] for index in wanted]

    def join(self, pasts: Sequence[Pages], remaining: int) -> None:
        self._rows += [self._branch(past, past.length) for past in pasts]

    def step(self, tokens: Sequence[int], remaining: int) -> np.ndarray:
        parts = [(row.pages, row.length, (token,)) for row, token in zip(self._rows, tokens, strict=True)]
        for row in self._rows:
            row.length += 1
        return self._model.logits(parts, range(len(parts)))

    def past(self, index: int) -> Pages:
        return self._rows[index]

    def leave(self, index: int, running: list[Any]) -> None:
        """The others keep their order, since neighbours read the pages that they share together."""
        del self._rows[index], running[index]

    def _branch(self, past: Pages, length: int) -> Pages:
        full, rest = divmod(length, self._model.page_tokens)
        return Pages(past.pages[:full] + ([Page(self._page_bytes, past.pages[full])] if rest else []), length)
