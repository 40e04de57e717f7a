"""The configured optimizers against their formulas in float64."""

import numpy as np
import paddle
import pytest

from ppfleetx.config import resolve
from ppfleetx.distributed.executor import Held
from ppfleetx.distributed.slices import Slicing
from ppfleetx.errors import ModuleError
from ppfleetx.optims import build_optimizer
from ppfleetx.optims.state import check_can_be_saved, keep_state_on_host


def adam(weight, gradients, rate, decoupled=0.0, coupled=0.0):
    first = second = 0
    for step, gradient in enumerate(gradients, 1):
        gradient = gradient + coupled * weight
        first, second = 0.8 * first + 0.2 * gradient, 0.9 * second + 0.1 * gradient**2
        change = first / (1 - 0.8**step) / (np.sqrt(second / (1 - 0.9**step)) + 1e-3)
        weight = weight * (1 - rate * decoupled) - rate * change
    return weight


def momentum(weight, gradients, rate, decay, factor):
    velocity = 0
    for gradient in gradients:
        velocity = factor * velocity + gradient + decay * weight
        weight = weight - rate * velocity
    return weight


ADAM = {"beta1": 0.8, "beta2": 0.9, "epsilon": 1e-3}
FORMULAS = {
    "AdamW": (ADAM, lambda weight, gradients: adam(weight, gradients, 0.1, decoupled=0.3)),
    "FusedAdamW": (ADAM, lambda weight, gradients: adam(weight, gradients, 0.1, decoupled=0.3 * (weight.ndim > 1))),
    "Adam": (ADAM, lambda weight, gradients: adam(weight, gradients, 0.1, coupled=0.3)),
    "Momentum": ({"momentum": 0.7}, lambda weight, gradients: momentum(weight, gradients, 0.1, 0.3, 0.7)),
    "SGD": ({}, lambda weight, gradients: momentum(weight, gradients, 0.1, 0.3, 0)),
}


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("name", FORMULAS)
def test_an_optimizer_follows_its_formula(name, offload):
    arguments, formula = FORMULAS[name]
    generator = np.random.default_rng(0)
    layer = paddle.nn.Linear(5, 3)
    starts = [generator.normal(size=parameter.shape) for parameter in layer.parameters()]
    gradients = [generator.normal(size=(4, *start.shape)) for start in starts]
    for parameter, start in zip(layer.parameters(), starts, strict=True):
        parameter.set_value(start.astype("float32"))

    optimizer = build_optimizer({"name": name, "weight_decay": 0.3, "lr": {"learning_rate": 0.1}, **arguments}, layer)
    if offload:
        keep_state_on_host(optimizer)
    for step in range(4):
        for parameter, gradient in zip(layer.parameters(), gradients, strict=True):
            parameter.grad = paddle.to_tensor(gradient[step], "float32")
        optimizer.step()
    for parameter, start, gradient in zip(layer.parameters(), starts, gradients, strict=True):
        np.testing.assert_allclose(parameter.numpy(), formula(start, gradient), atol=2e-6)


def test_state_that_cannot_be_sliced_like_its_weight_is_refused():
    weight = paddle.create_parameter([3], "float32")
    optimizer = paddle.optimizer.ASGD(parameters=[weight], batch_num=2)
    weight.sum().backward()
    optimizer.step()
    check_can_be_saved(optimizer, [Held("w", weight, Slicing((3,)), True)])
    with pytest.raises(ModuleError, match="ASGD keeps w/y"):
        check_can_be_saved(optimizer, [Held("w", weight, Slicing((6,)).flattened(0, 3), True)])


def test_a_resolved_section_keeps_the_length_that_its_schedule_was_given():
    schedule = {"name": "CosineAnnealingWithWarmupDecay", "max_lr": 1.0, "min_lr": 0.0, "warmup_rate": 0.0}
    config = resolve({"Engine": {"max_steps": 2}, "Optimizer": {"name": "SGD", "lr": schedule}})
    rate = build_optimizer(config.Optimizer, paddle.nn.Linear(1, 1))._learning_rate
    assert rate.last_lr == pytest.approx(0.5)  # The first of two steps.
