"""Training speed and memory, against PyTorch, JAX and plain Paddle. Needs the `peers` extra.

    python benchmarks/speed.py [--device gpu] [--avx2] [--parts training memory ...] [--models small gpt2 smollm2]

Each contender runs in its own process, with the same weights, rows, precision, threads and allocator settings.
They take whole steps in turn, clipping and AdamW included, and a figure is the median step.
"""

from __future__ import annotations

import argparse
import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

from contenders.inputs import write_pretraining_inputs
from contenders.job import Job, Model
from contenders.race import AVX2_SETTINGS, BENCHMARKS, WARM_UP, describe_machine, loss_gap, print_row, race

from ppfleetx import device

JOBS = {
    "small": Job(Model(6, 384, 6, 6, 1536, 8192), batch=8, length=256),
    "gpt2": Job(Model(12, 768, 12, 12, 3072, 50257), batch=1, length=1024),
    "smollm2": Job(Model(30, 576, 9, 3, 1536, 49152, llama=True), batch=1, length=1024),
    # The blocks of Qwen3-0.6B, with a quarter of its layers and a smaller vocabulary.
    "qwen3": Job(Model(7, 1024, 16, 8, 3072, 32768, llama=True, qwen3_head_dim=128), batch=1, length=1024),
}
JOBS["gpt2-dropout"] = dataclasses.replace(JOBS["gpt2"], dropout=0.1)
PYTORCH = ("eager", "compiled", "eager-oneDNN", "compiled-oneDNN")
LAYOUTS = {
    "ours": ("dp2", "mp2", "pp2", "stage 1", "stage 2", "stage 3"),
    "pytorch": ("DDP", "FSDP stage 2", "FSDP", "FSDP tuned"),
}


def jobs(args: argparse.Namespace, name: str, *dtypes: str, **changes: object) -> Iterator[Job]:
    """In each precision. Their inputs last until the loop ends."""
    job = dataclasses.replace(JOBS[name], device=args.device, **changes)
    with tempfile.TemporaryDirectory() as folder:
        write_pretraining_inputs(job, folder)
        yield from (dataclasses.replace(job, dtype=dtype, inputs=folder) for dtype in dtypes or args.dtypes)


def entry(program: str, job: Job, variant: str = "", **changes: object) -> tuple[str, Job]:
    return program, dataclasses.replace(job, variant=variant, **changes)


def pytorch(args: argparse.Namespace, job: Job) -> dict[str, tuple[str, Job]]:
    """Only in float32 on CPU is there a choice of the library for matmuls."""
    chooses = job.dtype == "float32" and job.device == "cpu"
    modes = {mode if chooses else mode.removesuffix("-oneDNN"): mode for mode in args.pytorch}
    return {f"PyTorch {mode}": entry("pytorch", job, variant) for variant, mode in modes.items()}


def training(args: argparse.Namespace) -> None:
    """Tokens a second, and the share of the machine's matrix rate that the model's products amount to."""
    columns = ["ppfleetx", *(f"PyTorch {mode}" for mode in args.pytorch), *args.others]
    print_row("Model", "Precision", *columns, "Against the best", "Loss gap", "GFLOP/s", heading=True)
    for name in args.models:
        for job in jobs(args, name):
            entries = {"rate": entry("ours", job, "matrix rate"), "ppfleetx": entry("ours", job), **pytorch(args, job)}
            # On CPU, Paddle ignores a request for bfloat16.
            if "Paddle" in args.others and (job.dtype == "float32" or job.device != "cpu") and not job.dropout:
                entries["Paddle"] = entry("plain_paddle", job)
            if "JAX" in args.others and job.dtype == "float32" and job.device == "cpu" and not job.dropout:
                entries["JAX"] = entry("plain_jax", job)
            results = race(entries, args.threads, WARM_UP + args.rounds * (2 if name == "small" else 1))
            rate = max(report["rate"] for report in results.pop("rate").reports)
            gap = "" if job.dropout else f"{loss_gap(results.values(), job.dtype):.0e}"
            cells = {
                who: f"{result.tokens_per_second:,.0f} ({job.flops() / result.seconds / rate:.0%})"
                for who, result in results.items()
            }
            ours = results.pop("ppfleetx")
            ratio = f"{min(result.seconds for result in results.values()) / ours.seconds:.2f} x"
            print_row(name, job.dtype, *(cells.get(who, "") for who in columns), ratio, gap, f"{rate / 1e9:,.0f}")


def memory(args: argparse.Namespace) -> None:
    """Peak memory of GPT-2 over two steps of 4 x 1,024 tokens: resident on CPU, allocated on a GPU."""
    for job in jobs(args, "gpt2", batch=4, small_heap=True):
        peaks = {
            who: race({who: contender}, args.threads, 2)[who].reports[-1]["memory"]
            for who, contender in {"ppfleetx": entry("ours", job), **pytorch(args, job)}.items()
        }
        ratio = peaks["ppfleetx"] / min(peaks[peer] for peer in pytorch(args, job))
        figures = ", ".join(f"{who} {peak / 1e9:.2f} GB" for who, peak in peaks.items())
        print(f"{job.dtype}: {ratio:.2f} x PyTorch's least; {figures}")


def length(args: argparse.Namespace) -> None:
    """What the small model keeps for the backward pass of one sequence, and the process's peak."""
    for tokens in (1024, 2048, 4096, 8192):
        for job in jobs(args, "small", args.dtypes[-1], batch=1, length=tokens):
            report = race({"": entry("ours", job, "bare loop")}, args.threads, 2)[""].reports[-1]
            kept, peak = report["activations"], report["memory"]
            figures = f"{kept / 1e6:,.0f} MB, {kept / tokens / 1e3:.1f} kB a token; peak {peak / 1e6:,.0f} MB"
            print(f"{tokens} tokens, {job.dtype}: {figures}")


def overhead(args: argparse.Namespace) -> None:
    """The engine, with data loading and logging, against a bare loop: one small model takes steps of each in turn."""
    for job in jobs(args, "small", args.dtypes[-1]):
        # In one process, since two of the same program differ by more than the engine costs.
        reports = race({"": entry("ours", job, "alternating")}, args.threads, 2 + 40 * args.rounds)[""].reports
    engine, bare = ([report["seconds"] for report in reports[first::2]] for first in (2, 3))
    ratio = statistics.median(one / other for one, other in zip(engine, bare, strict=True))
    print(f"{job.dtype}: {ratio - 1:+.1%} on {1e3 * statistics.median(bare):.0f} ms, the median of {len(bare)} pairs")


def layouts(args: argparse.Namespace) -> None:
    """Two ranks against one, at one thread a rank: the small model, 16 rows a step in micro-batches of 2."""
    for job, (program, known) in (
        (job, item) for job in jobs(args, "small", args.dtypes[0], batch=16, micro_batch=2) for item in LAYOUTS.items()
    ):
        if not (variants := [name for name in known if name in args.layouts]):
            continue
        entries = {"one rank": entry(program, job)} | {name: entry(program, job, name, ranks=2) for name in variants}
        results = race(entries, 1, WARM_UP + 2 * args.rounds)
        speeds = {name: result.tokens_per_second for name, result in results.items()}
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
        "--layouts": [name for names in LAYOUTS.values() for name in names],
        "--dtypes": ("float32", "bfloat16"),
    }.items():
        parser.add_argument(option, nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--models", nargs="+", choices=JOBS, default=[name for name in JOBS if name != "qwen3"])
    parser.add_argument("--others", nargs="*", choices=["JAX", "Paddle"], default=["JAX", "Paddle"])
    parser.add_argument("--pytorch", nargs="+", choices=PYTORCH, help="by default those that can be the fastest here")
    parser.add_argument("--avx2", action="store_true", help="hold every contender to AVX2")
    args = parser.parse_args()
    if min(args.rounds, args.threads) < 1:
        parser.error("--rounds and --threads must be positive")
    machine = describe_machine(args.threads, "torch", *["jax"] * ("JAX" in args.others))
    if args.pytorch is None and device.processor().get("vendor_id") == "AuthenticAMD":
        # There MKL uses only AVX2, at about oneDNN's rate for that.
        args.pytorch = PYTORCH[2:] if device.processor_has("avx512f") and not args.avx2 else PYTORCH
    args.pytorch = args.pytorch or PYTORCH[:2]
    if args.avx2 and device.processor_has("avx512f"):
        os.environ.update(AVX2_SETTINGS)
        machine += "; all held to AVX2"
    device.prepare_process()  # Plain Paddle inherits the MKL setting that doubles its speed on AMD.
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{args.device}; {machine}")
    for name in args.parts:
        print(f"\n{PARTS[name].__doc__}\n")
        PARTS[name](args)


if __name__ == "__main__":
    main()
