"""The share of gradient and weight traffic that passes behind computation, on the stand-in accelerator's link.

python -m benchmarks.overlap [LAYOUT ...]    run nothing else meanwhile

Two ranks train a Llama in bfloat16, on one micro-batch an update. As in Llama 8B, the embedding and the head are each
about 7% of it. Steps on an unlimited link alternate with steps on one that is busy for half of a step. What the second
kind loses was not hidden: by the time in which a rank waits for its device, and, more noisily, by the step's time.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ppfleetx.config import resolve
from ppfleetx.core import Callback, EagerEngine
from ppfleetx.distributed import topology
from ppfleetx.models import build_module
from tests import standin
from tests.support.ranks import run_ranks

LAYOUTS: dict[str, dict[str, Any]] = {
    "dp2": {"dp_degree": 2},
    **{f"stage{stage}": {"sharding": {"sharding_degree": 2, "sharding_stage": stage}} for stage in (1, 2, 3)},
}
MODEL = {
    **{"module": "CausalLMModule", "name": "Llama", "vocab_size": 2004, "tie_word_embeddings": False},
    **{"num_layers": 8, "hidden_size": 256, "ffn_hidden_size": 896},
    **{"num_attention_heads": 4, "num_key_value_heads": 1},
}
LENGTH, ROWS = 64, 12  # Enough tokens that the stand-in's own copying is small beside the link's time.
WARM_UP, PHASE, ROUNDS = 2, 3, 3


class Step(NamedTuple):
    seconds: float
    sent: float
    busy: float
    stalled: float


class Meter(Callback):
    """Switches the link every `PHASE` steps. A phase's first step is left out, as it ends the last one's traffic."""

    def __init__(self) -> None:
        self.unlimited: list[Step] = []
        self.limited: list[Step] = []
        self.last = np.zeros(4)

    def on_step_end(self, engine: Any, step: Any) -> None:
        link = standin.link()
        now = np.array([time.perf_counter(), link.sent, link.busy_seconds, link.stalled_seconds])
        phase, place = divmod(step.step - 1 - WARM_UP, PHASE)
        if phase >= 0 and place > 0:
            (self.limited if phase % 2 else self.unlimited).append(Step(*(now - self.last)))
        self.last = now
        if phase >= 0 and place == PHASE - 1:
            seconds = median(self.limited or self.unlimited).seconds
            bandwidth = min(topology.current().world.gather(median(self.unlimited).sent / (seconds / 2)))
            os.environ["STANDIN_BANDWIDTH_GB_S"] = str(0 if phase % 2 else bandwidth / 1e9)


def median(steps: list[Step]) -> Step:
    return Step(*np.median(steps, axis=0))


def train(layout: str, folder: str) -> tuple[Step, Step]:
    settings = {
        "Global": {"device": standin.NAME, "global_batch_size": 2 * ROWS, "micro_batch_size": ROWS, "peak_tflops": 1},
        "Engine": {
            "max_steps": WARM_UP + 2 * PHASE * ROUNDS,
            "mix_precision": {"enable": True, "dtype": "bfloat16"},
            "save_load": {"output_dir": f"{folder}/{layout}"},
        },
        "Distributed": LAYOUTS[layout],
        "Model": MODEL,
        "Data": {"Train": {"dataset": {"name": "JsonlDataset", "path": f"{folder}/rows.jsonl", "max_seq_len": LENGTH}}},
        "Optimizer": {"name": "AdamW", "grad_clip": {"clip_norm": 1.0}},
    }
    config, meter = resolve(settings), Meter()
    EagerEngine(config, build_module(config), callbacks=[meter]).fit()
    return median(meter.unlimited), median(meter.limited)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layouts", nargs="*", metavar="LAYOUT", help=f"of {', '.join(LAYOUTS)}")
    layouts = parser.parse_args().layouts or list(LAYOUTS)
    if unknown := set(layouts) - set(LAYOUTS):
        parser.error(f"there is no layout {min(unknown)}")
    print("| Layout | Sent, MB | Step, s | On the slow link | Link busy | Hidden, by stalls | By step time |")
    print("|---" * 7 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        rows = np.random.default_rng(0).integers(0, MODEL["vocab_size"], (256, LENGTH)).tolist()
        Path(folder, "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
        variables = {"OMP_NUM_THREADS": "1", "GLOG_minloglevel": "1"}
        for layout in layouts:
            with contextlib.redirect_stdout(io.StringIO()):  # The ranks' logs.
                ranks = run_ranks(train, 2, layout, folder, device="standin", variables=variables, timeout=400)
            free, slow = (Step(*steps) for steps in np.mean(ranks, axis=0))
            hidden = 1 - (slow.stalled - free.stalled) / slow.busy, 1 - (slow.seconds - free.seconds) / slow.busy
            times = f"{free.seconds:.2f} | {slow.seconds:.2f} | {slow.busy / slow.seconds:.0%}"
            print(f"| {layout} | {slow.sent / 1e6:.1f} | {times} | {hidden[0]:.0%} | {hidden[1]:.0%} |", flush=True)


if __name__ == "__main__":
    main()
