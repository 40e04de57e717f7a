"""Against a real vLLM on the CPU. `make test-all` builds it, unless PYTHON_WITH_VLLM names a Python that has it.

A server takes a minute to start, so all but three tests share one.
"""

import contextlib
import json
import os
import runpy
from pathlib import Path

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from ppfleetx.checkpoint import open_checkpoint
from ppfleetx.config import get_config
from ppfleetx.config.schema.posttrain import RolloutKeys
from ppfleetx.core import Callback, EagerEngine
from ppfleetx.errors import RunError
from ppfleetx.models import build_module
from ppfleetx.models.hf.convert import convert_to_hf, convert_to_peft
from ppfleetx.posttrain.servers.api import Vllm
from ppfleetx.posttrain.servers.command import Purpose
from ppfleetx.posttrain.servers.replicas import Replicas
from tests.support.distilling import distill_config, write_rows
from tests.support.ranks import run_ranks
from tests.support.rewards import AfterStep, Keep, assert_same_run, reward_model
from tests.support.runs import train

ROOT = Path(__file__).resolve().parents[2]
PROJECT = ROOT / "projects/rl"
PYTHON = os.environ.get("PYTHON_WITH_VLLM") or str(ROOT / ".venv-vllm/v/bin/python")
ON_CPU = {
    "python": PYTHON,
    "args": ["--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", 2**26],
    "env": {
        **{"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": 1, "OMP_NUM_THREADS": 1, "TORCHDYNAMO_DISABLE": 1},
        **{"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"},
    },
}
CONTEXT = 192
WIDE_HEADS = "Model.num_attention_heads=2"  # This build has no kernels for the recipe's.
SHORT = ["Engine.max_steps=2", "Global.global_batch_size=4", "Engine.eval_freq=0", "Optimizer.lr={learning_rate: 3e-3}"]

pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.timeout(3000),
    pytest.mark.skipif(not os.path.exists(PYTHON), reason="needs vLLM: set PYTHON_WITH_VLLM"),
]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """With the task's data, its starting model, and in `start` a Llama like it, which vLLM can adapt."""
    folder = tmp_path_factory.mktemp("sort")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        runpy.run_path(str(PROJECT / "prepare.py"), run_name="__main__")
        train(get_config(PROJECT / "start.yaml", [WIDE_HEADS]))
        llama = ["Model.name=Llama", f"Model.max_position_embeddings={CONTEXT}", "Model.tie_word_embeddings=false"]
        train(get_config(PROJECT / "start.yaml", [WIDE_HEADS, *llama, "Engine.save_load.output_dir=llama"]))
        convert_to_hf("llama", "start")
        # The server's own defaults for sampling must not count.
        Path("start/generation_config.json").write_text(json.dumps({"top_k": 1, "min_p": 0.9, "repetition_penalty": 2}))
        yield folder


@contextlib.contextmanager
def serving(model, lora_rank=None):
    settings = RolloutKeys(**ON_CPU, engine="vllm", tensor_parallel_size=2)
    settings.args += ["--generation-config", "auto"]
    purpose = Purpose("rollout", "vllm", gpu=False, lora_rank=lora_rank)
    with contextlib.closing(Replicas(purpose, settings, model.parent / "logs", str(model))) as servers:
        servers.open()
        yield servers.apis[0]


@pytest.fixture(scope="module")
def shared(home):
    with serving(home / "start", lora_rank=8) as api:
        yield api


@pytest.fixture
def server(shared, home):
    shared.load_weights(home / "start")
    return shared


def recipe(folder, url, *overrides):
    place = [f"Model.rollout.url={url}", "Model.rollout.engine=vllm"] if url else []
    usual = [f"Engine.save_load.output_dir={folder}", f"Model.reward.function={PROJECT}/reward.py:is_sorted"]
    return get_config(
        PROJECT / "grpo.yaml", ["Model.pretrained=start", *usual, "Engine.logging_freq=1", *place, *overrides]
    )


def held_out_reward(folder, url=None, *overrides):
    config = recipe(folder, url, "Global.global_batch_size=250", *overrides)
    engine = EagerEngine(config, build_module(config), mode="eval")
    engine.load()
    return engine.evaluate()["reward"]


GPT = "Model.pretrained=output/sort/start"
LAYOUTS = [
    ["Distributed.dp_degree=2"],
    ["Distributed.sharding={sharding_degree: 2, sharding_stage: 3}"],
    ["Distributed.pp_degree=2", "Global.micro_batch_size=16"],
]


class StopEvery30(Callback):
    def on_step_end(self, engine, step):
        if step.step % 30 == 0:
            engine.request_stop()


def learn(home, folder, url, layout):
    os.chdir(home)
    return train(recipe(folder, url, GPT, "Engine.eval_freq=0", *layout), [StopEvery30()]).column("logprob_gap")


def test_grpo_learns_to_sort_in_three_layouts_in_turn_on_a_tensor_parallel_server(tmp_path, home):
    convert_to_hf("output/sort/start", tmp_path / "model")
    rewards = [held_out_reward(tmp_path / "untrained", None, GPT)]
    with serving(tmp_path / "model") as api:
        for layout in LAYOUTS:
            gaps = run_ranks(learn, 2, home, tmp_path / "run", api.client.url, layout, timeout=1500)[0]
            rewards.append(held_out_reward(tmp_path / "run", None, GPT))
            print(f"{layout}: the largest logprob_gap is {max(gaps):.2g}. Held-out rewards: {rewards}")
            assert len(gaps) == 30 and max(gaps) < 1e-4 and rewards[-1] > rewards[-2]
    assert rewards[-1] > rewards[0] + 0.2


def test_greedy_rollouts_are_our_own_also_from_a_server_that_was_left_asleep(tmp_path, server):
    server.sleep()
    assert held_out_reward(tmp_path / "served", server.client.url) == held_out_reward(tmp_path / "local")
    assert not server.client.ask("/is_sleeping")["is_sleeping"]


def test_samples_follow_our_settings_and_seeds_and_their_logprobs_ignore_the_temperature(tmp_path, server):
    keeps = [Keep(), Keep()]
    for number, keep in enumerate(keeps):
        options = [*SHORT, "Engine.max_steps=1", "Model.rollout.temperature=2"]
        assert (
            train(recipe(tmp_path / str(number), server.client.url, *options), [keep]).records[0]["logprob_gap"] < 1e-4
        )
    first, second = ([rollout.own_ids for rollout in keep.rollouts] for keep in keeps)
    assert first == second and len(set(map(tuple, first))) > 12


def test_ppo_over_two_turns_ahead_and_up_to_the_end_of_the_context(tmp_path, server):
    rows = [{"prompt": "7302=" * count, "follow_ups": ["1="]} for count in (1, 2, 37, 38)]
    options = [f"Data.Train.dataset.path={write_rows(tmp_path / 'rows.jsonl', rows)}", "Model.module=PPOModule"]
    options += ["Model.group_size=2", "Model.rollout.ahead=true", "Model.rollout.scheduler=follow_ups"]
    run = train(
        recipe(tmp_path / "run", server.client.url, *SHORT, *options, "Model.rollout.max_turns=2"), [keep := Keep()]
    )
    assert max(run.column("logprob_gap")) < 1e-4 and min(run.column("turns")) > 1
    assert max(len(rollout.token_ids) for rollout in keep.rollouts) == CONTEXT


def test_under_lora_only_the_adapter_goes(tmp_path, server, monkeypatch):
    monkeypatch.delattr(Vllm, "load_weights")
    options = [
        "Model.lora={rank: 4, alpha: 64, targets: [all-linear]}",
        "Engine.max_steps=4",
        "Global.global_batch_size=8",
    ]
    run = train(recipe(tmp_path / "run", server.client.url, *SHORT, *options))
    assert max(run.column("logprob_gap")) < 1e-4 and run.records[-1]["kl"] > 1e-2
    assert len(server.client.ask("models")["data"]) == 1


def keeping_the_prefix_cache(api, folder):
    api.client.send("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})


def lacking_a_tensor(api, folder, load=Vllm.load_weights):
    tensors = {name: values.copy() for name, values in load_file(folder / "model.safetensors").items()}
    del tensors["model.layers.0.mlp.down_proj.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    load(api, folder)


@pytest.mark.parametrize("fault", [keeping_the_prefix_cache, lacking_a_tensor])
def test_a_wrong_model_that_answers_200_ends_the_run_with_a_checkpoint(tmp_path, server, monkeypatch, fault):
    # Sleep drops the cache. A few prompts may all earn nothing, and then no weight changes.
    options = ["Model.rollout.sleep=false", "Global.global_batch_size=16"]
    config = recipe(tmp_path / "run", server.client.url, *SHORT, *options)
    with pytest.raises(RunError, match=r"does not have the weights|max_logprob_gap is|a finite log-probability"):
        train(config, [AfterStep(lambda: monkeypatch.setattr(Vllm, "load_weights", fault))])
    assert open_checkpoint(tmp_path / "run").step == 1


def test_a_served_teacher_is_the_local_one_on_full_rows_also_under_an_adapters_name(tmp_path, home, server):
    rows = [{"input_ids": np.random.default_rng(n).integers(0, 11, n).tolist()} for n in (CONTEXT, CONTEXT - 1, 9, 2)]
    dataset = {"name": "JsonlDataset", "path": write_rows(tmp_path / "rows.jsonl", rows), "max_seq_len": CONTEXT}
    train(recipe(tmp_path / "lora", None, *SHORT, "Model.lora={rank: 4, alpha: 64}"))
    convert_to_peft(str(tmp_path / "lora"), tmp_path / "adapter")
    server.load_adapter("tuned", tmp_path / "adapter")
    options = {"Model__pretrained": str(home / "start"), "Model__teacher_top_k": 5, "Global__global_batch_size": 4}
    # With --enable-lora, concurrent requests for prompt_logprobs crash it on a CPU.
    served = {"url": server.client.url, "model": "tuned", "concurrency": 1}
    try:
        run = train(
            distill_config(tmp_path / "a", dataset, Model__teacher=None, Model__teacher_server=served, **options)
        )
    finally:
        server.unload_adapters()
    local = train(
        distill_config(tmp_path / "b", dataset, Model__teacher={"pretrained": str(tmp_path / "lora")}, **options)
    )
    assert run.column("loss") == pytest.approx(local.column("loss"), rel=1e-4) and run.records[0]["loss"] > 1e-3


def test_on_policy_distillation(tmp_path, home, server):
    dataset = {"name": "DistillDataset", "path": write_rows(tmp_path / "rows.jsonl", [{"prompt": "7302="}] * 8)}
    options = {"Model__pretrained": str(home / "start"), "Model__sampled_share": 1}
    options |= {"Model__rollout": {"engine": "vllm", "url": server.client.url, "max_new_tokens": 5}}
    run = train(
        distill_config(
            tmp_path, dataset, Model__teacher={"pretrained": str(home / "start"), "rope_theta": 10}, **options
        )
    )
    assert max(run.column("logprob_gap")) < 1e-4 and min(run.column("grad_norm")) > 0


def test_a_served_reward_is_the_local_one(tmp_path, home):
    reward = f"Model.reward.pretrained={reward_model(tmp_path / 'reward', home / 'start')}"
    local = train(recipe(tmp_path / "local", None, *SHORT, reward))
    served = train(recipe(tmp_path / "served", None, *SHORT, reward, f"+Model.reward.server={json.dumps(ON_CPU)}"))
    print(
        "The mean scores differ by", np.abs(np.subtract(*(run.column("reward_model") for run in (local, served)))).max()
    )
    assert served.column("reward_model") == pytest.approx(local.column("reward_model"), abs=1e-5)
    assert_same_run(served, local)


def from_a_missing_folder(api, folder, load=Vllm.load_weights):
    load(api, folder / "missing")


def test_the_projects_recipe_starts_its_server_and_again_when_a_missing_folder_kills_it(tmp_path, home, monkeypatch):
    def once(api, folder):
        monkeypatch.undo()
        from_a_missing_folder(api, folder)

    options = [f"Model.rollout.{key}={json.dumps(value)}" for key, value in ON_CPU.items()]
    options += [f"Engine.save_load.output_dir={tmp_path}", f"Model.reward.function={PROJECT}/reward.py:is_sorted"]
    options += [*SHORT, "Engine.max_steps=3", "Engine.logging_freq=1", "Model.rollout.timeout=120", GPT]
    run = train(
        get_config(PROJECT / "vllm.yaml", options), [AfterStep(lambda: monkeypatch.setattr(Vllm, "load_weights", once))]
    )
    assert len(run.records) == 3 and max(run.column("logprob_gap")) < 1e-4
    assert (tmp_path / "servers/rollout-0-0.log").read_text().count("Application startup complete") == 2
    assert not [one for one in psutil.process_iter(["cmdline"]) if str(tmp_path) in " ".join(one.info["cmdline"] or ())]


def test_a_running_server_that_a_missing_folder_kills_ends_the_run_with_a_checkpoint(tmp_path, server, monkeypatch):
    """The shared server is of no use afterwards, so this test stands last."""
    config = recipe(tmp_path / "run", server.client.url, *SHORT, "Model.rollout.retries=0", "Model.rollout.timeout=120")
    with pytest.raises(RunError, match=r"gave no answer .*weights_dir"):
        train(config, [AfterStep(lambda: monkeypatch.setattr(Vllm, "load_weights", from_a_missing_folder))])
    assert open_checkpoint(tmp_path / "run").step == 1
