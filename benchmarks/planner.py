"""The planner's estimates beside real runs on CPU ranks of one thread each.

python benchmarks/planner.py memory    peak memory of the fullest rank, for pairs of model and layout
python benchmarks/planner.py time      the fastest step of one model's two-rank layouts; run nothing else meanwhile
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ppfleetx import device
from ppfleetx.config import resolve
from ppfleetx.core import Callback
from ppfleetx.distributed import topology
from ppfleetx.models import build_module
from ppfleetx.planner.cost import Hardware
from ppfleetx.planner.layouts import Layout
from ppfleetx.planner.search import Estimate, estimate
from ppfleetx.planner.workload import describe

MODELS: dict[str, dict[str, Any]] = {
    "GPT": {"vocab_size": 8192, "hidden_size": 384, "num_layers": 6, "num_attention_heads": 6},
    "Llama": {
        "name": "Llama",
        "vocab_size": 16384,
        "hidden_size": 256,
        "num_layers": 8,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
    },
}
LAYOUTS: dict[str, dict[str, Any]] = {
    "one process": {},
    "dp2": {"dp_degree": 2},
    **{f"stage {stage}": {"sharding": {"sharding_degree": 2, "sharding_stage": stage}} for stage in (1, 2, 3)},
    "mp2": {"mp_degree": 2},
    "mp2, sequence": {"mp_degree": 2, "sequence_parallel": True},
    "pp2": {"pp_degree": 2},
}
LENGTH = 256
# Model, layout, global batch, micro-batch, precision, recompute.
Case = tuple[str, str, int, int, str, bool]
MEMORY_CASES: list[Case] = [
    ("GPT", "one process", 4, 4, "float32", False),
    ("GPT", "one process", 8, 4, "bfloat16", True),
    ("GPT", "dp2", 8, 2, "bfloat16", False),
    ("GPT", "stage 1", 4, 1, "float32", False),
    ("GPT", "stage 2", 4, 1, "bfloat16", False),
    ("GPT", "stage 3", 4, 1, "bfloat16", False),
    ("GPT", "mp2", 4, 2, "bfloat16", False),
    ("GPT", "pp2", 6, 2, "bfloat16", False),
    ("Llama", "one process", 4, 2, "bfloat16", False),
    ("Llama", "stage 2", 4, 2, "float32", True),
    ("Llama", "stage 3", 8, 2, "bfloat16", False),
    ("Llama", "mp2, sequence", 4, 4, "bfloat16", False),
    ("Llama", "pp2", 4, 1, "float32", False),
]
TIME_CASES: list[Case] = [
    *(("GPT", layout, 8, 2, "float32", False) for layout in ("dp2", "stage 1", "stage 2", "stage 3", "mp2", "pp2")),
    ("GPT", "dp2", 8, 2, "float32", True),
    ("GPT", "pp2", 8, 8, "float32", False),
]


class Meter(Callback):
    """Writes down the figures of the last step, and ends the job before it saves."""

    def __init__(self, path: str) -> None:
        self.path, self.seconds = Path(path), []

    def on_step_end(self, engine: Any, step: Any) -> None:
        self.seconds.append(step.seconds)
        if step.step == engine.length.max_steps:
            peak = max(topology.current().world.gather(device.peak_memory()))
            count = sum(weight.size for weight in engine.learner.whole_weights().values())
            if topology.current().world.rank == 0:
                self.path.write_text(json.dumps([peak, min(self.seconds), count]))
            raise SystemExit(0)


def run(case: Case, steps: int) -> tuple[Estimate, int, float]:
    model, layout, batch, micro, dtype, recompute = case
    ranks = 2 if LAYOUTS[layout] else 1
    with tempfile.TemporaryDirectory() as name:
        rows, figures = Path(name, "rows.jsonl"), Path(name, "figures.json")
        rows.write_text((json.dumps({"input_ids": list(range(LENGTH))}) + "\n") * batch)
        settings = {
            "Global": {"device": "cpu", "global_batch_size": batch, "micro_batch_size": micro, "peak_tflops": 1},
            "Engine": {
                "max_steps": steps,
                "mix_precision": {"enable": True, "dtype": dtype} if dtype != "float32" else {},
                "save_load": {"output_dir": name},
                "callbacks": [{"name": f"{Path(__file__).resolve()}:Meter", "path": str(figures)}],
            },
            "Distributed": LAYOUTS[layout],
            "Model": {"module": "CausalLMModule", "use_recompute": recompute, **MODELS[model]},
            "Data": {"Train": {"dataset": {"name": "JsonlDataset", "path": str(rows), "max_seq_len": LENGTH}}},
            "Optimizer": {"name": "AdamW", "grad_clip": {"clip_norm": 1.0}},
        }
        Path(name, "run.yaml").write_text(json.dumps(settings))
        command = [sys.executable, "-m", "ppfleetx", "train", "-c", f"{name}/run.yaml", "--nproc", str(ranks)]
        job = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "OMP_NUM_THREADS": "1"})
        if job.returncode:
            raise SystemExit(job.stderr)
        peak, seconds, count = json.loads(figures.read_text())
        config = resolve(settings, world_size=ranks)
        workload = describe(config, build_module(resolve(settings, one_process=True)))
    if workload.parameters != count:
        raise SystemExit(f"The planner counts {workload.parameters} parameters, and the engine {count}.")
    return estimate(workload, Layout.of(config), Hardware.usual(True, dtype), 2**40), peak, seconds


def label(case: Case) -> str:
    model, layout, batch, micro, dtype, recompute = case
    return f"| {model} | {layout}{', recompute' * recompute} | {dtype} | {batch} / {micro} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory", "time"])
    what = parser.parse_args().what
    columns = "Estimate, MiB | Measured | Error" if what == "memory" else "Estimate, s | Measured | Places"
    print(f"| Model | Layout | Precision | Batch / micro | {columns} |\n{'|---' * 7}|")
    if what == "memory":
        for case in MEMORY_CASES:
            planned, peak, _ = run(case, steps=2)
            guess = planned.memory.peak
            print(f"{label(case)} {guess / 2**20:.0f} | {peak / 2**20:.0f} | {guess / peak - 1:+.0%} |", flush=True)
        return
    times = [(planned.timing.step_seconds, seconds) for planned, _, seconds in (run(case, 7) for case in TIME_CASES)]
    guesses, measured = (sorted(column) for column in zip(*times, strict=True))
    for case, (guess, seconds) in zip(TIME_CASES, times, strict=True):
        print(
            f"{label(case)} {guess:.2f} | {seconds:.2f} | {guesses.index(guess) + 1}, {measured.index(seconds) + 1} |"
        )


if __name__ == "__main__":
    main()
