from dataclasses import replace

import numpy as np
import pytest

from ppfleetx.config import resolve
from ppfleetx.verification.comparison import Comparison, Outcome
from ppfleetx.verification.settings import for_comparison

BEFORE = {name: np.ones(100, "float32") for name in ("first", "key_bias", "last")}


def adam_step(noise):
    """The gradient of `key_bias` is only rounding, of which Adam makes a whole step."""
    gradients = {"first": np.full(100, 0.1), "key_bias": np.full(100, noise), "last": np.full(100, -0.1)}
    weights = {
        name: (BEFORE[name] - 0.01 * np.sign(gradient)).astype("float32") for name, gradient in gradients.items()
    }
    return Outcome(2.0, 2**0.5, gradients, weights)


def mismatch(layout):
    return Comparison(list(BEFORE), 1e-4).judge(1, BEFORE, layout, adam_step(1e-9)).mismatch


def test_a_step_made_of_rounding_is_no_mismatch():
    assert mismatch(adam_step(-1e-9)) is None


@pytest.mark.parametrize("last", [None, np.full(100, -0.101), np.full(100, np.nan)])
def test_a_missing_or_wrong_gradient_is_named_although_the_weights_agree(last):
    step = adam_step(1e-9)
    gradients = {name: array for name, array in (step.gradients | {"last": last}).items() if array is not None}
    assert "departs is last: its gradient" in mismatch(replace(step, gradients=gradients))


def test_a_weight_that_missed_its_update_is_named_although_the_gradients_agree():
    step = adam_step(1e-9)
    assert "departs is last: its update" in mismatch(replace(step, weights=step.weights | {"last": BEFORE["last"]}))


@pytest.mark.parametrize(("field", "text"), [("loss", "The loss is"), ("grad_norm", "The gradient norm is")])
def test_the_figures_are_held_to_the_tolerance(field, text):
    step = adam_step(1e-9)
    assert mismatch(replace(step, **{field: getattr(step, field) * (1 + 5e-5)})) is None
    assert text in mismatch(replace(step, **{field: getattr(step, field) * (1 + 2e-4)}))


def test_shrinking_keeps_the_layout_and_what_it_divides():
    written = {
        "Global": {"global_batch_size": 512, "micro_batch_size": 2},
        "Model": {"module": "GPTModule", "num_layers": 96, "hidden_size": 12288, "num_attention_heads": 96},
        "Distributed": {"mp_degree": 2, "pp_degree": 2, "virtual_pp_degree": 2},
    }
    config = resolve(written, world_size=8)
    small = for_comparison(config, True, world_size=8)
    assert small.Distributed == config.Distributed
    assert (small.Model.num_layers, small.Model.num_attention_heads, small.Model.hidden_size) == (4, 96, 1536)
    assert (small.Global.micro_batch_size, small.Engine.accumulate_steps, small.Global.global_batch_size) == (2, 4, 16)
    assert config.Model.num_layers == 96
