import json
import shutil
from pathlib import Path

import numpy as np
import paddle
from safetensors.numpy import load_file, save_file

from ppfleetx.config import resolve
from ppfleetx.core import EagerEngine
from ppfleetx.data import build_dataloader
from ppfleetx.distributed import topology
from ppfleetx.models import build_module
from tests.support.runs import default_device

FIXTURES = Path(__file__).parents[1] / "fixtures"
LANGUAGE_MODELS = ["gpt2", "gpt2_square", "llama", "llama3", "qwen2", "qwen3"]
WITH_EXPERTS = ["mixtral", "qwen3_moe", "ernie4_5_moe"]
LANGUAGE_MODELS += [*WITH_EXPERTS, "ernie4_5", "gemma3"]
ADAMW = {"name": "AdamW", "beta2": 0.95, "epsilon": 1e-4, "weight_decay": 0, "lr": {"learning_rate": 0.01}}


def recipe(output, fixture="gpt2", steps=6, micro=4, save_load=None, sections=None, **model):
    """The run that the fixture's expected.json describes."""
    dataset = {"name": "JsonlDataset", "path": str(FIXTURES / fixture / "rows.jsonl"), "max_seq_len": 64}
    is_vit = fixture == "vit"
    model = {"module": "GeneralClsModule" if is_vit else "CausalLMModule", "pretrained": folder(fixture)} | model
    return {
        "Global": {"device": default_device(), "global_batch_size": 8, "micro_batch_size": micro},
        "Engine": {
            "max_steps": steps,
            "logging_freq": 1,
            "save_load": {"output_dir": str(output), **(save_load or {})},
        },
        "Model": {key: str(value) if isinstance(value, Path) else value for key, value in model.items()},
        "Data": {"Train": {"dataset": {"name": f"{__file__}:Images"} if is_vit else dataset}},
        "Optimizer": {"name": "SGD", "lr": {"learning_rate": 0.1 if is_vit else 0.5}, "grad_clip": {"clip_norm": 1.0}},
    } | (sections or {})


class Images(paddle.io.Dataset):
    def __init__(self):
        self.arrays = sample("vit")

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.arrays["inputs"][index], self.arrays["labels"][index]


def folder(fixture):
    return FIXTURES / fixture / "model"


def sample(fixture):
    return load_file(FIXTURES / fixture / "logits.safetensors")


def expected(fixture):
    return json.loads((FIXTURES / fixture / "expected.json").read_text())


def engine_for(config, mode="train"):
    config = resolve(config)
    engine = EagerEngine(config, build_module(config), mode=mode)
    if config.Engine.save_load.ckpt_dir:
        engine.load()
    return engine


def module_for(config):
    """The module, with its weights."""
    module = build_module(config)
    EagerEngine(config, module, mode="eval").load()
    module.eval()
    return module


def train(config):
    """The run's training records."""
    config = resolve(config)
    engine_for(config).fit(train_data_loader=build_dataloader(config.Data, "Train"))
    topology.current().world.gather(None)  # Until the first rank has written its last line.
    lines = (Path(config.Engine.save_load.output_dir) / "metrics.jsonl").read_text().splitlines()
    return [record for record in map(json.loads, lines) if record["kind"] == "train"]


def assert_figures(records, figures):
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose([record[key] for record in records], figures[key], rtol=1e-4, err_msg=key)


def edited(tmp_path, fixture, tensors=None, **changes):
    """A copy of a fixture's model, with keys of its config.json changed and its tensors passed through a function."""
    copy = Path(shutil.copytree(folder(fixture), tmp_path / "model"))
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | changes))
    if tensors is not None:
        save_file(tensors(load_file(copy / "model.safetensors")), copy / "model.safetensors")
    return copy
