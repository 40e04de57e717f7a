"""GRPO's variants, sampling ahead and several rewards, against float64 formulas over a Llama in NumPy."""

import asyncio
import json
import string

import numpy as np
import pytest

from ppfleetx.config.schema.posttrain import RewardKeys
from ppfleetx.core import Callback
from ppfleetx.data.datasets.prompts import Prompt
from ppfleetx.distributed.slices import ArraySource
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.models.hf.pretrained import Pretrained
from ppfleetx.models.hf.weight_names import their_tensors
from ppfleetx.posttrain.rl.functions import RewardFunctions
from ppfleetx.posttrain.rollout import Rollout
from tests.support import mock_engine
from tests.support.rewards import LLAMA, SEVERAL, Keep, lengths, low_tokens, mostly_low, rl_config
from tests.support.runs import train

CONFIG = json.loads((LLAMA / "config.json").read_text())
START = mock_engine.read_tensors(LLAMA / "model.safetensors")
RATE, TEMPERATURE, MOST, KL = 0.05, 0.8, 4, 0.1
ROLLOUT = {"max_new_tokens": MOST, "temperature": TEMPERATURE, "stop": list(string.ascii_letters)}
VARIANTS = {
    "Dr. GRPO": {"scale_advantages": False, "loss_average": "fixed_length"},
    "DAPO": {"clip_range": 0.05, "clip_range_high": 0.3, "mask_truncated": True, "resample_equal_groups": 1},
    "GSPO": {"ratio": "sequence", "loss_average": "rollouts", "clip_range": 0.03, "clip_range_high": 0.05},
}


def run_with(folder, reward="low_tokens", callbacks=(), steps=1, **keys):
    keys = {"pretrained": str(LLAMA), "rollout": ROLLOUT, "kl_coef": KL, **keys}
    options = {"Optimizer": {"name": "SGD", "lr": {"learning_rate": RATE}}, "Global__micro_batch_size": 2}
    options |= {f"Model__{key}": value for key, value in keys.items()}
    return train(rl_config(folder, reward=reward, Engine__max_steps=steps, **options), callbacks)


def published(weights):
    pairs = their_tensors(Pretrained(LLAMA).spec.weight_map(), ArraySource(weights))
    return {name: values.astype(np.float64) for name, values in pairs}


def logprobs(weights, rollout):
    rows = mock_engine.log_softmax(mock_engine.llama(CONFIG, weights, rollout.token_ids) / TEMPERATURE)
    return np.array([rows[place - 1, rollout.token_ids[place]] for place in np.flatnonzero(rollout.own)])


def objective(weights, old, rollouts, rewards, keys, sampler=None):
    """As the papers write it. `sampler` are the weights that sampled, if they are not `old`."""
    rows, low = [], keys.get("clip_range", 0.2)
    for index, rollout in enumerate(rollouts):
        group = np.array(rewards[index // 3 * 3 :][:3], float)
        is_equal = len(set(group)) == 1
        if (keys.get("mask_truncated") and rollout.truncated) or (keys.get("resample_equal_groups") and is_equal):
            continue
        advantage = (rewards[index] - group.mean()) / (group.std(ddof=1) + 1e-6) ** keys.get("scale_advantages", True)
        new, before, reference = (logprobs(one, rollout) for one in (weights, old, START))
        ratio = np.exp(new - before)
        if keys.get("ratio") == "sequence":
            ratio = np.full(len(new), ratio.prod() ** (1 / len(new)))
        gain = np.minimum(ratio * advantage, ratio.clip(1 - low, 1 + keys.get("clip_range_high", low)) * advantage)
        if sampler is not None:
            gain *= np.minimum(np.exp(before - logprobs(sampler, rollout)), keys["importance_cap"])
        rows.append(KL * (np.exp(reference - new) - (reference - new) - 1) - gain)
    return {
        "tokens": np.concatenate(rows).mean(),
        "rollouts": np.mean([row.mean() for row in rows]),
        "fixed_length": np.concatenate(rows).sum() / (len(rows) * MOST),
    }[keys.get("loss_average", "tokens")]


def assert_is_gradient_step(before, after, loss):
    """Along the step, and along a random direction."""
    gradient = {name: (before[name] - after[name]) / RATE for name in before}
    random = np.random.default_rng(0)
    for direction in (gradient, {name: random.normal(size=one.shape) * abs(one) for name, one in gradient.items()}):
        ends = [loss({name: before[name] + sign * 1e-7 * direction[name] for name in before}) for sign in (1, -1)]
        slope = sum((gradient[name] * direction[name]).sum() for name in before)
        assert slope == pytest.approx((ends[0] - ends[1]) / 2e-7, rel=1e-3)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variants_loss_and_gradient_in_the_second_update_on_a_batch(tmp_path, name):
    keys, reward = VARIANTS[name], mostly_low if name == "DAPO" else low_tokens
    once = run_with(tmp_path / "once", reward.__name__, [keep := Keep()], **keys)
    twice = run_with(tmp_path / "twice", reward.__name__, updates_per_rollout=2, **keys)
    rollouts, moved = keep.rollouts, published(once.weights)
    assert {rollout.truncated for rollout in rollouts} == {True, False} and 0 < twice.records[0]["clipped"] < 0.5

    def loss(weights):
        return objective(weights, START, rollouts, [reward(rollout) for rollout in rollouts], keys)

    assert once.records[0]["loss"] == pytest.approx(loss(START), abs=1e-6)
    assert twice.records[0]["loss"] == pytest.approx((loss(START) + loss(moved)) / 2, abs=1e-5)
    assert_is_gradient_step(moved, published(twice.weights), loss)


def test_only_equal_groups_are_sampled_again_and_the_log_has_the_first_rewards(tmp_path):
    first = run_with(tmp_path / "first", "mostly_low", [before := Keep()]).records[0]
    again = run_with(tmp_path / "again", "mostly_low", [after := Keep()], resample_equal_groups=20).records[0]
    assert first["equal_groups"] > again["equal_groups"] == 0
    assert again["reward"] == first["reward"] and again["resampled"] >= first["equal_groups"]
    for start in range(0, 12, 3):
        groups = [keep.rollouts[start : start + 3] for keep in (before, after)]
        assert (groups[0] == groups[1]) == (len(set(map(mostly_low, groups[0]))) == 2)
        assert groups[0][0].prompt == groups[1][2].prompt


def test_a_batch_with_nothing_to_learn_from_is_skipped(tmp_path):
    with (
        pytest.raises(DataError, match="batches in a row had a loss of weight 0"),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr("ppfleetx.core.callbacks.periodic._MOST_BATCHES_WITHOUT_TARGETS", 2)
        run_with(tmp_path / "run", "constant", resample_equal_groups=1, **VARIANTS["GSPO"])


def test_rollouts_sampled_ahead_are_corrected_by_truncated_importance_weights(tmp_path):
    weights, batches = [], []

    class Record(Callback):
        def on_step_end(self, engine, step):
            weights.append(published(engine.learner.whole_weights()))
            batches.append(engine.module._plots.rollouts)

    with mock_engine.running(LLAMA) as engine:
        keys = {"importance_cap": 1.05, "rollout": {**ROLLOUT, "engine": "vllm", "url": engine.url, "ahead": True}}
        run = run_with(tmp_path / "run", callbacks=[Record()], steps=3, **keys)
    assert "/sleep?level=1" not in engine.routes() and max(run.column("logprob_gap")) < 1e-5
    # The third step trains the second's weights on what the first's have sampled.
    rollouts, rewards = batches[2], [low_tokens(rollout) for rollout in batches[2]]
    ratios = np.exp(np.concatenate([logprobs(weights[1], one) - logprobs(weights[0], one) for one in rollouts]))
    assert ratios.max() > 1.05 > 1 > ratios.min()
    assert run.records[0]["importance"] == pytest.approx(1, abs=1e-5)
    assert run.records[2]["importance"] == pytest.approx(ratios.clip(max=1.05).mean(), abs=1e-5)

    def loss(candidate):
        return objective(candidate, weights[1], rollouts, rewards, keys, sampler=weights[0])

    assert run.records[2]["loss"] == pytest.approx(loss(weights[1]), abs=1e-5)
    assert_is_gradient_step(weights[1], weights[2], loss)


def test_several_rewards_are_weighted_and_each_is_logged(tmp_path):
    config = rl_config(
        tmp_path / "run", Engine__max_steps=1, Model__rollout=ROLLOUT, Model__reward={"functions": SEVERAL}
    )
    (record,) = train(config, [keep := Keep()]).records
    low, long = np.mean([low_tokens(rollout) for rollout in keep.rollouts]), np.mean(lengths(keep.rollouts))
    first = np.mean([rollout.own_ids[0] / 256 for rollout in keep.rollouts])
    found = [record[name] for name in ("reward_low", "reward_long", "reward_first", "reward")]
    assert found == pytest.approx([low, long, first, 2 * low - long / 4 + first])


def scores(function, count=4, **keys):
    settings = RewardKeys(functions={"mine": {"function": function, **keys}}, concurrency=2)
    rollouts = [Rollout(Prompt((1,), {}, f"line {n}"), [1, n], [False, True], turns=["x"]) for n in range(count)]
    return RewardFunctions(settings)(rollouts, range(count), 2)["mine"].tolist()


def test_async_rewards_run_side_by_side_up_to_the_limit_also_inside_a_running_loop():
    running, most = set(), []

    async def slow(rollout):
        running.add(number := rollout.own_ids[0])
        for _ in range(5 - number):
            most.append(len(running))
            await asyncio.sleep(0)
        running.remove(number)
        return number

    async def together(rollouts):
        return np.array([rollout.own_ids[0] for rollout in rollouts])

    async def notebook():
        return scores(slow), scores(together, batched=True)

    assert asyncio.run(notebook()) == ([0, 1, 2, 3],) * 2 and max(most) == 2


async def failing(rollout):
    return 1 / (rollout.own_ids[0] - 1)


@pytest.mark.parametrize(
    ("function", "batched", "words"),
    [
        (failing, False, "functions.mine failed on line 1: ZeroDivisionError"),
        (lambda rollouts: [1, 2], True, "gave .1, 2. for 4 rollouts"),
        (lambda rollouts: 1.0, True, "must give a list"),
        (lambda rollouts: [1, 2, None, 4], True, "gave None for line 2"),
        (lambda rollout: [1], False, "must be a finite number"),
    ],
)
def test_a_bad_reward_is_named_with_its_row(function, batched, words):
    with pytest.raises(DataError, match=words):
        scores(function, batched=batched)


def test_a_variant_that_needs_a_second_update_says_so(tmp_path, notices):
    keys = {"Model__ratio": "sequence", "Model__clip_range_high": 0.01, "Engine__max_steps": 1, "Model__kl_coef": 0}
    plain = train(rl_config(tmp_path / "plain", Engine__max_steps=1, Model__kl_coef=0))
    train(rl_config(tmp_path / "twice", Model__updates_per_rollout=2, **keys))
    assert not [notice for notice in notices if "updates_per_rollout" in notice]
    once = train(rl_config(tmp_path / "once", **keys))
    assert once.column("grad_norm") == pytest.approx(plain.column("grad_norm"), rel=1e-5)
    told = [notice.split()[0] for notice in notices if "updates_per_rollout" in notice]
    assert told == ["Model.clip_range_high", "Model.ratio"]


def test_wrong_settings_are_refused_by_name(tmp_path):
    for keys, words in [
        ({"reward": {"functions": {"a b": {"function": "x:y"}}}}, "cannot log a function as 'a b'"),
        ({"reward": {"functions": {"a": {"function": "x:y", "wieght": 1}}}}, "functions.a.wieght is not a known key"),
        ({"reward": {"function": "x:y", "server": {}}}, "needs pretrained beside server"),
        ({"rollout": {"ahead": True}}, "only with the engine vllm or sglang"),
        ({"rollout": {"url": "http://127.0.0.1:1"}}, "needs the engine vllm or sglang"),
        ({"rollout": {"engine": "vllm", "ahead": True, "sleep": True}}, "both sleep and sample ahead"),
        ({"rollout": {"engine": "vllm", "replicas": 2, "devices": [0]}}, "devices, which is 2"),
        ({"rollout": {"engine": "vllm", "url": []}}, "must be an address"),
    ]:
        with pytest.raises(ConfigError, match=words):
            rl_config(tmp_path / "run", **{f"Model__{key}": value for key, value in keys.items()})
