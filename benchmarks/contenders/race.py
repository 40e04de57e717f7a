"""Starting contenders, and giving them the machine in turn."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from contenders.job import REPORT_MARK, Job, Task
from ppfleetx import device
from ppfleetx.cli.launch.launcher import reserved_port

WARM_UP = 1
BENCHMARKS = Path(__file__).resolve().parents[1]
# ppfleetx keeps freed memory and gets huge pages by itself, so the others get the same.
FAST_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62), "THP_MEM_ALLOC_ENABLE": "1"}
AVX2_SETTINGS = {
    "PPFLEETX_KERNELS": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",  # Inductor follows it.
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def _without_avx512(folder: str) -> dict[str, str]:
    """XLA's flag does not reach YNNPACK, its library for matmuls. Turning that off would slow it by a fifth."""
    library = f"{folder}/hide_avx512.so"
    subprocess.run(["cc", "-shared", "-fPIC", BENCHMARKS / "contenders/hide_avx512.c", "-o", library], check=True)
    return {"LD_PRELOAD": library}


def _rank_variables(job: Job | Task, rank: int, port: int) -> dict[str, str]:
    if job.ranks == 1:
        return {}
    address = f"127.0.0.1:{port}"
    return {
        **dict.fromkeys(("RANK", "PADDLE_TRAINER_ID", "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"), str(rank)),
        **dict.fromkeys(("PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_SIZE"), str(job.ranks)),
        **dict.fromkeys(("PADDLE_MASTER", "PADDLE_CURRENT_ENDPOINT"), address),
        "PADDLE_TRAINER_ENDPOINTS": ",".join([address] * job.ranks),
        "PADDLE_DISTRI_BACKEND": "gloo" if job.device == "cpu" else "nccl",
        "FLAGS_selected_gpus": str(rank),
    }


class Contender:
    """The processes of one program, which train a step whenever `step` is called."""

    def __init__(self, program: str, job: Job | Task, threads: int, stack: contextlib.ExitStack) -> None:
        self.name, self.job = f"{program} {job.variant}".strip(), job
        self.reports: list[dict[str, float]] = []
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._errors = Path(folder, "errors")
        port, errors = stack.enter_context(reserved_port()), stack.enter_context(self._errors.open("a"))
        argument = json.dumps(dataclasses.asdict(job) | {"folder": folder})
        command = [sys.executable, "-m", f"contenders.{program}", argument]
        path = os.pathsep.join(filter(None, [str(BENCHMARKS), str(BENCHMARKS.parent), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
        if not (program.startswith("ours") or getattr(job, "small_heap", False)):
            environment |= FAST_HEAP
        if program == "plain_jax":  # It has no setting of its own for huge pages. Compiled PyTorch crashed with this.
            environment["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
        if program == "plain_jax" and AVX2_SETTINGS.items() <= environment.items():
            environment |= _without_avx512(folder)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors, "text": True, "cwd": folder}
        self._ranks = []
        for rank in range(job.ranks):
            process = subprocess.Popen(command, env=environment | _rank_variables(job, rank, port), **pipes)
            self._ranks.append(stack.enter_context(process))
            stack.callback(process.kill)

    def step(self) -> None:
        for process in self._ranks:
            process.send_signal(signal.SIGCONT)
            with contextlib.suppress(BrokenPipeError):
                os.write(process.stdin.fileno(), b"go\n")
        reports = []
        for process in self._ranks:
            line = next((line for line in process.stdout if line.startswith(REPORT_MARK)), None)
            if line is None:
                sys.exit(f"{self.name} failed:\n{self._errors.read_text()[-3000:]}")
            reports.append(json.loads(line.removeprefix(REPORT_MARK)))
        self.reports.append(max(reports, key=lambda report: report["seconds"]))
        # Idle OpenMP and gloo threads spin and poll, which would be at the next contender's cost.
        for process in self._ranks:
            process.send_signal(signal.SIGSTOP)

    @property
    def seconds(self) -> float:
        """The median step. The first, which compiles and grows the heap, is left out."""
        return statistics.median(report["seconds"] for report in self.reports[WARM_UP:])

    @property
    def tokens_per_second(self) -> float:
        return self.job.batch * self.job.length / self.seconds


@contextlib.contextmanager
def started(entries: Mapping[str, tuple[str, Job | Task]], threads: int) -> Iterator[dict[str, Contender]]:
    with contextlib.ExitStack() as stack:
        yield {name: Contender(program, job, threads, stack) for name, (program, job) in entries.items()}


def race(entries: Mapping[str, tuple[str, Job | Task]], threads: int, steps: int) -> dict[str, Contender]:
    """Each takes one step a round, so that a machine whose speed drifts treats all alike."""
    with started(entries, threads) as contenders:
        for _ in range(steps):
            for contender in contenders.values():
                contender.step()
    training = [contender for contender in contenders.values() if contender.reports[0]["weights"]]
    if len({contender.reports[0]["weights"] for contender in training}) > 1:
        sys.exit(f"The models differ in size: { {c.name: c.reports[0]['weights'] for c in training} }")
    return contenders


def loss_gap(contenders: Iterable[Contender], dtype: str) -> float:
    """The most that losses differ at any step. Beyond rounding, the contenders are not doing the same work."""
    losses = {contender.name: [report["loss"] for report in contender.reports] for contender in contenders}
    gap = float(np.ptp(list(losses.values()), axis=0).max())
    if not gap < (1e-3 if dtype == "float32" else 0.1):
        sys.exit(f"The losses differ by {gap:.2g}: {losses}")
    return gap


def print_row(*cells: str, heading: bool = False) -> None:
    print(f"| {' | '.join(cells)} |" + ("\n" + "|---" * len(cells) + "|" if heading else ""), flush=True)


def describe_machine(threads: int, *packages: str) -> str:
    try:
        versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    except importlib.metadata.PackageNotFoundError as error:
        sys.exit(f'{error.name} is not installed. Run: pip install ".[peers]"')
    cpu = device.processor()
    name = f"{cpu.get('model name')} (family {cpu.get('cpu family')}, model {cpu.get('model')})"
    return f"{name}, {'AVX-512' if device.processor_has('avx512f') else 'AVX2'}, {threads} threads; {versions}"
