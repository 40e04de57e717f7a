"""A Hugging Face tokenizer with its special tokens and chat template."""

from __future__ import annotations

import copy
import functools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from ppfleetx.data.download import locate
from ppfleetx.data.text.images import IMAGE_TOKEN, ImageProcessor
from ppfleetx.data.text.template import ChatTemplate
from ppfleetx.data.text.tokenizer_files import END_OF_TEXT, FILES, USUAL_ENDS, byte_level, read_file, read_folder
from ppfleetx.errors import ConfigError, DataError

_stand_ins: dict[str, Tokenizer] = {}


class Tokenizer:
    """Text to ids and back. `settings` is the content of tokenizer_config.json. `images` is saved with it."""

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        settings: Mapping[str, Any] | None = None,
        images: ImageProcessor | None = None,
    ) -> None:
        # Saved limits would cut or pad rows without a word.
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self._settings = {"tokenizer_class": "PreTrainedTokenizerFast", **(settings or {})}
        if self._special_id("eos_token") is None:
            usual = (token for token in USUAL_ENDS if backend.token_to_id(token) is not None)
            self._settings["eos_token"] = next(usual, None)
        self.eos_token = self._special_text("eos_token")
        self.eos_id = self._special_id("eos_token")
        self.bos_id = self._special_id("bos_token")
        self.pad_id = self._special_id("pad_token")
        self.vocab_size: int = backend.get_vocab_size()
        self.images = images

    @classmethod
    def load(cls, source: str | os.PathLike[str]) -> Tokenizer:
        """From a tokenizer.json or vocab.txt, a folder, a checkpoint, a run folder or a hub name."""
        tokenizer = cls.load_if_present(source)
        if tokenizer is None:
            raise DataError(
                f"{source} has no tokenizer: neither tokenizer.json, nor vocab.json with merges.txt, nor vocab.txt. "
                "Name another, as Model.tokenizer in a config."
            )
        return tokenizer

    @classmethod
    def load_if_present(cls, source: str | os.PathLike[str]) -> Tokenizer | None:
        """Like `load`, but None for a model that comes without one."""
        path = Path(source).expanduser()
        if path.is_file():
            return cls(*read_file(path), ImageProcessor.find(path.parent) if path.name == "tokenizer.json" else None)
        if (stand_in := _stand_ins.get(os.fspath(source))) is not None:
            return stand_in
        if path.suffix == ".json":
            raise DataError(f"The tokenizer file {source} does not exist.")
        return cls.find(locate(source, FILES))

    @staticmethod
    def stand_in(source: str, tokenizer: Tokenizer) -> None:
        """Have `load` give a checkpoint's copy of the tokenizer for a source that can no longer be read."""
        _stand_ins[source] = tokenizer

    @classmethod
    def find(cls, folder: str | os.PathLike[str]) -> Tokenizer | None:
        """The tokenizer in a folder, or in a run folder's newest checkpoint."""
        top = Path(folder).expanduser()
        for place in (top, *_checkpoints_newest_first(top)):
            if (found := read_folder(place)) is not None:
                return cls(*found, ImageProcessor.find(place))
        return None

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> Tokenizer:
        """A byte-level BPE, which can write any text."""
        backend = byte_level(tokenizers.models.BPE())
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend)

    def resizing_images(self, longest_edge: int | None) -> Tokenizer:
        """A copy whose image processor resizes to so many pixels, if a number is given."""
        if longest_edge is None:
            return self
        if self.images is None:
            raise ConfigError("image_longest_edge is set, but the tokenizer comes with no image processor. Remove it.")
        changed = copy.copy(self)
        changed.images = self.images.with_longest_edge(longest_edge)
        return changed

    @functools.cached_property
    def image_id(self) -> int:
        if (found := self.backend.token_to_id(IMAGE_TOKEN)) is None or IMAGE_TOKEN not in self.added_tokens:
            raise DataError(
                f"The tokenizer has an image processor, but no token {IMAGE_TOKEN}. Add it as a special one."
            )
        return found

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """`special_tokens` adds what the tokenizer puts around a text, such as BOS. A rendered chat has its own."""
        ids = self.backend.encode(text, add_special_tokens=special_tokens).ids
        opening = self.opening_ids if special_tokens else []
        return ids[len(opening) :] if ids[: 2 * len(opening)] == 2 * opening else ids

    def encode_after(self, before: str, text: str) -> list[int]:
        """The ids of `text` where it follows those of `before`. Alone, some tokenizers would put a space before it."""
        if self._spaceless is None:
            return self.encode(text, special_tokens=False)
        head, joined = (self.encode(one, special_tokens=False) for one in (before, before + text))
        if joined[: len(head)] == head:
            return joined[len(head) :]
        return self._spaceless.encode(text, add_special_tokens=False).ids

    @functools.cached_property
    def adds_space(self) -> bool:
        return self._spaceless is not None

    @functools.cached_property
    def _spaceless(self) -> tokenizers.Tokenizer | None:
        """A copy that puts no space before a text, if this one does."""
        saved = json.loads(self.backend.to_str())
        changed = {key: _without_prefix(saved[key]) for key in ("normalizer", "pre_tokenizer")}
        return None if saved | changed == saved else tokenizers.Tokenizer.from_str(json.dumps(saved | changed))

    def opened(self, ids: list[int]) -> list[int]:
        """With `opening_ids` before them, unless the text was rendered with its own BOS."""
        return ids if ids[: len(self.opening_ids)] == self.opening_ids else self.opening_ids + ids

    def decode(self, ids: Iterable[int], special_tokens: bool = False) -> str:
        return self.backend.decode([int(token) for token in ids], skip_special_tokens=not special_tokens)

    def partial_bytes(self, token: int) -> bytes | None:
        """Those of a token that holds part of a character, as a byte fallback or a byte-level BPE spells it."""
        spelling = self.backend.id_to_token(token) or ""
        if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        # A byte stands for itself where that is a visible character, and the others follow in order from U+0100.
        alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        others = [byte for byte in range(256) if chr(byte) not in alphabet]
        if not alphabet >= set(spelling):
            return None
        return bytes(others[ord(one) - 256] if ord(one) > 255 else ord(one) for one in spelling)

    @functools.cached_property
    def opening_ids(self) -> list[int]:
        """What `encode` puts before every text, such as BOS."""
        encoding = self.backend.encode("a")
        return encoding.ids[: encoding.sequence_ids.index(0)] if 0 in encoding.sequence_ids else []

    @functools.cached_property
    def added_tokens(self) -> tuple[str, ...]:
        """The tokens that are matched whole, such as the marks of a chat's turns."""
        return tuple(token.content for token in self.backend.get_added_tokens_decoder().values())

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        """Those that `decode` leaves out, by id."""
        return {index: one.content for index, one in self.backend.get_added_tokens_decoder().items() if one.special}

    @functools.cached_property
    def turn_marks(self) -> tuple[str, ...]:
        """The added tokens that can end a turn. A tag such as `</tool_call>` ends only a part of one."""
        added = self.backend.get_added_tokens_decoder().values()
        return tuple(one.content for one in added if one.special or one.content.strip()[:2] not in ("", "</"))

    @property
    def chat_template(self) -> str | None:
        return self._templates.get("default")

    @functools.cached_property
    def _templates(self) -> dict[Any, Any]:
        template = self._settings.get("chat_template")
        if isinstance(template, list):
            return {entry.get("name"): entry.get("template") for entry in template if isinstance(entry, dict)}
        return template if isinstance(template, dict) else {"default": template} if template else {}

    @functools.cached_property
    def _named_tokens(self) -> dict[str, str]:
        extra = self._settings.get("extra_special_tokens")
        names = {key: self._special_text(key) for key in self._settings if key.endswith("_token")}
        return {key: text for key, text in (names | (extra if isinstance(extra, dict) else {})).items() if text}

    def template(self, variables: Mapping[str, Any]) -> ChatTemplate:
        """With `tools`, the one named tool_use if there is one."""
        source = (variables.get("tools") is not None and self._templates.get("tool_use")) or self.chat_template
        if not source or not isinstance(source, str):
            raise DataError(
                "The tokenizer has no chat template, so it cannot write messages. "
                "Use an instruction-tuned model's tokenizer, or put a chat_template.jinja beside tokenizer.json."
            )
        return ChatTemplate(source, self._named_tokens, variables)

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = False, **variables: Any
    ) -> str:
        return self.template(variables).fit(messages, add_generation_prompt)[1]

    @functools.cached_property
    def turn_end_id(self) -> int | None:
        """The token with which the template ends an assistant's turn. A base model's `eos_token` is often another."""
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "\U0010fffd"}]
        try:
            rest = self.template({}).render(turns).partition("\U0010fffd")[2].lstrip()
        except DataError:
            return None
        ends = [mark for mark in self.turn_marks if rest.startswith(mark)]
        return self.backend.token_to_id(max(ends, key=len)) if ends else None

    def chats_like(self, other: Tokenizer) -> bool:
        return (self._templates, self._named_tokens) == (other._templates, other._named_tokens)

    def agrees_with(self, other: Tokenizer) -> bool:
        """Whether each id that both know stands for the same token. One may have added tokens of its own."""
        ours, theirs = ({index: token for token, index in one.backend.get_vocab().items()} for one in (self, other))
        return all(theirs.get(index, token) == token for index, token in ours.items())

    def files(self) -> dict[str, bytes]:
        """Files from which `load`, and transformers, get this tokenizer back."""
        settings = {key: value for key, value in self._settings.items() if value is not None}
        files = {} if self.images is None else self.images.files()
        if files and self.chat_template:  # transformers' processor does not take the tokenizer's.
            files["chat_template.json"] = json.dumps({"chat_template": settings["chat_template"]}).encode()
        return files | {
            "tokenizer.json": self.backend.to_str().encode(),
            "tokenizer_config.json": json.dumps(settings, indent=2, sort_keys=True).encode(),
        }

    def _special_text(self, key: str) -> str | None:
        token = self._settings.get(key)
        text = token.get("content") if isinstance(token, dict) else token
        return text if isinstance(text, str) else None

    def _special_id(self, key: str) -> int | None:
        text = self._special_text(key)
        return None if text is None else self.backend.token_to_id(text)


def _checkpoints_newest_first(folder: Path) -> list[Path]:
    matches = (re.fullmatch(r"epoch_\d+_step_(\d+)", path.name) for path in folder.glob("epoch_*"))
    return [folder / match[0] for match in sorted(filter(None, matches), key=lambda match: -int(match[1]))]


def _without_prefix(step: Any) -> Any:
    """A saved normalizer or pre-tokenizer, changed so that it puts nothing before a text."""
    if isinstance(step, list):
        return [_without_prefix(one) for one in step]
    if not isinstance(step, dict):
        return step
    changes = {"prepend": "", "prepend_scheme": "never", "add_prefix_space": False}
    return {key: changes.get(key, _without_prefix(value)) for key, value in step.items()}
