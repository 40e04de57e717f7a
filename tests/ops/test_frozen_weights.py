"""Freezing some of a layer's weights changes no other gradient, although it does in Paddle's own CPU kernels."""

import numpy as np
import paddle
import pytest
from paddle import nn

from ppfleetx import ops

LAYERS = {
    "layer norm": (lambda: nn.LayerNorm(6), (4, 3, 6)),
    "batch norm": (lambda: nn.BatchNorm1D(4), (3, 4, 2)),
    "instance norm": (lambda: nn.InstanceNorm2D(4), (3, 4, 2, 2)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (3, 4, 2, 2)),
    "prelu": (lambda: nn.PReLU(4), (3, 4, 2, 2)),
    "convolution": (lambda: nn.Conv2D(4, 4, 2), (3, 4, 3, 3)),
    "lstm": (lambda: nn.LSTM(6, 6), (4, 3, 6)),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_the_other_gradients_are_those_with_nothing_frozen(kind):
    random, (make, shape) = np.random.default_rng(0), LAYERS[kind]
    layer = make()
    tensors = [paddle.zeros(shape), *(weight for weight in layer.parameters() if weight.trainable)]
    for tensor in tensors:
        tensor.set_value(random.normal(size=tensor.shape).astype("float32"))

    def gradients(frozen):
        for index, tensor in enumerate(tensors):
            tensor.stop_gradient = index in frozen
            tensor.clear_gradient(False)
        output = layer(tensors[0])
        (output[0] if isinstance(output, tuple) else output).sin().sum().backward()
        return {index: tensor.grad.numpy() for index, tensor in enumerate(tensors) if index not in frozen}

    expected = gradients([])
    for frozen in ([0], [1], [2], range(1, len(tensors))):
        with ops.autocast("float32"):
            for index, gradient in gradients(frozen).items():
                np.testing.assert_allclose(gradient, expected[index], 1e-4, 1e-5, err_msg=f"{frozen} {index}")
