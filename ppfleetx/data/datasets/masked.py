"""Samples for masked-language pretraining, from rows or from a tokenized corpus.

A sample has `input_ids`, `attention_mask` and `token_type_ids`, and `labels` for the tokens at `label_positions`.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ppfleetx import log
from ppfleetx.config.schema.data import MODES
from ppfleetx.data.datasets.collate import pure
from ppfleetx.data.datasets.gpt import cut_by_shares
from ppfleetx.data.datasets.padded import IDS, Sample, TokenRows, load_tokenizer, pad_rows
from ppfleetx.data.formats.corpus import Corpus, corpus_tokenizer
from ppfleetx.data.formats.jsonl import PathLike, describe
from ppfleetx.data.formats.rows import Rows, Source
from ppfleetx.data.loading.sampler import permute
from ppfleetx.data.text.encoding import IGNORED
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.distributed.rng import derive_seed
from ppfleetx.errors import DataError

_PADDING = {**TokenRows.PADDING, "label_positions": 0, "labels": IGNORED}
_MARKS = ("[CLS]", "[SEP]", "[MASK]")


class Masker:
    """BERT's masking: of the chosen tokens, 80% become [MASK], 10% a random token, and 10% stay."""

    def __init__(
        self, tokenizer: Tokenizer, share: float, whole_words: bool, max_ngrams: int, favor_longer: bool = False
    ) -> None:
        vocabulary = tokenizer.backend.get_vocab()
        if missing := [mark for mark in _MARKS if mark not in vocabulary]:
            raise DataError(f"The tokenizer has no {missing[0]}, which masking needs. Use BERT's or ERNIE's.")
        self.cls, self.sep, self.mask = (vocabulary[mark] for mark in _MARKS)
        added = tokenizer.backend.get_added_tokens_decoder()
        self._is_special, self.continues = np.zeros((2, max(vocabulary.values()) + 1), bool)
        self._is_special[[self.cls, self.sep, self.mask, *(at for at, token in added.items() if token.special)]] = True
        self.continues[[at for token, at in vocabulary.items() if token.startswith("##")]] = True
        self._ordinary = np.flatnonzero(~self._is_special)
        self._share, self._whole_words = share, whole_words
        odds = 1 / np.arange(1, max_ngrams + 1)
        self._odds = (odds[::-1] if favor_longer else odds) / odds.sum()

    def apply(self, sample: Sample, random: np.random.Generator, continues: np.ndarray | None = None) -> Sample:
        """`continues` marks the tokens that are not the first of their word, if their spelling does not show it."""
        ids = sample["input_ids"].copy()
        known = np.minimum(ids, len(self._is_special) - 1)
        continues = self.continues[known] if continues is None else continues
        free = ~self._is_special[known] & (sample["attention_mask"] > 0)
        positions = self._choose(free, continues & self._whole_words, random)
        labels, draws = ids[positions], random.random(len(positions))
        others = random.choice(self._ordinary, len(positions))
        ids[positions] = np.where(draws < 0.8, self.mask, np.where(draws < 0.9, others, labels))
        return sample | {"input_ids": ids, "label_positions": positions, "labels": labels}

    def _choose(self, free: np.ndarray, continues: np.ndarray, random: np.random.Generator) -> np.ndarray:
        joined = free & continues & np.append(False, free[:-1])
        starts = np.flatnonzero(free & ~joined).tolist()
        stops = (np.flatnonzero(free & ~np.append(joined[1:], False)) + 1).tolist()
        left, chosen = max(1, round(self._share * free.sum())), np.zeros_like(free)
        order = random.permutation(len(starts)).tolist()
        for first, more in zip(order, random.choice(len(self._odds), len(order), p=self._odds).tolist(), strict=True):
            for last in range(min(first + more, len(starts) - 1), first - 1, -1):
                span = slice(starts[first], stops[last])
                if span.stop - span.start <= left and free[span].all() and not chosen[span].any():
                    chosen[span], left = True, left - (span.stop - span.start)
                    break
            if not left:
                break
        if order and not chosen.any():  # Every word is longer than the share.
            chosen[starts[order[0]] : stops[order[0]]] = True
        return np.flatnonzero(chosen)


class MaskedLMDataset:
    """Rows of `{"text"}`, `{"text", "text_pair"}` or `{"input_ids"}`, masked anew in each pass of training.

    A row of ids with `labels` is masked already. A row may have a `next_sentence_label`.
    """

    def __init__(
        self,
        path: Source,
        max_seq_len: int = 512,
        masked_lm_prob: float = 0.15,
        whole_words: bool = False,
        max_ngrams: int = 1,
        tokenizer: Tokenizer | PathLike | None = None,
        mode: str = "Train",
        seed: int = 1024,
        **reading: Any,
    ) -> None:
        self.tokenizer = load_tokenizer(tokenizer)
        self._rows = TokenRows(self.tokenizer, max_seq_len, with_labels=True)
        self._mode, self._seed, self._epoch = mode, seed, 0
        others = [*TokenRows.PADDING, "labels", "next_sentence_label"]
        rows = Rows(path, [IDS, ("text", "text_pair"), ("text",)], others, mode=mode, **reading)
        is_masked: list[bool] = []
        orders: list[int] = []
        for row in self._rows.adding(rows, rows.name):
            is_masked.append(row.form == IDS and "labels" in row.fields)
            if not is_masked[-1] and self.tokenizer is None:
                raise DataError(f"{row.place}: masking needs a tokenizer. Set Model.tokenizer, or give the row labels.")
            order = row.fields.get("next_sentence_label")
            if order not in (None, 0, 1, "0", "1") or (orders and (order is None) != (orders[0] < 0)):
                raise DataError(
                    f"{row.place}: next_sentence_label is {describe(order)}. It is 0 or 1, in every row or in none."
                )
            orders.append(-1 if order is None else int(order))
        self._is_masked, self._orders = np.array(is_masked), np.array(orders, np.int64)
        if self.tokenizer is not None and not all(is_masked):
            self._masker = Masker(self.tokenizer, masked_lm_prob, whole_words, max_ngrams)

    def __len__(self) -> int:
        return len(self._rows)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch if self._mode == "Train" else 0

    @pure
    def __getitem__(self, index: int) -> Sample:
        index = range(len(self))[index]
        sample = self._rows[index] | ({} if self._orders[0] < 0 else {"next_sentence_label": self._orders[index]})
        if self._is_masked[index]:
            positions = np.flatnonzero(sample["labels"] >= 0)
            return sample | {"label_positions": positions, "labels": sample["labels"][positions]}
        return self._masker.apply(sample, np.random.default_rng(derive_seed("mask", self._seed, self._epoch, index)))

    @pure
    def collate_fn(self, samples: Sequence[Sample]) -> dict[str, np.ndarray]:
        return pad_rows(samples, _PADDING)

    def check_fits(self, vocab_size: int, max_positions: int | None) -> None:
        self._rows.check_fits(vocab_size, max_positions)
        if self.tokenizer is not None and not self._is_masked.all():
            _check_tokenizer_fits(self.tokenizer, vocab_size)


class ErnieDataset:
    """Pieces of a corpus's documents, with whole words masked. Training goes on past its length, with new masks.

    With `binary_head`, a piece is cut in two, and half of the time the two change places: `next_sentence_label` is 1.
    Cuts fall between sentences if the corpus marks those, as PaddleFleetX's ERNIE corpora do.
    """

    def __init__(
        self,
        input_dir: PathLike,
        split: Sequence[float] = (949, 50, 1),
        max_seq_len: int = 512,
        masked_lm_prob: float = 0.15,
        short_seq_prob: float = 0.1,
        max_ngrams: int = 3,
        favor_longer_ngram: bool = False,
        binary_head: bool = False,
        tokenizer: Tokenizer | PathLike | None = None,
        mode: str = "Train",
        seed: int = 1024,
    ) -> None:
        self._corpus = corpus = Corpus(os.fspath(input_dir))
        own, named = corpus_tokenizer(corpus.prefix), load_tokenizer(tokenizer)
        if (found := own or named) is None or (own and named and not own.agrees_with(named)):
            fault = "has no tokenizer beside it" if found is None else "was made with another tokenizer than is named"
            raise DataError(f"{corpus.path} {fault}. Name the one that made it as Model.tokenizer.")
        self.tokenizer, self.max_seq_len, self.mode, self.endless = found, max_seq_len, mode, mode == "Train"
        self._masker = Masker(found, masked_lm_prob, True, max_ngrams, favor_longer_ngram)
        self._plain, self._continues = _chinese_pieces(found, self._masker.continues)
        self._seed, self._short, self._pairs = seed, short_seq_prob, binary_head
        self._room = max_seq_len - 2 - binary_head
        self._sentences, documents = corpus.sentences_and_documents()
        first, last = cut_by_shares(len(documents) - 1, [*split, 0, 0][:3])[MODES.index(mode) :][:2]
        self._documents = documents[first : last + 1]
        lengths = np.diff(self._documents)
        # Four tokens leave two halves even if a document has its [CLS] and [SEP].
        self._firsts = np.append(0, np.cumsum(np.where(lengths >= 4, -(-lengths // self._room), 0)))
        if not len(self):
            raise DataError(
                f"split {[*split]} leaves {mode} no text of the {len(documents) - 1:,} documents of {corpus.path}. "
                "Give it a larger share, or add documents."
            )
        if short := int((lengths < 4).sum()):
            log.notice(f"{corpus.path}: {short:,} documents of {mode} have fewer than 4 tokens, and are left out.")

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    @pure
    def __getitem__(self, index: int) -> Sample:
        repeat, index = divmod(int(index) if self.endless and index >= 0 else range(len(self))[index], len(self))
        if self.mode != "Test":
            index = int(permute(np.array([index]), len(self), "pieces", self._seed, repeat)[0])
        random = np.random.default_rng(derive_seed("mask", self._seed, self.mode, repeat, index))
        start, stop = self._piece(index, random)
        ids = self._corpus.tokens[start:stop].astype(np.int64)
        if (wrong := (ids < 0) | (ids >= len(self._plain))).any():
            raise DataError(
                f"{self._corpus.path}, position {start + wrong.argmax()}: token {ids[wrong][0]} is beyond the "
                "tokenizer's vocabulary. Name the tokenizer that made the corpus."
            )
        parts, order = [ids], {}
        if self._pairs:
            cut, swapped = self._middle(start, ids, random), random.random() < 0.5
            parts, order = [ids[:cut], ids[cut:]][:: -1 if swapped else 1], {"next_sentence_label": np.int64(swapped)}
        cls, sep = self._masker.cls, self._masker.sep
        ids = np.concatenate([[cls], *(np.append(part, sep) for part in parts)])
        types = (np.arange(len(ids)) > len(parts[0]) + 1).astype(np.int64)
        sample = {"input_ids": self._plain[ids], "attention_mask": np.ones_like(ids), "token_type_ids": types}
        return self._masker.apply(sample | order, random, self._continues[ids])

    @pure
    def collate_fn(self, samples: Sequence[Sample]) -> dict[str, np.ndarray]:
        return pad_rows(samples, _PADDING)

    def check_fits(self, vocab_size: int, max_positions: int | None) -> None:
        if max_positions is not None and self.max_seq_len > max_positions:
            raise DataError(
                f"Data.{self.mode}.dataset.max_seq_len is {self.max_seq_len}, but the model has {max_positions} "
                "positions. Lower it, or raise Model.max_position_embeddings."
            )
        _check_tokenizer_fits(self.tokenizer, vocab_size)

    def _piece(self, index: int, random: np.random.Generator) -> tuple[int, int]:
        """A document is cut into equal pieces, at the nearest sentences. What is then too long is cropped at random."""
        document = int(np.searchsorted(self._firsts, index, "right")) - 1
        first, last = self._documents[document : document + 2].tolist()
        count, number = int(self._firsts[document + 1] - self._firsts[document]), index - int(self._firsts[document])
        reach = (last - first) // count // 4
        start, stop = (self._snapped(first + (last - first) * at // count, reach) for at in (number, number + 1))
        start += start == first and int(self._corpus.tokens[start : start + 1][0]) == self._masker.cls
        stop -= stop == last and int(self._corpus.tokens[stop - 1 : stop][0]) == self._masker.sep
        length = int(random.integers(2, self._room + 1)) if random.random() < self._short else self._room
        start += int(random.integers(max(stop - start - length, 0) + 1))
        return start, min(stop, start + length)

    def _snapped(self, place: int, reach: int) -> int:
        after = int(np.searchsorted(self._sentences, place))
        nearest = min(self._sentences[max(after - 1, 0) : after + 1].tolist(), key=lambda start: abs(start - place))
        return nearest if abs(nearest - place) <= reach else place

    def _middle(self, start: int, ids: np.ndarray, random: np.random.Generator) -> int:
        """Between sentences, else between words, else anywhere."""
        inside = slice(*np.searchsorted(self._sentences, [start + 1, start + len(ids)]))
        choices = (self._sentences[inside] - start, np.flatnonzero(~self._continues[ids[1:]]) + 1, [len(ids) // 2])
        return int(random.choice(next(filter(len, choices))))


def _chinese_pieces(tokenizer: Tokenizer, continues: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each id in a corpus, the one that the model is given, and whether it continues a word.

    ERNIE's corpora mark a Chinese character within a word with ##, under ids past the vocabulary if it has no such
    piece. The model reads the plain character.
    """
    vocabulary, size = tokenizer.backend.get_vocab(), len(continues)
    characters = sorted(
        (at, token) for token, at in vocabulary.items() if len(token) == 1 and "\u4e00" <= token <= "\u9fa5"
    )
    plain, further = np.arange(size), []
    for at, character in characters:
        if (piece := vocabulary.get(f"##{character}")) is None:
            further.append(at)
        else:
            plain[piece] = at
    return np.append(plain, further).astype(np.int64), np.append(continues, np.ones(len(further), bool))


def _check_tokenizer_fits(tokenizer: Tokenizer, vocab_size: int) -> None:
    if tokenizer.vocab_size > vocab_size:
        raise DataError(
            f"The tokenizer has {tokenizer.vocab_size} tokens, but the model's vocabulary has {vocab_size}. "
            "Use the model's own tokenizer, or raise Model.vocab_size."
        )
