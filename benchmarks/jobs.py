"""Whole jobs, against TRL and transformers. Needs the `peers` extra, and downloads SmolLM2-135M-Instruct.

    python benchmarks/jobs.py [--jobs lora dpo grpo moe] [--dtype bfloat16]
    python benchmarks/jobs.py --jobs lora --theirs "micro_batch=1" "micro_batch=4 padding_free compiled"

Both sides run in their own processes, start from the same weights, and take the same updates in turn. A figure is the
mean of the steps after the first. With several settings for a side, its fastest counts. Both take `micro_batch=N`. Ours
takes `packing`; theirs take `oneDNN`, `compiled`, `padding_free`, `experts=NAME`, `cache=NAME` and `continuous`.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from contenders.inputs import write_task_inputs
from contenders.job import Task
from contenders.race import WARM_UP, Contender, describe_machine, loss_gap, print_row, race

from ppfleetx import device


class Case(NamedTuple):
    title: str
    peer: str
    batch: int
    learning_rate: float
    steps: int
    theirs: list[str]
    """The fastest of the settings that were tried."""


CASES = {
    "lora": Case("LoRA, 8 chats", "SFTTrainer", 8, 2e-4, 3, ["micro_batch=1"]),
    "dpo": Case("DPO with LoRA, 4 pairs", "DPOTrainer", 4, 5e-5, 3, ["micro_batch=1"]),
    "grpo": Case("GRPO, 2 prompts with 8 samples", "GRPOTrainer", 2, 1e-6, 2, ["micro_batch=4"]),
    "moe": Case("MoE, 8 rows of 256", "Trainer", 8, 1e-4, 8, ["experts=grouped_mm", "experts=grouped_mm compiled"]),
}


def mean(contender: Contender, what: str = "seconds") -> float:
    return statistics.mean(report[what] for report in contender.reports[WARM_UP:])


def compare(kind: str, args: argparse.Namespace) -> None:
    case = CASES[kind]
    steps = WARM_UP + (args.steps or case.steps)
    slow_mkl = args.dtype == "float32" and device.processor().get("vendor_id") == "AuthenticAMD"
    variants = {
        "ours_task": args.ours,
        "hugging_face": args.theirs or [one + " oneDNN" * slow_mkl for one in case.theirs],
    }
    with tempfile.TemporaryDirectory() as folder:
        model, data = write_task_inputs(kind, (steps + 1) * case.batch, folder)
        entries = {
            f"{program} {variant}": (
                program,
                Task(kind, model, data, case.batch, case.learning_rate, args.dtype, variant),
            )
            for program in variants
            for variant in variants[program]
        }
        results = race(entries, args.threads, steps)
    ours, theirs = (
        sorted((results[f"{program} {variant}"] for variant in variants[program]), key=mean) for program in variants
    )
    if kind == "grpo":  # The two draw different samples.
        check = f"{mean(ours[0], 'sampled'):.1f} and {mean(theirs[0], 'sampled'):.1f} tokens a sample"
    else:
        check = f"Losses within {loss_gap(results.values(), args.dtype):.0e}"
    cells = (
        "; ".join(f"{mean(one):.2f} s" + (f" ({one.job.variant})" if one.job.variant else "") for one in side)
        for side in (ours, theirs)
    )
    print_row(case.title, case.peer, *cells, f"{mean(theirs[0]) / mean(ours[0]):.2f} x", check)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--threads", type=int, default=device.threads())
    parser.add_argument("--steps", type=int, help="timed steps; by default 2 to 8, by the job")
    parser.add_argument("--ours", nargs="+", default=[""], metavar="SETTINGS")
    parser.add_argument("--theirs", nargs="+", metavar="SETTINGS")
    args = parser.parse_args()
    if args.threads < 1 or (args.steps is not None and args.steps < 1):
        parser.error("--steps and --threads must be positive")
    print(f"{args.dtype}; {describe_machine(args.threads, 'torch', 'transformers', 'trl', 'peft')}\n")
    print_row("An update of", "Peer", "ppfleetx", "Peer's time", "Ratio", "Same work", heading=True)
    for kind in args.jobs:
        compare(kind, args)


if __name__ == "__main__":
    main()
