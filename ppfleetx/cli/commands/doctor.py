"""Show what this machine offers, compare an accelerator's fused operations with plain ones, and train on two ranks."""

from __future__ import annotations

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ppfleetx import __version__, device
from ppfleetx.backend import require_paddle
from ppfleetx.log import report

_SELF_TEST_SECONDS = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--no-self-test", action="store_true", help="start no ranks")


def run(args: argparse.Namespace) -> int:
    device.prepare_process()
    require_paddle()
    kind = device.select("auto")
    from ppfleetx.ops import fusion

    fusion.disabled()  # A misspelt name is an error before anything is printed.
    for label, value in _facts(kind):
        report(f"{label + ':':<20}{value}")
    agree, passed = kind == "cpu" or _compare_fused_ops(), True
    if not args.no_self_test:
        passed, words = _self_test(kind if _count(kind) > 1 else "cpu")
        report(f"{'Two ranks:':<20}{words}")
    return 0 if agree and passed else 1


def _count(kind: str) -> int:
    import paddle

    names = {*paddle.device.get_available_device(), *(paddle.device.get_available_custom_device() or ())}
    return sum(name.partition(":")[0] == kind for name in names)


def _facts(kind: str) -> Iterator[tuple[str, str]]:
    import paddle

    from ppfleetx.ops import gpu, paddle_amp
    from ppfleetx.ops.native.library import kernels, why_no_kernels
    from ppfleetx.ops.peak_flops import matrix_rate

    gpus = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
    build = f"CUDA {paddle.version.cuda()}" if paddle.is_compiled_with_cuda() else "no CUDA"
    yield "ppfleetx", f"{__version__} on Python {platform.python_version()}, {platform.platform()}"
    yield "Paddle", f"{paddle.__version__}, commit {paddle.version.commit[:8]}, built with {build}"
    yield "Device", device.describe()
    yield "GPUs", ", ".join(paddle.device.cuda.get_device_name(index) for index in range(gpus)) or "none"
    if kind == "gpu":
        yield "Compute capability", "{}.{}".format(*paddle.device.cuda.get_device_capability())
    if kind != "cpu":
        yield "Accelerators", f"{_count(kind)} of the kind {kind}"
        answers = (
            f"{dtype} {'works' if paddle_amp.supports(dtype) else 'is refused'}" for dtype in ("bfloat16", "float16")
        )
        yield "Mixed precision", ", ".join(answers)
    yield "Threads", f"{device.threads()} on {device.allowed_cores()} allowed cores; OMP_NUM_THREADS changes that"
    if (memory := device.available_memory()) is not None:
        yield "Available memory", f"{memory / 2**30:.1f} GiB"

    library = kernels()
    yield "CPU kernels", f"on: {Path(library._name).name}" if library else f"off: {why_no_kernels()}"
    if not library:
        yield "CPU bfloat16", "no faster than float32: it needs the CPU kernels"
    elif device.processor_has("avx512_bf16"):
        yield "CPU bfloat16", "on: the processor multiplies it"
    else:
        yield "CPU bfloat16", "no faster than float32: the processor lacks avx512_bf16"
    is_amd = device.processor().get("vendor_id") == "AuthenticAMD"
    yield "MKL's AVX2 path", "on" if os.environ.get("MKL_DEBUG_CPU_TYPE") == "5" else _off(is_amd)
    yield "GPU fused ops", "on" if gpu.takes(paddle.zeros([1])) else "off: there is no GPU in use"
    rates = (f"{matrix_rate(dtype) / 1e9:,.0f} GFLOP/s in {dtype}" for dtype in ("float32", "bfloat16"))
    if device.is_cpu():
        yield "Matmuls", ", ".join(rates)


def _off(is_amd: bool) -> str:
    return "off: no AVX2, or MKL_DEBUG_CPU_TYPE is set" if is_amd else "off: only AMD processors need it"


def _compare_fused_ops() -> bool:
    """Print a Markdown table, a row at a time, so that a crash shows which operation caused it."""
    from ppfleetx.ops import fusion, self_check

    def line(*cells: str) -> None:
        report("| " + " | ".join(map(str.ljust, cells, (13, 15, 9, 7, 8, 7, 9))) + " |")

    report("\nFused operations against their plain forms. Each error is a share of the largest value.\n")
    line("Operation", "Form", "Precision", "Forward", "Backward", "Limit", "Result")
    line(*["---"] * 7)
    failed = set()
    for row in self_check.compare():
        numbers = (row.forward, row.backward, None if row.forward is None else self_check.LIMITS[row.dtype])
        cells = ("" if number is None else f"{number:.1e}" for number in numbers)
        line(row.name, row.form, row.dtype, *cells, row.result.replace("|", "/"))
        if row.failed:
            failed.add(row.name)
    report("")
    if failed:
        names = ",".join(sorted(failed | fusion.disabled()))
        report(f"To run without those that failed, set {fusion.VARIABLE}={names} on every node.\n")
    return not failed


def _self_test(kind: str) -> tuple[bool, str]:
    """`ppfleetx verify` on a tiny model, split by tensor parallelism."""
    with tempfile.TemporaryDirectory() as name:
        rows, config = Path(name, "rows.jsonl"), Path(name, "config.yaml")
        rows.write_text("".join(json.dumps({"input_ids": list(range(row, 16))}) + "\n" for row in range(4)))
        sizes = {"vocab_size": 33, "hidden_size": 32, "num_layers": 2, "num_attention_heads": 2}
        settings = {
            "Global": {"device": kind, "global_batch_size": 4},
            "Engine": {"save_load": {"output_dir": name}},
            "Distributed": {"mp_degree": 2, "timeout": _SELF_TEST_SECONDS},
            "Model": {"module": "GPTModule", **sizes},
            "Data": {"Train": {"dataset": {"name": "JsonlDataset", "path": str(rows), "max_seq_len": 16}}},
            "Optimizer": {"name": "SGD", "lr": {"learning_rate": 0.1}},
        }
        config.write_text(json.dumps(settings))
        command = [sys.executable, "-m", "ppfleetx", "verify", "-c", str(config), "--nproc", "2", "--steps", "2"]
        try:
            result = subprocess.run(command, capture_output=True, text=True, timeout=_SELF_TEST_SECONDS)
        except subprocess.TimeoutExpired:
            return False, f"no answer in {_SELF_TEST_SECONDS} s"
    if result.returncode:
        return False, f"failed:\n{result.stdout}{result.stderr}"
    return True, f"passed: two {kind.upper()} ranks give the result of one process"
