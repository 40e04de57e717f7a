"""The stand-in itself: its arithmetic, its counts, its link, and the mistakes that it is there to show."""

import contextlib
import ctypes
import os
import re
import signal
import socket
import time

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from tests import standin
from tests.support.ranks import RankError, run_ranks

RANKS = 3
# How many rows rank i sends to rank j.
SPLITS = np.array([[1, 2, 0], [3, 0, 1], [2, 4, 1]])


def launch(function, nproc, *args):
    return run_ranks(function, nproc, *args, device="standin", timeout=60)


def join():
    """Returns the rank, with its device chosen and the first group connected."""
    rank = int(os.environ["PADDLE_TRAINER_ID"])
    paddle.set_device(f"{standin.NAME}:{rank}")
    dist.init_parallel_env()
    dist.barrier()
    paddle.device.synchronize()
    return rank


def values(rank, rows=6):
    """Small whole numbers, whose sums and products every type holds exactly."""
    return np.random.default_rng(rank).integers(1, 6, (rows, 2))


def _every_collective():
    rank, found = join(), {}

    def mine(dtype="float32", rows=6):
        return paddle.to_tensor(values(rank, rows)).cast(dtype)

    for dtype in ("float16", "bfloat16", "float32", "float64", "int32", "int64"):
        for op in ("SUM", "MAX", "MIN", "PROD"):
            dist.all_reduce(found.setdefault((op, dtype), mine(dtype)), getattr(dist.ReduceOp, op))
    dist.reduce(found.setdefault("reduce", mine()), 1)
    dist.broadcast(found.setdefault("broadcast", mine()), 2)
    dist.stream.all_gather(found.setdefault("all_gather", paddle.empty([18, 2])), mine())
    dist.stream.reduce_scatter(found.setdefault("reduce_scatter", paddle.empty([2, 2])), mine())

    parts = [paddle.empty([2, 2]) for _ in range(RANKS)]
    dist.alltoall(parts, mine().split(RANKS))
    found["alltoall"] = paddle.concat(parts)
    sent, received = SPLITS[rank].tolist(), SPLITS[:, rank].tolist()
    found["uneven"] = paddle.empty([sum(received), 2])
    dist.alltoall_single(found["uneven"], mine(rows=sum(sent)), sent, received)
    parts = [paddle.empty([rows + 1, 2]) for rows in received]
    dist.alltoall(parts, mine(rows=sum(sent) + RANKS).split([rows + 1 for rows in sent]))
    found["uneven list"] = paddle.concat(parts)

    found["ring"] = paddle.empty([6, 2])
    after, before = (rank + 1) % RANKS, (rank - 1) % RANKS
    ring = [dist.P2POp(dist.isend, mine(), after), dist.P2POp(dist.irecv, found["ring"], before)]
    # Paddle runs a batch one by one on a custom device, so some rank must receive first.
    for task in dist.batch_isend_irecv(ring if rank else ring[::-1]):
        task.wait()
    return {name: tensor.cast("float64").numpy() for name, tensor in found.items()}


def test_collectives_agree_with_numpy():
    every = np.stack([values(rank) for rank in range(RANKS)])
    reduced = {"SUM": every.sum(0), "MAX": every.max(0), "MIN": every.min(0), "PROD": every.prod(0)}

    def dealt(splits, rank):
        parts = [np.split(values(peer, rows.sum()), rows.cumsum()[:-1]) for peer, rows in enumerate(splits)]
        return np.concatenate([part[rank] for part in parts])

    for rank, found in enumerate(launch(_every_collective, RANKS)):
        expected = {
            "reduce": every.sum(0) if rank == 1 else every[rank],
            "broadcast": every[2],
            "all_gather": np.concatenate(every),
            "reduce_scatter": np.split(every.sum(0), RANKS)[rank],
            "alltoall": dealt(np.full((RANKS, RANKS), 2), rank),
            "uneven": dealt(SPLITS, rank),
            "uneven list": dealt(SPLITS + 1, rank),
            "ring": every[rank - 1],
        }
        assert len(found) == len(expected) + 24
        for name, array in found.items():
            wanted = reduced[name[0]] if isinstance(name, tuple) else expected[name]
            np.testing.assert_array_equal(array, wanted, err_msg=f"{name} on rank {rank}")


def _check_one_device():
    paddle.set_device(standin.NAME)
    array = np.random.default_rng(0).normal(size=(16, 16)).astype("float32")
    seen, before = [], standin.counts()
    with standin.observing(lambda *event: seen.append(event)):
        x = paddle.to_tensor(array)
        np.testing.assert_array_equal(paddle.add(x, x).numpy(), 2 * array)
    after = standin.counts()
    assert [event for event in seen if event[1]] == [("h2d", 1024), ("d2h", 1024)]
    for kind, change in {"h2d": (1, 1024), "d2h": (1, 1024), "kernel": (1, 0)}.items():
        assert tuple(np.subtract(after[kind], before[kind])) == change, kind

    half = array.astype("float16")
    np.testing.assert_array_equal((x.cast("float16") * x.cast("float16")).numpy(), half * half)
    # bfloat16 has 8 bits, so 257 and 259 are ties, which go to the even neighbour.
    sums = paddle.full([3], 256, "bfloat16") + paddle.to_tensor([1.0, 1.5, 3.0]).cast("bfloat16")
    assert sums.cast("float32").tolist() == [256, 258, 260]
    with pytest.raises(ValueError, match="two types"):
        paddle.matmul(x.cast("float16"), x.cast("bfloat16"))
    assert np.isnan(paddle.empty([1 << 20]).numpy()).all()

    x[2:4].scale_(0.0)
    assert not x.numpy()[2:4].any() and x.numpy()[4:].all()  # A view shares its memory.

    if (child := os.fork()) == 0:
        try:
            x.numpy()
        except OSError:
            os._exit(3)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


def test_one_device_counts_rounds_and_does_not_survive_a_fork():
    launch(_check_one_device, 1)


def _use_the_link():
    rank, found = join(), {}
    other = dist.new_group(list(range(RANKS)))
    dist.barrier(other)
    x, y, whole = paddle.ones([3000]), paddle.ones([3000]), paddle.empty([9000])
    sent, received = SPLITS[rank].tolist(), SPLITS[:, rank].tolist()
    rows, landing = paddle.ones([sum(sent), 250]), paddle.empty([sum(received), 250])
    cases = {
        "all_reduce": lambda: dist.all_reduce(x),
        "all_gather": lambda: dist.stream.all_gather(whole, x),
        "reduce_scatter": lambda: dist.stream.reduce_scatter(x, whole),
        "broadcast": lambda: dist.broadcast(x, 0),
        "reduce": lambda: dist.reduce(x, 0),
        "all_to_all": lambda: dist.alltoall_single(landing, rows, sent, received),
        "two at once": lambda: [dist.all_reduce(x, sync_op=False), dist.all_reduce(y, group=other, sync_op=False)],
    }
    paddle.device.synchronize()
    os.environ.update(STANDIN_LATENCY_US="5000", STANDIN_BANDWIDTH_GB_S="0.001")
    for name, collective in cases.items():
        link, counts, start = standin.link(), standin.counts(), time.perf_counter()
        collective()
        paddle.device.synchronize()
        change = np.subtract(standin.link(), link), np.subtract(standin.counts()[name], counts[name])
        found[name] = (*change, time.perf_counter() - start)

    os.environ["STANDIN_LATENCY_US"] = "500000"
    start, stalled = time.process_time(), standin.link().stalled_seconds
    dist.all_reduce(x)
    paddle.device.synchronize()
    return found, time.process_time() - start, standin.link().stalled_seconds - stalled


def test_the_link_sleeps_for_its_latency_and_for_the_bytes_of_a_ring():
    size = 12000
    for rank, (found, cpu_seconds, stalled_seconds) in enumerate(launch(_use_the_link, RANKS)):
        outgoing, incoming, kept = 1000 * SPLITS[rank].sum(), 1000 * SPLITS[:, rank].sum(), 1000 * SPLITS[rank, rank]
        expected = {  # The bytes that are sent, received, and counted for the collective.
            "all_reduce": (size * 4 / 3, size * 4 / 3, size),
            "all_gather": (2 * size, 2 * size, 3 * size),
            "reduce_scatter": (2 * size, 2 * size, 3 * size),
            "broadcast": (size * (rank != 2), size * (rank != 0), size),
            "reduce": (size * (rank != 0), size * (rank != 1), size),
            "all_to_all": (outgoing - kept, incoming - kept, outgoing),
        }
        for name, (sent, received, counted) in expected.items():
            link, count, seconds = found[name]
            assert (*link[:2], *count) == (sent, received, 1, counted), name
            assert link[2] == pytest.approx(0.005 + max(sent, received) / 1e6, abs=1e-6), name
            assert seconds >= link[2], name
        link, _, seconds = found["two at once"]
        assert seconds >= link[2] >= 0.005 + 2 * 0.016 - 1e-6  # They share the bandwidth.
        assert cpu_seconds < 0.25 and stalled_seconds > 0  # Spinning would take 0.5.


def _read_the_pointer():
    paddle.set_device(standin.NAME)
    paddle.disable_signal_handler()
    x = paddle.ones([4])
    return ctypes.string_at(x.data_ptr(), 16)


def test_the_host_cannot_read_device_memory():
    with pytest.raises(RankError, match=f"died with code -{signal.SIGSEGV}"):
        launch(_read_the_pointer, 1)


def _read_before_waiting():
    rank = join()
    other = dist.new_group([0, 1])
    dist.barrier(other)
    x = paddle.ones([4])
    if rank == 1:
        dist.barrier(other)  # It comes only when the first has read.
    os.environ["STANDIN_DELAY_US"], start = "50000", time.perf_counter()
    task = dist.all_reduce(x, sync_op=False)
    early = (x + 0).tolist()
    if rank == 0:
        dist.barrier(other)
    task.wait()
    return early, (x + 0).tolist(), time.perf_counter() - start


def test_a_result_is_stale_until_it_is_waited_for():
    first, second = launch(_read_before_waiting, 2)
    assert first[:2] == ([1] * 4, [2] * 4)
    assert second[1] == [2] * 4 and second[2] >= 0.05


def _both_send_first():
    rank, x = join(), paddle.ones([1])
    os.environ.update(STANDIN_TIMEOUT="0.2", STANDIN_HANG="1")
    dist.send(x, 1 - rank)
    dist.recv(x, 1 - rank)
    return x.item()


def _unequal_sizes():
    x = paddle.ones([2 + join()])
    dist.all_reduce(x)
    return x.tolist()


def _one_leaves(hang):
    rank = join()
    if rank == 1:
        # A rank that exited would end the launch, so it only closes its connections.
        for descriptor in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(int(descriptor))) as connection:
                if connection.family == socket.AF_UNIX and b"standin" in _names(connection):
                    connection.shutdown(socket.SHUT_RDWR)
        return None
    os.environ.update(STANDIN_HANG=str(int(hang)), STANDIN_TIMEOUT="0")
    x = paddle.ones([1])
    task = dist.all_reduce(x, sync_op=False)
    if not hang:
        task.wait()
        return x.item()
    time.sleep(0.5)
    return task.is_completed()


def _names(connection):
    return os.fsencode(connection.getsockname()) + os.fsencode(connection.getpeername())


@pytest.mark.parametrize(
    "function, arguments, words",
    [
        (_both_send_first, (), r"timed out waiting for rank [01] of the group"),
        (_unequal_sizes, (), r"ranks disagree: all_reduce of (8|12) bytes .* here, all_reduce of (12|8) bytes"),
        (_one_leaves, (False,), r"rank 1 of the group has gone"),
    ],
)
def test_a_collective_that_cannot_end_is_named(capsys, function, arguments, words):
    with pytest.raises(RankError, match="died with code 70"):
        launch(function, 2, *arguments)
    assert re.search(f"stand-in: {words}", capsys.readouterr().out)


def test_it_can_hang_on_a_peer_that_has_gone():
    assert launch(_one_leaves, 2, True) == [False, None]
