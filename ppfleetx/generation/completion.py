"""One prompt and what has been generated for it so far, as tokens and as text."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal

from ppfleetx.generation.sampling import Sampler, Sampling, TokenScore

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4
_SURROGATES = 0xD800
"""No decoded text holds these, so each can stand for a special token."""


class TextStream:
    """Releases only text that is final: no half of a character, and nothing that may turn out to be a stop string.

    How a token reads can depend on the ones before it (a leading space, a character's other bytes), so each is
    decoded after a few of those. The cost does not grow with the length of the text.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        context: Sequence[int],
        stop: Sequence[str],
        special_tokens: Mapping[int, str] | None = None,
    ) -> None:
        self._decode = decode
        self._stop = list(stop)
        # A special token reads as nothing. One that a stop string holds is matched as a character that is never shown.
        named = (
            {token: text for token, text in (special_tokens or {}).items() if any(text in one for one in stop)}
            if stop
            else {}
        )
        self._unseen = {token: chr(_SURROGATES + number) for number, token in enumerate(named)}
        for one in stop if named else ():
            for token in sorted(named, key=lambda token: -len(named[token])):
                one = one.replace(named[token], self._unseen[token])
            self._stop.append(one)
        self._hidden = dict.fromkeys(map(ord, self._unseen.values()))
        self._context = list(context[-_CONTEXT_TOKENS:])
        # A character has at most four bytes. If the cut fell inside one, byte tokens after it would all read as broken.
        for count in range(_CONTEXT_TOKENS + 1, _CONTEXT_TOKENS + 4):
            if decode(self._context).startswith(_INCOMPLETE):
                self._context = list(context[-count:])
        self._pending: list[int] = []
        self._taken = 0  # characters of the pending tokens' text that were whole already
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        self._pending.append(token)
        text = self._pending_text()
        whole = text.rstrip(_INCOMPLETE)
        fresh = whole[self._taken :]
        if whole != text:
            self._taken = max(self._taken, len(whole))
        else:
            if text:  # A special token reads as nothing, and so is no context.
                self._context = self._pending
            self._pending, self._taken = [], 0
        return self._release(fresh + self._unseen.get(token, "")).translate(self._hidden)

    def awaits(self, token: int) -> bool:
        return token in self._unseen

    def finish(self) -> str:
        """What was held back."""
        if self.stopped:
            return ""
        released = self._release(self._pending_text()[self._taken :]) if self._pending else ""
        return (released + self._held).translate(self._hidden)

    def _pending_text(self) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        if after.startswith(before):
            return after[len(before) :]
        if before.endswith(_INCOMPLETE):  # The prompt ended inside a character.
            return after[len(before.rstrip(_INCOMPLETE)) :]
        return self._decode(self._pending)

    def _release(self, fresh: str) -> str:
        text = self._held + fresh
        if found := [position for stop in self._stop if (position := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        undecided = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stop))
        cut = next(undecided, len(text))
        self._held = text[cut:]
        return text[:cut]


class Completion:
    """A prompt's continuation. `Generator` makes these."""

    def __init__(
        self,
        prompt_ids: list[int],
        sampling: Sampling,
        *,
        limit: int,
        end_ids: Collection[int],
        sampler: Sampler,
        text: TextStream | None,
    ) -> None:
        self.prompt_ids = prompt_ids
        self.sampling = sampling
        self.token_ids: list[int] = []
        """The new tokens, with the one that ended the text."""
        self.pieces: list[str] = []
        """The text that became final with each token."""
        self.logprobs: list[TokenScore] = []
        """One for each new token, if asked for."""
        self.prompt_logprobs: list[TokenScore] = []
        """One for each of the prompt's tokens but the first, if asked for."""
        self.cached_tokens = 0
        """How many of the prompt's tokens an earlier text had computed already."""
        self.finish_reason: Literal["stop", "length"] | None = None
        self._limit = limit
        self._end_ids = end_ids
        self.sampler = sampler
        self._text = text

    @property
    def text(self) -> str:
        """Without the end-of-text token or the stop string. Empty if the model has no tokenizer."""
        return "".join(self.pieces)

    @property
    def remaining(self) -> int:
        """How many more tokens there can be."""
        return 0 if self.finish_reason else self._limit - len(self.token_ids)

    def advance(self, token: int, score: TokenScore | None) -> None:
        self.token_ids.append(token)
        if score is not None:
            self.logprobs.append(score)
        ended = token in self._end_ids
        piece = ""
        if self._text is not None:
            # An end token may complete a stop string.
            piece = "" if ended and not self._text.awaits(token) else self._text.add(token)
            if ended or not self.remaining:
                piece += self._text.finish()
            ended = ended or self._text.stopped
        self.pieces.append(piece)
        if ended or not self.remaining:
            self.finish_reason = "stop" if ended else "length"

    def __repr__(self) -> str:
        return f"Completion(text={self.text!r}, token_ids={self.token_ids}, finish_reason={self.finish_reason!r})"
