"""The sliding window in each attention kernel, against a mask that is written out."""

import itertools

import numpy as np
import paddle
import pytest

from ppfleetx import ops
from tests.ops import formulas
from tests.ops.formulas import check, normal
from tests.support.on_device import grid, on_device

# Queries, keys and the window. The CPU's tiles have 64 queries and up to 256 keys.
SIZES = [(9, 9, 1), (9, 9, 8), (9, 9, 9), (150, 150, 5), (330, 330, 70), (70, 400, 260), (1, 100, 7), (3, 70, 64)]


def first_keys(documents, window):
    """Found by listing what each query sees. `documents` numbers each key's document."""
    seen = [
        [[key for key in range(query + 1) if query - key < window and row[key] == own] for query, own in enumerate(row)]
        for row in documents.tolist()
    ]
    return np.array([[min(keys) for keys in row] for row in seen])


def check_window(queries, keys, window, packed, implementation, dtype):
    random = np.random.default_rng(keys)
    documents = np.cumsum(random.random((2, keys)) < packed * 2 / keys, axis=1)
    starts = paddle.to_tensor(first_keys(documents, keys)[:, -queries:]) if packed else None
    wanted = first_keys(documents, window)[:, -queries:]
    options = {"starts": starts, "window": window, "implementation": implementation}

    def operation(q, k, v):
        if queries < keys:
            return ops.attention(q, k, v, **options)
        return ops.self_attention(paddle.concat([q, k, v], axis=2).flatten(2), 2, 1, **options).reshape(q.shape)

    arrays = [normal(random, 2, queries, 2, 8), normal(random, 2, keys, 1, 8), normal(random, 2, keys, 1, 8)]
    check(operation, lambda *qkv: formulas.attention(*qkv, True, wanted), arrays, (dtype, "O2"))


@grid(
    "implementation, dtype",
    list(itertools.product(["auto", "sdpa", "eager"], ["float32", "bfloat16"])),
    {"cpu": [("auto", "float32")], "standin-cuda": [("auto", "bfloat16")]},
)
@on_device
def test_a_query_sees_only_its_window_of_its_document(device, implementation, dtype):
    for sizes, packed in itertools.product(SIZES, (False, True)):
        check_window(*sizes, packed, implementation, dtype)


def test_the_fused_decoding_step_has_the_window():
    random = np.random.default_rng(0)
    qkv, keys, values = (
        paddle.to_tensor(normal(random, *shape), "float32") for shape in ((2, 3, 32), (2, 90, 1, 8), (2, 90, 1, 8))
    )
    if not ops.fuses_decoding(qkv):
        pytest.skip("the C++ kernels are not built")
    found = ops.cached_attention(qkv, keys, values, starts=paddle.to_tensor([[0] * 3, [80] * 3]), window=20)
    operands = (x.cast("float64") for x in (qkv[..., :16].reshape([2, 3, 2, 8]), keys, values))
    wanted = formulas.attention(*operands, True, np.array([[68, 69, 70], [80, 80, 80]]))
    np.testing.assert_allclose(found.numpy(), wanted.flatten(2).numpy(), atol=1e-5)


@pytest.mark.parametrize("options", [{"window": 0}, {"window": 2, "causal": False}])
def test_a_window_without_a_meaning_is_refused(options):
    with pytest.raises(ValueError, match="a window needs"):
        ops.attention(*[paddle.ones([1, 4, 1, 8])] * 3, **options)
