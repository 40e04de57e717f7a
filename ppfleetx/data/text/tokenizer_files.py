"""Reading a tokenizer's files as transformers does."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

from ppfleetx.data.formats.jsonl import read_object
from ppfleetx.errors import DataError
from ppfleetx.fileio import read_text
from ppfleetx.log import notice

END_OF_TEXT = "<|endoftext|>"
USUAL_ENDS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<|im_end|>", "[SEP]")
FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
)
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ROBERTA_TOKENS = {
    "bos": "<s>",
    "eos": "</s>",
    "cls": "<s>",
    "sep": "</s>",
    "unk": "<unk>",
    "pad": "<pad>",
    "mask": "<mask>",
}
_BERT_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
_CLASS_OF_MODEL = {
    **dict.fromkeys(("gpt2", "gpt_neo", "gptj", "opt"), "GPT2"),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), "Qwen2"),
    **dict.fromkeys(("roberta", "bart"), "Roberta"),
}
"""vocab.json and merges.txt do not say how a text is split into words. Their class does."""

Loaded = tuple[tokenizers.Tokenizer, dict[str, Any]]
"""The backend, and the content of tokenizer_config.json."""


def read_file(path: Path) -> Loaded:
    if path.name == "vocab.txt":
        return _with_class_and_end(*_read_word_pieces(path.parent), path.parent)
    backend = _read_backend(path)
    return (
        _completed(backend, _read_settings(path.parent), path.parent)
        if path.name == "tokenizer.json"
        else (backend, {})
    )


def read_folder(folder: Path) -> Loaded | None:
    has_merges = (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file()
    if (folder / "tokenizer.json").is_file():
        backend, settings = read_file(folder / "tokenizer.json")
    elif has_merges:
        backend, settings = _read_vocabulary_and_merges(folder)
    elif (folder / "vocab.txt").is_file():
        backend, settings = _read_word_pieces(folder)
    else:
        return None
    return _with_class_and_end(backend, settings, folder)


def _with_class_and_end(backend: tokenizers.Tokenizer, settings: dict[str, Any], folder: Path) -> Loaded:
    if isinstance(backend.normalizer, normalizers.BertNormalizer) and "tokenizer_class" not in settings:
        # Transformers takes the class from the model, and a plain one would neither pad nor give token types.
        settings = {"tokenizer_class": "BertTokenizer", "do_lower_case": backend.normalizer.lowercase} | settings
    model_end = _read_json(folder / "config.json").get("eos_token_id")
    if not settings.get("eos_token") and isinstance(model_end, int) and model_end in backend.get_added_tokens_decoder():
        settings["eos_token"] = backend.id_to_token(model_end)
    return backend, settings


def byte_level(model: tokenizers.models.BPE, add_prefix_space: bool = False) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _read_backend(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises no narrower class.
        raise DataError(f"{path} is not a Hugging Face tokenizer.json: {error}") from None


def _read_word_pieces(folder: Path) -> Loaded:
    """BERT's and ERNIE's vocab.txt."""
    settings: dict[str, Any] = _BERT_TOKENS | _read_settings(folder)
    named = settings.pop("tokenizer_class", None) or "BertTokenizer"
    vocabulary = {piece: index for index, piece in enumerate(read_text(folder / "vocab.txt").rstrip("\n").split("\n"))}
    unknown, first, last = (_token(settings[f"{name}_token"], True).content for name in ("unk", "cls", "sep"))
    is_berts = str(named).removesuffix("Fast") in ("BertTokenizer", "ErnieTokenizer", "DistilBertTokenizer")
    if not (is_berts and settings.get("do_basic_tokenize", True) and {unknown, first, last} <= vocabulary.keys()):
        raise DataError(
            f"{folder} has no tokenizer.json, and its vocab.txt is not that of a BertTokenizer with {unknown}, {first} "
            f"and {last}. Load it in transformers, and call save_pretrained."
        )
    if "do_lower_case" not in settings and any(len(one) > 1 and one.isalpha() and one.istitle() for one in vocabulary):
        notice(
            f"{folder / 'vocab.txt'} has words with capitals, but text is lower-cased, as in transformers. For a cased "
            'model, put {"do_lower_case": false} into a tokenizer_config.json beside it.'
        )
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), tokenizers.decoders.WordPiece()
    backend.post_processor = processors.BertProcessing((last, vocabulary[last]), (first, vocabulary[first]))
    return _completed(backend, settings, folder)


def _read_vocabulary_and_merges(folder: Path) -> Loaded:
    settings, config = _read_settings(folder), _read_json(folder / "config.json")
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if str(named).startswith(("PreTrained", "TokenizersBackend")):
        named = None
    kind = str(named or _CLASS_OF_MODEL.get(str(config.get("model_type")), "GPT2"))
    kind = kind.removesuffix("Fast").removesuffix("Tokenizer").replace("Bart", "Roberta")
    if kind not in _CLASS_OF_MODEL.values():
        raise DataError(
            f"{folder} has a {named} without a tokenizer.json, so its rules are unknown. "
            "Load it in transformers, and call save_pretrained."
        )
    try:
        model = tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    except Exception as error:
        raise DataError(f"vocab.json and merges.txt in {folder} are not a BPE tokenizer: {error}") from None
    space = bool(settings.get("add_prefix_space"))
    backend = byte_level(model, space)
    if kind == "Qwen2":
        words = pre_tokenizers.Split(tokenizers.Regex(_QWEN2_WORDS), "isolated")
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(space, use_regex=False)])
    if kind == "Roberta":
        settings = {f"{name}_token": text for name, text in _ROBERTA_TOKENS.items()} | settings
    _completed(backend, settings, folder)
    # The classes' default for each token that is not named, or what `Tokenizer` will take as the end.
    usual = USUAL_ENDS[: 1 if settings.get("eos_token") else None]
    end = next((one for one in usual if backend.token_to_id(one) is not None), None)
    if end and kind != "Roberta" and backend.token_to_id(end) not in backend.get_added_tokens_decoder():
        backend.add_special_tokens([end])

    def with_id(key: str) -> tuple[str, Any]:
        text = _token(settings.get(key) or END_OF_TEXT, True).content
        return text, backend.token_to_id(text)

    if kind == "Roberta":
        backend.post_processor = processors.RobertaProcessing(with_id("sep_token"), with_id("cls_token"), True, space)
    elif settings.get("add_bos_token") and (bos := with_id("bos_token"))[1] is not None:
        backend.post_processor = processors.TemplateProcessing([bos[0], "$A"], special_tokens=[bos])
    return backend, settings


def _completed(backend: tokenizers.Tokenizer, settings: dict[str, Any], folder: Path) -> Loaded:
    """Adds the tokens that only the other files list. They would be split like ordinary text."""
    try:
        extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
        named = [value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str | dict)]
        specials = [
            _token(one, True) for one in (*named, *(extra.values() if isinstance(extra, dict) else extra)) if one
        ]
        names = {token.content for token in specials}
        listed = settings.get("added_tokens_decoder") or {
            index: text for text, index in _read_json(folder / "added_tokens.json").items()
        }
        by_id = {int(index): _token(one, _token(one, False).content in names) for index, one in listed.items()}
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DataError(f"The special or added tokens in {folder} cannot be read: {error!r}.") from None
    present = {token.content: repr(token) for token in backend.get_added_tokens_decoder().values()}
    if "added_tokens_decoder" in settings:  # Its flags count, too.
        backend.add_tokens([token for _, token in sorted(by_id.items()) if present.get(token.content) != repr(token)])
    else:
        backend.add_tokens([token for _, token in sorted(by_id.items()) if token.content not in present])
    present |= {token.content: "" for token in by_id.values()}
    backend.add_tokens([token for token in specials if token.content not in present])
    for index, token in by_id.items():
        if (actual := backend.token_to_id(token.content)) != index:
            notice(f"{folder} lists {token.content!r} as token {index}, but it is {actual}, in transformers too.")
            break
    return backend, settings


def _token(saved: Any, special: bool) -> AddedToken:
    if isinstance(saved, str):
        return AddedToken(saved, special=special, normalized=not special)
    flags = {flag: saved[flag] for flag in _FLAGS if flag in saved}
    return AddedToken(saved["content"], **flags | ({"special": True} if special else {}))


def _read_settings(folder: Path) -> dict[str, Any]:
    settings = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    elif (
        settings.get("processor_class") == "Idefics3Processor"
    ):  # Its own template is the one that it was trained with.
        settings |= _read_json(folder / "chat_template.json")
    if list(files) == ["default"]:
        settings["chat_template"] = read_text(files["default"])
    elif files:
        settings["chat_template"] = [{"name": name, "template": read_text(path)} for name, path in files.items()]
    return settings


def _read_json(path: Path) -> dict[str, Any]:
    return read_object(path, DataError) if path.is_file() else {}
