"""Decoding many completions together. They join between steps, and leave as soon as they are finished."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ppfleetx.data.text.images import PlacedImage, image_slots, images_of
from ppfleetx.generation.completion import Completion
from ppfleetx.generation.decoder import Decoder
from ppfleetx.generation.picking import Pick, pick
from ppfleetx.generation.prefix_cache import SHORTEST, PrefixCache
from ppfleetx.generation.sequences import Padded, Paged, Prefill

_Prompt = tuple[tuple[int, ...], tuple[PlacedImage, ...]]


class Batch:
    def __init__(self, decoder: Decoder, max_rows: int, prefixes: PrefixCache | None = None) -> None:
        self._decoder = decoder
        self._max_rows = max_rows
        self._prefixes = prefixes or PrefixCache(0)
        self._waiting: deque[Completion] = deque()
        self._running: list[Completion] = []  # in the order of the sequences
        self._sequences: Any = None  # It holds copies of weights, and so lasts only while there is work.
        self._version: Hashable = None
        self._outdated: set[Completion] = set()  # whose keys are in part from earlier weights
        self._next: dict[_Prompt, Any] = {}  # the keys and values of a prompt whose other samples are next in line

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
        self._rest()

    def step(self) -> list[Completion]:
        """Start waiting completions if there is room, or else continue the running ones. Returns who advanced."""
        if not self:
            return []
        self._follow_weights()
        joining = [self._waiting.popleft() for _ in range(min(len(self._waiting), self._max_rows - len(self._running)))]
        advanced = joining or list(self._running)
        if joining:
            self._start(joining)
        else:
            self._continue()
        self._rest()
        return advanced

    def _follow_weights(self) -> None:
        if self._sequences is None:
            packed = self._decoder.packed()
            self._sequences = Padded(self._decoder) if packed is None else Paged(self._decoder, packed)
        elif self._version != self._current_version():
            self._sequences.refresh()
            self._outdated, self._next = set(self._running), {}
        else:
            return
        self._version = self._current_version()

    def _current_version(self) -> Hashable:
        return self._decoder.version(), isinstance(self._sequences, Paged)

    def _rest(self) -> None:
        if not self:
            self._sequences, self._next = None, {}

    def _start(self, joining: list[Completion]) -> None:
        """Equal prompts are run once, and only from where what is known of them ends."""
        groups: dict[_Prompt, list[Completion]] = {}
        for completion in joining:
            groups.setdefault(_prompt_of(completion), []).append(completion)
        scored = [any(one.sampling.prompt_logprobs is not None for one in group) for group in groups.values()]
        known = [(None, 0) if whole else self._known(prompt) for prompt, whole in zip(groups, scored, strict=True)]
        unseen = [
            [image for image in images if image.columns[-1] >= reused]
            for (_, images), (_, reused) in zip(groups, known, strict=True)
        ]
        pictures, slots = image_slots(unseen, max(len(ids) for ids, _ in groups))
        prefills = {
            prompt: Prefill(np.array(prompt[0]), row, 0 if whole else len(prompt[0]) - 1, past, reused)
            for prompt, row, whole, (past, reused) in zip(groups, slots, scored, known, strict=True)
        }
        readers = dict(zip(prefills.values(), groups.values(), strict=True))

        for logits, places in self._sequences.prefill(list(readers), pictures):
            picks = []
            for row, (prefill, position) in enumerate(places):
                for completion in readers[prefill]:
                    if position < len(prefill.ids) - 1:
                        if (top := completion.sampling.prompt_logprobs) is not None:
                            picks.append((completion, Pick(row, int(prefill.ids[position + 1]), top)))
                        continue
                    completion.cached_tokens = prefill.reused
                    if completion.remaining:
                        picks.append((completion, _next_token(row, completion)))
                    else:  # Only the prompt's scores were wanted.
                        completion.finish_reason = "length"
            _advance(logits, picks)

        if self._waiting:
            upcoming = _prompt_of(self._waiting[0])
            self._next = {upcoming: prefills[upcoming].past} if upcoming in prefills else {}
        for prefill, group in readers.items():
            if all(completion.finish_reason for completion in group):
                self._remember(group[0], prefill.past)
        if unfinished := [(one, prefill) for prefill, group in readers.items() for one in group if one.remaining]:
            self._running += [completion for completion, _ in unfinished]
            self._sequences.join([prefill.past for _, prefill in unfinished], self._most_remaining())

    def _known(self, prompt: _Prompt) -> tuple[Any, int]:
        """The last token is always run, for its logits."""
        ids, images = prompt
        if prompt in self._next:
            return self._next[prompt], len(ids) - 1
        return (None, 0) if images else self._prefixes.find(ids[:-1], self._version)

    def _continue(self) -> None:
        tokens = [completion.token_ids[-1] for completion in self._running]
        logits = self._sequences.step(tokens, self._most_remaining())
        _advance(logits, [(completion, _next_token(row, completion)) for row, completion in enumerate(self._running)])
        for index in reversed(range(len(self._running))):
            if self._running[index].finish_reason:
                self._vacate(index)

    def _most_remaining(self) -> int:
        return max(completion.remaining for completion in self._running)

    def _vacate(self, index: int) -> None:
        self._remember(self._running[index], self._sequences.past(index))
        self._outdated.discard(self._running[index])
        self._sequences.leave(index, self._running)

    def _remember(self, completion: Completion, past: Any) -> None:
        # The newest token has been chosen, but not run. Ids say nothing of the images in their place.
        ids = [*completion.prompt_ids, *completion.token_ids[:-1]]
        is_sound = completion not in self._outdated and not images_of(completion.prompt_ids)
        if self._prefixes.budget and len(ids) >= SHORTEST and is_sound:
            self._prefixes.add(ids, past.kept(), self._version)


def _prompt_of(completion: Completion) -> _Prompt:
    return tuple(completion.prompt_ids), images_of(completion.prompt_ids)


def _next_token(row: int, completion: Completion) -> Pick:
    return Pick(row, completion.sampler, completion.sampling.logprobs)


def _advance(logits: Any, picks: Sequence[tuple[Completion, Pick]]) -> None:
    for (completion, one), (token, score) in zip(picks, pick(logits, [one for _, one in picks]), strict=True):
        if one.token is completion.sampler:
            completion.advance(token, score)
        elif score is not None:
            completion.prompt_logprobs.append(score)
