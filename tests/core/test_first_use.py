"""A script may use a built-in module before it has an engine."""

import json

import numpy as np
import paddle
import pytest

from ppfleetx.core import EagerEngine, Learner
from ppfleetx.errors import ModuleError
from ppfleetx.models import build_module
from tests.support.runs import FIXTURES, tiny_config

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


def test_an_engine_that_failed_or_never_loaded_does_not_cost_the_pretrained_weights(tmp_path):
    config = tiny_config(tmp_path)
    module = build_module(config)
    with pytest.raises(ModuleError, match="LBFGS"):
        EagerEngine(config, module, paddle.optimizer.LBFGS(parameters=module.parameters()))
    Learner(module, config, pretrained=False)
    expected = json.loads((FIXTURES / "gpt2" / "expected.json").read_text())["sgd"]["loss"][0]
    assert EagerEngine(config, module, mode="eval").evaluate()["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.filterwarnings("ignore:Skip loading")
def test_values_that_a_script_has_set_stand_over_the_pretrained_ones(tmp_path):
    config = tiny_config(tmp_path)
    expected, module = Learner(build_module(config), config).whole_weights(), build_module(config)
    expected["norm.weight"][:] = 7
    module.model.set_state_dict({"norm.weight": expected["norm.weight"]})
    np.testing.assert_equal(Learner(module, config).whole_weights(), expected)
