"""Windows of tokens over one corpus, or a blend of several."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from ppfleetx import log
from ppfleetx.config.schema.data import MODES
from ppfleetx.data.datasets.collate import gpt_collate_fn, next_token_sample, pure
from ppfleetx.data.formats.corpus import Corpus, corpus_tokenizer, open_corpus
from ppfleetx.data.loading.sampler import permute
from ppfleetx.errors import ConfigError, DataError

_GPT2_EOS = 50256
_TOKENS_CHECKED_AT_START = 2**26
_CHUNK = 2**21
_PLACES_AT_ONCE = 1024


class GPTDataset:
    """Windows of `max_seq_len` tokens that run across documents, as `[tokens, position_ids, labels, loss_mask]`.

    `Test` gives the first two, in order. The other modes are shuffled, and `Train` goes on past its length with
    further passes, unless `num_samples` is given. Nothing is built ahead: a sample follows from the seed and its index.
    """

    collate_fn = staticmethod(gpt_collate_fn)

    def __init__(
        self,
        input_dir: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        split: Sequence[float] = (969, 30, 1),
        max_seq_len: int = 1024,
        num_samples: int | None = None,
        mode: str = "Train",
        seed: int = 1024,
        weights: Sequence[float] | None = None,
        eos_id: int | None = None,
        separate_documents: bool = False,
    ) -> None:
        sources = [input_dir] if isinstance(input_dir, str | os.PathLike) else list(input_dir)
        if mode not in MODES:
            raise ConfigError(f"GPTDataset's mode is one of {', '.join(MODES)}, not {mode!r}.")
        if not sources or (weights is not None and (len(weights) != len(sources) or not sum(weights) > 0)):
            raise ConfigError("GPTDataset needs at least one input_dir, and with weights one for each, not all 0.")
        self.max_seq_len, self.mode, self.seed = max_seq_len, mode, seed
        self.endless = mode == "Train" and num_samples is None
        self._parts = [_Windows(open_corpus(os.fspath(source)), split, mode, max_seq_len) for source in sources]
        self._shares = [part.count for part in self._parts]
        self._length = sum(self._shares) if num_samples is None else num_samples
        if weights is not None and mode == "Train":
            self._shares = _as_integers(weights)
        self.tokenizer = corpus_tokenizer([part.corpus.prefix for part in self._parts])
        self.eos_id = eos_id if eos_id is not None else self._find_eos()
        self._vocab_size: int | None = None
        self._separate = separate_documents
        if separate_documents and self.eos_id is None:
            raise ConfigError("separate_documents needs the token that ends a document. Set the dataset's eos_id.")

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[list[np.ndarray]]:
        return (self[index] for index in range(len(self)))

    @pure
    def __getitem__(self, index: int) -> list[np.ndarray]:
        index = int(index) if self.endless and index >= 0 else range(len(self))[index]
        number, index = _blend(index, self._shares)
        part = self._parts[number]
        repeat, window = divmod(index, part.count)
        if self.mode != "Test":
            block, within = divmod(window, _PLACES_AT_ONCE)
            window = int(_shuffled_block(block, part.count, self.seed, number, repeat)[within])
        start = part.start + window * self.max_seq_len
        ids = part.corpus.tokens[start : min(start + self.max_seq_len + 1, part.stop)]
        self._check_ids(part.corpus, start, ids)
        # What follows the end of a document cannot be predicted from it.
        sample = next_token_sample(ids[:-1], ids[1:], ids[:-1] != (-1 if self.eos_id is None else self.eos_id))
        if self._separate:
            firsts = np.append(0, np.where(ids[:-2] == self.eos_id, sample[1][1:], 0))
            sample[1] -= np.maximum.accumulate(firsts)
        return sample[:2] if self.mode == "Test" else sample

    def check_fits(self, vocab_size: int, max_positions: int | None) -> None:
        """Tokens beyond the first 67 million of a corpus are checked as they are read."""
        if max_positions is not None and self.max_seq_len > max_positions:
            raise DataError(
                f"Data.{self.mode}.dataset.max_seq_len is {self.max_seq_len}, but the model has {max_positions} "
                "positions. Lower it, or raise Model.max_position_embeddings."
            )
        self._vocab_size = vocab_size
        for part in self._parts:
            for start in range(part.start, min(part.stop, part.start + _TOKENS_CHECKED_AT_START), _CHUNK):
                self._check_ids(part.corpus, start, part.corpus.tokens[start : min(start + _CHUNK, part.stop)])

    def _check_ids(self, corpus: Corpus, start: int, ids: np.ndarray) -> None:
        if self._vocab_size is not None and (int(ids.max()) >= self._vocab_size or ids.min() < 0):
            at = int(ids.argmin() if ids.min() < 0 else ids.argmax())
            raise DataError(
                f"{corpus.path}, position {start + at}: token {ids[at]} is beyond the model's vocabulary of "
                f"{self._vocab_size}. Preprocess with the model's own tokenizer, or raise Model.vocab_size."
            )

    def _find_eos(self) -> int | None:
        if self.tokenizer is not None:
            return self.tokenizer.eos_id
        # PaddleFleetX's files come without a tokenizer, and mostly from GPT-2's.
        return _GPT2_EOS if all(part.corpus.tokens[-1:].tolist() == [_GPT2_EOS] for part in self._parts) else None


class _Windows:
    """One mode's range of a corpus."""

    def __init__(self, corpus: Corpus, split: Sequence[float], mode: str, max_seq_len: int) -> None:
        self.corpus = corpus
        which = MODES.index(mode)
        self.start, self.stop = _token_bounds(corpus, [*split, 0, 0][:3])[which : which + 2]
        tokens = self.stop - self.start
        self.count, unused = divmod(tokens - 1, max_seq_len)
        if self.count < 1 and mode != "Train" and tokens > 1:
            self.count, unused = 1, 0  # One short window.
        if self.count < 1:
            raise DataError(
                f"split {[*split]} leaves {mode} {tokens:,} of the {len(corpus.tokens):,} tokens of {corpus.path}, but "
                f"a sample needs {max_seq_len + 1}. Give it a larger share, lower max_seq_len, or add text."
            )
        message = "%s: %s has %s samples from %s tokens; the last %s fill no sample."
        log.logger.info(message, corpus.path, mode, f"{self.count:,}", f"{tokens:,}", f"{unused:,}")


def _token_bounds(corpus: Corpus, split: Sequence[float]) -> list[int]:
    documents = cut_by_shares(corpus.documents, split)
    bounds = corpus.token_offsets(documents)
    if any(split[which] and documents[which] == documents[which + 1] for which in (0, 1)):
        log.notice(f"{corpus.path} has too few documents ({corpus.documents}) to split by, so it is split by tokens.")
        return cut_by_shares(len(corpus.tokens), split)
    return bounds


def cut_by_shares(count: int, split: Sequence[float]) -> list[int]:
    """Four bounds for three ranges. The first range absorbs the rounding, as in PaddleFleetX."""
    ends = list(itertools.accumulate(round(share / sum(split) * count) for share in split))
    return [0, *(max(end + count - ends[-1], 0) for end in ends)]


def _as_integers(weights: Sequence[float]) -> list[int]:
    fractions = [Fraction(str(weight)) for weight in weights]
    scale = math.lcm(*(fraction.denominator for fraction in fractions))
    return [int(fraction * scale) for fraction in fractions]


def _blend(index: int, shares: Sequence[int]) -> tuple[int, int]:
    """Which corpus gives sample `index`, and how many it gave before. Each corpus's samples are spread evenly."""
    total = sum(shares)
    for number, share in enumerate(shares[:-1]):
        given = index * share // total
        if (index + 1) * share // total > given:
            return number, given
        index, total = index - given, total - share
    return len(shares) - 1, index


@functools.lru_cache(maxsize=256)
def _shuffled_block(block: int, length: int, *keys: int) -> np.ndarray:
    first = block * _PLACES_AT_ONCE
    return permute(np.arange(first, min(first + _PLACES_AT_ONCE, length)), length, "windows", *keys)
