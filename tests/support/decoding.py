"""Independent answers for tests of generation: the model's plain forward pass, with no cache and no batching."""

import contextlib
import functools
import json
from pathlib import Path
from unittest import mock

import numpy as np
import paddle

from ppfleetx import device
from ppfleetx.generation import Sampling
from ppfleetx.generation.decoder import EagerDecoder, LiveDecoder
from ppfleetx.models.hf.loading import load_language_model
from ppfleetx.ops.cpu.decoder import PackedModel

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"


@functools.cache
def fixture_model(name):
    """The model and its tokenizer, shared by all tests: leave them unchanged."""
    return load_language_model(FIXTURES / name / "model")


def greedy(count, **more):
    return Sampling(max_new_tokens=count, temperature=0, ignore_eos=True, **more)


def greedy_cases(name):
    """Prompts and their continuations by transformers."""
    return json.loads((FIXTURES / name / "expected.json").read_text())["greedy"]


def log_probabilities(model, ids):
    """Float64 [length, vocabulary], for the token after each position."""
    with paddle.no_grad():
        logits = model(paddle.to_tensor([list(ids)])).numpy()[0].astype(np.float64)
    logits -= logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def assert_greedy(model, prompt, tokens):
    """By induction, these are the tokens that recomputing everything at every step gives."""
    assert log_probabilities(model, [*prompt, *tokens[:-1]])[len(prompt) - 1 :].argmax(-1).tolist() == list(tokens)


def assert_scores(model, completion, atol=1e-4):
    ids = completion.prompt_ids + completion.token_ids
    exact = log_probabilities(model, ids[:-1])[np.arange(len(ids) - 1), ids[1:]][len(completion.prompt_ids) - 1 :]
    np.testing.assert_allclose([score.logprob for score in completion.logprobs], exact, rtol=0, atol=atol)


def each_decoder(model):
    """Layer by layer; and on CPU in one call to the kernels."""
    return [EagerDecoder(model, "float32"), *([LiveDecoder(model, "float32")] if device.is_cpu() else [])]


@contextlib.contextmanager
def counting():
    """Gives a list of the tokens in each of generation's forward passes, padding included."""
    counts, by_layer, packed = [], EagerDecoder.logits, PackedModel.logits

    def count_by_layer(self, step, *arguments, **images):
        counts.append(int(np.prod(step.input_ids.shape)))
        return by_layer(self, step, *arguments, **images)

    def count_packed(self, parts, *arguments):
        counts.append(sum(len(ids) for _, _, ids in parts))
        return packed(self, parts, *arguments)

    with (
        mock.patch.object(EagerDecoder, "logits", count_by_layer),
        mock.patch.object(PackedModel, "logits", count_packed),
    ):
        yield counts
