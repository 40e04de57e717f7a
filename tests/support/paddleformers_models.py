"""Trains paddleformers' models inside a `BasicModule` and in a plain Paddle loop, and prints how far they differ.

It runs in the environment .venv-paddleformers: python tests/support/paddleformers_models.py FOLDER
"""

import json
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle.static import InputSpec
from paddleformers import transformers

from ppfleetx.core import BasicModule, EagerEngine, InferenceEngine
from ppfleetx.models.hf.convert import convert_to_pdparams

STEPS, RATE = 4, 0.5
IDS = np.random.default_rng(0).integers(1, 64, (4, 13))
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
UNFUSED = {"fuse_rms_norm": False, "apply_rope_fusion": False, "fuse_swiglu": False}  # Those kernels need CUDA.


def build(family):
    config = getattr(transformers, f"{family}Config")(**SIZES, **UNFUSED)
    return getattr(transformers, f"{family}ForCausalLM")(config)


class Module(BasicModule):
    def get_model(self):
        return build(self.configs["Model"]["family"])

    def forward(self, input_ids):
        return self.model(input_ids=input_ids, return_dict=True).logits

    def training_step(self, batch):
        return self.model(input_ids=batch[0], labels=batch[1], return_dict=True).loss

    def input_spec(self):
        return [InputSpec([None, None], "int64", "input_ids")]


def compare(family, folder):
    paddle.seed(0)
    plain, first = build(family), str(folder / "first.pdparams")
    paddle.save(plain.state_dict(), first)
    optimizer, losses = paddle.optimizer.SGD(RATE, parameters=plain.parameters()), []
    inputs, labels = paddle.to_tensor(IDS[:, :-1]), paddle.to_tensor(IDS[:, 1:])
    for _ in range(STEPS):
        loss = plain(input_ids=inputs, labels=labels, return_dict=True).loss
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())

    config = {
        "Global": {"device": "cpu", "global_batch_size": 4, "micro_batch_size": 2},
        "Engine": {"max_steps": STEPS, "save_load": {"output_dir": str(folder / "run")}},
        "Model": {"family": family, "pretrained": first},
        "Optimizer": {"name": "SGD", "lr": RATE},
    }
    engine = EagerEngine(config, Module(config))
    engine.fit(train_data_loader=paddle.io.DataLoader(list(zip(IDS[:, :-1], IDS[:, 1:], strict=True)), batch_size=4))
    logged = [json.loads(line)["loss"] for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    convert_to_pdparams(str(folder / "run"), folder / "last.pdparams")
    trained, wanted = paddle.load(str(folder / "last.pdparams")), plain.state_dict()
    assert trained.keys() == wanted.keys()
    plain.eval()
    exported = InferenceEngine(str(engine.export())).predict([IDS])["output"]
    return {
        "plain": losses,
        "engine": logged,
        "weights": max((trained[name] - wanted[name]).abs().max().item() for name in wanted),
        "export": float(np.abs(exported - plain(paddle.to_tensor(IDS), return_dict=True).logits.numpy()).max()),
    }


if __name__ == "__main__":
    print(json.dumps({family: compare(family, Path(sys.argv[1]) / family) for family in ("Llama", "Ernie4_5")}))
