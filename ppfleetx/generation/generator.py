"""Continuing prompts with a language model."""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ppfleetx.data.text.chat import check_messages, template_variables
from ppfleetx.data.text.image_chats import ImageChat
from ppfleetx.data.text.images import WithImages, images_of
from ppfleetx.data.text.spans import render_prompt
from ppfleetx.data.text.template import warn_once
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.generation.batch import Batch
from ppfleetx.generation.completion import Completion, TextStream
from ppfleetx.generation.decoder import Decoder, LiveDecoder
from ppfleetx.generation.prefix_cache import PrefixCache
from ppfleetx.generation.sampling import Sampler, Sampling
from ppfleetx.log import notice

Prompt: TypeAlias = str | Sequence[int] | np.ndarray
"""Raw text, or token ids."""

_DEFAULT = Sampling()


class Generator:
    """Generates with a language model, which may be in training: it always uses the current weights.

    Without a tokenizer, prompts and results are token ids. With `prefix_cache_gb`, a prompt that begins as an earlier
    text did reuses its keys and values. Then call `ops.weights_changed()` after changing the model yourself.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer | None = None,
        *,
        dtype: str = "float32",
        max_batch_size: int = 32,
        prefix_cache_gb: float = 0.0,
    ) -> None:
        if max_batch_size < 1:
            raise ConfigError(f"max_batch_size must be 1 or more, not {max_batch_size}.")
        if not 0 <= prefix_cache_gb < math.inf:
            raise ConfigError(f"prefix_cache_gb must be a finite number, 0 or more, not {prefix_cache_gb}.")
        self._decoder = model if isinstance(model, Decoder) else LiveDecoder(model, dtype)
        self._prefixes = PrefixCache(int(prefix_cache_gb * 2**30))
        self.tokenizer = tokenizer
        self.max_batch_size = max_batch_size
        self.vocab_size = self._decoder.vocab_size
        self.max_positions = self._decoder.max_positions
        ends = (*self._decoder.eos_ids, None if tokenizer is None else tokenizer.eos_id)
        self.eos_ids = frozenset(token for token in ends if token is not None and 0 <= token < self.vocab_size)

    def generate(
        self, prompts: Sequence[Prompt], sampling: Sampling | Sequence[Sampling] = _DEFAULT
    ) -> list[Completion]:
        """One completion for each prompt, in order. Prompts that share one `Sampling` still draw independently."""
        if isinstance(prompts, str):
            raise DataError("generate takes a list of prompts. For one, pass [prompt].")
        if isinstance(sampling, Sampling):
            completions = [self.prepare(prompt, sampling, stream) for stream, prompt in enumerate(prompts)]
        elif len(sampling) == len(prompts):
            completions = [self.prepare(prompt, own) for prompt, own in zip(prompts, sampling, strict=True)]
        else:
            raise DataError(f"There are {len(prompts)} prompts but {len(sampling)} Samplings. Pass one, or one each.")
        batch = self.new_batch()
        for completion in completions:
            batch.add(completion)
        while batch:
            batch.step()
        return completions

    def stream(self, prompt: Prompt, sampling: Sampling = _DEFAULT) -> Iterator[str]:
        """The pieces of the text that `generate` would give, as they become final."""
        self._require_tokenizer("give text")
        return (piece for piece in self.pieces(self.prepare(prompt, sampling)) if piece)

    def chat_prompt(self, messages: Sequence[Mapping[str, Any]], /, **variables: Any) -> list[int]:
        """The prompt that asks for the assistant's next turn. `variables`, such as `tools`, go to the chat template.

        With images, which may name files, the list also holds those. So pass it on as it is.
        """
        tokenizer = self._require_tokenizer("chat")
        given = [dict(one) if isinstance(one, Mapping) else one for one in messages]
        checked = check_messages(given, any_role=True, images=tokenizer.images is not None)
        if tokenizer.images is not None:
            return ImageChat.of(checked, [], tokenizer).prompt(warn_once, template_variables({}, variables))
        text = render_prompt(tokenizer, checked, warn_once, **template_variables({}, variables))
        return tokenizer.encode(_valid(text), special_tokens=False)

    def for_chat(self, sampling: Sampling) -> Sampling:
        """Also stops at the token that ends a turn, which a base model's config does not name."""
        end = self._require_tokenizer("chat").turn_end_id
        if end is None or end in self.eos_ids or end >= self.vocab_size or sampling.ignore_eos:
            return sampling
        return dataclasses.replace(sampling, stop_token_ids=(*sampling.stop_token_ids, end))

    def encode(self, prompt: Prompt) -> list[int]:
        """The prompt's token ids, checked against the model."""
        if isinstance(prompt, str):
            tokenizer = self._require_tokenizer("read text")
            ids = tokenizer.encode(_valid(prompt), special_tokens=True)
            if not ids:  # What precedes a document in training.
                ids = [token for token in (tokenizer.bos_id, tokenizer.eos_id) if token is not None][:1]
        else:
            array = np.asarray(prompt)
            if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
                raise DataError(f"A prompt is text or a list of token ids, not {prompt!r:.60}.")
            ids = array.tolist()
        if not ids:
            raise DataError("The prompt is empty. Give at least one token.")
        if len(ids) > self.max_positions:
            raise DataError(
                f"The prompt has {len(ids)} tokens, but the model's context is {self.max_positions}. Shorten it."
            )
        self._check_ids(ids, "The prompt")
        if (images := images_of(prompt)) and not self._decoder.reads_images:
            raise DataError("The prompt has images, but the model has no vision tower. An export holds none.")
        return WithImages(ids, images) if images else ids

    # The parts of `generate`, for callers that run their own loop.

    def prepare(self, prompt: Prompt, sampling: Sampling, stream: int = 0) -> Completion:
        """Check a request. Completions with the same seed and `stream` draw the same random numbers."""
        ids = self.encode(prompt)
        self._check_ids(sampling.stop_token_ids, "stop_token_ids")
        self._check_ids(list(sampling.logit_bias), "logit_bias")
        if sampling.stop:
            self._require_tokenizer("look for a stop string")
        room = self.max_positions - len(ids) + 1  # The last new token is not run, so it needs no position.
        end_ids = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else self.eos_ids)}
        tokenizer, text = self.tokenizer, None
        if tokenizer is not None:
            text = TextStream(tokenizer.decode, ids, sampling.stop, tokenizer.special_tokens)
        return Completion(
            ids,
            sampling,
            limit=room if sampling.max_new_tokens is None else min(room, sampling.max_new_tokens),
            end_ids=end_ids,
            sampler=Sampler(sampling, stream, ids, end_ids, self.vocab_size),
            text=text,
        )

    def new_batch(self) -> Batch:
        return Batch(self._decoder, self.max_batch_size, self._prefixes)

    def pieces(self, completion: Completion) -> Iterator[str]:
        """Run one prepared completion, giving the text that becomes final with each token."""
        batch = self.new_batch()
        batch.add(completion)
        while batch.step():
            yield from completion.pieces[-1:]

    def _check_ids(self, ids: Sequence[int], what: str) -> None:
        if (outside := next((token for token in ids if not 0 <= token < self.vocab_size), None)) is not None:
            raise DataError(f"{what} has the token {outside}, but the model's are 0 to {self.vocab_size - 1}.")

    def _require_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise DataError(f"This model has no tokenizer, so it cannot {purpose}. Give it one, or use token ids.")
        return self.tokenizer


def _valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"The prompt is not valid Unicode at character {error.start}. Give it as UTF-8.") from None
    return text


# Generating as a config's `Generation` section says. `GPTGenerationModule` and its export share this.


def complete(
    generator: Generator, prompts: Sequence[Prompt], generation: Mapping[str, Any], seed: int
) -> list[Completion]:
    """`num_return_sequences` completions of each prompt. They depend on the seed and the prompt, not on the batch."""
    rows, samplings = [], []
    for ids in map(generator.encode, prompts):
        if len(ids) + generation["max_dec_len"] > generator.max_positions + 1:
            notice(f"Some results may end before Generation.max_dec_len: the context is {generator.max_positions}.")
        for index in range(generation["num_return_sequences"]):
            rows.append(ids)
            samplings.append(_sampling(generation, zlib.crc32(repr((seed, index, ids)).encode())))
    return generator.generate(rows, samplings)


def as_arrays(generator: Generator, completions: Sequence[Completion]) -> dict[str, np.ndarray]:
    """The new tokens, padded with the end-of-text token (-1 if there is none), and each row's mean log-probability."""
    longest = max((len(completion.token_ids) for completion in completions), default=0)
    ids = np.full((len(completions), longest), min(generator.eos_ids, default=-1), np.int64)
    for row, completion in zip(ids, completions, strict=True):
        row[: len(completion.token_ids)] = completion.token_ids
    scores = [np.mean([score.logprob for score in completion.logprobs]) for completion in completions]
    return {"ids": ids, "scores": np.array(scores, np.float32)[:, None]}


def _sampling(generation: Mapping[str, Any], seed: int) -> Sampling:
    return Sampling(
        max_new_tokens=generation["max_dec_len"],
        min_new_tokens=generation["min_dec_len"],
        temperature=0.0 if generation["decode_strategy"] == "greedy_search" else generation["temperature"],
        top_k=generation["top_k"],
        top_p=generation["top_p"],
        repetition_penalty=generation["repetition_penalty"],
        seed=seed,
        logprobs=0,
    )
