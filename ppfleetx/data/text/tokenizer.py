"""A Hugging Face tokenizer with its special tokens and chat template."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ppfleetx.data.download import locate
from ppfleetx.data.formats.jsonl import read_object
from ppfleetx.errors import DataError
from ppfleetx.fileio import read_text
from ppfleetx.log import notice

END_OF_TEXT = "<|endoftext|>"
_USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|im_end|>", "[SEP]")
_HUB_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "config.json",
    "vocab.json",
    "merges.txt",
)
_stand_ins: dict[str, Tokenizer] = {}


class Tokenizer:
    """Text to ids and back. `settings` is the content of tokenizer_config.json."""

    def __init__(self, backend: tokenizers.Tokenizer, settings: Mapping[str, Any] | None = None) -> None:
        # Saved limits would cut or pad rows without a word.
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self._settings = {"tokenizer_class": "PreTrainedTokenizerFast", **(settings or {})}
        if self._special_id("eos_token") is None:
            usual = (token for token in _USUAL_ENDS if backend.token_to_id(token) is not None)
            self._settings["eos_token"] = next(usual, None)
        self.eos_id = self._special_id("eos_token")
        self.bos_id = self._special_id("bos_token")
        self.vocab_size: int = backend.get_vocab_size()

    @classmethod
    def load(cls, source: str | os.PathLike[str]) -> Tokenizer:
        """From a tokenizer.json, a folder, a checkpoint, a run folder or a hub name."""
        tokenizer = cls.load_if_present(source)
        if tokenizer is None:
            raise DataError(
                f"{source} has no tokenizer: neither tokenizer.json, nor vocab.json with merges.txt. "
                "Name another, as Model.tokenizer in a config."
            )
        return tokenizer

    @classmethod
    def load_if_present(cls, source: str | os.PathLike[str]) -> Tokenizer | None:
        """Like `load`, but None for a model that comes without one."""
        path = Path(source).expanduser()
        if path.is_file():
            return cls(_read_backend(path), _read_settings(path.parent) if path.name == "tokenizer.json" else {})
        if (stand_in := _stand_ins.get(os.fspath(source))) is not None:
            return stand_in
        if path.suffix == ".json":
            raise DataError(f"The tokenizer file {source} does not exist.")
        return cls.find(locate(source, _HUB_FILES))

    @staticmethod
    def stand_in(source: str, tokenizer: Tokenizer) -> None:
        """Have `load` give a checkpoint's copy of the tokenizer for a source that can no longer be read."""
        _stand_ins[source] = tokenizer

    @classmethod
    def find(cls, folder: str | os.PathLike[str]) -> Tokenizer | None:
        """The tokenizer in a folder, or in a run folder's newest checkpoint."""
        top = Path(folder).expanduser()
        for place in (top, *_checkpoints_newest_first(top)):
            if (place / "tokenizer.json").is_file():
                backend = _read_backend(place / "tokenizer.json")
            elif (place / "vocab.json").is_file() and (place / "merges.txt").is_file():
                backend = _read_vocabulary_and_merges(place)
            else:
                continue
            settings = _read_settings(place)
            model_end = _read_json(place / "config.json").get("eos_token_id")
            added = backend.get_added_tokens_decoder()
            if not settings.get("eos_token") and isinstance(model_end, int) and model_end in added:
                settings["eos_token"] = backend.id_to_token(model_end)
            return cls(backend, settings)
        return None

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> Tokenizer:
        """A byte-level BPE, which can write any text."""
        backend = _byte_level(tokenizers.models.BPE())
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend)

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """`special_tokens` adds what the tokenizer puts around a text, such as BOS. A rendered chat has its own."""
        return self.backend.encode(text, add_special_tokens=special_tokens).ids

    def decode(self, ids: Iterable[int], special_tokens: bool = False) -> str:
        return self.backend.decode([int(token) for token in ids], skip_special_tokens=not special_tokens)

    @functools.cached_property
    def opening_ids(self) -> list[int]:
        """What `encode` puts before every text, such as BOS."""
        encoding = self.backend.encode("a")
        return encoding.ids[: encoding.sequence_ids.index(0)] if 0 in encoding.sequence_ids else []

    @functools.cached_property
    def added_tokens(self) -> tuple[str, ...]:
        """The tokens that are matched whole, such as the marks of a chat's turns."""
        return tuple(token.content for token in self.backend.get_added_tokens_decoder().values())

    @property
    def chat_template(self) -> str | None:
        template = self._settings.get("chat_template")
        if isinstance(template, list):
            return next((entry["template"] for entry in template if entry.get("name") == "default"), None)
        return template

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], add_generation_prompt: bool = False, **variables: Any
    ) -> str:
        if not self.chat_template:
            raise DataError(
                "The tokenizer has no chat template, so it cannot write messages. "
                "Use an instruction-tuned model's tokenizer, or put a chat_template.jinja beside tokenizer.json."
            )
        names = {key: self._special_text(key) for key in self._settings if key.endswith("_token")}
        variables = {"tools": None, **{key: text for key, text in names.items() if text}, **variables}
        try:
            template = _compile(self.chat_template)
            return template.render(messages=messages, add_generation_prompt=add_generation_prompt, **variables)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise DataError(f"The chat template failed on these messages: {error}") from error

    def agrees_with(self, other: Tokenizer) -> bool:
        """Whether each id that both know stands for the same token. One may have added tokens of its own."""
        ours, theirs = ({index: token for token, index in one.backend.get_vocab().items()} for one in (self, other))
        return all(theirs.get(index, token) == token for index, token in ours.items())

    def files(self) -> dict[str, bytes]:
        """Files from which `load`, and transformers, get this tokenizer back."""
        settings = {key: value for key, value in self._settings.items() if value is not None}
        return {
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


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises no narrower class.
        raise DataError(f"{path} is not a Hugging Face tokenizer.json: {error}") from None


def _read_vocabulary_and_merges(folder: Path) -> tokenizers.Tokenizer:
    try:
        backend = _byte_level(tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    except Exception as error:
        raise DataError(f"vocab.json and merges.txt in {folder} are not a BPE tokenizer: {error}") from None
    added = _read_json(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
    backend.add_special_tokens([added[key]["content"] for key in sorted(added, key=int)])
    backend.add_special_tokens([token for token in _USUAL_ENDS if backend.token_to_id(token) is not None])
    return backend


def _byte_level(model: tokenizers.models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _read_settings(folder: Path) -> dict[str, Any]:
    settings = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
    if (folder / "chat_template.jinja").is_file():
        settings["chat_template"] = read_text(folder / "chat_template.jinja")
    return settings


def _read_json(path: Path) -> dict[str, Any]:
    return read_object(path, DataError) if path.is_file() else {}


class _GenerationTag(Extension):
    """Some templates mark the assistant's text with `{% generation %}`. It renders as its content."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(form: str) -> str:
    notice(
        "The chat template writes the current date, so the same messages give other tokens on another day. "
        "To repeat or resume a run exactly, replace strftime_now(...) in the template with a fixed date."
    )
    return datetime.now().strftime(form)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    # Jinja's own filter escapes HTML.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(raise_exception=_refuse, strftime_now=_now)
    return environment.from_string(source)
