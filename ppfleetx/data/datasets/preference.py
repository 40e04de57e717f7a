"""Pairs of a better and a worse answer to one prompt."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppfleetx import log
from ppfleetx.data.datasets.collate import Sample, gpt_collate_fn, pure, shifted_sample
from ppfleetx.data.formats.jsonl import PathLike, check_text
from ppfleetx.data.formats.row_cache import open_store
from ppfleetx.data.formats.rows import Rows, Source
from ppfleetx.data.loading.language_batch import LanguageBatch
from ppfleetx.data.text.chat import CHAT_FIELDS, chat_of, check_messages, instruction_of, template_variables
from ppfleetx.data.text.encoding import IGNORED, Draft, Encoded, RowEncoder, integers, warn_of_history
from ppfleetx.data.text.image_chats import refuse_images
from ppfleetx.data.text.spans import render_with_spans
from ppfleetx.data.text.template import Warn, warn_once
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import DataError

_SIDES = ("chosen", "rejected")
_FORMS = (
    ("prompt_ids", "chosen_ids", "rejected_ids"),
    ("chosen_ids", "rejected_ids"),
    *((prompt, *_SIDES) for prompt in ("prompt", "conversations", "instruction", "messages")),
    _SIDES,
)
_NO_PROMPT = "there is no prompt, and the two answers start differently. If the file has one, name it in `columns`"


class Pair(NamedTuple):
    chosen: Sample
    rejected: Sample


class PairBatch(LanguageBatch):
    """Each pair is two rows, the chosen one first. The mask marks the answers."""

    reference: Any = None
    """For DPO, each row's log-probability under the reference model, on the ranks that compute the loss."""


class PreferenceDataset:
    """Rows of `{"prompt", "chosen", "rejected"}` as text or messages, or of the same with `_ids`, in any format.

    A sample is a pair. `reading` is `columns`, `held_out` and the other keyword arguments of `Rows`.
    """

    def __init__(
        self,
        path: Source,
        max_seq_len: int = 1024,
        tokenizer: Tokenizer | PathLike | None = None,
        mode: str = "Train",
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **reading: Any,
    ) -> None:
        rows = Rows(path, _FORMS, (*CHAT_FIELDS, "margin"), mode=mode, **reading)
        self.max_seq_len, self._tokenizer_source = max_seq_len, tokenizer
        encoder = _PairEncoder(self._needed_tokenizer, chat, chat_template_kwargs)
        files = self.tokenizer.files().values() if self.tokenizer else ()
        self._store = open_store(rows, max_seq_len, encoder, hashlib.sha256(b"".join(files)).hexdigest())
        self.summary = summary = self._store.summary
        """It counts each answer as a row."""
        if summary.cut_rows:
            log.notice(
                f"{summary.cut_rows:,} of {summary.rows:,} answers are cut to max_seq_len ({max_seq_len}), losing "
                f"{summary.cut_tokens:,} tokens. The first is in {summary.first_cut_row}."
            )
        if summary.rows_without_target:
            log.notice(
                f"{summary.rows_without_target:,} of {summary.rows:,} answers have no token within max_seq_len, and a "
                f"pair of such adds nothing to the loss. The first is in {summary.first_row_without_target}."
            )
        summary.warnings.report(len(self))

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        source = self._tokenizer_source
        return source if source is None or isinstance(source, Tokenizer) else Tokenizer.load_if_present(source)

    def __len__(self) -> int:
        return self.summary.rows // 2

    @pure
    def __getitem__(self, index: int) -> Pair:
        first = 2 * range(len(self))[index]
        return Pair(*(shifted_sample(*self._store[row]) for row in (first, first + 1)))

    @pure
    def collate_fn(self, batch: Sequence[Pair]) -> PairBatch:
        return PairBatch(gpt_collate_fn([sample for pair in batch for sample in pair]))

    def check_fits(self, vocab_size: int, max_positions: int | None) -> None:
        self.summary.check_fits(vocab_size, max_positions)

    def _needed_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise DataError("a row of text needs a tokenizer, and the model has none. Set Model.tokenizer.")
        return self.tokenizer


class _PairEncoder(RowEncoder):
    """As in TRL, a prompt is tokenized together with each answer, and an answer is all that follows the prompt."""

    sequences_per_row = 2

    def check(self, row: dict[str, Any], form: tuple[str, ...] | None = None, warn: Warn = warn_once) -> Draft:
        assert form is not None
        if "margin" in row:
            warn('"margin" is not read')
        if form[-1] == "rejected_ids":
            pair = _pair_of_ids(row, form, warn)
            return Draft((), lambda: pair)
        warn_of_history(row, form, warn)
        tokenizer = self._get_tokenizer()
        refuse_images(row, tokenizer, "PreferenceDataset")
        is_chat = self._as_chat or any(isinstance(row[name], list | dict) for name in form)
        is_chat |= any(row.get(name) for name in ("system", "tools", "history"))
        if is_chat or (form[0] == "instruction" and tokenizer.chat_template):
            return Draft(self._chats(row, form, warn), lambda *texts: _pair(*(text.ids for text in texts)))
        if self._variables:
            warn("chat_template_kwargs has no effect, as a prompt and its answers are plain text without `chat: true`")
        *prompt, chosen, rejected = (check_text(row[name], name) for name in form)
        if prompt:
            given = instruction_of(row) + "\n" if form[0] == "instruction" else prompt[0]
            chosen, rejected = given + chosen, given + rejected
        elif not (given := _implicit_prompt(chosen, rejected)):
            warn(_NO_PROMPT)

        def finish(prompt: Any, *wholes: Any) -> Any:
            return _pair(tokenizer.opened(prompt.ids), *(tokenizer.opened(self._ended(one.ids)) for one in wholes))

        return Draft([given, chosen, rejected], finish)

    def finish(self, drafts: Sequence[Draft]) -> Iterator[Encoded]:
        pairs: Iterator[Any] = super().finish(drafts)
        return itertools.chain.from_iterable(pairs)

    def _chats(self, row: dict[str, Any], form: tuple[str, ...], warn: Warn) -> list[str]:
        """The rendered prompt, and the two whole chats."""
        chosen, rejected = answers = [_turns(row[side], side) for side in _SIDES]
        if any(turn.get("weight") == 0 for answer in answers for turn in answer):
            warn("a turn's weight has no effect, as all of an answer is scored")
        if len(form) == 3 and all(answer[0]["role"] == "assistant" for answer in answers):
            prompt = chat_of(row, form[:1])
        else:  # The answers hold the prompt, which some datasets repeat as text.
            shared = min(_shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
            prompt, answers = chosen[:shared], [answer[shared:] for answer in answers]
        if not prompt or any(answer[0]["role"] != "assistant" for answer in answers):
            raise DataError(
                '"chosen" and "rejected" must each begin with the assistant\'s turn, after a "prompt" or after the '
                "same turns. If the prompt has another name, give it in `columns`."
            )
        if row.get("system") and prompt[0]["role"] != "system":
            prompt = [{"role": "system", "content": check_text(row["system"], "system")}, *prompt]
        prompt = [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in prompt]
        tokenizer, variables = self._get_tokenizer(), template_variables(row, self._variables)
        chats = [render_with_spans(tokenizer, [*prompt, *answer], warn, **variables)[0] for answer in answers]
        asking = tokenizer.render_chat(prompt, True, **variables)
        if not all(chat.startswith(asking) for chat in chats):
            warn("the chat template writes the prompt otherwise once an answer follows, so scoring starts there")
        return [asking, *map(check_text, chats, _SIDES)]


def _implicit_prompt(chosen: str, rejected: str) -> str:
    """The common start, as TRL cuts it: each answer keeps a character, and the space before its first word."""
    shared = chosen[: _shared_length(chosen, rejected)]
    return shared[:-1] if shared in (chosen, rejected) else shared.removesuffix(" ")


def _turns(answer: Any, side: str) -> list[dict[str, Any]]:
    if isinstance(answer, list | dict):
        return check_messages(answer if isinstance(answer, list) else [answer], side)
    return [{"role": "assistant", "content": check_text(answer, side)}]


def _pair_of_ids(row: Mapping[str, Any], form: tuple[str, ...], warn: Warn) -> Any:
    prompt = [] if row.get("prompt_ids", []) == [] else integers(row["prompt_ids"], "prompt_ids").tolist()
    chosen, rejected = (prompt + integers(row[name], name).tolist() for name in form[-2:])
    if (lowest := min(chosen + rejected)) < 0:
        raise DataError(f"the row holds {lowest}, but a token id cannot be negative.")
    if not prompt and not (prompt := chosen[: _shared_length(chosen, rejected)]):
        warn(_NO_PROMPT)
    return _pair(prompt, chosen, rejected)


def _pair(prompt: Sequence[int], *wholes: Sequence[int]) -> Any:
    """A token may join the prompt's end to an answer's start. It then belongs to the answer."""
    start = min(min(_shared_length(prompt, whole), len(whole) - 1) for whole in wholes)
    arrays = (np.array(whole, np.int32) for whole in wholes)
    return [(ids, np.where(np.arange(len(ids)) < start, IGNORED, ids)) for ids in arrays]


def _shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    differences = (at for at, (left, right) in enumerate(zip(one, other, strict=False)) if left != right)
    return next(differences, min(len(one), len(other)))
