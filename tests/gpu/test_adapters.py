"""LoRA on single projections and on tokens, in every layout and in half precision."""

import numpy as np
import pytest

from ppfleetx.checkpoint import open_checkpoint
from tests.support.layouts import layout_keys
from tests.support.on_device import every_device, on_device, run_on
from tests.support.rewards import rl_config
from tests.support.runs import FIXTURES, tiny_config, train

LAYOUTS = ["dp2", "mp2", "mp2+sequence", "pp2", "pp2+interleaved", "stage1", "stage2", "stage3", "cp2"]
MODELS = {
    # The tokens are all the first tensor-parallel rank's, and tied to the output layer.
    "gpt2": {"lora": {"rank": 2, "targets": ["k", "o", "up"], "trainable_tokens": [69, 10]}},
    "llama": {"adapter": str(FIXTURES / "llama/adapter"), "lora": {"trainable_tokens": [163]}},
    "qwen3": {"lora": {"targets": ["down"]}, "use_recompute": True, "recompute_granularity": "core_attn"},
}


def config_of(folder, model, steps, **overrides):
    keys = {f"Model__{key}": value for key, value in MODELS[model].items()} | {"Model__save_adapter_only": True}
    keys |= {"Engine__max_steps": steps, "Global__micro_batch_size": 2}
    return tiny_config(folder / model, FIXTURES / model, "adamw", **keys | overrides)


def in_layouts(folder):
    runs = {}
    for model in MODELS:
        for first, second in zip(LAYOUTS, [*LAYOUTS[1:], LAYOUTS[0]], strict=True):
            if model != "qwen3" or "interleaved" not in first + second:  # It has two layers.
                train(config_of(folder / first, model, 1, **layout_keys(first)))
                runs[model, first] = train(config_of(folder / first, model, 2, **layout_keys(second)))
    lora = MODELS["gpt2"]["lora"] | {"dropout": 0.3}
    dropped = train(config_of(folder / "dropout", "gpt2", 2, Model__lora=lora, **layout_keys("mp2")))
    rollouts = train(rl_config(folder / "rl", Model__lora=MODELS["gpt2"]["lora"], Distributed={"mp_degree": 2}))
    return runs, dropped, rollouts.column("logprob_gap")


@every_device()
def test_a_run_of_adapter_checkpoints_moves_between_layouts(device, tmp_path):
    rl_config(tmp_path / "unused")
    unbroken = {model: train(config_of(tmp_path / "unbroken", model, 2)) for model in MODELS}
    runs, dropped, rollout_gaps = run_on(device, in_layouts, 2, tmp_path, timeout=500)[0]
    for (model, layout), run in runs.items():
        expected = unbroken[model]
        assert run.column("grad_norm") == pytest.approx(expected.column("grad_norm")[1:], rel=1e-4), (model, layout)
        for name, weight in expected.weights.items():
            np.testing.assert_allclose(run.weights[name], weight, atol=2e-5, err_msg=f"{model} {layout} {name}")
    assert all("lora_" in name for name in open_checkpoint(tmp_path / "stage3/gpt2").weights().shapes())
    assert dropped.column("loss")[0] == pytest.approx(unbroken["gpt2"].column("loss")[0], rel=1e-5)
    assert max(rollout_gaps) < 1e-4


@every_device()
@on_device
def test_adapters_in_half_precision_follow_float32(device, tmp_path):
    for model in ("gpt2", "llama"):
        exact = train(config_of(tmp_path / "exact", model, 1))
        for dtype in ("bfloat16", "float16"):
            precision = {"enable": True, "dtype": dtype, "scale_loss": 1024}
            half = train(config_of(tmp_path / dtype, model, 1, Engine__mix_precision=precision))
            assert half.column("grad_norm") == pytest.approx(exact.column("grad_norm"), rel=3e-2)
            saved = open_checkpoint(tmp_path / dtype / model).weights().shapes()
            assert saved.keys() == open_checkpoint(tmp_path / "exact" / model).weights().shapes().keys()
