"""Where a reference, a teacher and a critic come from, and settings that cannot work."""

import json
import shutil

import numpy as np
import paddle
import pytest

from ppfleetx.core import EagerEngine
from ppfleetx.errors import UserError
from ppfleetx.models import build_module
from ppfleetx.models.hf.loading import load_language_model
from tests.support.rewards import rl_config
from tests.support.runs import FIXTURES, tiny_config, train

SHORT = {"Global__global_batch_size": 1, "Model__rollout": {"max_new_tokens": 2}, "optimizer": "sgd"}


def tune(folder, steps, **overrides):
    return train(tiny_config(folder, Engine__max_steps=steps, Global__global_batch_size=1, **overrides))


def engine_of(folder, module="GRPOModule", steps=1, **overrides):
    config = rl_config(folder, module, **SHORT | {"Engine__max_steps": steps} | overrides)
    return EagerEngine(config, build_module(config))


@pytest.mark.parametrize("weights_only", [True, False])
def test_the_reference_stays_the_checkpoint_that_the_run_started_from(tmp_path, notices, weights_only):
    start = tune(tmp_path / "tuned", 1).weights
    origin = {"Engine__save_load__ckpt_dir": str(tmp_path / "tuned"), "Engine__save_load__weights_only": weights_only}
    first = engine_of(tmp_path / "run", steps=2 - weights_only, **origin)
    first.fit()
    tune(tmp_path / "tuned", 2)
    for engine in (first, engine_of(tmp_path / "run", **origin), engine_of(tmp_path / "run")):
        np.testing.assert_equal(engine.module._reference.whole_weights(), start)
    assert not any("reference model" in notice for notice in notices)

    shutil.rmtree(tmp_path / "tuned")
    engine_of(tmp_path / "run")
    assert "reference model has changed" in notices[-1] and "tuned/epoch_0_step_1" in notices[-1]


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_model_that_teaches_itself_stays_the_checkpoint_that_the_run_started_from(tmp_path, notices, weights_only):
    def distilling(mode="train", **save_load):
        settings = {"Model__module": "DistillModule", "Global__global_batch_size": 1, "Engine__max_steps": 2}
        config = tiny_config(tmp_path, Engine__save_load={"output_dir": str(tmp_path / "run"), **save_load}, **settings)
        return EagerEngine(config, build_module(config), mode=mode)

    start = tune(tmp_path / "tuned", 1).weights
    origin = {"ckpt_dir": str(tmp_path / "tuned"), "weights_only": weights_only}
    first = distilling(**origin)
    first.fit()
    tune(tmp_path / "tuned", 2)
    evaluating = distilling("eval", **origin | {"ckpt_dir": str(tmp_path / "run")})
    for engine in (first, distilling(**origin), distilling(), evaluating):
        np.testing.assert_equal(engine.module._teacher._learner.whole_weights(), start)
    assert not any("has changed" in notice for notice in notices)

    shutil.rmtree(tmp_path / "tuned")
    distilling()
    assert "teacher model has changed" in notices[-1]


def test_a_start_that_cannot_give_a_role_its_weights_is_refused(tmp_path):
    (tmp_path / "fleetx").mkdir()
    (tmp_path / "fleetx/model.pdparams").touch()
    with pytest.raises(UserError, match=r"Model\.reference cannot be read from .* PaddleFleetX"):
        engine_of(tmp_path / "run", Engine__save_load__ckpt_dir=str(tmp_path / "fleetx"))
    tune(tmp_path / "tuned", 1)
    with pytest.raises(UserError, match=r"has no critic.*Model\.pretrained"):
        engine_of(tmp_path / "run", "PPOModule", Model__kl_coef=0, Engine__save_load__ckpt_dir=str(tmp_path / "tuned"))


def test_a_critic_resumes_without_the_model_that_it_started_from(tmp_path, notices):
    folder = shutil.copytree(FIXTURES / "gpt2" / "model", tmp_path / "model")
    settings = {"Model__pretrained": str(folder), "Model__kl_coef": 0, "Model__critic": {"lora": {"rank": 2}}}
    first = engine_of(tmp_path / "run", "PPOModule", **settings)
    first.fit()
    assert not notices
    shutil.rmtree(folder)
    second = engine_of(tmp_path / "run", "PPOModule", **settings)
    second.load()
    np.testing.assert_equal(*(engine.learners["critic"].whole_weights() for engine in (first, second)))


def test_keys_without_effect_are_named(tmp_path, notices):
    reward = {"function": "tests.support.rewards:constant", "batch_size": 2}
    roles = {"Model__reference": {"use_recompute": True}, "Model__critic": {"module": "GPTModule"}}
    engine_of(tmp_path / "run", "PPOModule", Model__reward=reward, Engine__save_load__weights_only=True, **roles)
    engine_of(tmp_path / "run", Model__kl_coef=0, Model__reference={"attn_implementation": "eager"})
    keys = {notice.split()[0].removeprefix("Model.") for notice in notices if "has no effect" in notice}
    assert keys >= {"reference.use_recompute", "critic.module", "reward.batch_size", "reference"}


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"Model__reward": {"function": "zipfile:ZipFile"}}, "reward.function cannot be built"),
        ({"Model__rollout": {"engine": "builtins:slice"}}, "slice lacks wake"),
        ({"Model__rollout": {"stop": [""]}}, "Model.rollout: .*stop"),
        ({"Model__rollout": {"scheduler": "follow_ups", "max_turns": 2, "max_new_tokens": 1}}, "line 1: .*list of"),
    ],
)
def test_what_cannot_work_is_named(tmp_path, section, words):
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": "One", "follow_ups": "Go on"}))
    with pytest.raises(UserError, match=words):
        engine_of(tmp_path / "run", Model__kl_coef=0, **section).fit()


def test_adapters_are_merged_with_the_alpha_that_they_were_last_trained_with(tmp_path):
    tune(tmp_path / "first", 1, Model__lora={"rank": 2, "alpha": 2})
    origin = {"ckpt_dir": str(tmp_path / "first"), "weights_only": True, "output_dir": str(tmp_path / "second")}
    config = tiny_config(tmp_path, Model__lora={"rank": 2, "alpha": 16}, Engine__save_load=origin)
    engine = EagerEngine(config, build_module(config))
    engine.save()
    tokens = paddle.to_tensor([[5, 6, 7]])
    with engine.learner.predicting() as adapted:
        expected = adapted(tokens).numpy()
    np.testing.assert_allclose(load_language_model(tmp_path / "second")[0](tokens).numpy(), expected, atol=1e-5)
