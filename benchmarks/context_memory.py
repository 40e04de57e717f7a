"""Activation memory as `cp_degree` rises, beside theory: a small Llama on one long row, on CPU ranks.

python -m benchmarks.context_memory

Activations are what a rank's tensors take when the backward pass begins, less what they took before the forward pass.
"""

from __future__ import annotations

import contextlib
import io
import json
import tempfile
from pathlib import Path
from typing import Any

import paddle

from ppfleetx import device
from ppfleetx.config import resolve
from ppfleetx.core import EagerEngine
from ppfleetx.models import CausalLMModule
from tests.support.ranks import run_ranks

LENGTH = 2047
MODEL = {
    **{"module": "CausalLMModule", "name": "Llama", "vocab_size": 512, "max_position_embeddings": 2048},
    **{"num_layers": 8, "hidden_size": 128, "ffn_hidden_size": 448, "num_attention_heads": 8, "num_key_value_heads": 4},
}


class Metered(CausalLMModule):
    def training_step(self, batch: Any) -> Any:
        self.before = device.allocated_memory()
        return super().training_step(batch)

    def backward(self, loss: paddle.Tensor) -> None:
        self.activations = device.allocated_memory() - self.before
        loss.backward()


def measure(folder: str, ranks: int) -> tuple[int, int]:
    dataset = {"name": "JsonlDataset", "path": f"{folder}/rows.jsonl", "max_seq_len": LENGTH}
    config = resolve(
        {
            "Global": {"device": "cpu", "global_batch_size": 1, "peak_tflops": 1},
            "Engine": {"max_steps": 2, "save_load": {"output_dir": f"{folder}/run"}},
            "Distributed": {"cp_degree": ranks},
            "Model": MODEL,
            "Data": {"Train": {"dataset": dataset}},
            "Optimizer": {"name": "SGD"},
        }
    )
    EagerEngine(config, module := Metered(config)).fit()
    return module.activations, device.peak_memory() - module.before


def main() -> None:
    print("| `cp_degree` | Theory, MiB | Activations | Peak above the weights |\n|---|---|---|---|")
    alone = 0
    for ranks in (1, 2, 4):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            Path(folder, "rows.jsonl").write_text(json.dumps({"input_ids": [at % 512 for at in range(LENGTH)]}) + "\n")
            activations, peak = map(max, zip(*run_ranks(measure, ranks, folder, ranks, timeout=600), strict=True))
        alone = alone or activations
        print(f"| {ranks} | " + " | ".join(f"{size / 2**20:.1f}" for size in (alone / ranks, activations, peak)) + " |")


if __name__ == "__main__":
    main()
