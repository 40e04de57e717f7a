"""A teacher behind a server that scores a prompt in vLLM's form."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import ssl
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import numpy as np
import urllib3

from ppfleetx import device
from ppfleetx.config.schema.posttrain import TeacherServerKeys
from ppfleetx.data.loading.batches import GlobalBatch
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.distributed import topology
from ppfleetx.distributed.timers import span
from ppfleetx.distributed.topology import all_or_none
from ppfleetx.errors import ConfigError, DataError, RunError
from ppfleetx.log import logger, notice
from ppfleetx.models.tasks.language_modeling import CausalLMModule
from ppfleetx.posttrain.distill.loss import ABSENT, TopTargets
from ppfleetx.posttrain.distill.teacher import DistillBatch, check_top_k

_TRANSIENT = {408, 429, 500, 502, 503, 504}
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0


class Refused(RunError):
    """The server answered, and asking again would not change its answer."""


class Client:
    def __init__(self, settings: TeacherServerKeys) -> None:
        self.name = f"The teacher at {settings.url}"
        self.give_up = threading.Event()
        """Set it to end the attempts of requests in other threads."""
        self._settings, self._url = settings, settings.url.partition("#")[0].rstrip("/").removesuffix("/v1")
        headers = {"Connection": "close"}  # The server might close a kept one just as it is used again.
        if settings.api_key_env is not None:
            key = os.environ.get(settings.api_key_env, "").strip()
            if not (key and key.isascii() and key.isprintable()):
                raise ConfigError(
                    "Model.teacher_server.api_key_env must name an environment variable that holds the key, "
                    "and that one is not set, or holds more than one line of ASCII."
                )
            headers["Authorization"] = f"Bearer {key}"
        # The attempts are ours: urllib3's cannot be called off, and say nothing of a busy server.
        self._pool = urllib3.PoolManager(
            headers=headers, retries=False, timeout=settings.timeout, maxsize=settings.concurrency
        )

    def ask(self, route: str, body: Any = None) -> Any:
        attempts, pause = self._settings.retries + 1, _FIRST_PAUSE
        method = "GET" if body is None else "POST"
        for attempt in range(1, attempts + 1):
            try:
                response = self._pool.request(method, f"{self._url}/v1/{route}", json=body, redirect=False)
            except urllib3.exceptions.HTTPError as error:
                if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in error.args):
                    raise Refused(f"{self.name} has a certificate that is not trusted: {error}") from None
                fault = f"{type(error).__name__}: {error}"
            else:
                if (status := response.status) == 200:
                    with contextlib.suppress(ValueError):
                        return json.loads(response.data)
                fault = f"status {status}: {_message(response.data)}"
                if status not in _TRANSIENT:
                    fix = " Name the key's variable as Model.teacher_server.api_key_env." if status == 401 else ""
                    raise Refused(f"{self.name} answered /v1/{route} with {fault}{fix}")
            if attempt == attempts or self.give_up.is_set():
                break
            logger.warning("%s failed (%s). Asking again in %g s.", self.name, fault, pause)
            if self.give_up.wait(pause):
                break
            pause = min(2 * pause, _LONGEST_PAUSE)
        raise RunError(
            f"{self.name} gave no answer in {attempt} attempt{'s' * (attempt > 1)} ({fault}). Bring it back and run "
            "the same command again, or raise Model.teacher_server.retries or timeout."
        )


def _message(content: bytes) -> str:
    text = content.decode(errors="replace")
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        body = json.loads(text)
        text = str(body.get("error", body)["message"])
    return " ".join(text.split())[:300]


_PROBED_TOKENS = 48
_MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError)

_Tops = tuple[np.ndarray, np.ndarray]
"""Ids and log-probabilities, each of shape [places, k]."""


class ServedTeacher:
    def __init__(self, settings: TeacherServerKeys, top_k: int, student: CausalLMModule) -> None:
        self._settings, self._top_k = settings, top_k
        self._client = all_or_none(lambda: Client(settings))
        card = all_or_none(self._find_card)
        self._name = card["id"]
        self.max_positions: int | None = card.get("max_model_len")
        self.vocab_size: int = card.get("vocab_size") or student.model.spec.vocab_size  # vLLM does not tell.
        check_top_k(top_k, self.vocab_size)

    def check_student(self, student: CausalLMModule) -> None:
        if self.vocab_size < (ours := student.model.spec.vocab_size):
            raise ConfigError(
                f"{self._client.name} knows {self.vocab_size} tokens, and the student {ours}. Serve another."
            )
        all_or_none(lambda: self._probe(student.tokenizer, ours))

    def teach(self, batch: GlobalBatch) -> None:
        job = topology.current()
        batches = [micro.batch for micro in batch.micro_batches]
        computes_loss = job.pp.rank == job.pp.size - 1
        # One rank asks for its tensor-parallel group, as a server's last digits may differ between requests.
        with span("forward"):
            tops = all_or_none(lambda: self._score(batches) if computes_loss and job.same_samples.rank == 0 else [])
        for one, (ids, logprobs) in zip(batches, job.same_samples.gather(tops)[0], strict=computes_loss):
            with_rest = self._top_k < self.vocab_size
            one.targets = TopTargets(device.to_tensor(ids), device.to_tensor(logprobs), with_rest)

    def _find_card(self) -> dict[str, Any]:
        answer, wanted = self._client.ask("models"), self._settings.model
        try:
            cards = {str(card["id"]): card for card in answer["data"]}
        except _MALFORMED:
            raise ConfigError(f"{self._client.name} lists no models. Check Model.teacher_server.url.") from None
        if wanted not in cards and (wanted is not None or len(cards) != 1):
            raise ConfigError(f"{self._client.name} serves {list(cards)}. Name one as Model.teacher_server.model.")
        return cards[wanted or next(iter(cards))]

    def _probe(self, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        """Have tokens from all over the vocabulary scored, which shows if k is allowed and what the ids mean."""
        count = min(_PROBED_TOKENS, (self.max_positions or _PROBED_TOKENS) - 1)
        last = min(vocab_size, tokenizer.vocab_size if tokenizer else vocab_size) - 1
        ids = np.linspace(0, last, count).astype(int).tolist()
        try:
            entries = self._entries(ids)
        except Refused as error:
            raise ConfigError(f"A trial with Model.teacher_top_k={self._top_k} failed. {error}") from None
        self._tops(entries[1:])
        compared = 0
        for token, entry in zip(ids[1:], entries[1:], strict=True):
            theirs = entry.get(str(token), {}).get("decoded_token")
            ours = tokenizer.decode([token], special_tokens=True) if tokenizer else ""
            # Servers differ in how they write spaces and parts of characters.
            if _letters(ours).isalnum() and ours.isascii() and theirs not in (None, f"token_id:{token}"):
                compared += 1
                if _letters(theirs) != _letters(ours):
                    raise ConfigError(
                        f"{self._client.name} has another vocabulary: token {token} is {theirs!r} there, and {ours!r} "
                        "for the student. Serve a teacher with the student's tokenizer."
                    )
        if not compared:
            notice(f"{self._client.name} or the student has no tokenizer, so their tokens could not be compared.")

    def _score(self, batches: Sequence[DistillBatch]) -> list[_Tops]:
        shapes = [(max(len(one.places), 1), self._top_k) for one in batches]
        # A batch without places keeps these, at a weight of 0.
        tops = [(np.tile(np.arange(k), (size, 1)), np.full((size, k), -np.log(k), np.float32)) for size, k in shapes]

        def fill(target: _Tops, prompt: list[int], positions: np.ndarray, numbers: np.ndarray) -> None:
            entries = self._entries(prompt)
            target[0][numbers], target[1][numbers] = self._tops([entries[position] for position in positions])

        pool = ThreadPoolExecutor(self._settings.concurrency)
        try:
            pairs = zip(tops, batches, strict=True)
            for done in as_completed([pool.submit(fill, top, *row) for top, one in pairs for row in _prompts(one)]):
                done.result()
        finally:
            self._client.give_up.set()
            pool.shutdown(cancel_futures=True)
            self._client.give_up.clear()
        return tops

    def _entries(self, prompt: list[int]) -> list[Any]:
        """For each of the prompt's tokens, the likeliest in its place."""
        if self.max_positions is not None and len(prompt) > self.max_positions:
            raise DataError(
                f"{self._client.name} takes {self.max_positions} tokens, and a row has {len(prompt)} with its last "
                f"label. Set the dataset's max_seq_len to {self.max_positions - 1}."
            )
        # vLLM wants to write a token. Ours need not, and so takes a prompt that fills its context.
        fills_context = len(prompt) == self.max_positions
        request = {"model": self._name, "prompt": prompt, "max_tokens": int(not fills_context), "temperature": 0}
        answer = self._client.ask("completions", {**request, "prompt_logprobs": self._top_k})
        try:
            entries = answer["choices"][0]["prompt_logprobs"]
            if len(entries) == len(prompt):
                return entries
        except _MALFORMED:
            pass
        raise self._malformed("one entry of prompt_logprobs for each token")

    def _tops(self, entries: Sequence[Any]) -> _Tops:
        """An entry also has the prompt's own token, which is left out unless it is among the likeliest."""
        try:
            rows = [sorted((-float(item["logprob"]), int(id_)) for id_, item in entry.items()) for entry in entries]
            table = np.array([row[: self._top_k] for row in rows]).reshape(len(rows), self._top_k, 2)
        except _MALFORMED:
            raise self._malformed(f"the {self._top_k} likeliest tokens of each position") from None
        ids, logprobs = table[..., 1].astype(np.int64), -table[..., 0]
        if (ids < 0).any() or not (logprobs < 1e-3).all():
            raise self._malformed("token ids with log-probabilities")
        return ids, logprobs.clip(min=ABSENT).astype(np.float32)

    def _malformed(self, wanted: str) -> RunError:
        return RunError(f"{self._client.name} did not give {wanted}. Use `ppfleetx serve` or vLLM.")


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
