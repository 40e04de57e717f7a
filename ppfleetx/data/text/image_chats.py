"""Chats that carry images: finding a row's images, and making room for them among its tokens."""

from __future__ import annotations

import base64
import binascii
import contextlib
import io
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppfleetx.data.formats.jsonl import PathLike, check_text, describe
from ppfleetx.data.formats.rows import Row
from ppfleetx.data.text.chat import chat_of, template_variables
from ppfleetx.data.text.encoding import Draft, RowEncoder, warn_of_history
from ppfleetx.data.text.images import IMAGE_TOKEN, Picture, PlacedImage, WithImages, place
from ppfleetx.data.text.spans import render_prompt, render_with_spans
from ppfleetx.data.text.template import Messages, Span, Warn
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import ConfigError, DataError

IMAGE_FIELDS = ("images", "image")
_FEWER = "Raise max_seq_len, or lower Model.image_longest_edge."


def listed_images(row: Mapping[str, Any]) -> list[Any]:
    """Those in a row's own field: one, a list, or a list as JSON text in a table's cell."""
    found: list[Any] = []
    for value in map(row.get, IMAGE_FIELDS):
        if isinstance(value, str) and value.startswith("["):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(value)
        found += value if isinstance(value, list | tuple) else [value]
    return [one for one in found if not isinstance(one, str | None) or one]


def reads_images(tokenizer: Tokenizer, root: PathLike | None) -> bool:
    if tokenizer.images is None and root is not None:
        raise ConfigError("image_root is set, but the tokenizer comes with no image processor. Use a SmolVLM's.")
    return tokenizer.images is not None


def refuse_images(row: Mapping[str, Any], tokenizer: Tokenizer | None, dataset: str) -> None:
    if tokenizer is not None and tokenizer.images is not None and listed_images(row):
        raise DataError(f"the row has images, which {dataset} does not read. JsonlDataset and PromptDataset do.")


@dataclass
class ImageChat:
    messages: list[dict[str, Any]]
    """As a template reads them: each image is the part `{"type": "image"}`."""
    pictures: list[Picture]
    tokenizer: Tokenizer

    @classmethod
    def of(cls, messages: Messages, listed: Sequence[Any], tokenizer: Tokenizer, root: PathLike = "") -> ImageChat:
        """`messages` are checked. `listed` fill the parts that name no image, or else open the user's first turn."""
        turns = [_with_marks_as_parts(message) for message in messages]
        empty = [part for turn in turns for part in _image_parts(turn) if part["source"] is None]
        asking = next((turn for turn in turns if turn["role"] == "user"), None)
        if listed and asking is not None and not any(map(_image_parts, turns)):
            empty = [{"type": "image", "source": None} for _ in listed]
            asking["content"] = [*empty, *_parts(asking)]
        if len(empty) != len(listed):
            raise DataError(
                f'the chat has {len(empty)} places for images, as {IMAGE_TOKEN} or {{"type": "image"}}, and '
                f'"images" has {len(listed)}. Give one for each.'
            )
        for part, source in zip(empty, listed, strict=True):
            part["source"] = source
        if any(_image_parts(turn) for turn in turns if turn["role"] == "assistant"):
            raise DataError("an assistant's turn has an image, which a model cannot write. Move it to the user's.")
        sources = [_source(part.pop("source"), root) for turn in turns for part in _image_parts(turn)]
        assert tokenizer.images is not None
        return cls(turns, [Picture.open(source, tokenizer.images) for source in sources], tokenizer)

    @classmethod
    def of_row(cls, row: Row, tokenizer: Tokenizer, root: PathLike | None) -> ImageChat:
        """Without a `root`, paths start at the folder of the row's file."""
        if row.form[0] in ("input_ids", "text"):
            raise DataError(f'the row has images and "{row.form[0]}". Images need a chat, or a prompt as text.')
        root = os.path.dirname(row.place.rpartition(", ")[0]) if root is None else root
        return cls.of(chat_of(row.fields, row.form, images=True), listed_images(row.fields), tokenizer, root)

    def prompt(self, warn: Warn, variables: Mapping[str, Any]) -> WithImages:
        text, _ = self.expanded(render_prompt(self.tokenizer, self.messages, warn, **variables), [])
        ids = self.tokenizer.encode(check_text(text, "messages"), special_tokens=False)
        return WithImages(ids, place(ids, self.pictures, self.tokenizer.image_id))

    def expanded(self, text: str, spans: Sequence[Span]) -> tuple[str, list[Span]]:
        """With each image's one token replaced by all of its own."""
        first, *rest = text.split(IMAGE_TOKEN)
        if len(rest) != len(self.pictures):
            raise DataError(
                f"the chat template writes {IMAGE_TOKEN} {len(rest)} times for {len(self.pictures)} images."
            )
        texts = [one.processor.text(one.grid) for one in self.pictures]

        def moved(at: int) -> int:
            return at + sum(len(one) - len(IMAGE_TOKEN) for one in texts[: text.count(IMAGE_TOKEN, 0, at)])

        whole = first + "".join(image + after for image, after in zip(texts, rest, strict=True))
        return whole, [(moved(start), moved(end)) for start, end in spans]


def is_image_chat(row: Row, chat: bool) -> bool:
    """For a tokenizer that reads images. A prompt with images is a user's turn, even without `chat`."""
    if listed_images(row.fields):
        return True
    is_plain = row.form[0] in ("prompt", "instruction") and not chat
    values = [row.fields[name] for name in row.form]
    if is_plain and all(isinstance(value, str) for value in values):
        return any(IMAGE_TOKEN in value for value in values)
    return row.form[0] not in ("input_ids", "text")


def _parts(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content", "")
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _image_parts(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [part for part in _parts(message) if part["type"] == "image"]


def _with_marks_as_parts(message: Mapping[str, Any]) -> dict[str, Any]:
    """Content is always parts, since the published templates write nothing for plain text."""
    parts = []
    for part in _parts(message):
        if part["type"] == "image" or IMAGE_TOKEN not in part["text"]:
            parts.append(dict(part))
            continue
        for text in filter(None, re.split(f"({IMAGE_TOKEN})", part["text"])):
            parts.append({"type": "image", "source": None} if text == IMAGE_TOKEN else {"type": "text", "text": text})
    return {**message, "content": parts} if "content" in message else dict(message)


def _source(given: Any, root: PathLike) -> str | bytes:
    if isinstance(given, Mapping):  # A cell of `datasets`, or OpenAI's `image_url`.
        given = next(filter(None, map(given.get, ("bytes", "path", "url"))), given)
    if isinstance(given, bytes | bytearray | memoryview):
        return bytes(given)
    if hasattr(given, "getexif"):  # One of Pillow's.
        given.save(file := io.BytesIO(), "TIFF" if given.mode in ("CMYK", "YCbCr") else "PNG", exif=given.getexif())
        return file.getvalue()
    if not isinstance(given, str | os.PathLike):
        raise DataError(f"an image is a path, bytes or a data: URL, not {describe(given)}.")
    if header := re.match(r"data:[^,]*;base64,", path := os.fspath(given)):
        try:
            return base64.b64decode(path[header.end() :])
        except (binascii.Error, ValueError):
            raise DataError(f"the image {describe(path)} is not valid base64.") from None
    if re.match(r"\w+://", path):
        raise DataError(f"the image {describe(path)} is a URL, and those are not fetched. Save it, and give its path.")
    return os.path.abspath(os.path.join(os.path.expanduser(root), os.path.expanduser(path)))


class ImageRowEncoder(RowEncoder):
    """For a tokenizer that reads images. A row's images are stored beside its ids, as paths or as bytes."""

    def __init__(self, tokenizer: Tokenizer, chat: bool, variables: Mapping[str, Any] | None, root: PathLike | None):
        super().__init__(lambda: tokenizer, chat, variables)
        self._tokenizer, self._root = tokenizer, root

    def check_row(self, row: Row, warn: Warn) -> Draft:
        if not is_image_chat(row, self._as_chat):
            return self.check(row.fields, row.form, warn)
        chat = ImageChat.of_row(row, self._tokenizer, self._root)
        variables = template_variables(row.fields, self._variables)
        warn_of_history(row.fields, row.form, warn)
        if row.fields.get("system") and chat.messages[0]["role"] != "system":
            warn('"system" is not read beside "messages": make it the first message')
        draft = self._with_loss_on(
            *chat.expanded(*render_with_spans(self._tokenizer, chat.messages, warn, **variables))
        )
        draft.attachment = self._storing(chat.pictures) if chat.pictures else None
        return draft

    def _storing(self, pictures: Sequence[Picture]) -> Callable[[np.ndarray, int], bytes]:
        def stored(ids: np.ndarray, max_seq_len: int) -> bytes:
            if (end := place(ids, pictures, self._tokenizer.image_id)[-1].columns[-1] + 1) > max_seq_len:
                raise DataError(f"its images end at token {end:,}, beyond max_seq_len ({max_seq_len:,}). {_FEWER}")
            index = [(len(one.source) if isinstance(one.source, bytes) else one.source, one.grid) for one in pictures]
            contents = (one.source for one in pictures if isinstance(one.source, bytes))
            return b"".join([json.dumps(index).encode(), b"\n", *contents])

        return stored

    def restored(self, ids: np.ndarray, stored: bytes) -> tuple[PlacedImage, ...]:
        assert self._tokenizer.images is not None
        file = io.BytesIO(stored)
        pictures = [
            Picture(file.read(source) if isinstance(source, int) else source, self._tokenizer.images, (rows, columns))
            for source, (rows, columns) in json.loads(file.readline())
        ]
        return place(ids, [one.loaded() for one in pictures], self._tokenizer.image_id)
