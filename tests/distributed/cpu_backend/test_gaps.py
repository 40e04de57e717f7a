"""Each test shows a gap in Paddle without the adapter. When one fails, delete what stands in for that gap."""

import socket
import sys
import threading
import time

import paddle
import paddle.distributed as dist
import pytest
from paddle.base import core

from ppfleetx.distributed.cpu_backend.peers import Peers
from ppfleetx.distributed.watchdog.client import Watchdog
from tests.support.ranks import RankError, run_ranks

pytestmark = pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="the gaps are those of a CPU build")


def fails(action):
    try:
        action()
    except Exception:
        return True
    return False


def gaps_in_groups():
    """Paddle's own groups. They meet at our rendezvous, so that the test stays on loopback."""
    peers = Peers(Watchdog(60))
    rank, SUM = peers.rank, core.ReduceOp.SUM
    group = core.ProcessGroupGloo.create(peers.store("first"), rank, 2, 1)
    ones, two = paddle.ones([2]), paddle.empty([4])

    def sums_wrongly(dtype, op=SUM, expected=24):
        tensor = paddle.full([2], 12.0).astype(dtype)
        return fails(lambda: group.all_reduce(tensor, op, True)) or tensor.astype("float32")[0].item() != expected

    large = paddle.ones([1 << 18])
    group.reduce(large, 0, SUM, True)
    gaps = {
        "streams": fails(lambda: group.all_reduce_on_calc_stream(ones, SUM)),
        "reduce_scatter": fails(lambda: group.reduce_scatter_tensor(ones, two, SUM, True)),
        "all_to_all": fails(lambda: group.all_to_all_single(two, two.clone(), [], [], True)),
        "partial messages": fails(lambda: group.send_partial(two, 1 - rank, 2, 0, True)),
        "AVG": sums_wrongly("float32", core.ReduceOp.AVG, 12),
        "half precision": sums_wrongly("bfloat16") or sums_wrongly("float16"),
        "strides": fails(lambda: group.all_reduce(paddle.ones([2, 2])[:, 0], SUM, True)),
        "reduce spoils the senders' tensors": rank == 0 or bool((large != 1).any()),
    }

    # Rank 1 receives only after rank 0 has had time to say that its send returned.
    store = peers.store("notes")
    if rank == 0:
        group.send(ones, 1, False)
        store.add("sent", 1)
    else:
        time.sleep(0.3)
        gaps["send blocks"] = store.add("sent", 0) == 0
        group.recv(ones, 0, True)
    # Were these keys prefixed with the group's number, groups could share a store.
    gaps["unprefixed keys"] = finishes(lambda: peers.store("first").get("0"))
    return gaps


def finishes(action):
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    thread.join(20)
    return not thread.is_alive()


def gaps_in_fleet():
    from paddle.distributed.fleet.utils.hybrid_parallel_util import broadcast_input_data

    def raises(text, action):
        try:
            action()
        except Exception as error:
            return text.lower() in str(error).lower()
        return False

    x = paddle.ones([2, 2])
    return {
        "device_id": fails(lambda: dist.ParallelEnv().device_id),
        "input broadcast": raises("Only support", lambda: broadcast_input_data(None, x)),
        "reducer takes only Paddle's groups": fails(lambda: core.ProcessGroupGloo()),
        "no timeout to set": "timeout" not in core.ProcessGroupGloo.create.__doc__,
    }


def closed(gaps):
    return [name for name, is_open in gaps.items() if not is_open]


def test_gloo_groups_still_have_their_gaps():
    assert [closed(gaps) for gaps in run_ranks(gaps_in_groups, 2)] == [[], []]


def test_fleet_still_assumes_an_accelerator():
    assert closed(run_ranks(gaps_in_fleet, 1)[0]) == []


def call_operator(name):
    x, labels = paddle.ones([2, 2]), paddle.zeros([2, 1], "int64")
    arguments = {
        "c_identity": (0, True, True),
        "c_split": (0, 2, 0, True),
        "c_concat": (0, 2, 0, True, True),
        "c_softmax_with_cross_entropy": (labels, -100, 0, 0, 2),
    }
    getattr(paddle._C_ops, name)(x, *arguments[name])


@pytest.mark.parametrize("name", ["c_identity", "c_split", "c_concat", "c_softmax_with_cross_entropy"])
def test_tensor_parallel_operators_still_fail_or_crash(name):
    with pytest.raises(RankError, match=r"died with code|(?i:not support|unavailable|unimplemented|not registered)"):
        run_ranks(call_operator, 1, name)


def serve_paddles_store():
    """The port is taken only on another loopback address, so only a server that wants them all is refused."""
    with socket.create_server(("127.0.0.2", 0)) as other:
        core.TCPStore("127.0.0.1", other.getsockname()[1], True, 1, 10)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_paddles_store_still_listens_on_every_interface():
    with pytest.raises(RankError, match=r"died with code|in use|Bind network on IP_ANY"):
        run_ranks(serve_paddles_store, 1)
