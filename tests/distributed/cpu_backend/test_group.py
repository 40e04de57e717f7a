"""The adapter's exchanges and operators, against NumPy and one process."""

import socket
import sys
import time
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.layers.mpu import mp_ops

from ppfleetx.config import resolve
from ppfleetx.distributed import startup
from ppfleetx.distributed.cpu_backend import collectives, stream
from tests.support.ranks import run_ranks

SIZE = 3


def values(rank, shape=(6, 2)):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape) + 12 * rank


def mine(shape=(6, 2)):
    return paddle.to_tensor(values(dist.get_rank(), shape))


ALL = np.stack([values(rank) for rank in range(SIZE)])


def check_reductions(rank):
    for dtype in ("float32", "float64", "bfloat16", "float16", "int64"):
        tensor = mine().astype(dtype)
        dist.stream.all_reduce(tensor, use_calc_stream=True)
        np.testing.assert_array_equal(tensor.astype("float32"), ALL.sum(0))
    tensor = mine()
    dist.stream.all_reduce(tensor, dist.ReduceOp.AVG)
    np.testing.assert_array_equal(tensor, ALL.mean(0))
    tensor = mine()
    dist.stream.reduce(tensor, 1, dist.ReduceOp.AVG)
    np.testing.assert_array_equal(tensor, ALL.mean(0) if rank == 1 else ALL[rank])


def check_collectives_in_place_on_views_of_a_bucket(rank):
    """Each waits for the last by the stream's order alone. The longest takes several rounds."""
    for dtype in ("float32", "bfloat16", "float16", "int32", "int64", "float64"):
        length = 300_001 if dtype == "float64" else 101
        numbers = np.random.default_rng(0).integers(-20, 20, (SIZE, SIZE * length + 8))
        total = numbers.sum(0)
        flat = paddle.to_tensor(numbers[rank].astype("float32")).astype(dtype)
        bucket, own = flat._slice(3, 3 + SIZE * length), flat._slice(3 + rank * length, 3 + (rank + 1) * length)
        dist.stream.reduce_scatter(own, bucket, sync_op=False)
        dist.stream.all_gather(bucket, own, sync_op=False)
        dist.stream.all_reduce(bucket, sync_op=False)
        dist.stream.reduce(flat._slice(0, 3), 1, sync_op=False)
        dist.stream.broadcast(flat._slice(0, 2), 1, sync_op=False).wait()
        expected = np.concatenate([total[:2], (total if rank == 1 else numbers[rank])[2:3], SIZE * total[3:-5]])
        np.testing.assert_array_equal(flat.astype("float32"), np.concatenate([expected, numbers[rank, -5:]]))
    flat = paddle.to_tensor(numbers[rank])
    dist.stream.broadcast(flat, 1, sync_op=False).wait()
    np.testing.assert_array_equal(flat, numbers[1])


def check_sums_follow_the_order_of_the_ranks(rank):
    numbers = np.random.default_rng(0).normal(size=(SIZE, 300_000)).astype("float32")
    expected, part = numbers[0] + numbers[1] + numbers[2], paddle.empty([100_000])
    assert (expected != numbers[2] + numbers[1] + numbers[0]).any()
    whole = paddle.to_tensor(numbers[rank])
    dist.stream.reduce_scatter(part, whole)
    dist.stream.all_reduce(whole)
    np.testing.assert_array_equal(whole, expected)
    np.testing.assert_array_equal(part, np.split(expected, SIZE)[rank])


def check_ranks_of_one_machine_send_only_greetings(rank):
    if sys.platform == "linux" and stream.SHARED_BYTES < 1e9:
        tensor, sent, send = paddle.ones([1 << 20]), [], socket.socket.sendmsg
        with mock.patch.object(socket.socket, "sendmsg", lambda *call: sent.append(send(*call)) or sent[-1]):
            dist.all_reduce(tensor)
        assert 0 < sum(sent) < 1000
        assert (tensor == SIZE).all()


def check_bfloat16_is_rounded_once_to_the_nearest_even(rank):
    terms = [[256, 256, 258, np.inf, np.inf], [1, 1, 1, 1, -np.inf], [1, 0, 0, 1, 0]]
    tensor = paddle.to_tensor(terms[rank], "float32").astype("bfloat16")
    dist.all_reduce(tensor)
    np.testing.assert_array_equal(tensor.astype("float32"), [258, 256, 260, np.inf, np.nan])


def check_a_late_rank_holds_up_only_the_wait(rank):
    """Rank 0 comes only once the others have gone on. They let go of their input before it is sent."""
    source, out, note = mine((600_000,)), paddle.empty([200_000]), paddle.zeros([1])
    if rank == 0:
        for other in range(1, SIZE):
            dist.recv(note, other)
    task = dist.stream.reduce_scatter(out, source, sync_op=False)
    if rank != 0:
        source._clear_data()
        paddle.zeros([600_000])
        assert not task.is_completed()
        dist.send(note, 0)
    while not task.is_completed():
        time.sleep(0.001)
    np.testing.assert_array_equal(out, np.split(sum(values(member, (600_000,)) for member in range(SIZE)), SIZE)[rank])


def check_an_error_in_the_background_is_not_lost(rank):
    group = dist.new_group(list(range(SIZE)))
    dist.stream.all_reduce(paddle.zeros([rank + 1]), group=group, sync_op=False)
    with pytest.raises(RuntimeError, match="out of step"):
        dist.barrier(group)


def check_scalars_and_empty_tensors(rank):
    scalar = paddle.to_tensor(float(rank))
    dist.all_reduce(scalar, dist.ReduceOp.MAX)
    assert scalar.item() == SIZE - 1
    gathered = []
    dist.all_gather(gathered, paddle.to_tensor(rank))
    assert [part.item() for part in gathered] == list(range(SIZE))
    dist.all_reduce(paddle.zeros([0, 2]))


def check_strided_views_are_written_through(rank):
    whole = mine()
    dist.all_reduce(whole[:, 1])
    np.testing.assert_array_equal(whole, np.stack([ALL[rank, :, 0], ALL.sum(0)[:, 1]], 1))


def check_gathers(rank):
    parts, whole = [], paddle.empty([6 * SIZE, 2])
    dist.all_gather(parts, mine())
    np.testing.assert_array_equal(paddle.stack(parts), ALL)
    dist.get_group().process_group.all_gather(mine(), whole).wait()
    np.testing.assert_array_equal(whole, np.concatenate(ALL))
    parts = []
    dist.gather(mine(), parts, dst=2)
    if rank == 2:
        np.testing.assert_array_equal(paddle.stack(parts), ALL)


def check_scatters(rank):
    rows, out = slice(2 * rank, 2 * rank + 2), paddle.empty([2, 2])
    source = mine()
    dist.stream.reduce_scatter(out, source)
    np.testing.assert_array_equal(out, ALL.sum(0)[rows])
    np.testing.assert_array_equal(source, ALL[rank])
    dist.stream.reduce_scatter(out, paddle.split(mine(), SIZE), dist.ReduceOp.AVG)
    np.testing.assert_array_equal(out, ALL.mean(0)[rows])
    dist.scatter(out, paddle.split(mine(), SIZE), src=1)
    np.testing.assert_array_equal(out, ALL[1, rows])


def check_all_to_all(rank):
    parts, whole = [], paddle.empty([6, 2])
    dist.alltoall(parts, paddle.split(mine(), SIZE))
    dist.alltoall_single(whole, mine())
    for result in (paddle.concat(parts), whole):
        np.testing.assert_array_equal(result, np.concatenate(ALL[:, 2 * rank : 2 * rank + 2]))
    uneven = paddle.empty([SIZE * (rank + 1), 2])
    dist.alltoall_single(uneven, mine(), [1, 2, 3], [rank + 1] * SIZE)
    start = (0, 1, 3)[rank]
    np.testing.assert_array_equal(uneven, np.concatenate(ALL[:, start : start + rank + 1]))


def check_a_ring_of_large_sends_does_not_block(rank):
    before, after, shape = (rank - 1) % SIZE, (rank + 1) % SIZE, (2000, 2000)
    sent = mine(shape)
    dist.send(sent, after)
    sent.zero_()
    dist.send(paddle.to_tensor([rank == 0]), after)
    first, second = paddle.empty(shape), paddle.empty([1], "bool")
    tasks = [dist.irecv(first, before), dist.irecv(second, before)]
    tasks[1].wait()
    np.testing.assert_array_equal(first, values(before, shape))
    assert second.item() == (before == 0)


def check_batched_and_partial_messages(rank):
    before, after, group = (rank - 1) % SIZE, (rank + 1) % SIZE, dist.get_group().process_group
    out = paddle.zeros([6, 2])
    dist.batch_isend_irecv([dist.P2POp(dist.irecv, out, before), dist.P2POp(dist.isend, mine(), after)])
    np.testing.assert_array_equal(out, ALL[before])
    group.send_partial_on_calc_stream(mine(), after, SIZE, after)
    group.recv_partial_on_calc_stream(out.zero_(), before, SIZE, rank)
    group.all_gather_partial_on_calc_stream(out, out, SIZE, rank)
    np.testing.assert_array_equal(out, np.concatenate([ALL[2, :2], ALL[0, 2:4], ALL[1, 4:]]))


def check_overlapping_groups(rank):
    for members in ([0, 1], [1, 2], [0, 2]):
        group, tensor = dist.new_group(members), mine()
        if rank in members:
            dist.all_reduce(tensor, group=group)
            np.testing.assert_array_equal(tensor, ALL[members].sum(0))


def check_data_parallel(rank):
    model = paddle.DataParallel(paddle.nn.Linear(2, 1))
    model(mine()).sum().backward()
    np.testing.assert_allclose(model._layers.weight.grad[:, 0], ALL.sum(1).mean(0), rtol=1e-6)


def check_tensor_parallel_layers(rank):
    layers, random = fleet.meta_parallel, np.random.default_rng(0)
    table, first, second, head = (random.normal(size=(6, 6)).astype("float32") for _ in range(4))
    tokens, labels = paddle.to_tensor([[0, 3, 5, 2]]), paddle.to_tensor([[1, -100, 4, 5]])
    part = slice(2 * rank, 2 * rank + 2)
    model = paddle.nn.Sequential(
        layers.VocabParallelEmbedding(6, 6),
        layers.ColumnParallelLinear(6, 6, has_bias=False, gather_output=True),
        layers.RowParallelLinear(6, 6, has_bias=False, input_is_parallel=True),
        layers.ColumnParallelLinear(6, 6, has_bias=False, gather_output=False),
    )
    for layer, weight in zip(model, (table[part], first[:, part], second[part], head[:, part]), strict=True):
        layer.weight.set_value(weight)
    hidden = model[1](model[0](tokens))
    np.testing.assert_array_equal(mp_ops._c_split(hidden, model[1].model_parallel_group), hidden[..., part])
    loss = layers.ParallelCrossEntropy()(model[3](model[2](_copied(hidden)[..., part])), labels).sum()
    loss.backward()

    weights = [paddle.to_tensor(weight, stop_gradient=False) for weight in (table, first, second, head)]
    logits = paddle.nn.functional.embedding(tokens, weights[0]) @ weights[1] @ weights[2] @ weights[3]
    expected = paddle.nn.functional.cross_entropy(logits, labels, reduction="sum")
    expected.backward()
    np.testing.assert_allclose(loss, expected, rtol=1e-5)
    np.testing.assert_allclose(model[0].weight.grad, weights[0].grad[part], atol=1e-4)
    np.testing.assert_allclose(model[3].weight.grad, weights[3].grad[:, part], atol=1e-4)


def _copied(hidden):
    return mp_ops._c_identity(hidden, fleet.get_hybrid_communicate_group().get_model_parallel_group())


def check_ranks_out_of_step_are_told(rank):
    group = dist.new_group(list(range(SIZE)))
    with pytest.raises(RuntimeError, match=r"out of step.*all_reduce of . float32.*all_reduce of . float32"):
        dist.all_reduce(paddle.zeros([rank + 1]), group=group)
    dist.send(paddle.zeros([2]), (rank + 1) % SIZE, group=group)
    with pytest.raises(RuntimeError, match=r"sent 8 bytes where rank . expected 12"):
        dist.recv(paddle.zeros([3]), (rank - 1) % SIZE, group=group)


def run_checks():
    startup.start(resolve({"Global": {"device": "cpu"}, "Distributed": {"mp_degree": SIZE}}))
    checks = [check for name, check in globals().items() if name.startswith("check_")]
    # As shipped, and then every tensor as a large one: through shared memory, and as between machines.
    for limits in [(collectives.SMALL_BYTES, stream.SHARED_BYTES), (0, 0), (0, 1e9)]:
        collectives.SMALL_BYTES, stream.SHARED_BYTES = limits
        for check in checks:
            check(dist.get_rank())
    return len(checks)


def test_exchanges_and_operators():
    assert run_ranks(run_checks, SIZE) == [18] * SIZE
