"""A script may use a built-in module before it has an engine."""

import numpy as np
import paddle
import pytest

from ppfleetx.core import EagerEngine
from ppfleetx.models import build_module
from tests.support.runs import tiny_config

SCRATCH = {
    "module": "GPTModule",
    "vocab_size": 128,
    "hidden_size": 8,
    "num_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 8,
}


@pytest.mark.parametrize("overrides", [{}, {"Model": SCRATCH}])
def test_it_has_the_weights_that_an_engine_gives(tmp_path, overrides):
    config, tokens = tiny_config(tmp_path, **overrides), paddle.to_tensor([[1, 2, 3]])
    engine = EagerEngine(config, build_module(config), mode="eval")
    listed = build_module(config).model.state_dict()
    for name, weight in engine.learner.whole_weights().items():
        np.testing.assert_array_equal(listed[name].numpy(), weight)

    called = build_module(config)
    for module in (called, engine.module):
        module.eval()
    np.testing.assert_array_equal(called(tokens).numpy(), engine.module(tokens).numpy())
    assert EagerEngine(config, called, mode="eval").learner.pretrained == (not overrides)
