"""Memory per rank in each layout, beside theory: GPT-2 124M with AdamW in float32, on CPU ranks.

    python benchmarks/memory.py [--ranks 2] [--length 128] [--only "stage 3" ...]

Each layout is a real `ppfleetx train` job of two updates. It needs about 3 GB for each rank.
"""

from __future__ import annotations

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

from ppfleetx import device
from ppfleetx.core import Callback
from ppfleetx.distributed import topology

VOCABULARY, POSITIONS, WIDTH, LAYERS = 50304, 1024, 768, 12
TOKENS = VOCABULARY * WIDTH
BLOCK = 12 * WIDTH**2 + 13 * WIDTH
PARAMETERS = TOKENS + POSITIONS * WIDTH + LAYERS * BLOCK + 2 * WIDTH
MIB = 2**20


class Meter(Callback):
    """Writes down the fullest rank's figures after the second update, and ends the job before it saves."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)

    def on_step_end(self, engine: Any, step: Any) -> None:
        if step.step < 2:
            return
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        mine = (device.allocated_memory(), device.peak_memory(), resident)
        world = topology.current().world
        figures = [max(column) for column in zip(*world.gather(mine), strict=True)]
        if world.rank == 0:
            self.path.write_text(json.dumps(figures))
        raise SystemExit(0)


def layouts(ranks: int) -> dict[str, tuple[dict[str, Any], tuple[float, float, float]]]:
    """Each layout, and the fullest rank's count of weights, of gradients and of each moment, in theory."""

    def stage(number: int) -> dict[str, Any]:
        return {"sharding": {"sharding_degree": ranks, "sharding_stage": number}}

    whole, share = PARAMETERS, PARAMETERS / ranks
    # The first stage and the last both hold the token embedding.
    staged = TOKENS + POSITIONS * WIDTH + -(-LAYERS // ranks) * BLOCK
    return {
        "one process": ({}, (whole, whole, whole)),
        "dp": ({"dp_degree": ranks}, (whole, whole, whole)),
        "stage 1": (stage(1), (whole, whole, share)),
        "stage 2": (stage(2), (whole, share, share)),
        "stage 3": (stage(3), (share, share, share)),
        "mp": ({"mp_degree": ranks}, (share, share, share)),
        "pp": ({"pp_degree": ranks}, (staged, staged, staged)),
    }


def measure(layout: dict[str, Any], ranks: int, length: int) -> list[int]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        row = json.dumps({"input_ids": [index * 7919 % VOCABULARY for index in range(length)]})
        (folder / "rows.jsonl").write_text(f"{row}\n" * 4 * ranks)
        config = {
            "Global": {"device": "cpu", "local_batch_size": 2, "micro_batch_size": 1},
            "Engine": {
                "max_steps": 2,
                "save_load": {"output_dir": str(folder / "run")},
                "callbacks": [{"name": f"{Path(__file__).resolve()}:Meter", "path": str(folder / "figures.json")}],
            },
            "Distributed": layout,
            "Model": {
                "module": "GPTModule",
                "vocab_size": VOCABULARY,
                "max_position_embeddings": POSITIONS,
                "hidden_size": WIDTH,
                "num_layers": LAYERS,
                "num_attention_heads": 12,
            },
            "Data": {
                "Train": {
                    "dataset": {"name": "JsonlDataset", "path": str(folder / "rows.jsonl"), "max_seq_len": length}
                }
            },
            "Optimizer": {"name": "AdamW", "lr": {"learning_rate": 1e-4}},
        }
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        command = [sys.executable, "-m", "ppfleetx", "train", "-c", str(folder / "config.yaml"), "--nproc", str(ranks)]
        job = subprocess.run(command, capture_output=True, text=True)
        if job.returncode:
            raise SystemExit(job.stderr)
        return list(json.loads((folder / "figures.json").read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--length", type=int, default=128, help="tokens in a micro-batch")
    parser.add_argument("--only", nargs="+", choices=list(layouts(2)), metavar="LAYOUT")
    args = parser.parse_args()

    print(f"{PARAMETERS / 1e6:.1f}M parameters, {args.ranks} ranks, {device.processor().get('model name')}; MiB\n")
    print("| Layout | Between updates: theory | measured | With gradients: theory | measured peak | Peak resident |")
    print("|---|---|---|---|---|---|")
    for name, (layout, (weights, gradients, moments)) in layouts(args.ranks).items():
        if args.only and name not in args.only:
            continue
        at_rest, peak, resident = measure(layout, args.ranks if layout else 1, args.length)
        kept = 4 * (weights + 2 * moments)
        figures = (kept, at_rest, kept + 4 * gradients, peak, resident)
        print(f"| {name} | " + " | ".join(f"{figure / MIB:,.0f}" for figure in figures) + " |", flush=True)


if __name__ == "__main__":
    main()
