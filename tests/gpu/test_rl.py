"""The updates of GRPO and PPO, against plain policy gradient and across layouts."""

import statistics

import numpy as np
import paddle
import pytest

from ppfleetx.checkpoint import open_checkpoint
from ppfleetx.core import EagerEngine
from ppfleetx.errors import DataError
from ppfleetx.models import build_module
from ppfleetx.models.hf.loading import load_language_model
from tests.support import mock_engine
from tests.support.distilling import assert_same
from tests.support.on_device import every_device, grid, on_device, params, run_on
from tests.support.rewards import LLAMA, TWO_TURNS, Keep, low_tokens, rl_config
from tests.support.runs import FIXTURES, read_metrics, train

MODULES = ["GRPOModule", "PPOModule"]


def gradient_step(rollouts, advantages, temperature):
    """Plain policy gradient over whole logits, one rollout at a time."""
    model, _ = load_language_model(FIXTURES / "gpt2" / "model")
    total = 0
    for rollout, advantage in zip(rollouts, advantages, strict=True):
        logprobs = paddle.nn.functional.log_softmax(model(paddle.to_tensor([rollout.token_ids]))[0] / temperature)
        for position in np.flatnonzero(rollout.own).tolist():
            total = total - advantage * logprobs[position - 1, rollout.token_ids[position]]
    (total / sum(sum(rollout.own) for rollout in rollouts)).backward()
    return {name: weight.numpy() - 0.5 * weight.grad.numpy() for name, weight in model.named_parameters()}


@grid("packing", [True, False], {"cpu": [True, False], "standin-cuda": [True]})
@on_device
def test_a_grpo_step_is_the_policy_gradient_of_the_models_own_tokens(device, tmp_path, packing):
    options = {"Model__packing": packing, "Model__rollout": TWO_TURNS, "Optimizer__grad_clip": None}
    config = rl_config(tmp_path / "run", optimizer="sgd", Engine__max_steps=1, Global__micro_batch_size=2, **options)
    run = train(config, [keep := Keep()])
    assert {(len(rollout.turns), *rollout.replies) for rollout in keep.rollouts} == {(2, "Go on")}
    rewards = [low_tokens(rollout) for rollout in keep.rollouts]
    groups = [rewards[index // 3 * 3 :][:3] for index in range(12)]
    advantages = [
        (reward - statistics.mean(group)) / (statistics.stdev(group) + 1e-6)
        for reward, group in zip(rewards, groups, strict=True)
    ]
    assert any(advantages) and run.records[0]["reward"] == pytest.approx(statistics.mean(rewards))
    assert_same(run.weights, gradient_step(keep.rollouts, advantages, 0.7), atol=1e-5)


@every_device("cpu", "standin-cuda")
@on_device
def test_a_first_ppo_step_follows_whitened_returns(device, tmp_path):
    options = {"Model__gae_lambda": 1.0, "Optimizer__grad_clip": None, "Engine__max_steps": 1}
    run = train(rl_config(tmp_path / "run", "PPOModule", optimizer="sgd", **options), [keep := Keep()])
    rewards = np.array([low_tokens(rollout) for rollout in keep.rollouts])
    returns = np.repeat(rewards, [sum(rollout.own) for rollout in keep.rollouts])  # The critic starts at zero.
    advantages = (rewards - returns.mean()) / (returns.std() + 1e-6)
    assert_same(run.weights, gradient_step(keep.rollouts, advantages.tolist(), 1.0), atol=1e-5)
    assert run.records[0]["value_loss"] == pytest.approx(0.5 * (returns**2).mean(), rel=1e-5)


EVENTFUL = {"Model__updates_per_rollout": 2, "Model__kl_coef": 0.1, "Engine__max_steps": 3}
SHARDED = [{"sharding": {"sharding_degree": 2, "sharding_stage": stage}} for stage in (2, 3)]
LAYOUTS = [{}, *SHARDED, {"mp_degree": 2}, {"mp_degree": 2, "sequence_parallel": True}]
LAYOUTS += [{"cp_degree": 2}, {"pp_degree": 2}]


def stopped_and_resumed(folder, module, layout):
    config = rl_config(folder, module, Distributed=layout, **EVENTFUL)
    first = train(rl_config(folder, module, Distributed=layout, **{**EVENTFUL, "Engine__max_steps": 1}))
    second = train(config)
    return first.records + second.records, second.weights


def in_layouts(folder):
    results = {
        (module, number): stopped_and_resumed(folder / f"{module}{number}", module, layout)
        for module in MODULES
        for number, layout in enumerate(LAYOUTS)
    }
    with pytest.raises(DataError, match="line 6"):  # Only the second rank meets this row.
        train(rl_config(folder / "failed", reward="raising"))
    return results


@pytest.fixture(scope="module", params=params([]))
def on_two_ranks(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    rl_config(folder / "unused")
    results = run_on(request.param, in_layouts, 2, folder, timeout=400)[0]
    assert open_checkpoint(folder / "failed").step == 1
    states = [open_checkpoint(folder / f"{module}{number}").state() for module, number in results]
    assert len({state["module"]["reference"]["checksum"] for state in states}) == 1
    return results


@grid("module", MODULES, {"cpu": ["GRPOModule"]})
@on_device
def test_resuming_is_exact(device, tmp_path, module):
    unbroken = train(rl_config(tmp_path / "unbroken", module, **EVENTFUL))
    assert unbroken.records[-1]["kl"] > 0 and max(unbroken.column("clipped")) > 0
    assert_same(stopped_and_resumed(tmp_path / "resumed", module, {})[1], unbroken.weights, rtol=0)


@pytest.mark.timeout(500)
@pytest.mark.parametrize("module", MODULES)
def test_every_layout_agrees_with_one_process_on_the_cpu(tmp_path, on_two_ranks, module):
    unbroken = train(rl_config(tmp_path / "unbroken", module, **EVENTFUL))
    for number in range(len(LAYOUTS)):
        records, weights = on_two_ranks[module, number]
        assert max(record["logprob_gap"] for record in records + unbroken.records) < 1e-4
        for name in ("reward", "kl", "grad_norm"):
            assert [record[name] for record in records] == pytest.approx(unbroken.column(name), rel=1e-3), name
        assert_same(weights, unbroken.weights, atol=1e-3)


def offloaded_in_half(folder, module, layout, dtype):
    options = {"Model__rollout": {"max_new_tokens": 3, "offload_optimizer": True}, "Distributed": layout}
    precision = {"enable": True, "dtype": dtype, "scale_loss": 8}
    config = rl_config(folder, module, Engine__mix_precision=precision, Global__micro_batch_size=2, **options)
    engine = EagerEngine(config, build_module(config))
    engine.fit()
    moments = [learner.optimizer._accumulators["moment1"] for learner in engine.learners.values()]
    return [{moment.place.is_cpu_place() for moment in of_learner.values()} for of_learner in moments]


@grid(
    "module, layout, dtype",
    [("GRPOModule", SHARDED[1], "bfloat16"), ("PPOModule", {"mp_degree": 2}, "float16"), ("PPOModule", {}, "bfloat16")],
    {},
)
def test_rollouts_in_half_precision_are_the_policys_own_while_the_moments_wait_on_the_host(
    device, tmp_path, module, layout, dtype
):
    rl_config(tmp_path / "unused")
    for on_host in run_on(device, offloaded_in_half, 2, tmp_path / "run", module, layout, dtype):
        assert on_host == [{True}] * (2 if module == "PPOModule" else 1)
    records = read_metrics(tmp_path / "run")
    assert len(records) == 2 and all(record["grad_norm"] > 0 for record in records)
    assert max(record["logprob_gap"] for record in records) < 0.15


def on_a_server(folder, url, layout, dtype):
    options = {"Model__pretrained": str(LLAMA), "Model__ratio": "sequence", "Distributed": layout}
    options |= {"Model__rollout": {"max_new_tokens": 3, "engine": "vllm", "url": url, "ahead": True}}
    precision = {"enable": dtype != "float32", "dtype": dtype.replace("32", "16"), "scale_loss": 8}
    return train(rl_config(folder, Engine__mix_precision=precision, **options))


@grid("layout, dtype", [(SHARDED[1], "bfloat16"), ({"pp_degree": 2}, "float32"), ({"mp_degree": 2}, "float16")], {})
def test_a_server_gets_the_weights_in_the_type_that_training_computes_in(device, tmp_path, layout, dtype):
    rl_config(tmp_path / "unused")
    with mock_engine.running(LLAMA) as engine:
        run = run_on(device, on_a_server, 2, tmp_path / "run", engine.url, layout, dtype)[0]
    assert max(run.column("logprob_gap")) < (1e-5 if dtype == "float32" else 0.15) and min(run.column("grad_norm")) > 0
    sent = engine.weights["model.layers.0.mlp.down_proj.weight"].astype(np.float32)
    assert (sent.view(np.uint32) % 2**13).any() == (dtype == "float32")
