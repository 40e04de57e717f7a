"""Training speed and memory, against plain Paddle and PyTorch. Needs torch, and transformers for `decoding`.

    python benchmarks/speed.py [--device gpu] [--parts training memory ...] [--models small gpt2 smollm2]

Each contender runs in its own process, with the same model, batch, precision, threads and allocator settings. They
take whole steps in turn, clipping and AdamW included, and a figure is the median step.
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib.metadata
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from contenders.job import Job, Model
from contenders.race import BENCHMARKS, race

from ppfleetx import device

JOBS = {
    "small": Job(Model(6, 384, 6, 6, 1536, 8192), batch=8, length=256),
    "gpt2": Job(Model(12, 768, 12, 12, 3072, 50257), batch=1, length=1024),
    "smollm2": Job(Model(30, 576, 9, 3, 1536, 49152, llama=True), batch=1, length=1024),
}
JOBS["gpt2-dropout"] = dataclasses.replace(JOBS["gpt2"], dropout=0.1)
LAYOUTS = {
    "ours": ("dp2", "mp2", "pp2", "stage 1", "stage 2", "stage 3"),
    "pytorch": ("DDP", "FSDP stage 2", "FSDP", "FSDP tuned"),
}


def jobs(args: argparse.Namespace, name: str, **changes: object) -> Iterator[Job]:
    return (dataclasses.replace(JOBS[name], dtype=dtype, device=args.device, **changes) for dtype in args.dtypes)


def entry(program: str, job: Job, variant: str = "", **changes: object) -> tuple[str, Job]:
    return program, dataclasses.replace(job, variant=variant, **changes)


def peers(args: argparse.Namespace, job: Job) -> dict[str, tuple[str, Job]]:
    return {f"PyTorch {mode}": entry("pytorch", job, mode) for mode in args.pytorch}


def training(args: argparse.Namespace) -> None:
    """Tokens a second, and the share of the machine's matrix rate that the model's products amount to."""
    for name in args.models:
        for job in jobs(args, name):
            entries = {"rate": entry("ours", job, "matrix rate"), "ppfleetx": entry("ours", job), **peers(args, job)}
            # On CPU, Paddle ignores a request for bfloat16.
            if (job.dtype == "float32" or job.device != "cpu") and not job.dropout:
                entries["plain Paddle"] = entry("plain_paddle", job)
            results = race(entries, args.threads, args.rounds * (2 if name == "small" else 1))
            rate = max(report["rate"] for report in results.pop("rate").reports)
            best = max(results[peer].tokens_per_second for peer in peers(args, job))
            figures = (
                f"{who} {result.tokens_per_second:,.0f} ({job.flops() / result.seconds / rate:.0%})"
                for who, result in results.items()
            )
            ratio = results["ppfleetx"].tokens_per_second / best
            print(f"{name} {job.dtype}: {ratio:.2f} x PyTorch's best; {', '.join(figures)}; {rate / 1e9:,.0f} GFLOP/s")


def memory(args: argparse.Namespace) -> None:
    """Peak memory of GPT-2 over two steps of 4 x 1,024 tokens: resident on CPU, allocated on a GPU."""
    for job in jobs(args, "gpt2", batch=4):
        peaks = {
            who: race({who: contender}, args.threads, 0)[who].reports[-1]["memory"]
            for who, contender in {"ppfleetx": entry("ours", job), **peers(args, job)}.items()
        }
        ratio = peaks["ppfleetx"] / min(peaks[peer] for peer in peers(args, job))
        figures = ", ".join(f"{who} {peak / 1e9:.2f} GB" for who, peak in peaks.items())
        print(f"{job.dtype}: {ratio:.2f} x PyTorch's least; {figures}")


def length(args: argparse.Namespace) -> None:
    """What the small model keeps for the backward pass of one sequence, and the process's peak."""
    for tokens in (1024, 2048, 4096, 8192):
        job = list(jobs(args, "small", batch=1, length=tokens))[-1]
        report = race({"": entry("ours", job, "bare loop")}, args.threads, 0)[""].reports[-1]
        kept, peak = report["activations"], report["memory"]
        figures = f"{kept / 1e6:,.0f} MB, {kept / tokens / 1e3:.1f} kB a token; peak {peak / 1e6:,.0f} MB"
        print(f"{tokens} tokens, {job.dtype}: {figures}")


def overhead(args: argparse.Namespace) -> None:
    """The engine, with data loading and logging, against a bare loop: one small model takes steps of each in turn."""
    job = list(jobs(args, "small"))[-1]
    # In one process, since two of the same program differ by more than the engine costs.
    reports = race({"": entry("ours", job, "alternating")}, args.threads, 40 * args.rounds)[""].reports
    engine, bare = ([report["seconds"] for report in reports[first::2]] for first in (2, 3))
    ratio = statistics.median(one / other for one, other in zip(engine, bare, strict=True))
    print(f"{job.dtype}: {ratio - 1:+.1%} on {1e3 * statistics.median(bare):.0f} ms, the median of {len(bare)} pairs")


def layouts(args: argparse.Namespace) -> None:
    """Two ranks against one, at one thread a rank: the small model, 16 rows a step in micro-batches of 2."""
    job = next(jobs(args, "small", batch=16, micro_batch=2))
    for program, known in LAYOUTS.items():
        if not (variants := [name for name in known if name in args.layouts]):
            continue
        entries = {"one rank": entry(program, job)} | {name: entry(program, job, name, ranks=2) for name in variants}
        speeds = {name: result.tokens_per_second for name, result in race(entries, 1, 2 * args.rounds).items()}
        figures = ", ".join(
            f"{name} {speed:,.0f} ({speed / speeds['one rank']:.2f} x)" for name, speed in speeds.items()
        )
        print(f"{'ppfleetx' if program == 'ours' else 'PyTorch'}, {job.dtype}: {figures}")


def decoding(args: argparse.Namespace) -> None:
    """Greedy decoding, from decoding.py. It downloads SmolLM2-135M."""
    for dtype in args.dtypes:
        options = ["--device", args.device, "--dtype", dtype, "--rounds", str(args.rounds)]
        subprocess.run([sys.executable, BENCHMARKS / "decoding.py", *options], check=True)


PARTS = {part.__name__: part for part in (training, memory, length, overhead, layouts, decoding)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--threads", type=int, default=device.threads())
    parser.add_argument("--rounds", type=int, default=3)
    for option, choices in {
        "--parts": PARTS,
        "--models": JOBS,
        "--layouts": [name for names in LAYOUTS.values() for name in names],
        "--dtypes": ("float32", "bfloat16"),
        "--pytorch": ("eager", "compiled"),
    }.items():
        parser.add_argument(option, nargs="+", choices=list(choices), default=list(choices))
    args = parser.parse_args()
    if min(args.rounds, args.threads) < 1:
        parser.error("--rounds and --threads must be positive")
    try:
        torch_version = importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        parser.error("PyTorch is not installed. Run: python -m pip install torch transformers")
    device.prepare_process()  # Plain Paddle inherits the MKL setting that doubles its speed on AMD.
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{args.device}; {device.processor().get('model name')}, {args.threads} threads; torch {torch_version}")
    for name in args.parts:
        print(f"\n{PARTS[name].__doc__}")
        PARTS[name](args)


if __name__ == "__main__":
    main()
