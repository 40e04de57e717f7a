"""A teacher on vLLM, SGLang or `ppfleetx serve`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ppfleetx import device
from ppfleetx.config.schema.posttrain import TeacherServerKeys
from ppfleetx.data.loading.batches import GlobalBatch
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.distributed import topology
from ppfleetx.distributed.timers import span
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.log import notice
from ppfleetx.models.tasks.language_modeling import CausalLMModule
from ppfleetx.posttrain.distill.loss import ABSENT, TopTargets
from ppfleetx.posttrain.distill.teacher import DistillBatch, check_top_k
from ppfleetx.posttrain.servers.api import MALFORMED, Api
from ppfleetx.posttrain.servers.client import Client as Client
from ppfleetx.posttrain.servers.client import Refused
from ppfleetx.posttrain.servers.command import Purpose
from ppfleetx.posttrain.servers.replicas import Replicas, servable

_PROBED_TOKENS = 48

_Tops = tuple[np.ndarray, np.ndarray]
"""Ids and log-probabilities, each of shape [places, k]."""


class ServedTeacher:
    def __init__(
        self, settings: TeacherServerKeys, top_k: int, student: CausalLMModule, logs: Path = Path("servers")
    ) -> None:
        self._top_k = top_k
        model = None if settings.url else servable(settings.pretrained, "Model.teacher_server.pretrained")
        self.servers = Replicas(
            Purpose("teacher", settings.engine, device.is_gpu(), top_k=top_k), settings, logs, model
        )
        self.servers.open()
        apis = self.servers.apis
        self._name = apis[0].client.name
        self.max_positions: int | None = min((api.context for api in apis if api.context), default=None)
        self.vocab_size: int = apis[0].card.get("vocab_size") or student.model.spec.vocab_size  # vLLM does not tell.
        check_top_k(top_k, self.vocab_size)

    def check_student(self, student: CausalLMModule) -> None:
        if self.vocab_size < (ours := student.model.spec.vocab_size):
            raise ConfigError(f"{self._name} knows {self.vocab_size} tokens, and the student {ours}. Serve another.")
        self.servers.asking(lambda: self.servers.each(lambda api: self._probe(api, student.tokenizer, ours)))

    def teach(self, batch: GlobalBatch) -> None:
        job = topology.current()
        batches = [micro.batch for micro in batch.micro_batches]
        computes_loss = job.pp.rank == job.pp.size - 1
        # One rank asks for its tensor-parallel group, as a server's last digits may differ between requests.
        with span("forward"):
            asks = computes_loss and job.same_samples.rank == 0
            tops = self.servers.asking(lambda: self._score(batches) if asks else [])
        for one, (ids, logprobs) in zip(batches, job.same_samples.gather(tops)[0], strict=computes_loss):
            with_rest = self._top_k < self.vocab_size
            one.targets = TopTargets(device.to_tensor(ids), device.to_tensor(logprobs), with_rest)

    def _probe(self, api: Api, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        """Have tokens from all over the vocabulary scored, which shows if k is allowed and what the ids mean."""
        count = min(_PROBED_TOKENS, (self.max_positions or _PROBED_TOKENS) - 1)
        last = min(vocab_size, tokenizer.vocab_size if tokenizer else vocab_size) - 1
        ids = np.linspace(0, last, count).astype(int).tolist()
        try:
            entries = self._entries(api, ids)
        except Refused as error:
            raise ConfigError(f"A trial with Model.teacher_top_k={self._top_k} failed. {error}") from None
        self._tops(api, entries[1:])
        compared = 0
        for token, entry in zip(ids[1:], entries[1:], strict=True):
            theirs = entry.get(str(token), {}).get("decoded_token")
            ours = tokenizer.decode([token], special_tokens=True) if tokenizer else ""
            # Servers differ in how they write spaces and parts of characters.
            if _letters(ours).isalnum() and ours.isascii() and theirs not in (None, f"token_id:{token}"):
                compared += 1
                if _letters(theirs) != _letters(ours):
                    raise ConfigError(
                        f"{api.client.name} has another vocabulary: token {token} is {theirs!r} there, and {ours!r} "
                        "for the student. Serve a teacher with the student's tokenizer."
                    )
        if not compared:
            notice(f"{api.client.name} or the student has no tokenizer, so their tokens could not be compared.")

    def _score(self, batches: Sequence[DistillBatch]) -> list[_Tops]:
        if any(len(images) for one in batches for images in one.extras.get("images", ())):
            raise DataError("The batch has images, and Model.teacher_server is sent only token ids. Use Model.teacher.")
        shapes = [(max(len(one.places), 1), self._top_k) for one in batches]
        # A batch without places keeps these, at a weight of 0.
        tops = [(np.tile(np.arange(k), (size, 1)), np.full((size, k), -np.log(k), np.float32)) for size, k in shapes]

        def fill(api: Api, row: tuple[_Tops, list[int], np.ndarray, np.ndarray]) -> None:
            target, prompt, positions, numbers = row
            entries = self._entries(api, prompt)
            target[0][numbers], target[1][numbers] = self._tops(api, [entries[position] for position in positions])

        pairs = zip(tops, batches, strict=True)
        self.servers.share_out(fill, [(top, *row) for top, one in pairs for row in _prompts(one)])
        return tops

    def _entries(self, api: Api, prompt: list[int]) -> list[Any]:
        if self.max_positions is not None and len(prompt) > self.max_positions:
            raise DataError(
                f"{api.client.name} takes {self.max_positions} tokens, and a row has {len(prompt)} with its last "
                f"label. Set the dataset's max_seq_len to {self.max_positions - 1}."
            )
        return api.likeliest(prompt, self._top_k)

    def _tops(self, api: Api, entries: Sequence[Any]) -> _Tops:
        """An entry also has the prompt's own token, which is left out unless it is among the likeliest."""
        try:
            rows = [sorted((-float(item["logprob"]), int(id_)) for id_, item in entry.items()) for entry in entries]
            table = np.array([row[: self._top_k] for row in rows]).reshape(len(rows), self._top_k, 2)
        except MALFORMED:
            raise api.malformed(f"the {self._top_k} likeliest tokens of each position") from None
        ids, logprobs = table[..., 1].astype(np.int64), -table[..., 0]
        if (ids < 0).any() or not (logprobs < 1e-3).all():
            raise api.malformed("token ids with log-probabilities")
        return ids, logprobs.clip(min=ABSENT).astype(np.float32)


def _prompts(batch: DistillBatch) -> Iterator[tuple[list[int], np.ndarray, np.ndarray]]:
    """Each row, packed or not, up to its last target; where its targets stand in that; and their numbers."""
    rows, places = batch.original, batch.places
    tokens, positions, labels = rows.tokens.ravel(), rows.position_ids.ravel(), rows.labels.ravel()
    starts = places - np.minimum(positions[places], places % rows.tokens.shape[1])
    for start, group in itertools.groupby(range(len(places)), key=starts.__getitem__):
        numbers = np.array(list(group))
        last = places[numbers[-1]]
        yield [*tokens[start : last + 1].tolist(), int(labels[last])], places[numbers] - start + 1, numbers


def _letters(token: str) -> str:
    return str(token).strip().lstrip("\N{LOWER ONE EIGHTH BLOCK}\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}#")
