import ipaddress
import os
import socket
import time

import paddle
import paddle.distributed as dist
import pytest
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker

from ppfleetx.config import resolve
from ppfleetx.distributed import startup, topology
from ppfleetx.distributed.apis import env
from ppfleetx.distributed.failure import PeerError
from ppfleetx.distributed.watchdog import client
from ppfleetx.errors import ConfigError, ModuleError, RunError, UserError
from tests.support.ranks import listening_addresses, run_ranks


def start(**layout):
    return startup.start(resolve({"Global": {"device": "cpu"}, "Distributed": layout}))


def test_one_process_has_axes_of_one_and_can_build_fleets_layers(capfd):
    assert start() == topology.Topology()
    assert fleet.meta_parallel.ColumnParallelLinear(2, 4)(paddle.ones([1, 2])).shape == [1, 4]
    assert dist.ParallelEnv().device_id == 0
    assert capfd.readouterr() == ("", "")


def test_overlap_with_nothing_to_reduce_is_pointed_out(notices):
    start(sharding={"reduce_overlap": True, "sharding_stage": 2})
    assert notices == ["Distributed.sharding.reduce_overlap has an effect only with data parallelism or sharding."]


def test_fusion_with_nothing_to_reduce_is_pointed_out(notices):
    start(tensor_fusion=True)
    assert notices == ["Distributed.tensor_fusion has an effect only with data parallelism or sharding."]


def test_one_numbered_device_for_several_ranks_is_refused(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    with pytest.raises(ConfigError, match="gpu:1, which would put every rank on that one device"):
        startup.start(resolve({"Global": {"device": "gpu:1"}}))


def test_a_layout_for_more_ranks_is_refused():
    with pytest.raises(ConfigError, match=r"mp_degree 2.*needs 2 ranks, and has 1.*--nproc 2"):
        startup.start(resolve({"Distributed": {"mp_degree": 2}}, world_size=2))


def members_of_each_axis():
    layouts = [{"sharding": {"sharding_degree": 2}}, {"mp_degree": 2, "pp_degree": 2}]
    found = []
    for layout in [*layouts, layouts[0]]:
        job = start(**layout)
        assert fleet.get_hybrid_communicate_group() is job.hcg is env.get_hcg()
        axes = {name: getattr(job, name) for name in ("world", "dp", "sharding", "data", "mp", "pp")}
        found.append({name: axis.gather(job.world.rank) for name, axis in axes.items()})
        assert all(found[-1][name][axis.rank] == job.world.rank for name, axis in axes.items())
    return found, listening_addresses()


def test_layouts_follow_one_another_quietly_and_on_loopback(capsys):
    (sharded, split, again), addresses = run_ranks(members_of_each_axis, 4)[0]
    everyone = [0, 1, 2, 3]
    assert (
        sharded
        == again
        == {"world": everyone, "dp": [0, 2], "sharding": [0, 1], "data": everyone, "mp": [0], "pp": [0]}
    )
    assert split == {"world": everyone, "dp": [0], "sharding": [0], "data": [0], "mp": [0, 1], "pp": [0, 2]}
    assert capsys.readouterr().out == ""
    if addresses is not None:
        assert addresses
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses)


def a_fleetx_script():
    strategy = env.init_dist_env({"Global": {"device": "cpu"}, "Distributed": {"mp_degree": 2}})
    fleet.init(is_collective=True, strategy=strategy)
    env.set_hcg(fleet.get_hybrid_communicate_group())
    with pytest.raises(ModuleError, match="Distributed section"):
        env.set_hcg(object())
    env.set_seed(7)
    start(mp_degree=2)
    draws = {"plain": paddle.rand([1]).item()}
    for stream in ("global_seed", "local_seed"):
        with get_rng_state_tracker().rng_state(stream):
            draws[stream] = paddle.rand([1]).item()
    return draws, (env.get_local_rank(), env.get_data_world_rank(), env.get_data_world_size(), env.get_seed())


def test_fleetx_scripts_find_their_place_and_streams():
    draws, places = zip(*run_ranks(a_fleetx_script, 4), strict=True)
    assert places == ((0, 0, 2, 7), (1, 0, 2, 7), (2, 1, 2, 7), (3, 1, 2, 7))
    for stream in ("plain", "global_seed"):
        assert draws[0][stream] == draws[1][stream] != draws[2][stream] == draws[3][stream]
    assert len({draw["local_seed"] for draw in draws}) == 4


def one_rank_is_late(exchange):
    rank = start(timeout=100).world.rank
    tensor = paddle.to_tensor([rank + 1])
    time.sleep(0.5 * rank)
    dist.all_reduce(tensor)
    assert tensor.item() == 3
    if start(timeout=0.5).world.rank == 1:
        client.current().failed.wait()
        return str(client.current().failure)
    with pytest.raises(PeerError) as raised:
        dist.recv(tensor, 1) if exchange == "recv" else dist.all_reduce(tensor)
    return str(raised.value)


@pytest.mark.parametrize("exchange", ["all_reduce", "recv"])
def test_only_the_timeout_ends_a_wait_and_every_rank_learns_who_was_late(exchange):
    message = "rank 1: kept rank 0 waiting for 0.5 s. If so long a wait is expected, raise Distributed.timeout."
    assert run_ranks(one_rank_is_late, 2, exchange) == [message, message]


def join_after_strangers():
    answers = []
    if os.environ["PADDLE_TRAINER_ID"] == "1":
        host, _, port = os.environ["PADDLE_MASTER"].partition(":")
        wrong_rank = b'{"kind": "status", "rank": 7, "status": ["working"]}\n'
        for greeting in (b"GET / HTTP/1.1\r\n\r\n", b'{"kind": "failure"}\n', wrong_rank):
            while (stranger := socket.socket()).connect_ex((host, int(port))):
                stranger.close()
                time.sleep(0.02)
            with stranger, stranger.makefile() as answer:
                stranger.sendall(greeting)
                answers.append(answer.read())
    return start().world.gather(answers)[1]


def test_strangers_at_the_port_do_not_disturb_a_job_that_is_forming():
    *others, wrong_rank = run_ranks(join_after_strangers, 2)[0]
    assert others == ["", ""]
    assert "is not expected by the job at this address" in wrong_rank


def start_alone(variables):
    os.environ.update(variables)
    with pytest.raises((RunError, UserError)) as raised:
        start(timeout=1)
    return str(raised.value)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PADDLE_TRAINER_ID": "0"}, "rank 1: kept rank 0 waiting for 1 s. It never joined the job."),
        ({"PADDLE_TRAINER_ID": "1"}, "rank 0: did not answer at 127.0.0.1:"),
        ({"PADDLE_MASTER": "nonsense"}, "PADDLE_MASTER is 'nonsense', not HOST:PORT"),
    ],
)
def test_a_job_that_never_forms_says_why(variables, message):
    assert message in run_ranks(start_alone, 1, {"PADDLE_TRAINERS_NUM": "2", **variables})[0]
