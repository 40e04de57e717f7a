"""Memory, without mapped files, over 5,000 steps of a tiny GPT that logs, evaluates and saves.

python benchmarks/creep.py
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import tempfile
from pathlib import Path
from typing import Any

from ppfleetx.config import resolve
from ppfleetx.core import Callback, EagerEngine
from ppfleetx.models import build_module


class Meter(Callback):
    def __init__(self) -> None:
        self.megabytes: dict[int, float] = {}

    def on_step_end(self, engine: EagerEngine, step: Any) -> None:
        if step.step % 1000 == 0:
            self.megabytes[step.step] = int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1e3


def main() -> None:
    draw, meter = random.Random(0), Meter()
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as log:
        rows = ({"input_ids": draw.choices(range(256), k=draw.randint(2, 64))} for _ in range(500))
        Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        data = {"dataset": {"name": "JsonlDataset", "path": f"{folder}/rows.jsonl", "max_seq_len": 64}}
        settings = {
            "Global": {"global_batch_size": 4},
            "Engine": {
                "max_steps": 5000,
                "logging_freq": 1,
                "eval_freq": 100,
                "eval_iters": 2,
                "save_load": {"output_dir": f"{folder}/run", "save_steps": 100, "keep_last": 2},
            },
            "Model": {
                "module": "GPTModule",
                "vocab_size": 256,
                "hidden_size": 32,
                "num_layers": 2,
                "num_attention_heads": 2,
            },
            "Data": {"Train": data, "Eval": data},
            "Optimizer": {"name": "AdamW", "grad_clip": {"clip_norm": 1.0}},
        }
        config = resolve(settings)
        with contextlib.redirect_stdout(log):
            EagerEngine(config, build_module(config), callbacks=[meter]).fit()
    print(", ".join(f"step {step:,}: {size:.1f} MB" for step, size in meter.megabytes.items()))


if __name__ == "__main__":
    main()
