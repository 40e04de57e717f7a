"""Starting contenders, and giving them the machine in turn."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from contenders.job import REPORT_MARK, Job
from ppfleetx.cli.launch.launcher import reserved_port

WARM_UP = 2
BENCHMARKS = Path(__file__).resolve().parents[1]
# ppfleetx tunes glibc in this way by itself, so the others get the same.
SHARED_SETTINGS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**62), "GLOO_SOCKET_IFNAME": "lo"}


def _rank_variables(job: Job, rank: int, port: int) -> dict[str, str]:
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

    def __init__(self, program: str, job: Job, threads: int, stack: contextlib.ExitStack) -> None:
        self.name, self.job = f"{program} {job.variant}".strip(), job
        self.reports: list[dict[str, float]] = []
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self._errors = Path(folder, "errors")
        port, errors = stack.enter_context(reserved_port()), stack.enter_context(self._errors.open("a"))
        command = [sys.executable, "-m", f"contenders.{program}", dataclasses.replace(job, folder=folder).to_argument()]
        path = os.pathsep.join(filter(None, [str(BENCHMARKS), str(BENCHMARKS.parent), os.environ.get("PYTHONPATH")]))
        environment = os.environ | SHARED_SETTINGS | {"OMP_NUM_THREADS": str(threads), "PYTHONPATH": path}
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
        """The median step. The first two, which compile and grow the heap, are left out."""
        return statistics.median(report["seconds"] for report in self.reports[WARM_UP:])

    @property
    def tokens_per_second(self) -> float:
        return self.job.batch * self.job.length / self.seconds


@contextlib.contextmanager
def started(entries: dict[str, tuple[str, Job]], threads: int) -> Iterator[dict[str, Contender]]:
    with contextlib.ExitStack() as stack:
        yield {name: Contender(program, job, threads, stack) for name, (program, job) in entries.items()}


def race(entries: dict[str, tuple[str, Job]], threads: int, rounds: int) -> dict[str, Contender]:
    """Each takes one step a round, so that a machine whose speed drifts treats all alike."""
    with started(entries, threads) as contenders:
        for _ in range(WARM_UP + rounds):
            for contender in contenders.values():
                contender.step()
    training = [contender for contender in contenders.values() if contender.reports[0]["weights"]]
    if len({contender.reports[0]["weights"] for contender in training}) > 1:
        sys.exit(f"The models differ in size: { {c.name: c.reports[0]['weights'] for c in training} }")
    for contender in training:
        if not abs(contender.reports[-1]["loss"] - math.log(contender.job.model.vocab)) < 1:
            sys.exit(
                f"{contender.name} has the loss {contender.reports[-1]['loss']}, which is not that of random tokens."
            )
    return contenders
