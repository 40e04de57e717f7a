"""Packing and LoRA."""

import itertools
import json
from unittest import mock

import numpy as np
import paddle
import pytest

from ppfleetx import log
from ppfleetx.checkpoint import open_checkpoint
from ppfleetx.core import EagerEngine, InferenceEngine
from ppfleetx.errors import CheckpointError
from ppfleetx.models import build_module
from ppfleetx.models.hf.loading import load_language_model
from tests.support.on_device import every_device, grid, on_device, run_on
from tests.support.rewards import rl_config
from tests.support.runs import FIXTURES, tiny_config, train

LORA = {"rank": 3, "alpha": 6}
TOKENS = np.array([[5, 9, 200, 31, 7, 256, 1]])


def chats(folder):
    path = folder / "chats.jsonl"
    roles = ["user", "assistant"] * 2
    rows = [
        [{"role": role, "content": "abcdef"[: (row + turn) % 4 + 1]} for turn, role in enumerate(roles)]
        for row in range(8)
    ]
    path.write_text(
        "".join(json.dumps({"messages": row[: 2 + 2 * (index % 2)]}) + "\n" for index, row in enumerate(rows))
    )
    return str(path)


def tuned(folder, path, model="llama", steps=2, packing=True, **overrides):
    data = {"Train": {"dataset": {"name": "JsonlDataset", "path": path, "max_seq_len": 64, "packing": packing}}}
    if model == "llama3":  # It comes without one.
        overrides["Model__tokenizer"] = str(FIXTURES / "llama" / "model")
    options = {"Data": data, "Engine__max_steps": steps, "Global__micro_batch_size": 4, **overrides}
    return tiny_config(folder, FIXTURES / model, **options)


def assert_same_run(found, expected, atol):
    np.testing.assert_allclose(found.column("grad_norm")[-1], expected.column("grad_norm")[-1], rtol=1e-4)
    np.testing.assert_allclose(found.column("loss")[-1], expected.column("loss")[-1], rtol=1e-5)
    for name, weight in expected.weights.items():
        np.testing.assert_allclose(found.weights[name], weight, atol=atol, rtol=0, err_msg=name)


@grid("model", ["gpt2", "llama", "llama3"], {"cpu": ["gpt2", "llama"], "standin-cuda": ["gpt2"]})
@on_device
def test_packed_chats_give_the_same_updates(device, tmp_path, model):
    runs = [train(tuned(tmp_path / str(packing), chats(tmp_path), model, packing=packing)) for packing in (True, False)]
    assert_same_run(*runs, atol=1e-5)


@grid(
    "model, dtype",
    list(itertools.product(["gpt2", "llama", "llama3"], ["bfloat16", "float16"])),
    {"standin-cuda": [("llama3", "bfloat16")]},
)
@on_device
def test_packed_chats_in_half_precision_follow_single_ones_in_float32(device, tmp_path, model, dtype):
    precision = {"enable": True, "dtype": dtype, "scale_loss": 1024}
    packed = train(tuned(tmp_path / "packed", chats(tmp_path), model, 1, Engine__mix_precision=precision))
    single = train(tuned(tmp_path / "single", chats(tmp_path), model, 1, packing=False))
    assert single.column("loss") != packed.column("loss") == pytest.approx(single.column("loss"), rel=5e-3)
    # Clipping makes the update 0.5 long. Chats that saw each other would turn it by far more than rounding does.
    assert np.sqrt(sum(np.square(packed.weights[name] - w).sum() for name, w in single.weights.items())) < 0.05 * 0.5


@grid("model", ["gpt2", "llama"], {"cpu": ["llama"], "standin-cuda": ["llama"]})
@on_device
def test_lora_trains_only_its_factors_and_merges_into_a_plain_model(device, tmp_path, model):
    config = tiny_config(tmp_path, FIXTURES / model, Engine__max_steps=3, Global__micro_batch_size=8, Model__lora=LORA)
    with mock.patch.object(log.logger, "warning") as warning:
        run = train(config)
    expected = json.loads((FIXTURES / model / "expected.json").read_text())["sgd"]["loss"][0]
    assert run.column("loss")[0] == pytest.approx(expected, rel=1e-5) and run.column("loss")[2] < expected
    warning.assert_not_called()

    start, plain = (load_language_model(source)[0] for source in (FIXTURES / model / "model", tmp_path))
    for name, weight in start.named_parameters():
        layer = name.removesuffix(".weight")
        correction = 0
        if f"{layer}.lora_a.weight" in run.weights:
            correction = 2 * run.weights[f"{layer}.lora_a.weight"] @ run.weights[f"{layer}.lora_b.weight"]
            assert np.abs(correction).max() > 1e-5
        np.testing.assert_allclose(plain.state_dict()[name].numpy(), weight.numpy() + correction, atol=1e-7)

    engine = EagerEngine(config, build_module(config), mode="export")
    engine.load()
    with engine.learner.predicting() as adapted:
        logits = adapted(paddle.to_tensor(TOKENS)).numpy()
    np.testing.assert_allclose(plain(paddle.to_tensor(TOKENS)).numpy(), logits, atol=1e-5)
    if model == "gpt2":
        folder = engine.export()
        (exported,) = InferenceEngine(folder).predict([TOKENS, np.arange(7)[None]]).values()
        np.testing.assert_allclose(exported, logits, atol=1e-4)
        size = 4 * sum(weight.size for weight in start.parameters())
        assert size <= (folder / "model.pdiparams").stat().st_size < size * 1.05


SHARDED = [{"sharding": {"sharding_degree": 2, "sharding_stage": stage}} for stage in (2, 3)]
LAYOUTS = [{}, *SHARDED, {"mp_degree": 2}, {"mp_degree": 2, "sequence_parallel": True}, {"pp_degree": 2}]
ADAPTED = {"Model__lora": LORA, "Model__use_recompute": True, "optimizer": "adamw"}


def in_layouts(folder, path):
    runs = []
    for number, layout in enumerate(LAYOUTS):
        train(tuned(folder / str(number), path, steps=1, Distributed=layout, **ADAPTED))
        runs.append(train(tuned(folder / str(number), path, Distributed=layout, **ADAPTED)))
    return runs, train(rl_config(folder / "rl", Model__lora=LORA, Distributed={"mp_degree": 2})).column("logprob_gap")


@every_device("cpu")
@on_device
def test_lora_on_packed_chats_resumes_exactly(device, tmp_path):
    path = chats(tmp_path)
    unbroken = train(tuned(tmp_path / "unbroken", path, **ADAPTED))
    train(tuned(tmp_path / "resumed", path, steps=1, **ADAPTED))
    assert_same_run(train(tuned(tmp_path / "resumed", path, **ADAPTED)), unbroken, atol=0)
    assert all("lora_" in name for name in open_checkpoint(tmp_path / "resumed").optimizer().shapes())
    with pytest.raises(CheckpointError, match="lora"):
        train(tuned(tmp_path / "resumed", path, **{**ADAPTED, "Model__lora": {"rank": 3}}))


@every_device()
def test_lora_on_packed_chats_agrees_in_every_layout(device, tmp_path):
    path = chats(tmp_path)
    rl_config(tmp_path / "unused")
    unbroken = train(tuned(tmp_path / "unbroken", path, **ADAPTED))
    runs, rollout_gaps = run_on(device, in_layouts, 2, tmp_path, path, timeout=270)[0]
    for run in runs:
        assert_same_run(run, unbroken, atol=2e-5)
    assert max(rollout_gaps) < 1e-4
