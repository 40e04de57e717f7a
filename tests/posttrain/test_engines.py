"""Rollouts on a running server: against a mock of both engines, and against `ppfleetx serve`."""

import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from ppfleetx.checkpoint import open_checkpoint
from ppfleetx.config.schema.posttrain import RolloutKeys
from ppfleetx.core import EagerEngine, Learner
from ppfleetx.data.datasets.prompts import Prompt
from ppfleetx.errors import ModuleError, RunError
from ppfleetx.generation import Generator, Sampling
from ppfleetx.models import build_module
from ppfleetx.models.hf.loading import load_language_model
from ppfleetx.posttrain.rollout import Rollout
from ppfleetx.posttrain.rollout.ahead import SampledAhead
from ppfleetx.posttrain.rollout.served import complete
from ppfleetx.posttrain.rollout.transfer import write_model
from ppfleetx.posttrain.servers import client
from ppfleetx.posttrain.servers.api import Vllm
from tests.support import mock_engine
from tests.support.distilling import served_teacher
from tests.support.ranks import run_ranks
from tests.support.rewards import LLAMA, SEVERAL, AfterStep, assert_same_run, reward_model
from tests.support.runs import FIXTURES, read_metrics, tiny_config, train
from tests.support.servers import LORA, config_for

pytestmark = pytest.mark.usefixtures("short_pauses")
RELOAD = "/collective_rpc"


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
