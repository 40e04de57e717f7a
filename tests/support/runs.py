"""Short training runs on the tiny reference models."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml

from ppfleetx.config import resolve

FIXTURES = Path(__file__).parents[1] / "fixtures"
DEVICE_VARIABLE = "DEVICE_UNDER_TEST"
OPTIMIZERS = {
    "sgd": {"name": "SGD", "lr": {"learning_rate": 0.5}, "grad_clip": {"clip_norm": 1.0}},
    "adamw": {
        "name": "AdamW",
        "beta1": 0.9,
        "beta2": 0.95,
        "epsilon": 1e-4,
        "weight_decay": 0,
        "lr": {"learning_rate": 0.01},
        "grad_clip": {"clip_norm": 1.0},
    },
}


def default_device():
    """The CPU, but inside `on_device.run_on`."""
    return os.environ.get(DEVICE_VARIABLE, "cpu")


def tiny_settings(output_dir, reference=FIXTURES / "gpt2", optimizer="sgd", **overrides):
    """The recipe behind a reference folder's expected.json. Override with `Engine__max_steps=3` or `**{"a.b": 1}`."""
    dataset = {"name": "JsonlDataset", "path": str(Path(reference) / "rows.jsonl"), "max_seq_len": 64}
    settings = {
        "Global": {"device": default_device(), "global_batch_size": 8, "micro_batch_size": 1},
        "Engine": {"max_steps": 6, "save_load": {"output_dir": str(output_dir)}},
        "Model": {"module": "CausalLMModule", "pretrained": str(Path(reference) / "model")},
        "Data": {"Train": {"dataset": dataset}, "Eval": {"dataset": dataset}, "Test": {"dataset": dataset}},
        "Optimizer": OPTIMIZERS[optimizer],
    }
    settings = json.loads(json.dumps(settings))
    for key, value in overrides.items():
        *path, last = key.replace("__", ".").split(".")
        section = settings
        for part in path:
            section = section.setdefault(part, {})
        section[last] = value
    return settings


def tiny_config(output_dir, reference=FIXTURES / "gpt2", optimizer="sgd", **overrides):
    return resolve(tiny_settings(output_dir, reference, optimizer, **overrides))


def write_config(path, settings):
    Path(path).write_text(yaml.safe_dump(settings))
    return str(path)


@dataclass
class Run:
    records: list
    """The training lines that this call logged."""
    weights: dict

    def column(self, name):
        return [record[name] for record in self.records]


def train(config, callbacks=()):
    """Works in one process, and on each rank of a job."""
    from ppfleetx.core import Callback, EagerEngine
    from ppfleetx.models import build_module

    records = []

    class Keep(Callback):
        def on_log(self, engine, record):
            if record["kind"] == "train":
                records.append(record)

    engine = EagerEngine(config, build_module(config), callbacks=[*callbacks, Keep()])
    engine.fit()
    return Run(records, engine.learner.whole_weights())


def read_metrics(output_dir, kind="train"):
    lines = (Path(output_dir) / "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["kind"] == kind]


def run_cli(*arguments, cwd=None, timeout=120, variables=None):
    command = [sys.executable, "-m", "ppfleetx", *map(str, arguments)]
    environment = {**os.environ, **(variables or {})}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)
