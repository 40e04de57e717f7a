import numpy as np
import paddle
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ppfleetx import ops
from ppfleetx.ops import gpu
from tests.ops import formulas
from tests.ops.formulas import check, normal, precisions, seeds, stored

lengths = st.sampled_from([1, 3, 4, 5, 17, 63, 64, 65, 130])
head_counts = st.sampled_from([(1, 1), (2, 2), (3, 1), (6, 2), (5, 1)])
FLOAT32 = ("float32", "O2")


def document_starts(random, batch, queries, keys):
    positions = np.arange(keys)
    begins = np.where(random.random((batch, keys)) < 4 / keys, positions, 0)
    return np.maximum.accumulate(begins, axis=1)[:, keys - queries :]


def tensor_or_none(array):
    return None if array is None else paddle.to_tensor(array)


@settings(max_examples=40)
@given(
    lengths,
    st.sampled_from([0, 1, 70, 300]),
    head_counts,
    st.integers(1, 41),
    st.booleans(),
    st.booleans(),
    precisions,
    st.booleans(),
    seeds,
)
@example(333, 0, (2, 1), 64, True, True, FLOAT32, False, 1)
def test_attention_matches_formula(backend, queries, past, heads, dim, causal, packed, precision, gaps, seed):
    random, keys = np.random.default_rng(seed), queries + past
    arrays = [normal(random, 2, queries, heads[0], dim), *(normal(random, 2, keys, heads[1], dim) for _ in "kv")]
    starts, scale = document_starts(random, 2, queries, keys) if packed else None, 0.1 if seed % 2 else None

    def operation(*qkv):
        qkv = [stored(x, precision) for x in qkv]
        return ops.attention(*qkv, causal=causal, starts=tensor_or_none(starts), scale=scale)

    check(operation, lambda *qkv: formulas.attention(*qkv, causal, starts, scale), arrays, precision, gaps)


@settings(max_examples=25)
@given(lengths, head_counts, st.integers(1, 20), st.integers(0, 2), st.booleans(), precisions, st.booleans(), seeds)
def test_self_attention_matches_formula(backend, length, heads, half, angle_rows, packed, precision, gaps, seed):
    check_self_attention(2, length, heads, 2 * half, angle_rows, packed, precision, gaps, seed)


def check_self_attention(batch, length, heads, dim, angle_rows, packed, precision, gaps, seed):
    random, (heads, kv_heads) = np.random.default_rng(seed), heads
    angles = random.uniform(0, 7, (angle_rows, length, dim // 2))
    starts = document_starts(random, batch, length, length) if packed else None
    options = {"rotary": formulas.cos_and_sin(angles) if angle_rows else None, "starts": tensor_or_none(starts)}

    def formula(qkv):
        q, k, v = paddle.split(qkv.reshape([batch, length, -1, dim]), [heads, kv_heads, kv_heads], axis=2)
        if angle_rows:
            q, k = formulas.rotary(q, angles), formulas.rotary(k, angles)
        return formulas.attention(q, k, v, starts=starts).flatten(2)

    values = normal(random, batch, length, (heads + 2 * kv_heads) * dim)
    check(
        lambda x: ops.self_attention(stored(x, precision), heads, kv_heads, **options),
        formula,
        [values],
        precision,
        gaps,
    )


@settings(max_examples=15)
@given(lengths, st.integers(1, 3), st.integers(1, 35), st.integers(1, 2), precisions, st.booleans(), seeds)
def test_rotary_matches_formula(backend, length, heads, half, angle_rows, precision, gaps, seed):
    random = np.random.default_rng(seed)
    angles, values = random.uniform(0, 7, (angle_rows, length, half)), normal(random, 2, length, heads, 2 * half)
    table = formulas.cos_and_sin(angles)
    check(
        lambda x: ops.rotary(stored(x, precision), *table),
        lambda x: formulas.rotary(x, angles),
        [values],
        precision,
        gaps,
    )


@pytest.mark.parametrize("queries", [1, 9])
def test_a_view_of_a_cache_is_read_where_it_lies(native, queries):
    cache = paddle.full([2, 5, 40, 2, 8], float("nan"))
    cache[:, :3, 4:30] = paddle.randn([2, 3, 26, 2, 8])
    q, k, v = paddle.randn([3, queries, 4, 8]), cache[0, :3, 4:30], cache[1, :3, 4:30]
    actual = ops.attention(q, k, v)
    assert not k.is_contiguous()
    formulas.assert_close(actual, formulas.attention(*(x.cast("float64") for x in (q, k, v))), 1e-5)


def test_padding_and_large_scores_stay_finite(backend):
    random = np.random.default_rng(0)
    arrays, starts = [normal(random, 1, 300, 1, 4, scale=scale) for scale in (8, 8, 1)], np.full((1, 300), 270)
    actual = ops.attention(*(paddle.to_tensor(x, "float32") for x in arrays), starts=paddle.to_tensor(starts))
    formulas.assert_close(actual, formulas.attention(*map(paddle.to_tensor, arrays), starts=starts), 1e-4)


@pytest.mark.parametrize("precision", [FLOAT32, ("bfloat16", "O2")])
def test_dropout_drops_the_same_weights_in_both_passes(backend, precision):
    length, p = 270, 0.25

    def operation(q, k, v):
        paddle.seed(5)
        return ops.attention(q, k, v, causal=False, dropout=p)

    # With equal scores and the identity as values, the output is the mask.
    zeros, identity = paddle.zeros([1, length, 2, length]), paddle.eye(length).reshape([1, length, 1, length])
    kept = (operation(zeros, zeros[:, :, :1], identity).numpy() > 0).transpose(0, 2, 1, 3)
    assert kept.mean() == pytest.approx(1 - p, abs=0.005)
    assert (kept[0, 0] == kept[0, 1]).mean() == pytest.approx(p * p + (1 - p) ** 2, abs=0.01)
    random, factors = np.random.default_rng(0), paddle.to_tensor(kept / (1 - p))
    arrays = [normal(random, 1, length, heads, 7) for heads in (2, 1, 1)]
    check(operation, lambda *qkv: formulas.attention(*qkv, causal=False, kept=factors), arrays, precision)


@pytest.mark.parametrize(
    ("q", "k", "options"),
    [
        ([1, 4, 3, 8], [1, 4, 2, 8], {}),
        ([1, 4, 2, 8], [2, 4, 2, 8], {}),
        ([1, 4, 2, 8], [1, 4, 2, 6], {}),
        ([1, 5, 2, 8], [1, 4, 2, 8], {}),
        ([4, 2, 8], [4, 2, 8], {}),
        ([1, 4, 2, 8], [1, 4, 2, 8], {"starts": paddle.zeros([1, 3], "int64")}),
        ([1, 4, 2, 8], [1, 4, 2, 8], {"scale": -1.0}),
        ([1, 4, 2, 8], [1, 4, 2, 8], {"implementation": "fast"}),
    ],
)
def test_wrong_arguments_are_refused(backend, q, k, options):
    with pytest.raises(ValueError):
        ops.attention(paddle.ones(q), paddle.ones(k), paddle.ones(k), **options)


def test_too_few_angles_are_refused(backend):
    angles = paddle.ones([1, 3, 4])
    with pytest.raises(ValueError, match="cannot rotate"):
        ops.self_attention(paddle.ones([1, 4, 24]), 1, 1, rotary=(angles, angles))


def test_flashmask_rows_describe_the_same_mask():
    starts = np.concatenate([document_starts(np.random.default_rng(0), 3, 20, 20), np.full((1, 20), 6)])
    blind = gpu.first_blind_queries(paddle.to_tensor(starts)).numpy().transpose(0, 1, 3, 2)
    query, key = np.arange(20)[:, None], np.arange(20)
    np.testing.assert_array_equal((key <= query) & (query < blind), formulas.visible(4, 20, 20, True, starts))


@pytest.mark.parametrize(("queries", "dtype"), [(1, "float32"), (3, "float32"), (1, "bfloat16")])
def test_cached_attention_stores_and_attends(native, queries, dtype):
    random = np.random.default_rng(0)
    qkv, past = normal(random, 2, queries, 10, 18), normal(random, 2, 3, 20, 2, 18)
    angles, starts = random.uniform(0, 7, (2, queries, 9)), np.array([[0] * queries, [5] * queries])
    cache = paddle.to_tensor(past).cast(dtype)
    fused = paddle.to_tensor(qkv).flatten(2).cast(dtype)
    with ops.autocast(dtype):
        assert ops.fuses_decoding(fused)
        options = {"rotary": formulas.cos_and_sin(angles), "starts": paddle.to_tensor(starts)}
        actual = ops.cached_attention(fused, cache[0, :2, 1:12], cache[1, :2, 1:12], **options)
    q, k = (formulas.rotary(paddle.to_tensor(part), angles) for part in (qkv[:, :, :6], qkv[:, :, 6:8]))
    past[0, :2, 12 - queries : 12], past[1, :2, 12 - queries : 12] = k.numpy(), qkv[:, :, 8:]
    expected = formulas.attention(q, *(paddle.to_tensor(part[:2, 1:12]) for part in past), starts=starts)
    formulas.assert_close(actual, expected.flatten(2), formulas.TOLERANCE[dtype])
    formulas.assert_close(cache, past, formulas.TOLERANCE[dtype])
