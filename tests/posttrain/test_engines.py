"""Rollouts, teachers and reward models on servers: against a mock of both engines, and against `ppfleetx serve`."""

import ast
import contextlib
import os
import re
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

from ppfleetx.checkpoint import open_checkpoint
from ppfleetx.config.schema.posttrain import RolloutKeys
from ppfleetx.core import EagerEngine, Learner
from ppfleetx.data.datasets.prompts import Prompt
from ppfleetx.errors import ConfigError, ModuleError, RunError
from ppfleetx.generation import Generator, Sampling
from ppfleetx.models import build_module
from ppfleetx.models.hf.convert import convert_to_hf
from ppfleetx.models.hf.loading import load_language_model
from ppfleetx.posttrain.rollout import Rollout
from ppfleetx.posttrain.rollout.ahead import SampledAhead
from ppfleetx.posttrain.rollout.served import complete
from ppfleetx.posttrain.rollout.transfer import write_model
from ppfleetx.posttrain.servers import client
from ppfleetx.posttrain.servers.api import Sglang, Vllm
from ppfleetx.posttrain.servers.command import Purpose, server_command
from ppfleetx.posttrain.servers.process import Guard
from tests.support import mock_engine
from tests.support.distilling import ON_POLICY, distill_config, served_teacher, write_rows
from tests.support.ranks import run_ranks
from tests.support.rewards import LLAMA, SEVERAL, TWO_TURNS, AfterStep, assert_same_run, reward_model, rl_config
from tests.support.runs import FIXTURES, read_metrics, tiny_config, train

ROLLOUT = {**TWO_TURNS, "max_new_tokens": 2}
LORA = {"Model__lora": {"rank": 2, "alpha": 8, "targets": ["all-linear"]}}
RELOAD = "/collective_rpc"


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE", 0.001)


@pytest.fixture
def engine():
    with mock_engine.running(LLAMA) as one:
        yield one


def config_for(folder, server=None, module="GRPOModule", rollout=(), **options):
    rollout = {**ROLLOUT, **({} if server is None else {"engine": server.kind, "url": server.url}), **dict(rollout)}
    usual = {
        "Model__pretrained": str(LLAMA),
        "Model__rollout": rollout,
        "Model__kl_coef": 0,
        "Global__micro_batch_size": 2,
    }
    return rl_config(folder, module, **(usual | options))


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return train(config_for(tmp_path_factory.mktemp("local") / "run"))


def test_the_clients_completions_from_ppfleetx_serve_are_those_of_our_generation():
    pytest.importorskip("fastapi")
    generator = Generator(*load_language_model(LLAMA))
    samplings = [
        Sampling(max_new_tokens=9, seed=seed, logprobs=0, **options)
        for seed, options in enumerate([{}, {"temperature": 0}, {"top_k": 3}, {"top_p": 0.5}, {"stop": list("aeiou ")}])
    ]
    expected = generator.generate([[5, 6, 7]] * 5, samplings)
    with served_teacher() as url:
        api = Vllm(client.Client(RolloutKeys(engine="vllm", url=url)))
        api.connect(None)
        found = [complete(api, generator, [5, 6, 7], sampling) for sampling in samplings]
    assert {one.finish_reason for one in expected} == {"stop", "length"}
    for ours, theirs in zip(expected, found, strict=True):
        assert (ours.token_ids, ours.text, ours.finish_reason) == (theirs.token_ids, theirs.text, theirs.finish_reason)
        np.testing.assert_allclose(*([score.logprob for score in one.logprobs] for one in (ours, theirs)), atol=1e-5)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_run_on_a_server_is_the_local_run_and_the_server_sleeps_meanwhile(tmp_path, local, kind):
    with mock_engine.running(LLAMA, kind) as engine:
        engine.asleep, seen = {"weights", "kv_cache"}, []  # As another job has left it.
        run = train(config_for(tmp_path / "run", engine), [AfterStep(lambda: seen.append(set(engine.asleep)))])
    assert_same_run(run, local, "reward", "turns")
    assert max(run.column("logprob_gap")) < 1e-5
    assert seen == [{"weights", "kv_cache"}] and not engine.asleep
    assert not any((tmp_path / "run" / "servers").iterdir())


def test_an_evaluation_sends_its_weights_once_and_sleep_can_be_turned_off(tmp_path, engine):
    config = config_for(tmp_path / "run", engine, rollout={"sleep": False})
    record = EagerEngine(config, build_module(config), mode="eval").evaluate()
    assert record["samples"] == 7 and engine.routes().count(RELOAD) == 1
    assert not any("sleep?" in route for route in engine.routes())


def test_under_lora_only_the_adapter_goes(tmp_path, engine):
    expected, sizes = train(config_for(tmp_path / "local", **LORA)), []
    files = AfterStep(lambda: sizes.extend(one.stat().st_size for one in tmp_path.glob("run/servers/**/*.safetensors")))
    assert_same_run(train(config_for(tmp_path / "run", engine, **LORA), [files]), expected, "reward")
    assert len(sizes) == 1 and sizes[0] < (LLAMA / "model.safetensors").stat().st_size / 5
    assert RELOAD not in engine.routes() and engine.routes().count("/v1/load_lora_adapter") == 2 and not engine.adapters


@pytest.mark.exhaustive
def test_merged_weights_go_on_request_and_an_adapter_on_another_base_is_noticed(tmp_path, engine):
    expected = train(config_for(tmp_path / "local", **LORA))
    merged = train(config_for(tmp_path / "merged", engine, rollout={"merge_lora": True}, **LORA))
    assert_same_run(merged, expected, "reward")
    with pytest.raises(RunError, match=r"does not have the weights .* serves Model\.pretrained"):
        train(config_for(tmp_path / "on another base", engine, **LORA))


def skip(route):
    return lambda asked, _: (200, {"success": True}) if asked == route else None


@pytest.mark.parametrize(
    ("route", "rate", "words"),
    [
        (RELOAD, 1e-2, "for a trial text are .* from the trainer's"),
        (RELOAD, 6e-5, "is as before, while the trainer's has moved"),
        ("/reset_prefix_cache", 1e-2, "for a trial text"),
    ],
)
def test_an_engine_that_says_yes_and_keeps_old_weights_ends_the_run_with_a_checkpoint(
    tmp_path, engine, route, rate, words
):
    config = config_for(tmp_path / "run", engine, Optimizer__lr={"learning_rate": rate})
    with pytest.raises(RunError, match=f"does not have the weights that it was sent: .*{words}"):
        train(config, [AfterStep(lambda: setattr(engine, "before", skip(route)))])
    assert open_checkpoint(tmp_path / "run").step == 1 and not engine.asleep


@pytest.mark.exhaustive
def test_a_gap_above_the_limit_stops_the_run_before_anything_learns_from_the_batch(tmp_path, engine):
    def blurred(route, body):
        if body.get("temperature"):
            answer = engine.on_completions(body)
            scores = answer["choices"][0]["logprobs"]
            scores["token_logprobs"] = [value - 0.002 for value in scores["token_logprobs"]]
            return 200, answer
        return None

    config = config_for(tmp_path / "run", engine, "PPOModule", {"max_logprob_gap": 0.001})
    with pytest.raises(RunError, match=r"are 0\.002 from the trainer's .*max_logprob_gap is 0\.001"):
        train(config, [AfterStep(lambda: setattr(engine, "before", blurred))])
    engine.before = lambda *_: None
    resumed, unbroken = train(config), train(config_for(tmp_path / "local", module="PPOModule"))
    del unbroken.records[0]
    assert_same_run(resumed, unbroken, "value_loss")


def test_a_server_that_comes_back_with_its_first_weights_gets_the_new_ones(tmp_path, engine, local):
    def restart(route, body):
        if body.get("temperature") and engine.weights is not engine.first:
            engine.weights = engine.cached = engine.first
            engine.before = lambda *_: None
            return 503, {}
        return None

    assert_same_run(
        train(config_for(tmp_path / "run", engine), [AfterStep(lambda: setattr(engine, "before", restart))]), local
    )
    assert engine.routes().count(RELOAD) == 3


def test_a_dead_engine_whose_health_is_fine_ends_the_run_with_a_checkpoint(tmp_path, engine):
    def dead(route, _):
        return (500, {"error": {"message": "EngineDeadError"}}) if route in (RELOAD, "/v1/completions") else None

    with pytest.raises(RunError, match=r"no answer in 2 attempts .*EngineDeadError.* must see .*weights_dir"):
        config = config_for(tmp_path / "run", engine, rollout={"retries": 1})
        train(config, [AfterStep(lambda: setattr(engine, "before", dead))])
    assert open_checkpoint(tmp_path / "run").step == 1 and not engine.asleep


def test_a_server_that_ends_with_the_jobs_signal_is_not_awaited(tmp_path, engine):
    def preempted(route, _):
        if route == RELOAD:
            os.kill(os.getpid(), signal.SIGTERM)
            return 503, {}
        return None

    with pytest.raises(RunError, match="while the job was being stopped") as failure:
        train(config_for(tmp_path / "run", engine), [AfterStep(lambda: setattr(engine, "before", preempted))])
    assert failure.value.exit_status == 143 and open_checkpoint(tmp_path / "run").step == 1


def test_rollouts_end_where_the_servers_context_does(tmp_path, engine, notices):
    engine.context = 14
    run = train(config_for(tmp_path / "run", engine, rollout={"max_new_tokens": 30}, Engine__max_steps=1))
    assert run.records[0]["truncated"] == 1 and any("takes 14 tokens" in text for text in notices)


@pytest.mark.exhaustive
def test_a_run_that_samples_ahead_resumes_exactly(tmp_path, engine):
    def config(name, steps):
        return config_for(tmp_path / name, engine, "PPOModule", {"ahead": True}, Engine__max_steps=steps)

    unbroken, first, second = train(config("unbroken", 3)), train(config("run", 2)), train(config("run", 3))
    second.records[:0] = first.records
    assert_same_run(second, unbroken, "reward", "importance", "logprob_gap")
    assert abs(second.records[2]["importance"] - 1) > 1e-3


def test_a_checkpoints_rollouts_serve_only_the_batch_that_they_were_sampled_for(notices):
    """The stored form is that of released checkpoints."""
    arrays = {"token_ids": [4, 5, 6], "own": [False, False, True], "logprobs": [-1.0], "trainer_logprobs": [-2.0]}
    plain = {"turns": ["g"], "replies": [], "truncated": True, "gap": 0.5}
    stored = {name: np.array(values) for name, values in arrays.items()} | plain
    ahead, prompt = SampledAhead(position=8, groups={"3": [stored] * 2}), Prompt((4, 5), {}, "line 4")
    assert ahead.take(8, [3, 3], [prompt] * 2, 2) == [Rollout(prompt, **arrays, **plain)] * 2 and not notices
    assert ahead.take(9, [3, 3], [prompt] * 2, 2) is ahead.take(8, [3] * 4, [prompt] * 4, 4) is None
    assert ahead.take(8, [2, 2], [prompt] * 2, 2) is ahead.take(8, [3, 3], [Prompt((4,), {}, "")] * 2, 2) is None
    assert "for another batch" in notices[0]


@pytest.mark.parametrize("family", ["gpt2", "mixtral", pytest.param("gemma3", marks=pytest.mark.exhaustive)])
def test_the_folder_for_a_server_holds_the_published_tensors(tmp_path, family):
    config = tiny_config(tmp_path / "run", FIXTURES / family)
    learner = Learner(build_module(config), config)
    write_model(learner, learner.each_whole_weight(), tmp_path)
    found, expected = (load_file(one / "model.safetensors") for one in (tmp_path, FIXTURES / family / "model"))
    assert found.keys() == expected.keys() and all(np.array_equal(found[name], expected[name]) for name in found)
    with pytest.raises(ModuleError, match=r"needs .*norm\.weight next"):
        write_model(learner, (pair for pair in learner.each_whole_weight() if pair[0] != "norm.weight"), tmp_path)


# Servers that the job starts


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_ended(folder):
    def lives(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return False

    wait_until(lambda: not any(lives(pid) for start in mock_engine.starts(folder) for pid in start["pids"]))


def test_the_jobs_own_replicas_are_restarted_when_one_dies_and_end_with_it(tmp_path, local, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    own = {"engine": "vllm", "python": mock_engine.as_python(tmp_path), "replicas": 2, "tensor_parallel_size": 2}
    own |= {"devices": [2, 3, 0, 1], "memory_fraction": 0.3, "args": ["--max-model-len", 64]}
    kill = AfterStep(lambda: os.kill(mock_engine.starts(tmp_path)[1]["pids"][0], signal.SIGKILL))
    assert_same_run(train(config_for(tmp_path / "run", rollout=own), [kill]), local, "reward")
    starts = mock_engine.starts(tmp_path)
    assert sorted(start["devices"] for start in starts) == ["4,5", "4,5", "6,7", "6,7"]
    options = " ".join(starts[0]["options"])
    assert "--tensor-parallel-size 2 --gpu-memory-utilization 0.3" in options and options.endswith("-model-len 64")
    assert_ended(tmp_path)


def test_a_signal_saves_the_run_without_waiting_for_a_server_to_start_again(tmp_path):
    python = mock_engine.as_python(tmp_path)

    def crash():
        Path(python).write_text(f"#!/bin/sh\nkill -TERM {os.getpid()}\nexec sleep 600\n")
        os.kill(mock_engine.starts(tmp_path)[0]["pids"][0], signal.SIGKILL)

    own = {"engine": "vllm", "python": python, "start_timeout": 30}
    with pytest.raises(RunError, match=r"still starting\) while the job was being stopped") as failure:
        train(config_for(tmp_path / "run", rollout=own), [AfterStep(crash)])
    assert failure.value.exit_status == 143 and open_checkpoint(tmp_path / "run").step == 1


def test_a_server_that_cannot_start_is_quoted(tmp_path):
    own = {"engine": "sglang", "python": mock_engine.as_python(tmp_path), "args": ["--unknown"]}
    with pytest.raises(RunError, match=r"sglang ended while it was starting .*unrecognized arguments: --unknown"):
        train(config_for(tmp_path / "run", rollout=own))
    with pytest.raises(RunError, match=r"absent cannot be run: No such file.*check Model\.rollout\.python"):
        train(config_for(tmp_path / "run", rollout={"engine": "vllm", "python": str(tmp_path / "absent")}))


KILLED_JOB = """
import pathlib, sys, time
from ppfleetx.posttrain.servers.process import Guard, ServerProcess
python, model, url, log, weights = sys.argv[1:]
server = ServerProcess([python, "-m", "vllm", "serve", model, "--port", "0"], {}, pathlib.Path(log))
waker = Guard({"wake": [url + "/wake_up"], "headers": {}, "remove": weights})
time.sleep(600)
"""


def test_a_killed_job_leaves_no_server_running_or_asleep(tmp_path, engine):
    engine.asleep = {"weights"}
    arguments = [mock_engine.as_python(tmp_path), LLAMA, engine.url, tmp_path / "log", tmp_path / "weights"]
    (tmp_path / "weights").mkdir()
    with subprocess.Popen([sys.executable, "-c", KILLED_JOB, *arguments], start_new_session=True) as job:
        try:
            wait_until(lambda: (tmp_path / "starts").exists() and mock_engine.starts(tmp_path))
            assert engine.asleep
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    wait_until(lambda: not engine.asleep)
    assert not (tmp_path / "weights").exists()
    assert_ended(tmp_path)


def test_a_signal_to_all_of_a_jobs_processes_leaves_its_weights_and_the_waking_until_it_ends(tmp_path, engine):
    guard = Guard({"wake": [engine.url + "/wake_up"], "headers": {}, "remove": str(tmp_path)})
    status = Path(f"/proc/{guard._process.pid}/status")
    wait_until(lambda: int(re.search(r"SigCgt:\s*(\w+)", status.read_text())[1], 16) >> (signal.SIGTERM - 1) & 1)
    guard._process.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        guard._process.wait(0.3)
    engine.asleep = {"weights"}  # In the step that the job finishes.
    guard.stop()
    assert not engine.asleep and not tmp_path.exists()


@pytest.mark.exhaustive
def test_two_ranks_share_the_jobs_own_server_which_starts_on_the_frozen_weights(tmp_path):
    own = {"engine": "vllm", "python": mock_engine.as_python(tmp_path)}
    alone = train(config_for(tmp_path / "alone", **LORA))
    assert_same_run(run_ranks(in_a_pipeline, 2, tmp_path / "run", own)[0], alone, "reward")
    assert ["--enable-lora" in start["options"] for start in mock_engine.starts(tmp_path)] == [True, True]
    assert_ended(tmp_path)


def in_a_pipeline(folder, rollout):
    def kill():
        if os.environ["PADDLE_TRAINER_ID"] == "0":
            os.kill(mock_engine.starts(folder.parent)[0]["pids"][0], signal.SIGKILL)

    return train(config_for(folder, rollout=rollout, Distributed={"pp_degree": 2}, **LORA), [AfterStep(kill)])


# Teachers and reward models


@pytest.mark.parametrize("kind", ["vllm", pytest.param("sglang", marks=pytest.mark.exhaustive)])
def test_a_served_reward_is_the_local_one(tmp_path, kind):
    reward = {"pretrained": reward_model(tmp_path / "reward"), "model_weight": 0.5, "functions": SEVERAL}
    server = {"engine": kind, "python": mock_engine.as_python(tmp_path)}
    local, served = (
        train(config_for(tmp_path / name, Model__reward=reward | more, Engine__max_steps=1))
        for name, more in (("local", {}), ("served", {"server": server}))
    )
    assert_same_run(served, local, "reward", "reward_model")
    assert_ended(tmp_path)


def test_vllm_teaches_a_row_that_fills_its_context(tmp_path, engine):
    rows = [{"input_ids": ids.tolist()} for ids in np.random.default_rng(0).integers(0, 256, (2, 64))]
    dataset = {"name": "JsonlDataset", "path": write_rows(tmp_path / "rows.jsonl", rows)}
    options = {"Model__teacher_top_k": 5, "Engine__max_steps": 1, "Global__global_batch_size": 2}
    served = {"Model__teacher": None, "Model__teacher_server": {"url": engine.url}}
    runs = [train(distill_config(tmp_path / str(len(more)), dataset, **options, **more)) for more in (served, {})]
    assert_same_run(*runs, "loss")


def test_one_server_both_teaches_and_samples_only_awake_and_under_an_adapter(tmp_path, engine):
    dataset = {"name": "DistillDataset", "path": write_rows(tmp_path / "rows.jsonl", [{"prompt": "1="}] * 8)}
    options = {"Model__pretrained": str(LLAMA), "Model__sampled_share": 1, "Model__teacher_top_k": 5}
    options |= {"Engine__max_steps": 2, "Global__global_batch_size": 2}
    served = {"Model__teacher": None, "Model__teacher_server": {"url": engine.url + "/v1", "timeout": 5, "retries": 0}}

    def run(name, sleep=False, **keys):
        rollout = {"engine": "vllm", "url": engine.url, "max_new_tokens": 2, "sleep": sleep}
        return train(distill_config(tmp_path / name, dataset, Model__rollout=rollout, **options, **keys))

    shared = run("shared", **served, **LORA)
    assert_same_run(shared, run("local", **LORA), "loss")
    for name, keys in {"whole": {}, "asleep": {"sleep": True, **LORA}}.items():
        with pytest.raises(ConfigError, match=r"teacher_server\.url and Model\.rollout\.url both name"):
            run(name, **served, **keys)


@pytest.mark.exhaustive
def test_distillation_with_the_students_and_the_teachers_own_sglang(tmp_path):
    rows = [{"prompt": f"{n}=", "response": "x", "follow_ups": ["?"]} for n in range(8)]
    dataset = {"name": "DistillDataset", "path": write_rows(tmp_path / "rows.jsonl", rows)}
    options = {**ON_POLICY, "Model__pretrained": str(LLAMA), "Model__teacher_top_k": 5}
    options["Model__teacher"] = {"pretrained": str(tmp_path / "teacher")}
    convert_to_hf(str(train_briefly(tmp_path / "trained")), tmp_path / "teacher")
    local = train(distill_config(tmp_path / "local", dataset, **options))

    own = {"engine": "sglang", "python": mock_engine.as_python(tmp_path)}
    options["Model__rollout"] = ON_POLICY["Model__rollout"] | own
    options |= {"Model__teacher": None, "Model__teacher_server": own | options["Model__teacher"]}
    served = train(distill_config(tmp_path / "served", dataset, **options))
    assert_same_run(served, local, "loss")
    assert max(served.column("logprob_gap")) < 1e-5 and len(mock_engine.starts(tmp_path)) == 2
    assert_ended(tmp_path)
    options["Model__teacher_server"]["pretrained"] = str(tmp_path / "trained")
    with pytest.raises(ConfigError, match="a server cannot load a run"):
        train(distill_config(tmp_path / "refused", dataset, **options))


def train_briefly(folder):
    train(tiny_config(folder, LLAMA.parent, Engine__max_steps=1))
    return folder


# Layouts

STAGE_3 = {"sharding": {"sharding_degree": 2, "sharding_stage": 3}}
EVERYTHING = {"Model__kl_coef": 0.1, "Model__loss_average": "rollouts", "Model__resample_equal_groups": 1}


def cases(folder):
    reward = {"pretrained": str(folder / "reward"), "batch_size": 5, "functions": SEVERAL}
    return {
        "ahead": {"rollout": {"ahead": True}, "Model__reward": reward, **EVERYTHING},
        "adapter": LORA,
        "ppo": {"module": "PPOModule", "rollout": {"ahead": True}, "Model__updates_per_rollout": 2},
    }


def in_layouts(folder, servers, plan):
    client._FIRST_PAUSE = 0.001
    runs = []
    for number, (case, layout) in enumerate(plan):
        # The first step is always in the same layout, whose rollouts ahead the second's ranks must find.
        for steps, ranks in ((1, plan[0][1]), (3, layout)):
            options = {"Distributed": ranks, "Engine__max_steps": steps, **cases(folder)[case]}
            run = train(config_for(folder / str(number), servers[case], **options))
        runs.append(run)
    return runs


def layouts(*plan, ranks=2, marks=pytest.mark.exhaustive):
    return pytest.param(ranks, plan, marks=marks)


@pytest.mark.parametrize(
    ("ranks", "plan"),
    [
        layouts(("ahead", {"pp_degree": 2}), marks=()),
        layouts(
            *(
                (case, layout)
                for case in ("ahead", "adapter", "ppo")
                for layout in (
                    {},
                    {"sharding": {"sharding_degree": 2, "sharding_stage": 2}},
                    STAGE_3,
                    {"cp_degree": 2},
                    {"mp_degree": 2, "sequence_parallel": True},
                    {"pp_degree": 2, "virtual_pp_degree": 2},
                )
            )
        ),
        layouts(("ahead", {"pp_degree": 2, "mp_degree": 2}), ("ppo", {"pp_degree": 2}), ranks=4),
    ],
)
def test_every_layout_sends_its_weights_and_agrees_with_one_process(tmp_path, ranks, plan):
    reward_model(tmp_path / "reward")
    with mock_engine.running(LLAMA) as whole, mock_engine.running(LLAMA) as base:
        servers = {"ahead": whole, "ppo": whole, "adapter": base}
        alone = {
            case: train(config_for(tmp_path / case, servers[case], Engine__max_steps=3, **cases(tmp_path)[case]))
            for case in dict(plan)
        }
        addresses = {case: SimpleNamespace(kind=one.kind, url=one.url) for case, one in servers.items()}
        runs = run_ranks(in_layouts, ranks, tmp_path, addresses, plan, timeout=500)[0]
    for number, ((case, _), run) in enumerate(zip(plan, runs, strict=True)):
        run.records = read_metrics(tmp_path / str(number))
        assert_same_run(run, alone[case], "reward")
        assert max(run.column("logprob_gap")) < 1e-5


def with_experts(folder, layout):
    options = {"Model__pretrained": str(FIXTURES / "mixtral" / "model"), "Model__tokenizer": str(LLAMA)}
    options |= {"Engine__run_mode": "epoch", "Global__micro_batch_size": 1, "Distributed": layout}
    return train(config_for(folder, rollout={"max_logprob_gap": 1e-5}, **options))


@pytest.mark.exhaustive
def test_ranks_that_share_experts_check_unequally_many_rollouts(tmp_path):
    alone = with_experts(tmp_path / "alone", {})
    assert_same_run(run_ranks(with_experts, 2, tmp_path / "run", {"ep_degree": 2})[0], alone, "reward")


# SGLang cannot run here. What we send it is compared with its source.


def fields_of(source, name):
    (found,) = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ClassDef) and node.name == name)
    return {one.target.id: ast.unparse(one.annotation) for one in found.body if isinstance(one, ast.AnnAssign)}


def assert_fits(body, fields):
    kinds = {bool: "bool", int: "int|float", float: "float", str: "str", list: "List|Set", dict: "Dict"}
    for name, value in body.items():
        assert re.search(kinds.get(type(value), "Optional"), fields[name]), name


@pytest.mark.download
def test_our_requests_and_arguments_are_those_in_sglangs_wheel(tmp_path):
    command = ["download", "--quiet", "--no-deps", "--only-binary", ":all:", "--dest", tmp_path, "sglang==1.0.1"]
    subprocess.run([sys.executable, "-m", "pip", *command], check=True, timeout=500)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "sglang/launch_server.py" in wheel.namelist()
        wanted = r"sglang/srt/((?:managers/|entrypoints/|sampling/|arg_groups/fields/)?\w+)\.py"
        source = {
            found[1]: wheel.read(name).decode() for name in wheel.namelist() if (found := re.fullmatch(wanted, name))
        }

    with mock_engine.running(LLAMA, "sglang") as engine:
        for name, options in (("adapter", LORA), ("whole", {})):
            train(config_for(tmp_path / name, engine, **options))
        api = Sglang(client.Client(RolloutKeys(engine="sglang", url=engine.url)))
        api.likeliest([1, 2, 3], 2)
        engine.before = lambda *_: (200, {"embedding": [0.5]})
        api.classify([1, 2, 3])

    request_types = {}
    for node in ast.parse(source["entrypoints/http_server"]).body:
        for decorator in getattr(node, "decorator_list", ()):
            if route := re.match(r"app\.\w+\('(.*?)'", ast.unparse(decorator)):
                request_types[route[1]] = re.findall(r"obj: (?:Annotated\[)?(\w+)", ast.unparse(node.args))
    assert len(set(engine.routes())) == 9
    for route, body in engine.requests:
        kinds = request_types[route]
        assert_fits(body, fields_of(source["managers/io_struct"], *kinds) if kinds else {})
        assert_fits(body.get("sampling_params", {}), fields_of(source["sampling/sampling_params"], "SamplingParams"))
        assert all(f'= "{tag}"' in source["constants"] for tag in body.get("tags", ()))
    for key in ("output_token_logprobs", "input_token_logprobs", "input_top_logprobs", "finish_reason", "embedding"):
        assert f'"{key}"' in source["managers/tokenizer_manager"]

    arguments = "".join(text for name, text in source.items() if name.startswith("arg_groups"))
    for purpose in (Purpose("rollout", "sglang", True, "bfloat16", True, 8), Purpose("reward", "sglang", True)):
        words, variables = server_command(purpose, RolloutKeys(memory_fraction=0.5), "model", "127.0.0.1", 1)
        assert all(f"\n    {word[2:].replace('-', '_')}: A[" in arguments for word in words if word.startswith("--"))
        assert all(name in source["environ"] for name in variables if name.startswith("SGLANG"))
