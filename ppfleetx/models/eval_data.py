"""The samples of `Offline_Eval`: windows over a text, and passages whose last word is to be predicted."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from ppfleetx.data.collate import next_token_sample, pure
from ppfleetx.data.rows import check_text, read_rows
from ppfleetx.data.tokenizer import Tokenizer
from ppfleetx.errors import DataError
from ppfleetx.log import logger, notice
from ppfleetx.textfile import read_text

# WikiText is distributed with spaces around its punctuation. Published GPT perplexities undo that, in this order.
_WIKITEXT_RULES = (
    (r"s '", "s'"),
    (r" @([-,.])@ ", r"\1"),
    *((rf" \{mark} ", f"{mark} ") for mark in ":;.!?,"),
    *(
        (rf"\{left}\s*([^\{right}]*?)\s*\{right}", rf"{left}\1{right}")
        for left, right in ("()", "[]", "{}", '""', "''")
    ),
    *((" ".join("=" * count), "=" * count) for count in (4, 3, 2)),
    (" ° ", "°"),
    (" \n", "\n"),
    ("\n ", "\n"),
    (" N ", " 1 "),
    (" 's", "'s"),
)


class Windows:
    """Every token but the first is scored once: in the first window, or among the last `stride` of a later one."""

    scored_whole = True

    def __init__(self, path: str, tokenizer: Tokenizer, length: int, stride: int, detokenize: bool | None) -> None:
        text = read_text(path)
        self.words = len(text.strip().split(" "))
        if detokenize is None and " @-@ " in text:
            logger.info("%s looks like WikiText, so its punctuation is rejoined (Offline_Eval.detokenize).", path)
            detokenize = True
        for pattern, replacement in _WIKITEXT_RULES if detokenize else ():
            text = re.sub(pattern, replacement, text)
        self._ids = np.array(tokenizer.encode(text), np.int64)
        self.targets = len(self._ids) - 1
        if self.targets < 1 or not text.strip():
            raise DataError(f"{path} has too little text to score. Check Offline_Eval.eval_path.")
        self._length, self._stride = length, stride

    def __len__(self) -> int:
        return 1 + -(-max(self.targets - self._length, 0) // self._stride)

    @pure
    def __getitem__(self, index: int) -> list[np.ndarray]:
        start = range(len(self))[index] * self._stride
        return _sample(self._ids[start : start + self._length + 1], self._length - self._stride if start else 0)


class Passages:
    """Rows of `{"text": ...}`. The tokens of each last word are scored."""

    scored_whole = True

    def __init__(self, path: str, tokenizer: Tokenizer, length: int) -> None:
        self._samples: list[list[np.ndarray]] = []
        cut = 0
        for number, row in read_rows(path):
            context, word = _split_passage(row, f"{path}, line {number}")
            answer = tokenizer.encode(word, special_tokens=False)
            together = tokenizer.encode(context + word, special_tokens=False)
            before = tokenizer.encode(context, special_tokens=False)
            if together[: len(before)] == before:  # Alone, some tokenizers would give the word a second space.
                answer = together[len(before) :]
            if not 0 < len(answer) <= length:
                raise DataError(f"{path}, line {number}: the last word must have 1 to {length} tokens.")
            ids = tokenizer.encode(context) + answer
            cut += len(ids) > length + 1
            ids = ids[-(length + 1) :]
            self._samples.append(_sample(np.array(ids), len(ids) - 1 - len(answer)))
        if cut:
            notice(f"{path}: {cut} of {len(self)} rows exceed Offline_Eval.max_seq_len, and lose their beginning.")

    def __len__(self) -> int:
        return len(self._samples)

    @pure
    def __getitem__(self, index: int) -> list[np.ndarray]:
        return self._samples[index]


def _split_passage(row: dict[str, Any], where: str) -> tuple[str, str]:
    try:
        context, word = check_text(row.get("text", ""), "text").strip().rsplit(maxsplit=1)
    except DataError as error:
        raise DataError(f"{where}: {error}") from None
    except ValueError:
        raise DataError(f'{where}: a row needs a "text" of at least two words.') from None
    return context, f" {word}"


def _sample(ids: np.ndarray, unscored: int) -> list[np.ndarray]:
    return next_token_sample(ids[:-1], ids[1:], np.arange(len(ids) - 1) >= unscored)
