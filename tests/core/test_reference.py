"""The engine against the figures that transformers computes."""

import json

import numpy as np
import pytest

from tests.support.runs import FIXTURES, tiny_config, train


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("micro_batch", [1, 2, 8])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_losses_and_gradient_norms_equal_those_of_transformers(tmp_path, optimizer, micro_batch, recompute):
    expected = json.loads((FIXTURES / "gpt2" / "expected.json").read_text())[optimizer]
    run = train(
        tiny_config(tmp_path, optimizer=optimizer, Global__micro_batch_size=micro_batch, Model__use_recompute=recompute)
    )
    assert run.column("step") == [1, 2, 3, 4, 5, 6]
    np.testing.assert_allclose(run.column("loss"), expected["loss"], rtol=1e-4)
    np.testing.assert_allclose(run.column("grad_norm"), expected["grad_norm"], rtol=1e-4)
