"""GRPO and PPO through the engine."""

import json
import shutil
import statistics
from unittest import mock

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file, save_file
from visualdl import LogReader

from ppfleetx.checkpoint import open_checkpoint
from ppfleetx.config.schema.posttrain import GRPOKeys
from ppfleetx.core import Callback, EagerEngine
from ppfleetx.errors import ConfigError, DataError, ModuleError
from ppfleetx.generation import Sampling, batch, prefix_cache
from ppfleetx.models import build_module
from ppfleetx.models.hf.loading import load_language_model
from ppfleetx.posttrain.rl import GRPOModule
from tests.support.decoding import counting
from tests.support.rewards import PROMPTS, TWO_TURNS, Keep, reward_model, rl_config
from tests.support.runs import FIXTURES, train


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
    folder = reward_model(tmp_path / "reward")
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


def test_a_reward_model_reads_a_chat_through_its_own_template_and_the_log_line_shows_the_reward(tmp_path, capsys):
    folder = shutil.copytree(FIXTURES / "llama" / "model", tmp_path / "reward")
    settings, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    weights["score.weight"] = weights.pop("lm_head.weight")[7:8]
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings | {"architectures": ["LlamaForSequenceClassification"]}))
    (folder / "chat_template.jinja").write_text("{{ mood }}{% for m in messages %}[{{ m.content }}]{% endfor %}=")
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "a", "chat_template_kwargs": {"mood": "!"}}))
    overrides = {"Model__reward": {"pretrained": str(folder)}, "Global__global_batch_size": 1, "Engine__max_steps": 1}
    overrides["Data"] = {
        "Train": {"dataset": {"name": "PromptDataset", "path": f"{tmp_path}/prompts.jsonl", "chat": True}}
    }
    config = rl_config(tmp_path / "run", Model__pretrained=str(FIXTURES / "llama" / "model"), **overrides)
    EagerEngine(config, build_module(config), callbacks=[keep := Keep()]).fit()
    llama, tokenizer = load_language_model(FIXTURES / "llama" / "model")
    texts = (f"![a][{rollout.completion}]=" for rollout in keep.rollouts)
    expected = np.mean([llama(paddle.to_tensor([tokenizer.encode(text)]))[0, -1, 7].item() for text in texts])
    assert float(capsys.readouterr().out.partition(" reward: ")[2].split(",")[0]) == pytest.approx(expected, abs=1e-4)


class ScaledKeys(GRPOKeys):
    factor: float = 1.0


class AsReleased(GRPOModule):
    """A subclass in the first release's names."""

    keys = ScaledKeys

    def find_advantages(self, batch, rewards):
        totals = super().find_advantages(batch, rewards)
        for micro in batch.micro_batches:
            assert len(micro.batch.batch) == 4
            scaled = [self.settings.factor * row for row in micro.batch.by_rollout("advantages")]
            micro.batch.figures["advantages"] = np.concatenate(scaled)
        return totals


def test_a_subclass_written_for_the_first_release_has_its_own_keys_and_advantages(tmp_path):
    options = {"Engine__max_steps": 1, "Model__kl_coef": 0}
    plain = train(rl_config(tmp_path / "plain", **options))
    own = train(rl_config(tmp_path / "own", f"{__name__}:AsReleased", Model__factor=3, **options))
    assert own.records[0]["grad_norm"] == pytest.approx(3 * plain.records[0]["grad_norm"], rel=1e-5)


def test_rollouts_compute_a_prompt_once_and_then_only_each_reply_from_the_newest_weights(tmp_path):
    config = rl_config(tmp_path / "run", Model__rollout=TWO_TURNS | {"max_logprob_gap": 1e-4})
    with counting() as counts, mock.patch.object(prefix_cache, "SHORTEST", 1), mock.patch.object(batch, "SHORTEST", 1):
        train(config)
    # A token is a byte, and a reply is run with the last token before it.
    wanted = [
        [len("".join(part)), rows, rows, rows * (1 + len("Go on")), rows, rows]
        for part, rows in ((PROMPTS[:4], 12), (PROMPTS[4:], 9))
    ]
    assert counts == wanted[0] + wanted[1]
