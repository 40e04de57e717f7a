"""Texts from a language model in training, to watch it learn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ppfleetx.data.tokenizer import Tokenizer
from ppfleetx.distributed import topology
from ppfleetx.errors import DataError
from ppfleetx.generation import Generator, Sampling
from ppfleetx.log import notice
from ppfleetx.models.causal_lm import CausalLM

_SAMPLING = Sampling(max_new_tokens=48, temperature=0.8, top_k=40, seed=0)


def continue_prompts(
    model: CausalLM, tokenizer: Tokenizer | None, prompts: Sequence[str] | None, config: Any
) -> dict[str, str]:
    """On the first rank. Without written `prompts`, one text from nothing where that is possible."""
    job = topology.current()
    sliced = job.sharding.size > 1 and config["Distributed"]["sharding"]["sharding_stage"] == 3
    if tokenizer is None or sliced or job.mp.size > 1 or job.pp.size > 1:
        if prompts:
            notice("Model.sample_prompts has no effect: it needs a tokenizer, and ranks that hold the whole model.")
        return {}
    if job.world.rank != 0:
        return {}
    texts = [""] if prompts is None else list(prompts)
    try:
        completions = Generator(model, tokenizer).generate(texts, _SAMPLING)
    except DataError as error:  # No reason to end a run.
        notice(f"No texts are generated for Model.sample_prompts. {error}")
        return {}
    return {f"sample/{index}": texts[index] + completion.text for index, completion in enumerate(completions)}
