"""The planner's estimates beside real runs on ranks of one thread each.

python -m benchmarks.planner memory    peak memory of the fullest rank, for pairs of model and layout
python -m benchmarks.planner standin   the same on the stand-in accelerator, with CUDA's branches
python -m benchmarks.planner time      the fastest step of one model's two-rank layouts; run nothing else meanwhile
"""

from __future__ import annotations

import argparse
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
from ppfleetx.planner.cost import Hardware
from ppfleetx.planner.layouts import Layout
from ppfleetx.planner.search import Estimate, estimate
from ppfleetx.planner.workload import describe
from tests import standin
from tests.support.ranks import run_ranks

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
MODELS["Llama, LoRA"] = {**MODELS["Llama"], "lora": {"rank": 8}}
MODELS["Mixture"] = MODELS["Llama"] | {"name": "Ernie4.5-MoE", "vocab_size": 4096, "dense_layers": [0]}
MODELS["Mixture"] |= {"num_experts": 16, "num_experts_per_tok": 4, "moe_ffn_hidden_size": 128, "num_shared_experts": 1}
LAYOUTS: dict[str, dict[str, Any]] = {
    "one process": {},
    "dp2": {"dp_degree": 2},
    **{f"stage {stage}": {"sharding": {"sharding_degree": 2, "sharding_stage": stage}} for stage in (1, 2, 3)},
    "mp2": {"mp_degree": 2},
    "mp2, sequence": {"mp_degree": 2, "sequence_parallel": True},
    "pp2": {"pp_degree": 2},
}
DENSE_LAYOUTS = list(LAYOUTS)
LAYOUTS |= {f"{name}, ep2": LAYOUTS[name] | {"ep_degree": 2} for name in ("dp2", "stage 3")}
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
    ("Mixture", "one process", 8, 4, "float32", False),
    ("Mixture", "dp2, ep2", 8, 2, "bfloat16", False),
    ("Mixture", "stage 3, ep2", 4, 1, "bfloat16", True),
]
# The stand-in's formula for attention stores the scores, which a GPU's kernel does not. Recomputing keeps that small.
STANDIN_CASES: list[Case] = [
    *(("Llama", layout, 4, 1, "bfloat16", True) for layout in DENSE_LAYOUTS),
    ("Llama, LoRA", "one process", 2, 1, "bfloat16", True),
]
TIME_CASES: list[Case] = [
    *(("GPT", layout, 8, 2, "float32", False) for layout in ("dp2", "stage 1", "stage 2", "stage 3", "mp2", "pp2")),
    ("GPT", "dp2", 8, 2, "float32", True),
    ("GPT", "pp2", 8, 8, "float32", False),
]


class Meter(Callback):
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.peak = 0

    def on_step_end(self, engine: Any, step: Any) -> None:
        self.seconds.append(step.seconds)
        self.peak = device.peak_memory()  # Before the run's last save.


def train(settings: dict[str, Any]) -> tuple[int, float, int]:
    config, meter = resolve(settings), Meter()
    engine = EagerEngine(config, build_module(config), callbacks=[meter])
    engine.fit()
    return meter.peak, min(meter.seconds), sum(weight.size for weight in engine.learner.whole_weights().values())


def run(case: Case, steps: int, on_cpu: bool = True) -> tuple[Estimate, int, float]:
    model, layout, batch, micro, dtype, recompute = case
    ranks = 2 if LAYOUTS[layout] else 1
    with tempfile.TemporaryDirectory() as name:
        rows, place = Path(name, "rows.jsonl"), "cpu" if on_cpu else standin.NAME
        # Rows that begin alike would be computed once.
        rows.write_text("".join(json.dumps({"input_ids": [first, *range(1, LENGTH)]}) + "\n" for first in range(batch)))
        settings = {
            "Global": {"device": place, "global_batch_size": batch, "micro_batch_size": micro, "peak_tflops": 1},
            "Engine": {
                "max_steps": steps,
                "mix_precision": {"enable": True, "dtype": dtype} if dtype != "float32" else {},
                "save_load": {"output_dir": name},
            },
            "Distributed": LAYOUTS[layout],
            "Model": {"module": "CausalLMModule", "use_recompute": recompute, **MODELS[model]},
            "Data": {"Train": {"dataset": {"name": "JsonlDataset", "path": str(rows), "max_seq_len": LENGTH}}},
            "Optimizer": {"name": "AdamW", "grad_clip": {"clip_norm": 1.0}},
        }
        options = {"device": "cpu" if on_cpu else "standin-cuda", "variables": {"OMP_NUM_THREADS": "1"}}
        with contextlib.redirect_stdout(io.StringIO()):  # The ranks' logs.
            peak, seconds, count = map(
                max, zip(*run_ranks(train, ranks, settings, timeout=600, **options), strict=True)
            )
        config, here = resolve(settings, world_size=ranks), resolve(settings, one_process=True)
        here.Global.device = "cpu"
        workload = describe(config, build_module(here))
    if workload.parameters != count:
        raise SystemExit(f"The planner counts {workload.parameters} parameters, and the engine {count}.")
    return estimate(workload, Layout.of(config), Hardware.usual(on_cpu, dtype), 2**40), peak, seconds


def label(case: Case) -> str:
    model, layout, batch, micro, dtype, recompute = case
    return f"| {model} | {layout}{', recompute' * recompute} | {dtype} | {batch} / {micro} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["memory", "standin", "time"])
    what = parser.parse_args().what
    columns = "Estimate, MiB | Measured | Error" if what != "time" else "Estimate, s | Measured | Places"
    print(f"| Model | Layout | Precision | Batch / micro | {columns} |\n{'|---' * 7}|")
    if what != "time":
        for case in MEMORY_CASES if what == "memory" else STANDIN_CASES:
            planned, peak, _ = run(case, steps=2, on_cpu=what == "memory")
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
