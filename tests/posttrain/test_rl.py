"""GRPO and PPO through the engine."""

import json
import shutil
import statistics

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file
from visualdl import LogReader

from ppfleetx.checkpoint import open_checkpoint
from ppfleetx.core import Callback, EagerEngine
from ppfleetx.errors import ConfigError, DataError, ModuleError
from ppfleetx.generation import Sampling
from ppfleetx.models import build_module
from ppfleetx.models.loading import load_language_model
from tests.support.ranks import run_ranks
from tests.support.rewards import low_tokens, rl_config
from tests.support.runs import FIXTURES, train

MODULES = ["GRPOModule", "PPOModule"]
TWO_TURNS = {"max_new_tokens": 3, "scheduler": "follow_ups", "max_turns": 3, "temperature": 0.7}


class Keep(Callback):
    def on_step_end(self, engine, step):
        self.rollouts = engine.module._plots.rollouts


def assert_same(found, expected, **tolerance):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], err_msg=name, **tolerance)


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


@pytest.mark.parametrize("packing", [True, False])
def test_a_grpo_step_is_the_policy_gradient_of_the_models_own_tokens(tmp_path, packing):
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


def test_a_first_ppo_step_follows_whitened_returns(tmp_path):
    options = {"Model__gae_lambda": 1.0, "Optimizer__grad_clip": None, "Engine__max_steps": 1}
    run = train(rl_config(tmp_path / "run", "PPOModule", optimizer="sgd", **options), [keep := Keep()])
    rewards = np.array([low_tokens(rollout) for rollout in keep.rollouts])
    returns = np.repeat(rewards, [sum(rollout.own) for rollout in keep.rollouts])  # The critic starts at zero.
    advantages = (rewards - returns.mean()) / (returns.std() + 1e-6)
    assert_same(run.weights, gradient_step(keep.rollouts, advantages.tolist(), 1.0), atol=1e-5)
    assert run.records[0]["value_loss"] == pytest.approx(0.5 * (returns**2).mean(), rel=1e-5)


def test_equal_rewards_change_nothing(tmp_path):
    run = train(rl_config(tmp_path / "run", reward="constant", optimizer="sgd"))
    assert run.column("equal_groups") == [1, 1]
    assert max(run.column("grad_norm")) < 1e-6


def test_a_chat_of_several_turns_has_the_templates_tokens(tmp_path):
    config = rl_config(tmp_path / "run", Engine__max_steps=1, Model__rollout={**TWO_TURNS, "max_new_tokens": 1})
    config.Data.Train.dataset.chat = True
    train(config, [keep := Keep()])
    _, tokenizer = load_language_model(FIXTURES / "gpt2" / "model")
    plain = [rollout for rollout in keep.rollouts if len(rollout.turns) == 2 and "!" <= rollout.turns[0] <= "~"]
    assert plain
    for rollout in plain:
        turns = [{"role": "assistant", "content": rollout.turns[0]}, {"role": "user", "content": "Go on"}]
        text = tokenizer.render_chat([*rollout.prompt.messages, *turns], True)
        assert rollout.token_ids[:-1] == tokenizer.encode(text, special_tokens=False)


EVENTFUL = {"Model__updates_per_rollout": 2, "Model__kl_coef": 0.1, "Engine__max_steps": 3}
SHARDED = [{"sharding": {"sharding_degree": 2, "sharding_stage": stage}} for stage in (2, 3)]
LAYOUTS = [{}, *SHARDED, {"mp_degree": 2}, {"mp_degree": 2, "sequence_parallel": True}]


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


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    rl_config(folder / "unused")
    results = run_ranks(in_layouts, 2, folder, timeout=400)[0]
    assert open_checkpoint(folder / "failed").step == 1
    states = [open_checkpoint(folder / f"{module}{number}").state() for module, number in results]
    assert len({state["module"]["reference"]["checksum"] for state in states}) == 1
    return results


@pytest.mark.timeout(500)
@pytest.mark.parametrize("module", MODULES)
def test_resuming_is_exact_and_every_layout_agrees(tmp_path, on_two_ranks, module):
    unbroken = train(rl_config(tmp_path / "unbroken", module, **EVENTFUL))
    assert unbroken.records[-1]["kl"] > 0 and max(unbroken.column("clipped")) > 0
    assert_same(stopped_and_resumed(tmp_path / "resumed", module, {})[1], unbroken.weights, rtol=0)
    for number in range(len(LAYOUTS)):
        records, weights = on_two_ranks[module, number]
        assert max(record["logprob_gap"] for record in records + unbroken.records) < 1e-4
        for name in ("reward", "kl", "grad_norm"):
            assert [record[name] for record in records] == pytest.approx(unbroken.column(name), rel=1e-3), name
        assert_same(weights, unbroken.weights, atol=1e-3)


@pytest.mark.parametrize(("reward", "words"), [("raising", "line 6: KeyError"), ("infinite", "gave inf for .* line 6")])
def test_a_bad_reward_stops_the_run_with_a_checkpoint(tmp_path, reward, words):
    with pytest.raises(DataError, match=words):
        train(rl_config(tmp_path / "run", reward=reward))
    open_checkpoint(tmp_path / "run").verify()
    assert train(rl_config(tmp_path / "run")).column("step") == [2]


def test_wrong_settings_are_refused_by_name(tmp_path):
    with pytest.raises(ConfigError, match=r"scheduler: there is no built-in follow_up\. .*follow_ups"):
        train(rl_config(tmp_path / "run", Model__rollout={"scheduler": "follow_up", "max_turns": 2}))
    with pytest.raises(ConfigError, match="max_turns"):
        rl_config(tmp_path / "run", Model__rollout={"scheduler": "follow_ups"})
    with pytest.raises(ConfigError, match="cache_gb"):
        train(rl_config(tmp_path / "run", Model__rollout={"cache_gb": 1e-9}))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ConfigError, match=r"GRPOModule cannot .*pp_degree"):
        patch.setenv("PADDLE_TRAINERS_NUM", "2")
        rl_config(tmp_path / "run", Distributed={"pp_degree": 2})


def test_evaluation_prediction_and_plots(tmp_path):
    config = rl_config(tmp_path / "run", Model__rollout={"max_new_tokens": 5, "plot_every": 2, "cache_gb": 1e-4})

    class Odd(Callback):
        def on_step_end(self, engine, step):
            engine.log_histogram("odd", [1, float("nan"), 3, float("inf")])
            engine.log({"kind": "odd", "number": np.float32(0.5)})

    train(config, [Odd()])
    engine = EagerEngine(config, build_module(config), mode="eval")
    record, rows = engine.evaluate(), engine.predict()
    assert [row["index"] for row in rows] == list(range(7))
    assert record["reward"] == -record["loss"] == pytest.approx(statistics.mean(row["reward"] for row in rows))
    with pytest.raises(ModuleError, match="asleep"):
        engine.module._collector.engine.generate([[1]], [Sampling()])

    log = LogReader(file_path=str(tmp_path / "run" / "vdl" / "vdlrecords.ppfleetx.log"))
    (lengths,) = log.get_data("histogram", "rollout/length")
    assert (lengths.id, sum(lengths.histogram.hist)) == (2, 9)
    assert sum(log.get_data("histogram", "odd")[0].histogram.hist) == 2
    assert [point.value for point in log.get_data("scalar", "odd/number")] == [0.5, 0.5]
    assert log.get_data("text", "rollout/0")[0].text.encoded_text_string.startswith("Six: seven")
    assert {f"train/{name}" for name in ("reward", "kl", "entropy", "clipped")} <= set(log.get_tags()["scalar"])


def test_a_reward_model_scores_the_last_token_and_each_role_has_its_own_attention(tmp_path):
    folder = shutil.copytree(FIXTURES / "llama" / "model", tmp_path / "reward")
    settings, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    weights["score.weight"] = weights.pop("lm_head.weight")[7:8]
    save_file(weights, folder / "model.safetensors")
    settings |= {"architectures": ["LlamaForSequenceClassification"], "pad_token_id": 256}
    (folder / "config.json").write_text(json.dumps(settings))

    roles = {
        "Model__reward": {"pretrained": str(folder), "batch_size": 5, "attn_implementation": "sdpa"},
        "Model__reference": {"attn_implementation": "eager"},
        "Model__critic": {"pretrained": str(FIXTURES / "llama" / "model"), "attn_implementation": "eager"},
    }
    config = rl_config(tmp_path / "run", "PPOModule", Engine__max_steps=1, **roles)
    module = build_module(config)
    engine = EagerEngine(config, module, callbacks=[keep := Keep()])
    engine.fit()
    llama, _ = load_language_model(FIXTURES / "llama" / "model")
    expected = [llama(paddle.to_tensor([rollout.token_ids]))[0, -1, 7].item() for rollout in keep.rollouts]
    keep.rollouts[0].extend([256], own=True)  # transformers scores the last token that is not padding.
    np.testing.assert_allclose(module._rewards(keep.rollouts, range(12)), expected, atol=1e-5)
    learners = (engine.learner, module._reference, module._critic, module._rewards._learner)
    kernels = [learner.module.model.layers[0].attention._implementation for learner in learners]
    assert kernels == ["auto", "eager", "eager", "sdpa"]


def test_a_loss_function_that_would_go_unused_is_refused(tmp_path):
    config = rl_config(tmp_path / "run")
    module = build_module(config)
    module.loss_fn = paddle.nn.CrossEntropyLoss()
    with pytest.raises(ConfigError, match="would not use get_loss_fn"):
        EagerEngine(config, module)
