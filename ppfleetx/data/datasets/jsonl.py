"""Rows of text, chats or token ids as samples for a language model."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppfleetx import log
from ppfleetx.data.datasets.collate import Sample, gpt_collate_fn, pack, pure, shifted_sample
from ppfleetx.data.formats.jsonl import PathLike
from ppfleetx.data.formats.row_cache import Summary, open_store
from ppfleetx.data.formats.rows import Rows, Source
from ppfleetx.data.loading.language_batch import LanguageBatch
from ppfleetx.data.text.encoding import FORMS, OTHER_FIELDS, RowEncoder
from ppfleetx.data.text.image_chats import IMAGE_FIELDS, ImageRowEncoder, reads_images
from ppfleetx.data.text.images import WithImages
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import DataError


class JsonlDataset:
    """Rows of `{"text"}`, `{"prompt", "response"}`, `{"messages"}` or `{"input_ids", "labels"}`, in any format.

    Every row is checked at the start. A sample is `[tokens, position_ids, labels, loss_mask]`, with shifted labels.
    `reading` is `columns`, `held_out` and the other keyword arguments of `Rows`.
    """

    def __init__(
        self,
        path: Source,
        max_seq_len: int = 1024,
        packing: bool = False,
        tokenizer: Tokenizer | PathLike | None = None,
        mode: str = "Train",
        chat: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        image_root: PathLike | None = None,
        image_longest_edge: int | None = None,
        **reading: Any,
    ) -> None:
        rows = Rows(path, FORMS, (*OTHER_FIELDS, *IMAGE_FIELDS), mode=mode, **reading)
        self.paths = rows.files
        self.max_seq_len = max_seq_len
        self.packing = packing and mode != "Test"
        if packing and not self.packing:
            log.notice("packing has no effect in Data.Test, since each row has its own prediction.")
        self._tokenizer_source, self._longest_edge = tokenizer, image_longest_edge
        encoder = RowEncoder(self._needed_tokenizer, chat, chat_template_kwargs)
        self._images = None
        if self.tokenizer is not None and reads_images(self.tokenizer, image_root):
            encoder = self._images = ImageRowEncoder(self.tokenizer, chat, chat_template_kwargs, image_root)
            # The stored paths of images follow from these.
            encoder.settings += repr(
                [os.path.abspath(one) for one in (rows.files if image_root is None else [image_root])]
            )
        files = self.tokenizer.files().values() if self.tokenizer else ()
        self._store = open_store(rows, max_seq_len, encoder, hashlib.sha256(b"".join(files)).hexdigest())
        self.summary = self._store.summary
        _report(self.summary, max_seq_len, mode)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        source = self._tokenizer_source
        # Rows of ids need none.
        found = source if source is None or isinstance(source, Tokenizer) else Tokenizer.load_if_present(source)
        return found and found.resizing_images(self._longest_edge)

    def __len__(self) -> int:
        return self.summary.rows

    @pure
    def __getitem__(self, index: int) -> list[np.ndarray]:
        ids, labels = self._store[row := range(len(self))[index]]
        if self._images is None or not (stored := self._store.attachment(row)):
            return shifted_sample(ids, labels)
        return WithImages(shifted_sample(ids, labels), self._images.restored(ids, stored))

    @pure
    def collate_fn(self, batch: Sequence[Sample]) -> LanguageBatch:
        return pack(batch, self.max_seq_len) if self.packing else gpt_collate_fn(batch)

    def check_fits(self, vocab_size: int, max_positions: int | None) -> None:
        self.summary.check_fits(vocab_size, max_positions)

    def _needed_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            lack = f"{self._tokenizer_source} has none" if self._tokenizer_source else "none is set"
            raise DataError(f"a row of text needs a tokenizer, but {lack}. Set Model.tokenizer.")
        return self.tokenizer


def _report(summary: Summary, max_seq_len: int, mode: str) -> None:
    if summary.cut_rows:
        log.notice(
            f"{summary.cut_rows:,} of {summary.rows:,} rows are cut to max_seq_len ({max_seq_len}), losing "
            f"{summary.cut_tokens:,} tokens. The first is {summary.first_cut_row}."
        )
    if summary.rows_without_target and mode != "Test":
        log.notice(
            f"{summary.rows_without_target:,} of {summary.rows:,} rows have no token to learn within "
            f"max_seq_len, and add nothing to the loss. The first is {summary.first_row_without_target}."
        )
    summary.warnings.report(summary.rows)
