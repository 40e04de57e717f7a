"""The kinds of module and optimizer that users bring."""

import numpy as np
import paddle
import pytest
from paddle import nn

from ppfleetx.core import BasicEngine, BasicModule, EagerEngine
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.optims import build_lr_scheduler, build_optimizer
from tests.support.regression import (
    Points,
    Regression,
    descend,
    fit,
    in_batches,
    linear,
    loader,
    settings,
    weight_of,
)

DATA = Points(8)
BATCHES = in_batches(DATA, 4)


def without_optimizer(folder):
    return {**settings(folder), "Optimizer": None}


def test_a_module_and_an_engine_need_no_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = Regression()
    engine = EagerEngine(None, module, paddle.optimizer.SGD(0.1, module.parameters()))
    assert isinstance(engine, BasicEngine)
    engine.fit(train_data_loader=loader(DATA))
    np.testing.assert_allclose(module.model.weight.numpy(), descend(BATCHES, [0.1] * 2)[0], rtol=1e-5)
    assert (tmp_path / "output" / "epoch_0_step_2" / "manifest.json").is_file()


class Callable(BasicModule):
    def __init__(self):
        super().__init__()
        self.layer = linear()
        self.model = lambda x: self.layer(x)
        self.loss_fn = nn.functional.mse_loss


class OwnStep(BasicModule):
    def __init__(self):
        super().__init__()
        self.layer = linear()

    def training_step(self, batch):
        return ((self.layer(batch[0]) - batch[1]) ** 2).mean()


@pytest.mark.parametrize("module", [Callable, OwnStep])
def test_the_model_need_not_be_a_layer(tmp_path, module):
    engine, _ = fit(settings(tmp_path), loader(DATA), module())
    np.testing.assert_allclose(weight_of(engine), descend(BATCHES, [0.1] * 2)[0], rtol=1e-5)


def test_weights_in_a_closure_are_trained_and_resumed(tmp_path):
    for steps in (1, 2):
        layer, module = linear(), Regression()
        del module.model
        module.model = layer.__call__
        config = {**settings(tmp_path, max_steps=steps), "Optimizer": None}
        fit(config, loader(DATA), module, optimizer=paddle.optimizer.SGD(0.1, layer.parameters()))
    np.testing.assert_allclose(layer.weight.numpy(), descend(BATCHES, [0.1] * 2)[0], rtol=1e-5)


class OwnOptimizer(Regression):
    def configure_optimizers(self):
        schedule = paddle.optimizer.lr.ExponentialDecay(0.2, gamma=0.5)
        return paddle.optimizer.SGD(schedule, self.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.3)), schedule


def test_configure_optimizers_is_used_when_there_is_no_other(tmp_path, notices):
    engine, _ = fit(without_optimizer(tmp_path / "own"), loader(DATA), OwnOptimizer())
    np.testing.assert_allclose(weight_of(engine), descend(BATCHES, [0.2, 0.1], clip=0.3)[0], rtol=1e-5)
    engine, _ = fit(settings(tmp_path / "configured"), loader(DATA), OwnOptimizer())
    np.testing.assert_allclose(weight_of(engine), descend(BATCHES, [0.1] * 2)[0], rtol=1e-5)
    assert any("configure_optimizers is not called" in notice for notice in notices)


def test_a_script_may_build_the_optimizer_and_the_schedule(tmp_path, notices):
    rate = {"name": "MultiStepDecay", "learning_rate": 0.1, "milestones": [1], "gamma": 0.5}
    config, module = settings(tmp_path, rate=rate, clip=0.3), Regression()
    schedule = build_lr_scheduler(config["Optimizer"]["lr"])
    optimizer = build_optimizer(config["Optimizer"], module.model, schedule)
    engine, _ = fit(config, loader(DATA), module, optimizer=optimizer, lr=schedule)
    np.testing.assert_allclose(weight_of(engine), descend(BATCHES, [0.1, 0.05], clip=0.3)[0], rtol=1e-5)
    assert not [notice for notice in notices if "Optimizer" in notice]


def with_attribute(name, value):
    module = Regression()
    module._sub_layers.pop(name, None)
    setattr(module, name, value)
    return module


@pytest.mark.parametrize(
    ("module", "words"),
    [
        (linear, "derived from BasicModule"),
        (lambda: Regression, "the class Regression"),
        (lambda: with_attribute("model", "gpt"), "model is 'gpt'"),
        (BasicModule, "model is None"),
        (lambda: with_attribute("loss_fn", 3), "loss_fn is 3"),
        (lambda: with_attribute("loss_fn", nn.MSELoss), "an instance"),
        (lambda: with_attribute("loss_fn", lambda output, _: output), r"tensor of shape \[4, 1\]"),
        (lambda: with_attribute("loss_fn", lambda output, _: 1.0), "gave float as its loss"),
        (lambda: with_attribute("loss_fn", lambda output, _: output.mean().detach()), "no trainable weight"),
        (lambda: with_attribute("get_loss_fn", lambda: None), "has no loss"),
    ],
)
def test_a_wrong_module_is_a_type_error(tmp_path, module, words):
    with pytest.raises(TypeError, match=words):
        fit(settings(tmp_path), loader(DATA), module())


def test_wrong_arguments_are_named(tmp_path):
    config = without_optimizer(tmp_path)
    with pytest.raises(TypeError, match="built for another model"):
        EagerEngine(config, Regression(), paddle.optimizer.SGD(0.1, linear().parameters()))
    with pytest.raises(TypeError, match=r"must be a paddle\.optimizer\.Optimizer"):
        EagerEngine(config, Regression(), "adam")
    with pytest.raises(TypeError, match="Callback"):
        EagerEngine(config, Regression(), callbacks=[print])
    with pytest.raises(ConfigError, match="mode='train'"):
        EagerEngine(config, Regression(), mode="eval").fit(train_data_loader=loader(DATA))
    with pytest.raises(DataError, match=r"Data\.Train"):
        EagerEngine(config, Regression()).fit()


def test_an_optimizer_that_cannot_be_run_or_saved_whole_is_named(tmp_path, notices):
    config, module = without_optimizer(tmp_path), Regression()
    with pytest.raises(TypeError, match="LBFGS"):
        EagerEngine(config, module, paddle.optimizer.LBFGS(parameters=module.parameters()))
    for kind in (paddle.optimizer.SGD, paddle.optimizer.AdamW):
        inner = kind(0.1, parameters=module.parameters())
        EagerEngine(config, module, inner)
    assert not notices
    EagerEngine(config, module, paddle.incubate.LookAhead(inner))
    assert any("only the accumulators of LookAhead" in notice for notice in notices)
