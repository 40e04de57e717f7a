"""What a job asks of Ray, and what is refused. Nothing here imports or starts Ray."""

import json
import re

import pytest

from ppfleetx.cli.launch.ray import check_address, placement
from ppfleetx.cli.launch.ray.placement import Group, Site
from ppfleetx.cli.main import main
from ppfleetx.config import get_config
from ppfleetx.errors import ConfigError, UserError
from ppfleetx.posttrain.servers.remote import ORDER_VARIABLE, REMOTES_VARIABLE, remotes
from tests.support.runs import tiny_settings, write_config

EIGHT, FOUR = {"CPU": 32, "GPU": 8}, {"CPU": 16, "GPU": 4}
REWARD = ["Model={module: GRPOModule, pretrained: a, reward: {pretrained: b, server: {replicas: 3}}}", "Data=null"]


def groups(recipe, *overrides, ranks=None, gpu=True):
    config = get_config(recipe, overrides, world_size=ranks or placement.fewest_ranks(recipe, overrides))
    return placement.groups(config, gpu)


def test_the_recipes_ask_for_what_they_say():
    trainer = Group("trainer", 1, 8, EIGHT)
    assert groups("ray_together") == [trainer]
    assert groups("ray_teacher_apart") == [trainer, Group("teacher", 1, 4, FOUR)]
    assert groups("ray_rollouts_apart") == [trainer, Group("rollout", 4, 1, {"CPU": 4, "GPU": 1})]


def test_a_bundle_holds_a_tensor_parallel_group_and_the_servers_that_share_its_gpus():
    assert groups("llama_8b") == [Group("trainer", 8, 1, {"CPU": 1, "GPU": 1})]
    assert groups("llama_70b") == [Group("trainer", 8, 8, {"CPU": 8, "GPU": 8})]
    assert groups("llama_70b", gpu=False) == [Group("trainer", 64, 1, {"CPU": 1})]
    assert groups("ray_together", ranks=32) == [Group("trainer", 4, 8, EIGHT)]
    assert groups("ray_together", *REWARD) == [Group("trainer", 2, 4, FOUR)]
    assert groups("ray_together", *REWARD, "Model.reward.server={devices: [5]}") == [Group("trainer", 1, 8, EIGHT)]
    assert groups("ray_together", *REWARD, "Model.reward.server.url=http://127.0.0.1:1")[0].devices == 1
    apart = "Distributed.ray.reward={apart: true, resources: {small: 0.5}}"
    assert groups("ray_together", *REWARD, apart)[1] == Group("reward", 3, 1, {"CPU": 1, "GPU": 1, "small": 0.5})


@pytest.mark.parametrize(
    ("recipe", "override", "message"),
    [
        ("llama_8b", "Distributed.ray.teacher.apart=true", "Model.teacher_server names none"),
        ("ray_rollouts_apart", "Model.rollout.engine=local", "Model.rollout names none"),
        ("ray_rollouts_apart", "Model.rollout.url=http://127.0.0.1:1", "Model.rollout names none"),
        ("ray_rollouts_apart", "Model.rollout.devices=[0, 1, 2, 3]", "Ray chooses them"),
        ("ray_together", "Distributed.ray.teacher.cpus=2", "need apart: true"),
        ("ray_together", "Model.rollout.replicas=9", "needs 9 of the trainer's GPUs on a node, and the trainer has 8"),
        ("ray_together", "Distributed.ray.trainer.resources={GPU: 2}", "cannot hold GPU"),
        ("ray_together", "Distributed.ray.techer.apart=true", "Did you mean teacher"),
        ("ray_together", "Distributed.mp_degree=none", "-o Distributed.mp_degree=none"),
        ("ray_together", "Global.device=npu", "only on auto, cpu or gpu"),
    ],
)
def test_a_placement_that_cannot_be_meant_is_refused(recipe, override, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        groups(recipe, override)


@pytest.mark.parametrize("address", ["head", "ray://head:10001", "http://head:8265", ":6379", "head:70000"])
def test_an_address_of_another_form_is_refused(address):
    with pytest.raises(UserError, match="HOST:PORT"):
        check_address(address)


def test_a_shortage_is_named():
    wanted = groups("ray_teacher_apart")
    assert placement.shortage(wanted, [EIGHT, FOUR]) is None
    assert placement.shortage(wanted, [{"CPU": 64, "GPU": 8}]) == "that is 12 GPU, and the cluster has 8"
    assert placement.shortage(wanted, [FOUR] * 3).endswith("room for 0 of the trainer's")
    assert placement.shortage(wanted, [{"CPU": 64}, {"CPU": 1, "GPU": 16}]).endswith("room for 0 of the trainer's")
    assert placement.shortage([Group("trainer", 3, 1, {"share": 0.1})], [{"share": 0.3}]) is None


def test_a_nodes_ranks_are_neighbours_and_each_has_its_own_gpu():
    sites = [Site("a", "one", ["4", "5"], [10, 11]), Site("b", "two", ["0", "1"], [12, 13])]
    sites.append(Site("a", "one", ["2", "7"], [14, 15]))
    bundles = placement.rank_variables(sites)
    assert [list(ranks) for ranks in bundles] == [[0, 1], [4, 5], [2, 3]]
    ranks = [own for _, own in sorted(item for ranks in bundles for item in ranks.items())]
    gpus = [own["CUDA_VISIBLE_DEVICES"].split(",")[int(own["FLAGS_selected_gpus"])] for own in ranks]
    assert gpus == ["4", "5", "2", "7", "0", "1"]
    endpoints = ["one:10", "one:11", "one:14", "one:15", "two:12", "two:13"]
    for name, expected in {
        "PADDLE_TRAINER_ID": "012345",
        "PADDLE_RANK_IN_NODE": "012301",
        "PADDLE_LOCAL_SIZE": "444422",
        "PADDLE_TRAINERS_NUM": "666666",
        "PADDLE_NNODES": "222222",
        "PADDLE_MASTER": ["one:10"] * 6,
        "PADDLE_CURRENT_ENDPOINT": endpoints,
        "PADDLE_TRAINER_ENDPOINTS": [",".join(endpoints)] * 6,
    }.items():
        assert [own[name] for own in ranks] == list(expected), name


def test_cpu_ranks_of_one_node_stay_on_loopback_and_see_no_gpu():
    (own,) = placement.rank_variables([Site("a", "one", [], [10]), Site("a", "one", [], [11])])[1].values()
    assert (own["PADDLE_MASTER"], own["CUDA_VISIBLE_DEVICES"]) == ("127.0.0.1:10", "")
    assert "FLAGS_selected_gpus" not in own


def test_only_the_jobs_variables_are_passed():
    changes = ["Distributed.ray.pass_env=[MINE]", "Model.teacher_server.api_key_env=KEY"]
    config, passed = get_config("ray_together", changes, world_size=8), {"MINE": "1", "KEY": "2", "NCCL_DEBUG": "3"}
    assert placement.passed_variables(config, {**passed, "CUDA_VISIBLE_DEVICES": "0", "PATH": "."}) == passed
    with pytest.raises(ConfigError, match="names MINE, which is not set"):
        placement.passed_variables(config, {})


def test_a_remote_servers_arguments_stay_off_the_relays_command_line(monkeypatch):
    monkeypatch.setenv(REMOTES_VARIABLE, json.dumps({"teacher": [["two", 10, ["relay"]]]}))
    (remote,) = remotes("teacher")
    command, variables = remote.relayed(["serve"], {"KEY": "secret"})
    assert (command, json.loads(variables[ORDER_VARIABLE])) == (["relay"], [["serve"], {"KEY": "secret"}])
    assert remotes("rollout") == []


def test_a_placement_without_the_flag_gets_a_warning(tmp_path, notices):
    settings = tiny_settings(tmp_path / "run", Engine__max_steps=1, Distributed__ray={"trainer": {"cpus": 2}})
    assert main(["train", "-c", write_config(tmp_path / "config.yaml", settings)]) == 0
    assert "Distributed.ray has an effect only under `ppfleetx train --ray`." in notices
