"""Cached decoding and serving, against transformers and against the plain forward pass."""

import contextlib
import itertools
import json
from http.client import HTTPConnection
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest

from ppfleetx.generation import Generator, sequences
from ppfleetx.models.hf.loading import load_language_model
from ppfleetx.serving import load_generator
from tests.models.helpers import edited
from tests.support.decoding import assert_greedy, each_decoder, fixture_model, greedy, greedy_cases, log_probabilities
from tests.support.distilling import served_teacher
from tests.support.on_device import every_device, grid, on_device
from tests.support.runs import default_device

MODELS = ["gpt2", "llama", "llama3", "qwen2", "qwen3"]


@grid("name", MODELS, {"cpu": MODELS, "standin-cuda": ["gpt2", "qwen3"]})
@on_device
def test_a_batch_of_unequal_prompts_gives_the_tokens_of_transformers(device, name):
    cases = greedy_cases(name)
    completions = Generator(*fixture_model(name)).generate(
        [case["prompt"] for case in cases], [greedy(len(case["tokens"])) for case in cases]
    )
    assert [completion.token_ids for completion in completions] == [case["tokens"] for case in cases]


@grid("name", ["gpt2", "llama"], {"cpu": ["gpt2", "llama"]})
@on_device
def test_rows_that_join_leave_and_outgrow_the_cache_match_recomputation(device, name):
    with mock.patch.multiple(sequences, PROMPT_CHUNK=7, RESERVE=2):
        for decoder in each_decoder(fixture_model(name)[0]):
            join_and_leave(name, decoder)


def join_and_leave(name, decoder):
    model, _ = fixture_model(name)
    generator, random = Generator(decoder, max_batch_size=4), np.random.default_rng(0)
    prompts = [random.integers(0, 257, length).tolist() for length in (1, 2, 30, 3, 17, 1, 40, 9, 5, 22)]
    prompts.insert(4, prompts[4])
    completions = [
        generator.prepare(prompt, greedy(int(random.integers(1, 20)), logprobs=3, prompt_logprobs=2))
        for prompt in prompts
    ]
    running, waiting = generator.new_batch(), list(completions)
    abandoned = generator.prepare([1, 2, 3], greedy(50))
    running.add(abandoned)
    while waiting or running:
        for _ in range(min(len(waiting), random.integers(0, 4))):
            running.add(waiting.pop(0))
        running.step()
        if len(abandoned.token_ids) == 4:
            running.drop(abandoned)

    assert len(abandoned.token_ids) == 4
    for prompt, completion in zip(prompts, completions, strict=True):
        assert len(completion.token_ids) == completion.sampling.max_new_tokens
        assert_greedy(model, prompt, completion.token_ids)
        ids = prompt + completion.token_ids
        scores = completion.prompt_logprobs + completion.logprobs
        for token, score, row in zip(ids[1:], scores, log_probabilities(model, ids[:-1]), strict=True):
            assert (score.token_id, score.rank) == (token, 1 + (row > row[token]).sum())
            assert score.logprob == pytest.approx(row[token], abs=1e-4)
            assert dict(score.top) == pytest.approx({i: row[i] for i in np.argsort(-row)[: len(score.top)]}, abs=1e-4)


@grid(
    "name, dtype",
    list(itertools.product(["gpt2", "llama", "llama3"], ["bfloat16", "float16"])),
    {"cpu": [("llama", "bfloat16")], "standin-cuda": [("llama3", "bfloat16")]},
)
@on_device
def test_half_precision_stays_close_to_float32(device, name, dtype):
    model, _ = fixture_model(name)
    for completion in Generator(model, dtype=dtype).generate([[1, 2, 3], [9]], greedy(6, logprobs=0)):
        ids = completion.prompt_ids + completion.token_ids
        exact = log_probabilities(model, ids[:-1])[np.arange(len(ids) - 1), ids[1:]][-6:]
        assert 0 < np.abs([score.logprob for score in completion.logprobs] - exact).max() < 0.15


@grid("dtype", ["float32", "bfloat16", "float16"], {"standin-cuda": ["float32"]})
@on_device
def test_a_short_prompt_beside_a_long_one_is_scored_as_if_alone(device, tmp_path, dtype):
    """The short row's padding fills whole blocks of keys, and the number of keys passes a multiple of 8."""
    generator = load_generator(
        edited(tmp_path, "qwen3", max_position_embeddings=256), device=default_device(), dtype=dtype
    )
    prompts = [np.random.default_rng(0).integers(0, 256, length).tolist() for length in (150, 5)]
    for prompt, completion in zip(prompts, generator.generate(prompts, greedy(10, logprobs=0)), strict=True):
        ids = prompt + completion.token_ids
        exact = log_probabilities(load_language_model(tmp_path / "model")[0], ids[:-1])[
            np.arange(len(ids) - 1), ids[1:]
        ]
        found = [score.logprob for score in completion.logprobs]
        np.testing.assert_allclose(found, exact[-10:], rtol=0, atol=1e-4 if dtype == "float32" else 0.15)


@pytest.mark.skipif(not find_spec("fastapi"), reason="needs the extra `serve`")
@every_device("standin-cuda")
@on_device
def test_the_servers_threads_give_the_completions_of_transformers(device):
    cases, (model, tokenizer) = greedy_cases("llama"), fixture_model("llama")
    assert model.norm.weight.place.is_cpu_place() == (device == "cpu")
    request = {"model": "tiny", "prompt": [case["prompt"] for case in cases], "max_tokens": 12, "temperature": 0}
    with served_teacher() as url, contextlib.closing(HTTPConnection(url.removeprefix("http://"), timeout=60)) as client:
        client.request("POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"})
        reply = json.load(client.getresponse())
    assert [choice["text"] for choice in reply["choices"]] == [tokenizer.decode(case["tokens"]) for case in cases]
