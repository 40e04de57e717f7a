"""Kill or stop a training job at random moments, start it again each time, and compare it with an unbroken run.

    python benchmarks/faults.py --kills 250
    python benchmarks/faults.py --kills 30 --layouts one --signals KILL --mirror
    python benchmarks/faults.py --kills 20 --layouts one --signals TERM --model demo --alarms

Each rank runs `ppfleetx train` in a fork of a process that has imported Paddle, which saves seconds at every start.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import json
import math
import multiprocessing
import os
import pkgutil
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from s3_server import BUCKET, s3_server

from ppfleetx import models
from ppfleetx.checkpoint import open_checkpoint
from ppfleetx.checkpoint.remote import Remote
from ppfleetx.cli.launch.launcher import reserved_port
from ppfleetx.cli.launch.rank import die_with_parent
from ppfleetx.cli.main import main as ppfleetx_main
from ppfleetx.distributed.slices import Box

TIMEOUT_SECONDS = 120
NEVER = 10**9
ALARM_SECONDS = 0.002
UPLOADED = re.compile(r"Uploaded .* in ([0-9.]+) s")
# The sizes and the longest row. Only "demo" has matmuls large enough for all of oneDNN's kernels.
MODELS = {
    "tiny": ({"vocab_size": 2048, "hidden_size": 32, "num_layers": 2, "num_attention_heads": 2}, 16),
    "demo": ({"vocab_size": 4096, "hidden_size": 192, "num_layers": 4, "num_attention_heads": 6}, 128),
}
# The ranks, and what the layout adds to `Distributed` and to `Model`.
LAYOUTS = {
    "one": (1, {}, {}),
    "stage1": (2, {"sharding": {"sharding_degree": 2}}, {}),
    "stage3": (2, {"sharding": {"sharding_degree": 2, "sharding_stage": 3}}, {}),
    "pipeline": (2, {"pp_degree": 2}, {}),
    "experts": (2, {"ep_degree": 2}, {"num_experts": 4, "router_bias_update_rate": 0.001}),
}
PRELOADED = ["ppfleetx.core", "ppfleetx.data.datasets.jsonl", "visualdl", "visualdl.writer.writer"]
PRELOADED += [f"ppfleetx.models.{one.name}" for one in pkgutil.iter_modules(models.__path__)]
PRELOADED += ["ppfleetx.models.tasks.language_modeling", "ppfleetx.cli.commands.train", "ppfleetx.planner.search"]

_context = multiprocessing.get_context("forkserver")


class Fault(Exception):
    """The job did not survive."""


@dataclass
class Outcome:
    steps: int = 0
    signals: Counter[str] = field(default_factory=Counter)
    in_a_save: int = 0
    in_an_upload: int = 0
    pauses: int = 0
    seconds: float = 0.0


def write_recipe(folder: Path, layout: str, model: str) -> Path:
    """Dropout, shuffling, short epochs, a schedule, loss scaling and retention are all on."""
    draw = random.Random(0)
    (sizes, length), (_, degrees, parts) = MODELS[model], LAYOUTS[layout]
    sizes = sizes | parts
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
        "Distributed": degrees,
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
    gc.freeze()  # A collection would walk all that Paddle has imported, and so copy the server's pages.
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

    def __init__(self, recipe: Path, run: Path, ranks: int, steps: int, alarms: bool = False, mirror: str = "") -> None:
        self.log = run.with_suffix(".log")
        self.log.write_text("")
        self._ranks, self._alarms = ranks, alarms
        self._arguments = ["train", "-c", str(recipe), "-o", f"Engine.max_steps={steps}"]
        self._arguments += ["-o", f"Engine.save_load.output_dir={run}"]
        self._arguments += ["-o", f"Engine.save_load.mirror={mirror}"] if mirror else []

    def run(self, meanwhile: Callable[[Job], object] = lambda job: None) -> list[int | None]:
        """The ranks' exit codes. A rank whose peer is killed must end by itself."""
        with reserved_port() as port:
            self.processes = [
                _context.Process(
                    target=be_rank, args=(self._arguments, self._variables(rank, port), self.log, self._alarms)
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

    def wait_for(self, condition: Callable[[], bool], ending: bool = False, pause: float = 0.02) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            if not ending and not all(process.is_alive() for process in self.processes):
                raise self.fault("The job ended before it was killed")
            if time.monotonic() > deadline:
                raise self.fault("The job hangs")
            time.sleep(pause)

    def fault(self, what: str) -> Fault:
        return Fault(f"{what}. Its output ends:\n{self.log.read_text()[-3000:]}")

    def _variables(self, rank: int, port: int) -> dict[str, str]:
        address = f"127.0.0.1:{port}"
        return {
            **{name: value for name, value in os.environ.items() if name.startswith("AWS_")},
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


def uploads_under_way(run: Path) -> set[str]:
    return {path.name for path in run.iterdir() if path.name.startswith(".mirror.")}


def mirrored(url: str) -> tuple[int, int]:
    """The mirror's newest committed step, and the newest of which it has any file."""
    listing = Remote(url).listing()
    committed = max((entry.step for entry in listing.committed.values()), default=0)
    return committed, max([committed, *(int(name.rpartition("_")[2]) for name in listing.unfinished)])


@dataclass
class Kill:
    number: signal.Signals
    moment: str
    step: int
    """The run's newest checkpoint. Unless the signal falls in the job's start, it comes after a newer one."""
    start_seconds: float
    pauses: int

    def deliver(self, job: Job, run: Path, draw: random.Random) -> None:
        early = time.monotonic() + draw.random() * self.start_seconds if self.moment == "start" else math.inf
        job.wait_for(lambda: newest_step(run) > self.step or time.monotonic() > early)
        for rank in draw.choices(job.processes, k=self.pauses):
            # As a scheduler suspends a job. It interrupts the system calls of every thread.
            time.sleep(draw.random() * 0.01)
            os.kill(rank.pid, signal.SIGSTOP)
            time.sleep(0.002 + draw.random() * 0.01)
            os.kill(rank.pid, signal.SIGCONT)
        longest = {"start": 0, "training": 0.1, "save": 0.01, "upload": 0.05}[self.moment]
        if self.moment == "upload":
            job.wait_for(lambda: bool(UPLOADED.search(job.log.read_text())))
            longest += float(UPLOADED.findall(job.log.read_text())[-1])
        if under_way := {"save": saves_under_way, "upload": uploads_under_way}.get(self.moment):
            earlier = under_way(run)
            job.wait_for(lambda: bool(under_way(run) - earlier), pause=0.002)
        time.sleep(draw.random() * longest)
        job.wait_for(lambda: all(process.is_alive() for process in job.processes))
        # Ranks that have not met yet cannot notice each other's death; their launcher ends them.
        count = len(job.processes) if self.moment == "start" else draw.randint(1, len(job.processes))
        for process in draw.sample(job.processes, count):
            os.kill(process.pid, self.number)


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


def last_logged_step(run: Path) -> int:
    return int(json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["step"])


def wipe(run: Path) -> None:
    shutil.rmtree(run)
    run.mkdir()


def survive(folder: Path, layout: str, args: argparse.Namespace) -> Outcome:
    """Raises `Fault` unless the killed run ends bit for bit as the unbroken one."""
    recipe, run, outcome = write_recipe(folder, layout, args.model), folder / "killed", Outcome()
    draw, ranks = random.Random(f"{args.seed} {layout}"), LAYOUTS[layout][0]
    url = f"s3://{BUCKET}/{layout}" if args.mirror else ""
    run.mkdir()
    # The first start also loads Paddle, so the second is timed.
    for steps in (1, 2):
        started = time.monotonic()
        Job(recipe, folder / "timed", ranks, steps, mirror=url and f"{url}-timed").finish()
    start_seconds, step = time.monotonic() - started, 0
    for _ in range(args.kills):
        number = signal.Signals[f"SIG{draw.choice(args.signals)}"]
        # Python itself, not the job, answers a Ctrl-C that comes while a process starts.
        weights = [number != signal.SIGINT, 1, *([1, 4] if url else [3, 0])]
        moment = draw.choices(["start", "training", "save", "upload"], weights)[0]
        kill, debris = Kill(number, moment, step, start_seconds, args.pauses), saves_under_way(run)
        job = Job(recipe, run, ranks, NEVER, args.alarms, url)
        codes = job.run(functools.partial(kill.deliver, run=run, draw=draw))
        if not {-number, 128 + number} & set(codes):
            raise job.fault(f"The job ended with {codes}, and not for its signal")
        kept, begun = mirrored(url) if url else (newest_step(run), 0)
        if kept < step or list(run.glob("*.damaged*")) or "damaged" in job.log.read_text():
            raise job.fault("A checkpoint was lost or damaged")
        if number != signal.SIGKILL and moment != "start" and kept != last_logged_step(run):
            raise job.fault(f"The job was asked to stop, and kept only step {kept}")
        step = kept
        outcome.signals[number.name] += 1
        outcome.pauses += args.pauses
        outcome.in_a_save += bool(saves_under_way(run) - debris)
        outcome.in_an_upload += begun > kept and bool(uploads_under_way(run)) and moment != "start"
        if url:
            wipe(run)
    outcome.steps, outcome.seconds = step + 3, time.monotonic() - started - start_seconds
    Job(recipe, run, ranks, outcome.steps, args.alarms, url).finish()
    if url:  # What is compared is what the mirror holds.
        wipe(run)
        (job := Job(recipe, run, ranks, outcome.steps, mirror=url)).finish()
        listing = Remote(url).listing()
        if "The run is complete" not in job.log.read_text() or len(listing.committed) != 2 or listing.unfinished:
            raise job.fault(f"The mirror holds {[*listing.committed, *listing.unfinished]}")
    Job(recipe, folder / "unbroken", ranks, outcome.steps).finish()
    require_same(run, folder / "unbroken")
    return outcome


def describe(outcome: Outcome, mirror: bool) -> str:
    kinds = ", ".join(f"{count} {name}" for name, count in outcome.signals.most_common())
    uploads = f" and {outcome.in_an_upload} in an upload" if mirror else ""
    pauses = f"; also {outcome.pauses} pauses" if outcome.pauses else ""
    return f"{outcome.signals.total()} kills ({kinds}), {outcome.in_a_save} of them in a save{uploads}{pauses}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=25, help="signals that end the job, in each layout")
    parser.add_argument("--layouts", nargs="+", default=["one", "stage3", "pipeline", "experts"], choices=LAYOUTS)
    parser.add_argument(
        "--signals",
        nargs="+",
        default=["KILL", "KILL", "KILL", "TERM", "INT"],
        choices=["KILL", "TERM", "INT"],
        help="each is drawn from these",
    )
    parser.add_argument("--pauses", type=int, default=0, help="suspend a rank this often before each kill")
    parser.add_argument("--alarms", action="store_true", help="also send each rank a signal every 2 ms")
    parser.add_argument("--mirror", action="store_true", help="mirror to moto's S3, and wipe the folder after a kill")
    parser.add_argument("--model", default="tiny", choices=MODELS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    _context.set_forkserver_preload(PRELOADED + (["s3fs"] if args.mirror else []))
    for layout in args.layouts:
        with tempfile.TemporaryDirectory() as folder, s3_server() if args.mirror else contextlib.nullcontext():
            outcome = survive(Path(folder), layout, args)
        print(
            f"{layout}: {describe(outcome, args.mirror)}. After {outcome.steps} steps the weights, moments, loss scale "
            f"and logged metrics equal the unbroken run's, bit for bit. {outcome.seconds / args.kills:.1f} s a kill.",
            flush=True,
        )


if __name__ == "__main__":
    main()
