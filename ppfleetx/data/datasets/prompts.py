"""Prompts for a model to continue, each with the rest of its row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ppfleetx.data.datasets.collate import pure
from ppfleetx.data.formats.jsonl import PathLike, check_text
from ppfleetx.data.formats.rows import Form, Row, Rows, Source, blamed_on
from ppfleetx.data.text.chat import CHAT_FIELDS, chat_of, instruction_of, template_variables
from ppfleetx.data.text.encoding import RowWarnings, integers, unpadded
from ppfleetx.data.text.image_chats import IMAGE_FIELDS, ImageChat, is_image_chat, reads_images
from ppfleetx.data.text.images import PlacedImage
from ppfleetx.data.text.spans import render_prompt
from ppfleetx.data.text.template import Warn, warn_once
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import DataError

_FORMS = ("prompt", "messages", "input_ids")
PROMPT_FORMS = tuple((name,) for name in (*_FORMS, "conversations", "instruction"))
PROMPT_FIELDS = ("attention_mask", "follow_ups", *CHAT_FIELDS)


@dataclass(frozen=True)
class Prompt:
    token_ids: tuple[int, ...]
    row: Mapping[str, Any]
    """The whole row, with any fields of your own, such as the answer."""
    place: str
    """Its file and line."""
    messages: Sequence[Mapping[str, Any]] | None = None
    """The chat so far, if it is one."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """What the chat template was given beside it, such as `tools`."""
    images: tuple[PlacedImage, ...] = ()


class PromptDataset:
    """Rows of `{"prompt"}`, `{"messages"}` or `{"input_ids"}`. They are held in memory. A batch is a list of them."""

    def __init__(
        self,
        path: Source,
        chat: bool = False,
        tokenizer: Tokenizer | PathLike | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        image_root: PathLike | None = None,
        image_longest_edge: int | None = None,
        **reading: Any,
    ) -> None:
        found = tokenizer if isinstance(tokenizer, Tokenizer | None) else Tokenizer.load_if_present(tokenizer)
        self.tokenizer = found = found and found.resizing_images(image_longest_edge)
        seeing = found if found is not None and reads_images(found, image_root) else None
        self._prompts, warnings = [], RowWarnings()
        for place, form, row in Rows(
            path, PROMPT_FORMS, (*PROMPT_FIELDS, *(IMAGE_FIELDS if seeing else ())), **reading
        ):
            with blamed_on(place):
                warn = warnings.about(place)
                fields = fields_to_read(row, form, chat, reading.get("columns"), warn)
                if seeing is not None and is_image_chat(read := Row(place, form, fields), chat):
                    asking = ImageChat.of_row(read, seeing, image_root)
                    _check_asks(asking.messages)
                    tokens = asking.prompt(warn, variables := template_variables(row, chat_template_kwargs))
                    self._prompts.append(Prompt(tuple(tokens), row, place, asking.messages, variables, tokens.images))
                    continue
                if row.get("images") or row.get("image"):
                    warn("the images are not shown to the model, as the tokenizer comes with no image processor")
                ids, messages = encode_prompt(fields, self.tokenizer, chat, form, chat_template_kwargs, warn)
                variables = template_variables(row, chat_template_kwargs) if messages else {}
            self._prompts.append(Prompt(ids, row, place, messages, variables))
        warnings.report(len(self))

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


def _check_asks(messages: Sequence[Mapping[str, Any]]) -> None:
    if messages[-1]["role"] == "assistant":
        raise DataError("the chat ends with the assistant's turn, which the model is to write. Remove it.")


def prompt_form(row: Mapping[str, Any]) -> str:
    forms = [form for form in _FORMS if form in row]
    if len(forms) != 1:
        raise DataError(f'a row needs one of "prompt", "messages" and "input_ids". This one has {list(row)}.')
    return forms[0]


def fields_to_read(
    row: dict[str, Any], form: Form, chat: bool, columns: Mapping[str, str] | None, warn: Warn
) -> dict[str, Any]:
    """A row may have any fields for its reward. So only `columns` chooses among forms, or names a system message."""
    if form[0] in _FORMS and form[0] not in (columns or {}):
        prompt_form(row)
    if chat and form == ("prompt",) and row.get("system") and "system" not in (columns or {}):
        warn('"system" is not read: to make it the system message, set `columns: {system: system}`')
        return {name: value for name, value in row.items() if name != "system"}
    return row


def encode_prompt(
    row: Mapping[str, Any],
    tokenizer: Tokenizer | None,
    chat: bool = False,
    form: Form | None = None,
    variables: Mapping[str, Any] | None = None,
    warn: Warn = warn_once,
) -> tuple[tuple[int, ...], list[dict[str, Any]] | None]:
    """The ids, and the chat if it is one. With `chat`, a row's `prompt` is a user's turn."""
    name, messages = form[0] if form else prompt_form(row), None
    if name == "input_ids":
        padded = integers(row["input_ids"], "input_ids")
        ids = padded[unpadded(row, len(padded))].tolist()
    elif tokenizer is None:
        raise DataError("a row of text needs a tokenizer. Set Model.tokenizer.")
    elif name == "prompt" and not chat and not isinstance(row["prompt"], list):
        if variables:
            warn("chat_template_kwargs has no effect, as a prompt is plain text without `chat: true`")
        ids = tokenizer.encode(check_text(row["prompt"], "prompt"))
    elif name == "instruction" and not (chat or tokenizer.chat_template or row.get("system") or row.get("history")):
        ids = tokenizer.encode(instruction_of(row) + "\n")
    else:
        messages = chat_of(row, (name,))
        _check_asks(messages)
        text = render_prompt(tokenizer, messages, warn, **template_variables(row, variables))
        ids = tokenizer.encode(check_text(text, name), special_tokens=False)
    if not ids or min(ids) < 0:
        raise DataError("the prompt must have at least one token, and none below 0.")
    return tuple(ids), messages
