"""What saving and resuming cost, for GPT-2 124M with AdamW state.

    python benchmarks/checkpoint.py [pause] [resume] [memory] [--folder FOLDER]

pause   how long training waits for a save, against `paddle.save` of the same state and its sync to disk
resume  the time from calling `fit` to the end of the first update, at step 10 and at step 1,000,000
memory  the peak resident memory of a fresh run and of a resumed one

It needs about 6 GB of memory, and as much space in the folder.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import multiprocessing
import os
import random
import resource
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from ppfleetx import device

device.prepare_process()

import paddle  # noqa: E402

from ppfleetx.config import resolve  # noqa: E402
from ppfleetx.core import Callback, EagerEngine  # noqa: E402
from ppfleetx.log import logger  # noqa: E402
from ppfleetx.models import build_module  # noqa: E402

ROWS = 1000
REPEATS = 3


def build_engine(folder: Path, steps: int, *callbacks: Callback, save_steps: int = 0) -> EagerEngine:
    """Rows are short, so that weights and moments, and not activations, fill the time and the memory."""
    dataset = {"name": "JsonlDataset", "path": str(folder / "rows.jsonl"), "max_seq_len": 16}
    save_load = {"output_dir": str(folder / "run"), "keep_last": 1, "save_steps": save_steps}
    config = resolve(
        {
            "Global": {"global_batch_size": 1},
            "Engine": {"max_steps": steps, "save_load": save_load},
            "Model": {"module": "GPTModule", "vocab_size": 50257, "max_position_embeddings": 1024},
            "Data": {"Train": {"dataset": dataset}},
            "Optimizer": {"name": "AdamW", "lr": {"learning_rate": 1e-4}},
        }
    )
    return EagerEngine(config, build_module(config), callbacks=callbacks)


class Done(Exception):
    """Ends `fit` without its last checkpoint."""


def fit_until_done(engine: EagerEngine) -> None:
    with contextlib.suppress(Done):
        engine.fit()


class TimeSaves(Callback):
    """Times each save from the end of its step until the engine goes on, and `paddle.save` in between."""

    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = {"pause": [], "write": [], "paddle": []}

    def on_step_end(self, engine: EagerEngine, step: Any) -> None:
        if len(self.seconds["pause"]) == REPEATS:
            raise Done
        self._started = time.perf_counter()

    def on_save(self, engine: EagerEngine, path: Path) -> None:
        self.seconds["pause"].append(time.perf_counter() - self._started)
        engine.store.wait()
        self.seconds["write"].append(time.perf_counter() - self._started)
        states = {"model.pdparams": engine.module.state_dict(), "model.pdopt": engine.learner.optimizer.state_dict()}
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            started = time.perf_counter()
            for name, state in states.items():
                paddle.save(state, os.path.join(folder, name))
                with open(os.path.join(folder, name), "rb") as file:
                    os.fsync(file.fileno())
            self.seconds["paddle"].append(time.perf_counter() - started)


def time_saves(folder: Path) -> dict[str, list[float]]:
    fit_until_done(build_engine(folder, 1000, timer := TimeSaves(), save_steps=5))
    return timer.seconds


def save_as_step(folder: Path, step: int) -> None:
    """Train one step, and save it as if it were a later one."""

    class Relabel(Callback):
        def on_step_end(self, engine: EagerEngine, _: Any) -> None:
            engine.progress.step, engine.progress.epoch = step, step // ROWS
            engine.progress.position = {"samples": step, "epoch": step // ROWS, "offset": step % ROWS}

    build_engine(folder, step, Relabel()).fit()
    with (folder / "run/metrics.jsonl").open("w") as metrics:
        metrics.writelines(f'{{"kind": "train", "step": {number}, "loss": 1.0}}\n' for number in range(1, step + 1))


def time_resume(folder: Path, step: int) -> tuple[float, float]:
    class First(Callback):
        def on_step_end(self, engine: EagerEngine, first: Any) -> None:
            assert first.step == step + 1
            self.seconds = time.perf_counter() - started, time.process_time() - used
            raise Done

    engine = build_engine(folder, step + 2, timer := First())
    started, used = time.perf_counter(), time.process_time()
    fit_until_done(engine)
    return timer.seconds


def peak_memory(folder: Path, steps: int) -> float:
    build_engine(folder, steps).fit()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def quietly(function: Callable[..., Any], *arguments: Any) -> Any:
    logger.setLevel("WARNING")
    with contextlib.redirect_stdout(io.StringIO()):
        return function(*arguments)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(quietly, function, *arguments).result()


def pause(folder: Path) -> None:
    seconds = in_new_process(time_saves, folder)
    baseline = statistics.median(seconds["paddle"])
    print(f"paddle.save and sync: {baseline:.2f} s")
    for which, waited in [("first", seconds["pause"][0]), ("later", statistics.median(seconds["pause"][1:]))]:
        print(f"pause for a {which} save: {waited:.3f} s, {waited / baseline:.3f} of that")
    print(f"until the commit: {statistics.median(seconds['write']):.2f} s")


def resume(folder: Path) -> None:
    for step in (10, 1_000_000):
        shutil.rmtree(folder / "run", ignore_errors=True)
        in_new_process(save_as_step, folder, step)
        wall, cpu = map(min, zip(*(in_new_process(time_resume, folder, step) for _ in range(REPEATS)), strict=True))
        print(f"resume at step {step:,}: {wall:.2f} s, {cpu:.2f} s of CPU time, at best of {REPEATS}")


def memory(folder: Path) -> None:
    fresh, resumed = (in_new_process(peak_memory, folder, steps) for steps in (3, 6))
    print(f"peak memory: fresh {fresh:.0f} MB, resumed {resumed:.0f} MB, {resumed / fresh:.3f} of it")


def main() -> None:
    measurements = {"pause": pause, "resume": resume, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="MEASUREMENT", help="by default all")
    parser.add_argument("--folder", help="where to write; by default the system's temporary folder")
    args = parser.parse_args()
    if unknown := set(args.names) - set(measurements):
        parser.error(f"there is no measurement {unknown.pop()}")
    draw = random.Random(0)
    rows = "".join(json.dumps({"input_ids": draw.choices(range(50257), k=16)}) + "\n" for _ in range(ROWS))
    for name in args.names or measurements:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            Path(folder, "rows.jsonl").write_text(rows)
            measurements[name](Path(folder))


if __name__ == "__main__":
    main()
