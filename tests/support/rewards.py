"""Rewards and schedulers, as a user writes them, and a recipe that uses them."""

import json
from pathlib import Path

from ppfleetx.config import resolve
from ppfleetx.core import Callback
from tests.support.runs import tiny_settings

PROMPTS = ["One", "Two and", "Three, four", "5", "Six: seven", "Eight", "Nine?"]


TWO_TURNS = {"max_new_tokens": 3, "scheduler": "follow_ups", "max_turns": 3, "temperature": 0.7}


class Keep(Callback):
    def on_step_end(self, engine, step):
        self.rollouts = engine.module._plots.rollouts


def low_tokens(rollout):
    return sum(token < 128 for token in rollout.own_ids) / len(rollout.own_ids)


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
