"""Turning tokens into text as they arrive."""

from __future__ import annotations

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4


class TextStream:
    """Releases only text that is final: no half of a character, and nothing that may turn out to be a stop string.

    How a token reads can depend on the ones before it (a leading space, a character's other bytes), so each is
    decoded after a few of those. The cost does not grow with the length of the text.
    """

    def __init__(self, decode: Callable[[list[int]], str], context: Sequence[int], stop: Sequence[str]) -> None:
        self._decode = decode
        self._stop = stop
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
        return self._release(fresh)

    def finish(self) -> str:
        """What was held back."""
        if self.stopped:
            return ""
        released = self._release(self._pending_text()[self._taken :]) if self._pending else ""
        return released + self._held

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
