"""Memory per rank as `ep_degree` rises, beside theory: a small Mixtral with AdamW in float32, on four CPU ranks.

    python -m benchmarks.expert_memory

Each layout is a real job of two updates.
"""

from __future__ import annotations

import contextlib
import io
import json
import tempfile
from pathlib import Path
from typing import Any

from ppfleetx import device
from ppfleetx.config import resolve
from ppfleetx.core import Callback, EagerEngine
from ppfleetx.models import build_module
from tests.support.ranks import run_ranks

RANKS, LENGTH, VOCABULARY, WIDTH, FFN, LAYERS, EXPERTS = 4, 32, 1024, 256, 512, 4, 16
IN_EXPERTS = LAYERS * EXPERTS * 3 * WIDTH * FFN
OTHERS = (2 * VOCABULARY + 1) * WIDTH + LAYERS * WIDTH * (4 * WIDTH + EXPERTS + 2)
# The layout, and among how many ranks it divides the experts and the other weights.
LAYOUTS: dict[str, tuple[dict[str, Any], int, int]] = {
    "dp4": ({}, 1, 1),
    "dp4, ep2": ({"ep_degree": 2}, 2, 1),
    "dp4, ep4": ({"ep_degree": 4}, 4, 1),
    "Stage 3 over 4, ep2": ({"ep_degree": 2, "sharding": {"sharding_degree": 4, "sharding_stage": 3}}, 4, 4),
}


class Meter(Callback):
    def on_step_end(self, engine: Any, step: Any) -> None:
        self.figures = device.allocated_memory(), device.peak_memory()


def measure(folder: str, layout: dict[str, Any]) -> tuple[int, int]:
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "ffn_hidden_size": FFN, "num_layers": LAYERS}
    config = resolve(
        {
            "Global": {"device": "cpu", "local_batch_size": 2, "micro_batch_size": 1, "peak_tflops": 1},
            "Engine": {"max_steps": 2, "save_load": {"output_dir": f"{folder}/run"}},
            "Distributed": layout,
            "Model": {"module": "CausalLMModule", "name": "Mixtral", "num_attention_heads": 4, "num_experts": EXPERTS}
            | sizes,
            "Data": {
                "Train": {"dataset": {"name": "JsonlDataset", "path": f"{folder}/rows.jsonl", "max_seq_len": LENGTH}}
            },
            "Optimizer": {"name": "AdamW"},
        }
    )
    EagerEngine(config, build_module(config), callbacks=[meter := Meter()]).fit()
    return meter.figures


def main() -> None:
    print(f"{IN_EXPERTS / 1e6:.1f}M weights in experts and {OTHERS / 1e6:.1f}M others; MiB on the fullest rank\n")
    print(
        "| Layout | Weights and moments: theory | Measured between updates | With gradients: theory | Measured peak |"
    )
    print("|---|---|---|---|---|")
    for name, (layout, expert_ranks, other_ranks) in LAYOUTS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            rows = ({"input_ids": list(range(row * LENGTH, (row + 1) * LENGTH))} for row in range(4 * RANKS))
            Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            at_rest, peak = map(max, zip(*run_ranks(measure, RANKS, folder, layout, timeout=600), strict=True))
        held = IN_EXPERTS / expert_ranks + OTHERS / other_ranks
        figures = (12 * held, at_rest, 16 * held, peak)
        print(f"| {name} | " + " | ".join(f"{figure / 2**20:.0f}" for figure in figures) + " |", flush=True)


if __name__ == "__main__":
    main()
