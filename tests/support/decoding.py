"""Independent answers for tests of generation: the model's plain forward pass, with no cache and no batching."""

import functools
import json
from pathlib import Path

import numpy as np
import paddle

from ppfleetx.generation import Sampling
from ppfleetx.models.hf.loading import load_language_model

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
