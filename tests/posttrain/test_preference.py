"""DPO and reward modelling against what TRL logs, and what becomes of their models."""

import shutil

import numpy as np
import paddle
import pytest

from ppfleetx.core import EagerEngine, InferenceEngine
from ppfleetx.errors import UserError
from ppfleetx.models import build_module
from ppfleetx.models.hf.convert import convert_to_hf, convert_to_peft
from tests.support.preferences import CASES, pair_config, worst_difference
from tests.support.rewards import rl_config
from tests.support.runs import FIXTURES, train

LORA = {"rank": 2, "targets": ["q", "down"]}


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]


def engine_of(config, mode="eval"):
    engine = EagerEngine(config, build_module(config), mode=mode)
    engine.load()
    return engine


@pytest.mark.parametrize("case", CASES)
def test_three_steps_match_trl(tmp_path, case):
    run = train(pair_config(tmp_path, case))
    assert worst_difference(run, case) < 1e-4


@pytest.mark.parametrize(
    "start", [{}, *slow({"Model__adapter": str(FIXTURES / "llama/adapter"), "Model__merge_adapter": True})]
)
def test_under_a_new_adapter_the_reference_needs_no_copy(tmp_path, start):
    keys = {"Model__lora": LORA | {"trainable_tokens": [220]}, **start}
    copied = train(
        pair_config(tmp_path / "copied", "sigmoid", Model__reference={"attn_implementation": "sdpa"}, **keys)
    )
    train(pair_config(tmp_path / "shared", "sigmoid", Engine__max_steps=1, **keys))
    config = pair_config(tmp_path / "shared", "sigmoid", **keys)
    shared = train(config)
    assert shared.column("margin") == pytest.approx(copied.column("margin")[1:], abs=1e-5)
    assert shared.column("margin")[-1] > 1e-3
    engine = engine_of(config)
    assert engine.module._reference is engine.learner


@pytest.mark.exhaustive
def test_an_adapter_from_another_run_is_part_of_the_reference(tmp_path):
    train(pair_config(tmp_path / "first", "sigmoid", Model__lora=LORA))
    origin = {"Engine__save_load__ckpt_dir": str(tmp_path / "first/run"), "Engine__save_load__weights_only": True}
    assert train(pair_config(tmp_path, "sigmoid", Model__lora=LORA, **origin)).column("margin")[0] == pytest.approx(
        0, abs=1e-5
    )


@pytest.mark.parametrize("case", ["sigmoid", *slow("adapter", "reward")])
def test_a_resumed_run_evaluates_and_predicts_what_trl_logs_next(tmp_path, case):
    for steps in (1, 2):
        train(config := pair_config(tmp_path, case, Engine__max_steps=steps))
    engine, logged = engine_of(config), CASES[case]["logged"]
    record, rows = engine.evaluate(), engine.predict()
    for name in ("loss", "margin"):
        assert record[name] == pytest.approx(logged[name][2], abs=1e-4)
        assert np.mean([row[name] for row in rows]) == pytest.approx(record[name], abs=1e-6)
    assert (record["samples"], record["accuracy"]) == (8, logged["accuracy"][2])


def test_a_pair_whose_prompt_fills_the_length_does_not_count(tmp_path, notices):
    rows = [{"prompt_ids": [1] * length, "chosen_ids": [2, 3], "rejected_ids": [4]} for length in (3, 64)]
    both, one = (
        train(
            pair_config(tmp_path / str(n), "simpo", rows[:n], Global__global_batch_size=n, Global__micro_batch_size=n)
        )
        for n in (2, 1)
    )
    assert both.column("loss") == pytest.approx(one.column("loss"), rel=1e-5)
    assert any("2 of 4 answers have no token" in notice for notice in notices)


def reward_run(folder, **keys):
    """The rewards of the chosen answers, and their ids."""
    train(config := pair_config(folder, "reward", **keys))
    engine = engine_of(config)
    ids = [[*row["prompt_ids"], *row["chosen_ids"]] for row in CASES["simpo"]["rows"]]
    scored = pair_config(folder, "reward", CASES["simpo"]["rows"], **keys)
    return [row["chosen_reward"] for row in engine_of(scored).predict()], ids, engine


@pytest.mark.parametrize("keys", [{}, *slow({"Model__lora": LORA, "Model__save_adapter_only": True})])
def test_grpo_and_another_run_load_a_reward_model(tmp_path, keys):
    expected, ids, engine = reward_run(tmp_path, **keys)
    convert_to_hf(str(tmp_path / "run"), tmp_path / "hf")
    for source in ("run", "hf"):
        config = rl_config(tmp_path / "rl", Model__reward={"pretrained": str(tmp_path / source)}, Model__kl_coef=0)
        rewards = EagerEngine(config, build_module(config)).module._rewards
        assert rewards._learner.module.model.spec.carried["pad_token_id"] == 256
        assert rewards._score([row[:-1] for row in ids]) == pytest.approx(expected, abs=1e-5)
        further = pair_config(
            tmp_path / f"from_{source}", "reward", Model__pretrained=str(tmp_path / source), Engine__max_steps=1
        )
        assert train(further).column("loss") == pytest.approx([engine.evaluate()["loss"]], rel=1e-5)


@pytest.mark.exhaustive
def test_a_reward_model_resumes_without_its_base_and_exports(tmp_path):
    base = shutil.copytree(FIXTURES / "llama/model", tmp_path / "base")
    train(pair_config(tmp_path, "reward", Model__pretrained=str(base), Engine__max_steps=2))
    shutil.rmtree(base)
    config = pair_config(tmp_path, "reward", Model__pretrained=str(base))
    assert train(config).column("loss") == pytest.approx(CASES["reward"]["logged"]["loss"][2:], rel=1e-4)
    engine, tokens = engine_of(config, "export"), np.array([[5, 6, 7]])
    (exported,) = InferenceEngine(engine.export()).predict([tokens, np.arange(3)[None]]).values()
    with engine.learner.predicting():
        np.testing.assert_allclose(exported, engine.module(paddle.to_tensor(tokens)).numpy(), atol=1e-5)


@pytest.mark.exhaustive
def test_transformers_and_peft_load_a_reward_model(tmp_path):
    peft, torch, transformers = map(pytest.importorskip, ("peft", "torch", "transformers"))
    expected, ids, _ = reward_run(tmp_path, Model__lora=LORA)
    convert_to_hf(str(tmp_path / "run"), tmp_path / "hf")
    convert_to_peft(str(tmp_path / "run"), tmp_path / "peft")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    adapted = peft.PeftModel.from_pretrained(
        load(FIXTURES / "llama/model", num_labels=1, pad_token_id=256), tmp_path / "peft"
    )
    padded = torch.tensor([row + [256] * (64 - len(row)) for row in ids])
    for model in (load(tmp_path / "hf"), adapted):
        assert model(padded).logits.squeeze(1).tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "keys, words",
    [
        (
            {"Data__Train__dataset": {"name": "JsonlDataset", "path": str(FIXTURES / "llama/rows.jsonl")}},
            "learns from pairs",
        ),
        ({"Model__module": "CausalLMModule"}, "DPOModule or RewardModule"),
        ({"Model__reference": {"max_position_embeddings": 8}}, "does not fit Model.reference"),
        ({"Model__loss_type": "hinge"}, "loss_type"),
    ],
)
def test_what_cannot_work_is_named(tmp_path, keys, words):
    with pytest.raises(UserError, match=words):
        train(pair_config(tmp_path, "sigmoid", **keys))
