"""The layer of experts, against a float64 formula that runs every expert on every token."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from ppfleetx import ops
from ppfleetx.errors import ModuleError
from ppfleetx.ops.layers import Experts


def formula(x, chosen, gates, up, down, up_bias=None, down_bias=None, gated=True):
    total = 0
    for expert in range(len(up)):
        hidden = x @ up[expert] + (0 if up_bias is None else up_bias[expert])
        hidden = F.silu(hidden.chunk(2, -1)[0]) * hidden.chunk(2, -1)[1] if gated else F.gelu(hidden)
        result = hidden @ down[expert] + (0 if down_bias is None else down_bias[expert])
        total += result * (gates * (chosen == expert).astype("float64")).sum(-1, keepdim=True)
    return total


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2), ("float16", 3e-3)])
@pytest.mark.parametrize(("gated", "bias"), [(True, False), (False, True), (True, True)])
def test_values_and_gradients_with_busy_quiet_and_idle_experts(dtype, tolerance, gated, bias):
    paddle.seed(0)
    layer = Experts(5, 24, 20, "silu" if gated else "gelu", gated, bias)
    weights = [layer.up.weight, layer.down.weight, *([layer.up.bias, layer.down.bias] if bias else [])]
    for weight in weights:
        weight.set_value(0.3 * paddle.randn(weight.shape))
    chosen = paddle.to_tensor(np.random.default_rng(0).choice(5, [3, 50, 2], p=[0.6, 0, 0.3, 0.1, 0]))
    x, gates, incoming = paddle.randn([3, 50, 24]), paddle.rand([3, 50, 2]), paddle.randn([3, 50, 24])
    exact = [tensor.detach().astype("float64") for tensor in (x, gates, *weights)]
    for tensor in (x, gates, *exact):
        tensor.stop_gradient = False
    wanted = formula(exact[0], chosen, *exact[1:], gated=gated)
    wanted.backward(2 * incoming.astype("float64"))
    for _ in range(2):  # The second adds to the gradients that are there.
        with ops.autocast(dtype):
            found = layer(x, chosen, gates)
        with ops.direct_gradients():
            found.backward(incoming)
    with ops.autocast(dtype), paddle.no_grad():
        evaluated = layer(x, chosen, gates)
    gradients = [(ours.grad, theirs.grad) for ours, theirs in zip((x, gates, *weights), exact, strict=True)]
    for ours, theirs in [(found, wanted), (evaluated, wanted), *gradients]:
        assert np.linalg.norm(ours.numpy() - theirs.numpy()) < tolerance * np.linalg.norm(theirs.numpy())
    assert not any(weight.grad.numpy()[[1, 4]].any() for weight in weights)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_threads_that_take_whole_experts_repeat_bit_for_bit(dtype, tolerance):
    paddle.seed(0)
    layer, shares = Experts(24, 72, 40), np.append(np.arange(23.0), 150)
    chosen = paddle.to_tensor(np.random.default_rng(0).choice(24, [900, 3], p=shares / shares.sum()))
    x, gates, incoming = paddle.randn([900, 72]), paddle.rand([900, 3]), paddle.randn([900, 72])
    inputs = [x, gates, layer.up.weight, layer.down.weight]
    exact = [tensor.detach().astype("float64") for tensor in inputs]
    for tensor in (x, gates, *exact):
        tensor.stop_gradient = False

    def results(output, inputs):
        return [one.numpy() for one in (output, *paddle.grad(output, inputs, incoming.astype(output.dtype)))]

    with ops.autocast(dtype):
        outputs = [layer(x, chosen, gates) for _ in range(2)]
    first, second = (results(output, inputs) for output in outputs)
    for one, other, wanted in zip(first, second, results(formula(exact[0], chosen, *exact[1:]), exact), strict=True):
        assert np.array_equal(one, other)
        assert np.linalg.norm(one - wanted) < tolerance * np.linalg.norm(wanted)


@pytest.mark.parametrize("wrong", [-1, 3])
def test_a_choice_of_no_expert_is_an_error(wrong):
    with pytest.raises(ModuleError, match="outside 0 to 2"):
        Experts(3, 4, 4)(paddle.ones([2, 4]), paddle.to_tensor([[0], [wrong]]), paddle.ones([2, 1]))


def test_recomputation_repeats_nothing_that_runs_once():
    calls = []

    def inner(x):
        return x * ops.once(lambda: calls.append("inner") or len(calls))

    def outer(x):
        return ops.recompute(inner, x * ops.once(lambda: calls.append("outer") or 5))

    x = paddle.to_tensor([1.0], stop_gradient=False)
    ops.recompute(outer, x).backward()
    assert calls == ["outer", "inner"] and x.grad.item() == 10
