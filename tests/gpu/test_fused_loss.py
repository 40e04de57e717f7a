"""The output layer's loss on an accelerator, at GPT-2's vocabulary, against a float64 formula."""

from unittest import mock

import numpy as np
import paddle

from ppfleetx import ops
from ppfleetx import paddle_private as private
from ppfleetx.ops import bounds, loss
from tests import standin
from tests.support.on_device import grid, on_device

TOKENS, WIDTH, VOCABULARY, CHUNK = 24, 16, 50257, 8
# The type in which the weight is stored, and that of the matmuls.
CASES = [("float32", "float32"), ("float32", "bfloat16"), ("bfloat16", "bfloat16"), ("float16", "float16")]
TOLERANCES = {"float32": 1e-5, "bfloat16": 2**-6, "float16": 2**-9}


def formula(hidden, weight, labels, weights):
    logits = hidden @ weight.T
    logits -= logits.max(1, keepdims=True)
    log_probabilities = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    weights = weights * (labels >= 0)
    gradient = np.exp(log_probabilities)
    gradient[np.arange(TOKENS), labels] -= 1
    gradient *= weights[:, None]
    return -log_probabilities[np.arange(TOKENS), labels] @ weights, gradient @ weight, gradient.T @ hidden


@grid("stored, dtype", CASES, {"standin": [("bfloat16", "bfloat16")]})
@on_device
def test_loss_and_gradients_follow_the_formula_without_a_download(device, stored, dtype):
    random = np.random.default_rng(0)
    # Small whole numbers, so that no logit is rounded.
    hidden, weight = random.integers(-3, 4, (TOKENS, WIDTH)), random.integers(-3, 4, (VOCABULARY, WIDTH))
    if dtype == "float16":  # Paddle's CPU cast, which the stand-in uses, turns a probability of 1e-24 into 2e-5.
        hidden //= 3
    labels, weights = random.integers(0, VOCABULARY, TOKENS), random.random(TOKENS).astype("float32")
    labels[:3] = -100, (weight @ hidden[1]).argmin(), (weight @ hidden[2]).argmax()
    assert dtype == "float16" or np.ptp(weight @ hidden[1]) > 100, "no loss is above Paddle's cap of 64"
    leaves = [paddle.to_tensor(hidden).astype("float32"), paddle.to_tensor(weight).astype("float32").astype(stored)]
    for leaf in leaves:
        leaf.stop_gradient = False
    others = paddle.to_tensor(labels), paddle.to_tensor(weights)

    def downloads():
        return standin.counts()["d2h"].calls if device.startswith("standin") else 0

    fused, before = private.operators.cross_entropy_with_softmax, downloads()
    with mock.patch.object(private.operators, "cross_entropy_with_softmax", wraps=fused) as kernel:
        with ops.autocast(dtype), bounds.deferred(bounds.Pending()):
            total = loss.cross_entropy(*leaves, *others, None, CHUNK)
        total.backward()
    assert downloads() == before
    assert device == "cpu" or kernel.call_count == TOKENS // CHUNK

    expected, *gradients = formula(hidden.astype("float64"), weight.astype("float64"), labels, weights)
    np.testing.assert_allclose(total.item(), expected, rtol=1e-6)
    for leaf, gradient in zip(leaves, gradients, strict=True):
        found = leaf.grad.astype("float32").numpy()
        np.testing.assert_allclose(found, gradient, rtol=0, atol=TOLERANCES[dtype] * np.abs(gradient).max())
