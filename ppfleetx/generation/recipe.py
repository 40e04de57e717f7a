"""Generating as a config's `Generation` section says. `GPTGenerationModule` and its export share this."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppfleetx.generation.completion import Completion
from ppfleetx.generation.generator import Generator, Prompt
from ppfleetx.generation.sampling import Sampling
from ppfleetx.log import notice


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
