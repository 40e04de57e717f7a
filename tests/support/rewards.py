"""Rewards and schedulers, as a user writes them, and a recipe that uses them."""

import asyncio
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ppfleetx.config import resolve
from ppfleetx.core import Callback
from tests.support.runs import FIXTURES, tiny_settings

LLAMA = FIXTURES / "llama" / "model"
PROMPTS = ["One", "Two and", "Three, four", "5", "Six: seven", "Eight", "Nine?"]


TWO_TURNS = {"max_new_tokens": 3, "scheduler": "follow_ups", "max_turns": 3, "temperature": 0.7}


class Keep(Callback):
    def on_step_end(self, engine, step):
        self.rollouts = engine.module._plots.rollouts


class AfterStep(Callback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, engine, step):
        if step.step == 1:
            self.action()


def low_tokens(rollout):
    return sum(token < 128 for token in rollout.own_ids) / len(rollout.own_ids)


def mostly_low(rollout):
    return low_tokens(rollout) > 0.6


def lengths(rollouts):
    """Against the others of its group, so that it shows if a batch holds whole groups."""
    found = np.array([len(rollout.own_ids) for rollout in rollouts], float)
    rows = [rollout.row["number"] for rollout in rollouts]
    return [length - found[np.equal(rows, row)].mean() / 2 for length, row in zip(found, rows, strict=True)]


async def first_token(rollout):
    await asyncio.sleep(0)
    return rollout.own_ids[0] / 256


SEVERAL = {
    "low": {"function": "tests.support.rewards:low_tokens", "weight": 2},
    "long": {"function": "tests.support.rewards:lengths", "weight": -0.25, "batched": True},
    "first": {"function": "tests.support.rewards:first_token"},
}


def reward_model(folder, source=LLAMA):
    """Its score is the language model's logit for token 7."""
    folder = shutil.copytree(source, folder)
    settings, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    weights["score.weight"] = weights.pop("lm_head.weight")[7:8]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    settings |= {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "score"}}
    (folder / "config.json").write_text(json.dumps(settings | {"pad_token_id": settings["eos_token_id"]}))
    return str(folder)


def assert_same_run(run, other, *columns):
    for name in ("grad_norm", *columns):
        assert run.column(name) == pytest.approx(other.column(name), rel=1e-3, abs=1e-6), name
    for name, weight in other.weights.items():
        np.testing.assert_allclose(run.weights[name], weight, atol=1e-4, err_msg=name)


def constant(rollout):
    return 0.1


def raising(rollout):
    return {}["no answer"] if rollout.row["number"] == 5 else low_tokens(rollout)


def infinite(rollout):
    return float("inf") if rollout.row["number"] == 5 else low_tokens(rollout)


def rl_config(folder, module="GRPOModule", reward="low_tokens", optimizer="adamw", **overrides):
    rows = Path(folder).parent / "prompts.jsonl"
    if not rows.exists():
        lines = ({"prompt": text, "number": number, "follow_ups": ["Go on"]} for number, text in enumerate(PROMPTS))
        rows.write_text("".join(json.dumps(line) + "\n" for line in lines))
    dataset = {"name": "PromptDataset", "path": str(rows)}
    settings = {
        "Global__global_batch_size": 4,
        "Engine__max_steps": 2,
        "Model__module": module,
        "Model__group_size": 3,
        "Model__reward": {"function": f"tests.support.rewards:{reward}"},
        "Model__rollout": {"max_new_tokens": 5},
        "Data": {mode: {"dataset": dict(dataset), "sampler": {"shuffle": False}} for mode in ("Train", "Eval", "Test")},
    }
    return resolve(tiny_settings(folder, optimizer=optimizer, **(settings | overrides)))
