import os

import numpy as np
import paddle
import paddle.distributed as dist

from ppfleetx.ops import layers, loss
from ppfleetx.ops.native.library import kernels
from tests.ops import formulas
from tests.support.ranks import run_ranks

LABELS = np.array([[0, 6, 7, -100, 12], [3, 3, 9, 1, 11]])


def outputs(hidden, weight, shard):
    labels, weights = paddle.to_tensor(LABELS), paddle.full(LABELS.shape, 0.5)
    return (
        loss.cross_entropy(hidden, weight, labels, weights, shard, 4),
        loss.cross_entropy(hidden, weight, labels, None, shard, 4),
        loss.logits(hidden, weight, shard),
    )


def on_each_rank(cases):
    dist.init_parallel_env()
    rank, results = dist.get_rank(), []
    shard = layers.VocabularyShard(None, 7 * rank, 7 - rank, 13)
    for choice in ("auto", "off"):
        os.environ["PPFLEETX_KERNELS"] = choice
        kernels.cache_clear()
        for hidden, weight in cases:
            padded = np.concatenate([weight, np.full((1, 6), 9.0)])[7 * rank : 7 * rank + 7]
            found = formulas.run(lambda *tensors: outputs(*tensors, shard), [hidden, padded], "float32")
            results.append([tensor.numpy() for tensor in found])
    return results


def test_two_shards_equal_the_whole_vocabulary():
    random = np.random.default_rng(0)
    hidden, weight = formulas.normal(random, 2, 5, 6), formulas.normal(random, 13, 6)
    # In the second case one rank's logits lie hundreds above the other's.
    cases = [(hidden, weight), (abs(hidden), abs(weight) * np.where(np.arange(13) < 7, 32, -1)[:, None])]

    def formula(hidden, weight):
        losses = formulas.token_losses(hidden, weight, LABELS)
        return losses.sum() / 2, losses, hidden @ weight.T

    for case, first, second in zip(cases * 2, *run_ranks(on_each_rank, 2, cases), strict=True):
        expected = formulas.run(formula, case, "float64")
        for ours, theirs, right in zip(first[:-1], second[:-1], expected[:-1], strict=True):
            np.testing.assert_array_equal(ours, theirs)
            formulas.assert_close(ours, right, 2e-5)
        formulas.assert_close(np.concatenate([first[-1], second[-1][:6]]), expected[-1], 2e-5)
        assert not second[-1][6].any()
