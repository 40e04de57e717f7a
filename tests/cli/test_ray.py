"""`train --ray` on two real Ray nodes. Their GPUs are only claimed, so every rank computes on the CPU."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from filelock import FileLock
from safetensors.numpy import load_file, save_file

from ppfleetx.config import dump, get_config
from tests.support import mock_engine
from tests.support.distilling import write_rows
from tests.support.ray_cluster import ADDRESS, await_true, isolated
from tests.support.rewards import LLAMA, PROMPTS, reward_model, rl_config
from tests.support.runs import FIXTURES, read_metrics, tiny_settings, train, write_config

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(1200)]

ONE_ON_EACH_NODE = {"trainer": {"resources": {"slot": 1}}}
EXPECTED = json.loads((FIXTURES / "llama" / "expected.json").read_text())["adamw"]
HOOK = """
import os, pathlib, time
from ppfleetx.core import Callback
from ppfleetx.errors import DataError

class Hook(Callback):
    '''After each of `steps`, the last rank raises, or waits until `go-STEP` exists.'''

    def __init__(self, steps, error=None):
        self.steps, self.error = steps, error

    def on_step_end(self, engine, step):
        is_last = int(os.environ["PADDLE_TRAINER_ID"]) == int(os.environ["PADDLE_TRAINERS_NUM"]) - 1
        if engine.progress.step in self.steps and is_last:
            if self.error:
                raise {"ValueError": ValueError, "DataError": DataError}[self.error](os.environ["WORDS"])
            pathlib.Path("waiting").touch()
            while not os.path.exists(f"go-{engine.progress.step}"):
                time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def cluster():
    with isolated() as cluster:
        cluster.add_node("first")
        cluster.add_node("second")
        yield cluster


class Job:
    def __init__(self, cluster, folder, config, *options, address=(ADDRESS,), variables=None):
        self.cluster, self.folder = cluster, folder
        (folder / "hook.py").write_text(HOOK)
        name = config if isinstance(config, str) else write_config(folder / "config.yaml", config)
        arguments = ["-m", "ppfleetx", "train", "-c", name, "--ray", *address, *options]
        self.process = cluster.start(*arguments, log=folder / "output", cwd=folder, variables=variables)

    @property
    def output(self):
        return (self.folder / "output").read_text()

    def reach(self, condition):
        await_true(lambda: condition() or self.process.poll() is not None)
        assert self.process.poll() is None, self.output

    def reach_hook(self):
        self.reach((self.folder / "waiting").exists)

    def end(self, status=0):
        assert self.process.wait(900) == status, self.output
        await_true(lambda: not self.cluster.job_processes(), 60)
        return self.output

    def column(self, name):
        return [line[name] for line in read_metrics(self.folder / "run")]


def pretraining(hook=None, ray=(), **overrides):
    usual = {
        "Distributed__ray": {**ONE_ON_EACH_NODE, **dict(ray)},
        "Engine__callbacks": [{"name": "hook.py:Hook", **hook}] if hook else [],
        "Engine__save_load": {"output_dir": "run", "save_steps": 2, "async_save": False},
    }
    return tiny_settings("run", FIXTURES / "llama", "adamw", **(usual | overrides))


def assert_expected(job):
    for name, values in EXPECTED.items():
        assert job.column(name) == pytest.approx(values, rel=1e-4), name


@pytest.fixture(scope="module")
def unbroken(cluster, tmp_path_factory):
    job = Job(cluster, tmp_path_factory.mktemp("unbroken"), pretraining(), "--nproc", 2)
    job.end()
    return job


def test_data_parallelism_over_two_nodes_gives_transformers_losses(unbroken):
    assert_expected(unbroken)
    assert all(host in unbroken.output for host in ("127.0.0.1", "127.0.0.2")) and "warning" not in unbroken.output


@pytest.mark.parametrize("layout", ["mp_degree", "pp_degree"])
def test_the_degrees_give_the_number_of_ranks(cluster, tmp_path, layout):
    job = Job(cluster, tmp_path, pretraining(**{f"Distributed__{layout}": 2}), address=["auto"])
    job.end()
    assert_expected(job)


@pytest.mark.parametrize(("error", "status", "line"), [("DataError", 2, "boom"), ("ValueError", 1, "ValueError: boom")])
def test_a_ranks_error_is_the_drivers(cluster, tmp_path, error, status, line):
    config = pretraining({"steps": [1], "error": error}, {"pass_env": ["WORDS"]})
    output = Job(cluster, tmp_path, config, "--nproc", 2, "--max-restarts", 1, variables={"WORDS": "boom"}).end(status)
    assert output.splitlines()[-1] == f"error: rank 1: {line}"
    assert output.count("error: rank 1") == (2 if status == 1 else 1) and ("Traceback" in output) == (status == 1)


def test_what_the_cluster_lacks_is_refused(cluster, tmp_path):
    output = Job(cluster, tmp_path, pretraining(), "--nproc", 4).end(2)
    assert "4 x (1 CPU, 1 slot) for the trainer: that is 4 slot, and the cluster has 2." in output
    assert "No Ray answers" in Job(cluster, tmp_path, pretraining(), address=["127.0.0.1:6378"]).end(2)


def test_busy_resources_are_reported_and_ctrl_c_saves(cluster, tmp_path):
    job = Job(cluster, tmp_path, pretraining({"steps": [3]}), "--nproc", 2)
    job.reach_hook()
    (other := tmp_path / "other").mkdir()
    second = Job(cluster, other, pretraining(ray={"timeout": 1}))
    assert second.process.wait(300) == 1 and "free now are 2 CPU, 0 slot" in second.output
    job.process.send_signal(signal.SIGINT)
    third = Job(cluster, other, pretraining(ray={"timeout": 1}))  # Meanwhile the signal reaches the ranks.
    assert third.process.wait(300) == 1
    (tmp_path / "go-3").touch()
    job.end(130)
    assert list((tmp_path / "run").glob("*_step_3"))


def shrunk(folder, recipe, **servers):
    """Overrides for two ranks, tiny models and the mock engine."""
    rows = write_rows(folder / "prompts.jsonl", [{"prompt": text} for text in PROMPTS])
    server = {"python": mock_engine.as_python(folder), "tensor_parallel_size": 1, "replicas": 1}
    settings = {
        "_base_": recipe,
        "Global": {"device": "auto", "global_batch_size": 4},
        "Engine": {"max_steps": 3, "mix_precision": {"enable": False}, "save_load": {"output_dir": "run"}},
        "Model": {
            "pretrained": str(LLAMA),
            "rollout": {**server, "max_new_tokens": 4, **servers.get("rollout", {})},
            "teacher_server": {**server, "pretrained": teacher(folder), **servers.get("teacher", {})},
        },
        "Distributed": {"sharding": {"sharding_degree": 2}, "ray": {"trainer": {"cpus": 1, "resources": {"slot": 1}}}},
        "Data": {"Train": {"dataset": {"path": rows}}},
        "Optimizer": {"lr": {"learning_rate": 1e-2}, "epsilon": 1e-4},
    }
    for role in servers:
        settings["Distributed"]["ray"][role] = {"cpus": 1}
    return settings


def teacher(folder):
    """The student with a sharper output layer."""
    path = Path(folder, "teacher")
    shutil.copytree(LLAMA, path)
    weights = load_file(path / "model.safetensors")
    save_file(weights | {"lm_head.weight": 2 * weights["lm_head.weight"]}, path / "model.safetensors", {"format": "pt"})
    return str(path)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The recipes' run in one process, with no server."""
    folder = tmp_path_factory.mktemp("alone")
    settings = shrunk(folder, "ray_together")
    changes = ["Distributed=null", "Model.teacher_server=null", f"Model.teacher={{pretrained: {folder / 'teacher'}}}"]
    changes += ["Model.rollout={max_new_tokens: 4}", f"Engine.save_load.output_dir={folder / 'run'}"]
    return train(get_config(write_config(folder / "config.yaml", settings), changes))


def servers_started(folder):
    """Each one's role, address and GPUs."""
    found = []
    for start in mock_engine.starts(folder):
        options = start["options"]
        role = "teacher" if "--max-logprobs" in options else "reward" if "--runner" in options else "rollout"
        found.append((role, options[options.index("--host") + 1], start["devices"]))
    return sorted(found)


@pytest.mark.parametrize(
    ("recipe", "apart"),
    [
        ("ray_together", {}),
        ("ray_teacher_apart", {"teacher": {}}),
        ("ray_rollouts_apart", {"rollout": {"replicas": 2}}),
    ],
)
def test_a_recipe_gives_the_run_of_one_process(cluster, tmp_path, alone, recipe, apart):
    job = Job(cluster, tmp_path, shrunk(tmp_path, recipe, **apart))
    assert "no effect" not in job.end()
    for name in ("loss", "grad_norm"):
        assert job.column(name) == pytest.approx(alone.column(name), rel=1e-4), name
    started = servers_started(tmp_path)
    for role in ("rollout", "teacher"):
        count = apart[role].get("replicas", 1) if role in apart else 2  # A shared one runs on each node.
        assert [len(gpus.split(",")) for name, _, gpus in started if name == role] == [1] * count
    if "rollout" in apart:
        assert len({host for role, host, _ in started if role == "rollout"}) == 2
    assert "http://" not in (tmp_path / "run" / "config.yaml").read_text()


def reinforcement(folder, hook=None, **server):
    """GRPO on the first node, with its rollouts and its reward model on the second."""
    server = {"engine": "vllm", "python": mock_engine.as_python(folder), **server}
    apart = {"apart": True, "resources": {"second": 1}}
    model, common = reward_model(folder / "scorer"), {"Model__pretrained": str(LLAMA), "Engine__max_steps": 3}
    expected = train(rl_config(folder / "alone", Model__reward={"pretrained": model}, **common))
    config = rl_config(
        folder / "run",
        Model__reward={"pretrained": model, "server": server},
        Model__rollout={"max_new_tokens": 5, **server},
        Distributed__ray={"trainer": {"resources": {"first": 1}}, "rollout": apart, "reward": apart},
        Engine__callbacks=[{"name": "hook.py:Hook", **hook}] if hook else [],
        Global__device="auto",
        **common,
    )
    (folder / "config.yaml").write_text(dump(config))
    return str(folder / "config.yaml"), expected


def test_a_server_apart_that_cannot_start_says_why(cluster, tmp_path):
    config, _ = reinforcement(tmp_path, args=["--unknown"])
    assert "unrecognized arguments: --unknown" in Job(cluster, tmp_path, config).end(1).splitlines()[-1]


def test_a_killed_driver_leaves_no_rank_and_no_server(cluster, tmp_path):
    job = Job(cluster, tmp_path, reinforcement(tmp_path, {"steps": [1]})[0])
    job.reach_hook()
    assert sum("--served-model" in line for line in cluster.job_processes()) == 2
    job.process.kill()
    job.end(-signal.SIGKILL)


def test_a_server_apart_is_restarted_and_so_is_the_job_when_its_node_is_lost(cluster, tmp_path):
    config, expected = reinforcement(tmp_path, {"steps": [1, 2]})
    job = Job(cluster, tmp_path, config)
    job.reach_hook()
    for start in mock_engine.starts(tmp_path):
        os.kill(start["pids"][0], signal.SIGKILL)
    (tmp_path / "waiting").unlink()
    (tmp_path / "go-1").touch()
    job.reach_hook()
    assert len(mock_engine.starts(tmp_path)) == 4 and "Starting the job again" not in job.output
    cluster.kill_node("second")
    cluster.add_node("second")
    (tmp_path / "go-2").touch()
    assert "Starting the job again (restart 1 of 3)" in job.end()
    assert {(host, gpus) for _, host, gpus in servers_started(tmp_path)} >= {("127.0.0.2", "0"), ("127.0.0.2", "1")}
    assert job.column("reward") == pytest.approx(expected.column("reward"), rel=1e-4)
    assert job.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=1e-3)


def test_a_killed_node_restarts_the_job_from_its_checkpoint(cluster, tmp_path, unbroken):
    job = Job(cluster, tmp_path, pretraining({"steps": [3]}), "--nproc", 2)
    job.reach_hook()
    cluster.kill_node("second")
    (tmp_path / "go-3").touch()
    job.reach(lambda: "Waiting up to" in job.output)
    with FileLock(tmp_path / "run" / ".lock", preserve_lock_file=True):  # As NFS keeps a dead node's for a while.
        cluster.add_node("second")
        job.reach(lambda: job.output.count("Ray has placed") == 2)
        time.sleep(30)
    output = job.end()
    assert "Ray has lost the trainer's worker" in output and "_step_2" in output.partition("restart 1 of 3")[2]
    assert (job.column("loss"), job.column("grad_norm")) == (unbroken.column("loss"), unbroken.column("grad_norm"))


def test_without_a_cluster_it_starts_ray_and_ends_it(cluster, tmp_path):
    before = set(cluster.processes())
    job = Job(cluster, tmp_path, pretraining(ray={"trainer": {}}), address=["local"])
    job.end()
    assert_expected(job)
    await_true(lambda: set(cluster.processes()) <= before, 60)
