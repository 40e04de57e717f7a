"""Kill or stop a training job at random moments, start it again each time, and compare it with an unbroken run.

    python benchmarks/faults.py --kills 100 --ranks 1 2
    python benchmarks/faults.py --kills 20 --model demo --signal TERM --alarms

Each rank runs `ppfleetx train` in a fork of a process that has imported Paddle, which saves seconds at every start.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ppfleetx.checkpoint import open_checkpoint
from ppfleetx.cli.launch.launcher import reserved_port
from ppfleetx.cli.launch.rank import die_with_parent
from ppfleetx.cli.main import main as ppfleetx_main
from ppfleetx.distributed.slices import Box

TIMEOUT_SECONDS = 120
NEVER = 10**9
ALARM_SECONDS = 0.002
# The sizes and the longest row. Only the demo's model has products large enough for all of oneDNN's kernels.
MODELS = {
    "tiny": ({"vocab_size": 2048, "hidden_size": 32, "num_layers": 2, "num_attention_heads": 2}, 16),
    "demo": ({"vocab_size": 4096, "hidden_size": 192, "num_layers": 4, "num_attention_heads": 6}, 128),
}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["ppfleetx.core", "ppfleetx.models", "ppfleetx.data.datasets.jsonl", "visualdl"])


class Fault(Exception):
    """The job did not survive."""


@dataclass
class Outcome:
    steps: int = 0
    kills: int = 0
    in_a_save: int = 0


def write_recipe(folder: Path, ranks: int, model: str) -> Path:
    """Dropout, shuffling, short epochs, a schedule, loss scaling, sharded moments and retention are all on."""
    draw = random.Random(0)
    sizes, length = MODELS[model]
    rows = ({"input_ids": draw.choices(range(2048), k=draw.randint(length // 4, length))} for _ in range(22))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    dataset = {"name": "JsonlDataset", "path": str(folder / "rows.jsonl"), "max_seq_len": length}
    schedule = {"max_lr": 0.01, "min_lr": 0.001, "warmup_rate": 0.05, "decay_steps": 200}
    recipe = {
        "Global": {"device": "cpu", "global_batch_size": 4, "micro_batch_size": 2},
        "Engine": {
            "logging_freq": 1,
            "mix_precision": {"enable": True, "dtype": "float16", "scale_growth_interval": 3},
            "save_load": {"save_steps": 2, "keep_last": 2},
        },
        "Distributed": {"sharding": {"sharding_degree": ranks}},
        "Model": {"module": "GPTModule", "max_position_embeddings": length, "hidden_dropout_prob": 0.1, **sizes},
        "Data": {"Train": {"dataset": dataset}},
        "Optimizer": {"name": "AdamW", "lr": {"name": "CosineAnnealingWithWarmupDecay", **schedule}},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def start_alarms() -> None:
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, ALARM_SECONDS, ALARM_SECONDS)


def be_rank(arguments: list[str], variables: dict[str, str], log: Path, alarms: bool) -> None:
    die_with_parent(os.getppid())
    os.environ.update(variables)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # As in a new process, before Paddle's import takes it.
    if alarms:
        start_alarms()
    sys.exit(ppfleetx_main(arguments))


class Job:
    """One start of the command."""

    def __init__(self, recipe: Path, run: Path, ranks: int, steps: int, alarms: bool = False) -> None:
        self._log = run.with_suffix(".log")
        self._log.write_text("")
        self._ranks, self._alarms = ranks, alarms
        self._arguments = ["train", "-c", str(recipe), "-o", f"Engine.max_steps={steps}"]
        self._arguments += ["-o", f"Engine.save_load.output_dir={run}"]

    def run(self, meanwhile: Callable[[Job], object] = lambda job: None) -> list[int | None]:
        """The ranks' exit codes. A rank whose peer is killed must end by itself."""
        with reserved_port() as port:
            self.processes = [
                _context.Process(
                    target=be_rank, args=(self._arguments, self._variables(rank, port), self._log, self._alarms)
                )
                for rank in range(self._ranks)
            ]
            for process in self.processes:
                process.start()
            try:
                meanwhile(self)
                self.wait_for(lambda: not any(process.is_alive() for process in self.processes), ending=True)
            finally:
                for process in self.processes:
                    process.kill()
                    process.join()
        return [process.exitcode for process in self.processes]

    def finish(self) -> None:
        if any(self.run()):
            raise self.fault("The job failed")

    def wait_for(self, condition: Callable[[], bool], ending: bool = False) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            if not ending and not all(process.is_alive() for process in self.processes):
                raise self.fault("The job ended before it was killed")
            if time.monotonic() > deadline:
                raise self.fault("The job hangs")
            time.sleep(0.002)

    def fault(self, what: str) -> Fault:
        return Fault(f"{what}. Its output ends:\n{self._log.read_text()[-3000:]}")

    def _variables(self, rank: int, port: int) -> dict[str, str]:
        address = f"127.0.0.1:{port}"
        return {
            "PADDLE_TRAINER_ID": str(rank),
            "PADDLE_TRAINERS_NUM": str(self._ranks),
            "PADDLE_MASTER": address,
            "PADDLE_CURRENT_ENDPOINT": address,
            "PADDLE_TRAINER_ENDPOINTS": ",".join([address] * self._ranks),
        }


def newest_step(run: Path) -> int:
    matches = (re.fullmatch(r"epoch_\d+_step_(\d+)", path.name) for path in run.iterdir())
    return max((int(match[1]) for match in matches if match), default=0)


def saves_under_way(run: Path) -> set[str]:
    return {path.name for path in run.iterdir() if path.name.startswith(".epoch_")}


def kill_once(job: Job, run: Path, draw: random.Random, start_seconds: float, number: int) -> None:
    """A fifth of the kills fall while the job starts and resumes, and the rest after it has committed a new step."""
    moment = draw.choices(["start", "training", "save"], [1, 1, 3])[0]
    step = newest_step(run)
    early = time.monotonic() + draw.random() * start_seconds if moment == "start" else math.inf
    job.wait_for(lambda: newest_step(run) > step or time.monotonic() > early)
    if moment == "save":
        earlier = saves_under_way(run)
        job.wait_for(lambda: bool(saves_under_way(run) - earlier))
    time.sleep(draw.random() * {"start": 0, "training": 0.1, "save": 0.01}[moment])
    job.wait_for(lambda: all(process.is_alive() for process in job.processes))
    # Ranks that have not met yet cannot notice each other's death; their launcher ends them.
    count = len(job.processes) if moment == "start" else draw.randint(1, len(job.processes))
    for process in draw.sample(job.processes, count):
        os.kill(process.pid, number)


def results(run: Path) -> dict[str, object]:
    checkpoint = open_checkpoint(run)
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    logged = [[line.get(key) for key in ("step", "loss", "grad_norm", "lr", "samples")] for line in lines]
    found: dict[str, object] = {"metrics.jsonl": logged, "loss scale": checkpoint.meta()}
    for source in (checkpoint.weights(), checkpoint.optimizer()):
        found |= {name: source.read(name, Box.whole(shape)).tobytes() for name, shape in source.shapes().items()}
    return found


def require_same(run: Path, unbroken: Path) -> None:
    ours, theirs = results(run), results(unbroken)
    if different := sorted(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)):
        raise Fault(f"The run differs from the unbroken one in {', '.join(different)}.")
    if debris := saves_under_way(run):
        raise Fault(f"The run has left {', '.join(debris)} behind.")


def survive(folder: Path, ranks: int, args: argparse.Namespace) -> Outcome:
    """Raises `Fault` unless the killed run ends bit for bit as the unbroken one."""
    recipe, run, outcome = write_recipe(folder, ranks, args.model), folder / "killed", Outcome()
    draw, number = random.Random(args.seed), signal.Signals[f"SIG{args.signal}"]
    run.mkdir()
    # The first start also loads Paddle, so the second is timed.
    for steps in (1, 2):
        started = time.monotonic()
        Job(recipe, folder / "timed", ranks, steps).finish()
    start_seconds = time.monotonic() - started
    for _ in range(args.kills):
        step, debris = newest_step(run), saves_under_way(run)
        job = Job(recipe, run, ranks, NEVER, args.alarms)
        codes = job.run(lambda job: kill_once(job, run, draw, start_seconds, number))
        if not {-number, 128 + number} & set(codes):
            raise job.fault(f"The job ended with {codes}, and not for its signal")
        if newest_step(run) < step or list(run.glob("*.damaged*")):
            raise job.fault("A checkpoint was lost or damaged")
        outcome.kills += 1
        outcome.in_a_save += bool(saves_under_way(run) - debris)
    outcome.steps = newest_step(run) + 3
    Job(recipe, run, ranks, outcome.steps, args.alarms).finish()
    Job(recipe, folder / "unbroken", ranks, outcome.steps).finish()
    require_same(run, folder / "unbroken")
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2], choices=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--signal", default="KILL", choices=["KILL", "TERM"])
    parser.add_argument("--model", default="tiny", choices=MODELS)
    parser.add_argument("--alarms", action="store_true", help="also send each rank a signal every 2 ms")
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    for ranks in args.ranks:
        with tempfile.TemporaryDirectory() as folder:
            outcome = survive(Path(folder), ranks, args)
        print(
            f"{ranks} rank(s): {outcome.kills} kills, {outcome.in_a_save} of them in a save. After {outcome.steps} "
            "steps the weights, moments, loss scale and logged figures equal the unbroken run's, bit for bit.",
            flush=True,
        )


if __name__ == "__main__":
    main()
