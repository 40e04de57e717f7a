import numpy as np
import pytest

from ppfleetx.errors import ConfigError
from ppfleetx.generation.sampling import Sampler, Sampling

PROBABILITIES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
DRAWS = 4000


def sampler(prompt=(), size=5, **settings):
    return Sampler(Sampling(seed=0, **settings), 0, prompt, (), size)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_k": 99}, PROBABILITIES),
        ({"top_p": 0.75}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 0.01}, [0, 1, 0, 0, 0]),
        # Of what top_k leaves, the best two hold 0.82.
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3, 0]),
        # At this temperature the best two hold 0.88.
        ({"temperature": 0.5, "top_p": 0.8}, [0, 16, 0, 9, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(settings, weights):
    drawing, logits = sampler(**settings), np.log(PROBABILITIES, dtype=np.float32)
    shares = np.bincount([drawing.choose(logits) for _ in range(DRAWS)], minlength=5) / DRAWS
    expected = np.array(weights) / np.sum(weights)
    assert np.all(np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / DRAWS))


@pytest.mark.parametrize(
    ("settings", "logits", "expected"),
    [
        ({"repetition_penalty": 2.0}, [4, 3, 1], [1, 0, 0]),  # 4 -> 2 from the prompt, then 3 -> 1.5
        ({"repetition_penalty": 2.0}, [-2, -3, -5], [1, 0, 0]),  # -2 -> -4, then -3 -> -6
        ({"presence_penalty": 1.5}, [4, 3, 1], [0, 1, 0, 0]),
        ({"frequency_penalty": 1.2}, [4, 3, 1], [0, 1, 0, 1, 0, 2]),
    ],
)
def test_penalties_follow_their_formulas(settings, logits, expected):
    penalised, row = sampler(prompt=[0], size=3, temperature=0, **settings), np.array(logits, np.float32)
    assert [penalised.choose(row) for _ in expected] == expected
    assert row.tolist() == logits


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1e-320},
        {"logit_bias": {"5": 1}},
        {"logit_bias": {5: "1"}},
        {"stop_token_ids": 5},
        {"stop_token_ids": [1.5]},
        {"stop": None},
        {"top_k": None},
        {"temperature": "0"},
    ],
    ids=str,
)
def test_a_setting_that_would_fail_later_is_refused_at_once(settings):
    with pytest.raises(ConfigError, match=f"{next(iter(settings))} must be"):
        Sampling(**settings)


def test_a_minimum_length_needs_a_token_that_does_not_end_the_text():
    with pytest.raises(ConfigError, match="every token"):
        Sampler(Sampling(min_new_tokens=1), 0, (), {0, 1, 2}, 3)
