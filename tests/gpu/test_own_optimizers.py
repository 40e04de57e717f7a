"""The optimizers that users bring, against a plain Paddle loop."""

import numpy as np
import paddle
import pytest
from paddle import nn

from tests.support.on_device import every_device, on_device
from tests.support.regression import (
    Points,
    Regression,
    fit,
    in_batches,
    loader,
    settings,
)

DATA = Points(8)
BATCHES = in_batches(DATA, 4)


class Two(Regression):
    def get_model(self):
        paddle.seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1))
        model[1].weight.stop_gradient = True
        model[2].bias.need_clip = False
        self.unused = nn.Linear(2, 2)
        return model


def grouped_adamw(module):
    groups = [
        {"params": module.model[0].parameters(), "learning_rate": 0.1, "weight_decay": 0.5},
        {"params": [*module.model[2].parameters(), *module.unused.parameters()], "beta1": 0.5},
    ]
    return paddle.optimizer.AdamW(0.05, parameters=groups)


def clipped_momentum(module):
    return paddle.optimizer.Momentum(0.1, parameters=module.parameters(), grad_clip=nn.ClipGradByGlobalNorm(0.1))


def clipped_by_value(module):
    return paddle.optimizer.RMSProp(0.01, parameters=module.parameters(), grad_clip=nn.ClipGradByValue(0.1))


@pytest.mark.parametrize("make_optimizer", [grouped_adamw, clipped_momentum, clipped_by_value])
@every_device("cpu", "standin-cuda")
@on_device
def test_a_users_optimizer_acts_as_in_a_plain_loop_across_a_resume(device, tmp_path, make_optimizer):
    plain = Two()
    optimizer = make_optimizer(plain)
    for x, y in BATCHES * 2:
        nn.functional.mse_loss(plain(paddle.to_tensor(x)), paddle.to_tensor(y)).backward()
        optimizer.step()
        optimizer.clear_grad()
    for steps in (3, 4):
        module = Two()
        config = {**settings(tmp_path, micro=2, max_steps=steps), "Optimizer": None}
        fit(config, loader(DATA), module, optimizer=make_optimizer(module))
    for ours, theirs in zip(module.parameters(), plain.parameters(), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-4, atol=1e-6)
