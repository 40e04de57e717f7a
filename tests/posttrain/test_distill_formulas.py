"""The divergences and their gradients against float64 formulas."""

import numpy as np
import paddle
import pytest

from ppfleetx.ops.layers import OutputHead
from ppfleetx.posttrain.distill import loss as distill_loss
from ppfleetx.posttrain.distill.loss import Divergence, TopTargets, WholeTargets, token_losses, weighted_loss
from tests.support.distilling import divergences, log_softmax

CASES = [("forward_kl", 0.5, 1.0), ("forward_kl", 0.5, 2.0), ("reverse_kl", 0.5, 0.7), ("jsd", 0.3, 1.5)]
TOKENS, VOCABULARY, WIDTH = 7, 11, 4


def slopes(function, x):
    found = np.zeros_like(x)
    for index in np.ndindex(x.shape):
        step = np.zeros_like(x)
        step[index] = 1e-6
        found[index] = (function(x + step) - function(x - step)) / 2e-6
    return found


def tensor(array):
    return paddle.to_tensor(array, "float32")


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("top_k", "further"), [(None, 0), (None, 3), (3, 0), (3, 3), (11, 0), (14, 3)])
def test_loss_and_gradients(case, top_k, further):
    """`further` tokens are known only to the teacher. A top k of all tokens must equal the whole teacher."""
    random = np.random.default_rng(0)
    hidden, weight, weights = random.normal(size=(TOKENS, WIDTH)), random.normal(size=(VOCABULARY, WIDTH)), np.arange(7)
    their_hidden, their_weight = random.normal(size=(TOKENS, 6)), random.normal(size=(VOCABULARY + further, 6))
    teacher = log_softmax(their_hidden @ their_weight.T)
    targets = WholeTargets(tensor(their_hidden), tensor(their_weight), None)
    if top_k:
        ids = np.argsort(-teacher)[:, :top_k]
        targets = TopTargets(paddle.to_tensor(ids), tensor(np.take_along_axis(teacher, ids, 1)), top_k == 3)

    def each(hidden, weight):
        return divergences(hidden @ weight.T, teacher, *case, top_k=3 if top_k == 3 else None)

    head, ours = OutputHead(VOCABULARY, WIDTH, chunk_size=3), tensor(hidden)
    head.weight.set_value(tensor(weight))
    ours.stop_gradient = False
    total = weighted_loss(head, ours, tensor(weights), targets, Divergence(*case))
    (2 * total).backward()
    close = {"rtol": 1e-4, "atol": 1e-4}
    np.testing.assert_allclose(token_losses(head, ours, targets, Divergence(*case)), each(hidden, weight), **close)
    assert total.item() == pytest.approx(each(hidden, weight) @ weights, rel=1e-5)
    np.testing.assert_allclose(ours.grad, slopes(lambda x: 2 * each(x, weight) @ weights, hidden), **close)
    np.testing.assert_allclose(head.weight.grad, slopes(lambda x: 2 * each(hidden, x) @ weights, weight), **close)


@pytest.mark.parametrize("case", CASES)
def test_far_logits_are_not_cut_off_and_equal_ones_cost_nothing(case):
    student, teacher = np.array([[200.0, 0, -200], [0, 90, 0]]), np.array([[-200.0, 0, 200], [0, 90, 0]])
    losses, gradient = Divergence(*case).whole(tensor(student), tensor(teacher))
    np.testing.assert_allclose(losses, divergences(student, teacher, *case), rtol=1e-5, atol=1e-6)
    assert np.isfinite(gradient.numpy()).all()
    losses, gradient = Divergence(*case).top(tensor(student), paddle.to_tensor([[0], [1]]), paddle.zeros([2, 1]), True)
    assert np.abs(losses.numpy()).max() < 1e-6 and np.abs(gradient.numpy()).max() < 1e-6


def test_a_large_vocabulary_gets_short_chunks():
    spans = distill_loss.chunks(OutputHead(2**17, 1), 300)
    assert [(span.start, span.stop) for span in spans] == [(0, 128), (128, 256), (256, 300)]
