"""Each operation as a float64 formula, and the comparison of an operation and its gradients with one."""

import math

import numpy as np
import paddle
from hypothesis import strategies as st

from ppfleetx import ops

# The largest error allowed, as a share of the largest value. bfloat16 has 8 bits, float16 has 11.
TOLERANCE = {"float32": 2e-5, "bfloat16": 3e-2, "float16": 4e-3}

seeds = st.integers(0, 2**31)
precisions = st.sampled_from([("float32", "O2"), ("bfloat16", "O2"), ("bfloat16", "O1"), ("float16", "O2")])

ACTIVATIONS = {
    None: lambda x: x,
    "gelu": lambda x: x * (1 + paddle.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + paddle.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: (x + x.abs()) / 2,
    "silu": lambda x: x / (1 + paddle.exp(-x)),
}


def norm(x, weight, bias, epsilon, centred):
    x = x - x.mean(-1, keepdim=True) if centred else x
    return x / ((x * x).mean(-1, keepdim=True) + epsilon).sqrt() * weight + (0 if bias is None else bias)


def rotary(x, angles):
    cos, sin = (paddle.to_tensor(function(angles)[:, :, None]) for function in (np.cos, np.sin))
    first, second = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return paddle.concat([first * cos - second * sin, first * sin + second * cos], axis=-1)


def cos_and_sin(angles):
    return tuple(paddle.to_tensor(function(angles), "float32") for function in (np.cos, np.sin))


def visible(batch, queries, keys, causal, starts):
    mask = np.zeros((batch, 1, queries, keys), bool)
    for row in range(batch):
        for query in range(queries):
            last = query + keys - queries if causal else keys - 1
            mask[row, 0, query, 0 if starts is None else min(starts[row, query], last) : last + 1] = True
    return mask


def attention(q, k, v, causal=True, starts=None, scale=None, kept=1.0):
    batch, queries, heads, dim = q.shape
    groups = paddle.to_tensor(np.arange(heads) // (heads // k.shape[2]))
    k, v = (paddle.index_select(x, groups, axis=2).transpose([0, 2, 1, 3]) for x in (k, v))
    scores = q.transpose([0, 2, 1, 3]) @ k.transpose([0, 1, 3, 2]) * (scale or dim**-0.5)
    scores = scores + paddle.to_tensor(np.where(visible(batch, queries, k.shape[2], causal, starts), 0, -1e300))
    weights = paddle.exp(scores - scores.max(-1, keepdim=True).detach())
    return (weights / weights.sum(-1, keepdim=True) * kept @ v).transpose([0, 2, 1, 3])


def token_losses(hidden, weight, labels):
    logits = hidden @ weight.T
    one_hot = paddle.to_tensor((labels[..., None] == np.arange(weight.shape[0])).astype("float64"))
    return (paddle.logsumexp(logits, axis=-1) - (logits * one_hot).sum(-1)) * one_hot.sum(-1)


def normal(random, *shape, scale=1.0):
    """Values that every precision holds exactly, so that only the operation's own error is measured."""
    return np.round(np.clip(random.normal(size=shape), -3.9, 3.9) * 32) / 32 * scale


def strided(tensor):
    """The same values, with a gap after each."""
    view = paddle.stack([tensor, tensor * 0 + 99], axis=-1)[..., 0]
    assert not view.is_contiguous() or tensor.shape[-1] == 1
    return view


def assert_close(actual, expected, tolerance, what="result", floor=0.0):
    actual, expected = (np.asarray(x.cast("float64") if paddle.is_tensor(x) else x) for x in (actual, expected))
    assert actual.shape == expected.shape, what
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=tolerance * max(np.abs(expected).max(), floor), err_msg=what
    )


def run(function, arrays, dtype, prepare=lambda tensor: tensor):
    """The outputs of `function`, then the gradients of a fixed random projection of them."""
    leaves = [paddle.to_tensor(array, dtype, stop_gradient=False) for array in arrays]
    outputs = function(*map(prepare, leaves))
    outputs = [ops.to_float32(x) for x in (outputs if isinstance(outputs, tuple) else [outputs])]
    random = np.random.default_rng(0)
    sum((x * paddle.to_tensor(normal(random, *x.shape) + 1 / 64, x.dtype)).sum() for x in outputs).backward()
    return outputs + [leaf.grad for leaf in leaves]


def check(operation, formula, arrays, precision=("float32", "O2"), gaps=False):
    def under_autocast(*tensors):
        with ops.autocast(*precision):
            return operation(*tensors)

    prepare = strided if gaps else lambda tensor: tensor
    actual, expected = run(under_autocast, arrays, "float32", prepare), run(formula, arrays, "float64")
    # Terms are about 1, so a sum that cancels still carries an error of that scale.
    for index, pair in enumerate(zip(actual, expected, strict=True)):
        assert_close(*pair, TOLERANCE[precision[0]], f"output or gradient {index}", floor=1)
    with paddle.no_grad():
        again = under_autocast(*(prepare(paddle.to_tensor(array, "float32")) for array in arrays))
    np.testing.assert_array_equal(ops.to_float32(again[0] if isinstance(again, tuple) else again), actual[0])


def stored(x, precision):
    """`x` as the operation before would have left it."""
    return x.cast("bfloat16") if precision == ("bfloat16", "O2") else x
