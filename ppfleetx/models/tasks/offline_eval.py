"""Scoring a language model on a text file, as `Offline_Eval` says: windows over a text, or last words to predict."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
import paddle

from ppfleetx.config.schema.serving import OfflineEvalKeys
from ppfleetx.core.types import Loss
from ppfleetx.data.datasets.collate import gpt_collate_fn, next_token_sample, pure
from ppfleetx.data.formats.jsonl import check_text, read_rows
from ppfleetx.data.loading.loader import Loader
from ppfleetx.data.loading.sampler import Sampler
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.fileio import read_text
from ppfleetx.generation.picking import Pick, pick
from ppfleetx.log import logger, notice
from ppfleetx.models.tasks.language_modeling import TextModule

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


class GPTEvalModule(TextModule):
    """Sliding-window perplexity, or with `cloze_eval` the accuracy on each row's last word."""

    _windows: Windows | None = None

    def process_configs(self, configs: Any) -> Any:
        if not (configs or {}).get("Offline_Eval"):
            raise ConfigError("GPTEvalModule needs Offline_Eval.eval_path. To score Data.Eval, use GPTModule.")
        return super().process_configs(configs)

    @property
    def _settings(self) -> OfflineEvalKeys:
        return self.configs["Offline_Eval"]

    def build_dataloader(self, mode: str) -> Loader | None:
        if mode != "Eval":
            return None
        keys, tokenizer = self._settings, self._require_tokenizer()
        path, length = keys.eval_path, keys.max_seq_len
        if length > self.model.spec.max_positions:
            raise ConfigError(
                f"Offline_Eval.max_seq_len is {length}, but the model has {self.model.spec.max_positions} positions. "
                "Lower it."
            )
        if self.configs.Engine.eval_iters:
            notice("Engine.eval_iters has no effect: GPTEvalModule scores all of Offline_Eval.eval_path.")
        dataset: Passages | Windows
        if keys.cloze_eval:
            dataset = Passages(path, tokenizer, length)
        else:
            stride = keys.overlapping_eval or length
            dataset = self._windows = Windows(path, tokenizer, length, stride, keys.detokenize)
        return Loader(dataset, Sampler(batch_size=keys.batch_size, shuffle=False, drop_last=False), gpt_collate_fn)

    def loss_from_output(self, output: Any, batch: Any) -> Any:
        if self.model.training:
            return super().loss_from_output(output, batch)
        # Most positions are only context, and need no logits.
        labels = self._read(batch).labels
        scored = np.flatnonzero(labels >= 0)
        hidden = paddle.gather(self.model.norm(output).flatten(0, 1), paddle.to_tensor(scored))
        targets = labels.ravel()[scored]
        if not self._settings.cloze_eval:
            return Loss(self.model.head(hidden, paddle.to_tensor(targets)).sum(), float(len(scored)))
        logits = self.model.head(hidden)
        picks = [Pick(row, target, 1) for row, target in enumerate(targets.tolist())]
        scores = [score for _, score in pick(logits, picks) if score is not None]
        loss = -sum(score.logprob for score in scores)
        wrong_rows = np.unique(scored[np.array([score.top[0][0] for score in scores]) != targets] // labels.shape[1])
        accuracy = float(len(labels) - len(wrong_rows)), float(len(labels))
        return Loss(paddle.to_tensor(loss, "float32"), float(len(scored)), {"accuracy": accuracy})

    def summarize(self, metrics: dict[str, float]) -> dict[str, float]:
        """`adjusted_perplexity` is per word of the file, so it compares models with different tokenizers."""
        summary = super().summarize(metrics)
        if self._windows is not None and self._windows.words > 1 and "loss" in metrics:
            summary["token_ratio"] = ratio = self._windows.targets / (self._windows.words - 1)
            if metrics["loss"] * ratio < 700:
                summary["adjusted_perplexity"] = math.exp(metrics["loss"] * ratio)
        return summary
