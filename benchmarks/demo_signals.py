"""Stop `make demo` with SIGTERM at random moments, continue it each time, and compare it with an unbroken run.

    python benchmarks/demo_signals.py

It then does the same with a further signal every 2 ms. All runs have two threads, and oneDNN held to AVX2.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import shlex
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from ppfleetx.core import Callback

ROOT = Path(__file__).resolve().parents[1]


class Alarms(Callback):
    def on_start(self, engine: object, task: str) -> None:
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)

    def on_end(self, engine: object, task: str) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)


def logged_lines(folder: Path) -> int:
    metrics = folder / "run/metrics.jsonl"
    return metrics.read_text().count('"train"') if metrics.exists() else 0


def make_demo(folder: Path, flags: list[str], stop: tuple[int, float, bool] | None = None) -> None:
    """`stop` is a count of logged lines, the seconds to wait after those, and whether every process is signalled."""
    command = ["make", "demo", f"DEMO_ARGS={shlex.join(['--output', str(folder), *flags])}"]
    variables = os.environ | {"OMP_NUM_THREADS": "2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    log = folder.with_suffix(".log")
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=ROOT, env=variables, stdout=output, stderr=output, start_new_session=True) as job,
    ):
        if stop is not None:
            lines, seconds, whole_group = stop
            while logged_lines(folder) < lines and job.poll() is None:
                time.sleep(0.1)
            time.sleep(seconds)
            # A batch queue signals every process of a job, and `kill` only the first.
            (os.killpg if whole_group else os.kill)(job.pid, signal.SIGTERM)
    if job.returncode != (0 if stop is None else -signal.SIGTERM) or list(folder.glob("run/*.damaged*")):
        raise SystemExit(f"make demo ended with {job.returncode}:\n{log.read_text()[-3000:]}")


def main() -> None:
    from faults import newest_step, require_same

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stops", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    draw = random.Random(args.seed)
    subprocess.run(["make", ".venv-demo/installed"], cwd=ROOT, check=True)
    alarms = ["-o", "Engine.callbacks=" + json.dumps([{"name": f"{Path(__file__).resolve()}:Alarms"}])]
    with tempfile.TemporaryDirectory() as scratch:
        make_demo(unbroken := Path(scratch, "unbroken"), [])
        for name, flags in (("SIGTERM", []), ("SIGTERM-and-alarms", alarms)):
            folder, steps = Path(scratch, name), []
            for lines in sorted(draw.choices(range(logged_lines(unbroken) - 3), k=args.stops)):
                make_demo(folder, flags, (lines, draw.uniform(0.5, 8), draw.random() < 0.5))
                steps.append(newest_step(folder / "run") if (folder / "run").is_dir() else 0)
            make_demo(folder, flags)
            require_same(folder / "run", unbroken / "run")
            print(f"{name}: stopped at steps {steps}. It ends as the unbroken run, bit for bit.", flush=True)


if __name__ == "__main__":
    main()
