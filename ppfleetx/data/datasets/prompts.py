"""Prompts for a model to continue, each with the rest of its row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ppfleetx.data.datasets.collate import pure
from ppfleetx.data.formats.jsonl import PathLike, as_paths, check_text, read_rows
from ppfleetx.data.text.encoding import check_messages, integers, unpadded
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import DataError

_FORMS = ("prompt", "messages", "input_ids")


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]
    row: Mapping[str, Any]
    """The whole row, with any fields of your own, such as the answer."""
    place: str
    """Its file and line."""
    messages: Sequence[Mapping[str, Any]] | None = None
    """The chat so far, if it is one."""


class PromptDataset:
    """Rows of `{"prompt"}`, `{"messages"}` or `{"input_ids"}`. They are held in memory. A batch is a list of them."""

    def __init__(
        self, path: PathLike | Sequence[PathLike], chat: bool = False, tokenizer: Tokenizer | PathLike | None = None
    ) -> None:
        self.tokenizer = tokenizer if isinstance(tokenizer, Tokenizer | None) else Tokenizer.load_if_present(tokenizer)
        self._prompts = []
        for file in as_paths(path):
            for line, row in read_rows(file):
                place = f"{file}, line {line}"
                try:
                    ids, messages = encode_prompt(row, self.tokenizer, chat)
                except DataError as error:
                    raise DataError(f"{place}: {error}") from None
                self._prompts.append(Prompt(ids, row, place, messages))

    def __len__(self) -> int:
        return len(self._prompts)

    @pure
    def __getitem__(self, index: int) -> Prompt:
        return self._prompts[index]

    @pure
    def collate_fn(self, batch: Sequence[Prompt]) -> list[Prompt]:
        return list(batch)

    def check_fits(self, vocab_size: int, max_positions: int | None) -> None:
        for prompt in self._prompts:
            if max(prompt.token_ids) >= vocab_size:
                raise DataError(
                    f"{prompt.place}: token {max(prompt.token_ids)} is beyond the model's vocabulary of {vocab_size}. "
                    "Use the model's own tokenizer."
                )
            if max_positions is not None and len(prompt.token_ids) >= max_positions:
                raise DataError(
                    f"{prompt.place}: the prompt has {len(prompt.token_ids)} tokens, which leaves none of the model's "
                    f"{max_positions} positions for an answer. Shorten it."
                )


def prompt_form(row: Mapping[str, Any]) -> str:
    forms = [form for form in _FORMS if form in row]
    if len(forms) != 1:
        raise DataError(f'a row needs one of "prompt", "messages" and "input_ids". This one has {list(row)}.')
    return forms[0]


def encode_prompt(
    row: Mapping[str, Any], tokenizer: Tokenizer | None, chat: bool = False
) -> tuple[tuple[int, ...], list[dict[str, Any]] | None]:
    """The ids, and the chat if it is one. With `chat`, a row's `prompt` is a user's turn."""
    form, messages = prompt_form(row), None
    if form == "input_ids":
        padded = integers(row["input_ids"], "input_ids")
        ids = padded[unpadded(row, len(padded))].tolist()
    elif tokenizer is None:
        raise DataError("a row of text needs a tokenizer. Set Model.tokenizer.")
    elif form == "prompt" and not chat:
        ids = tokenizer.encode(check_text(row["prompt"], "prompt"))
    else:
        if form == "prompt":
            messages = [{"role": "user", "content": check_text(row["prompt"], "prompt")}]
        else:
            messages = check_messages(row["messages"])
        if messages[-1]["role"] == "assistant":
            raise DataError("the chat ends with the assistant's turn, which the model is to write. Remove it.")
        text = tokenizer.render_chat(messages, True, tools=row.get("tools"))
        ids = tokenizer.encode(check_text(text, form), special_tokens=False)
    if not ids or min(ids) < 0:
        raise DataError("the prompt must have at least one token, and none below 0.")
    return tuple(ids), messages
