"""The files that describe a run: config.yaml and metrics.jsonl."""

from __future__ import annotations

import json
import mmap
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ppfleetx.config import dump
from ppfleetx.core.callbacks.base import Callback, Run
from ppfleetx.core.output import json_line, replacing, writing
from ppfleetx.core.types import Step, Task
from ppfleetx.log import is_first_rank


class RunFolder(Callback):
    """Touches nothing until an update has succeeded, so that a run with bad input overwrites nothing.

    It is the first callback, and ends a job that has lost its folder before any other can write there.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._metrics = folder / "metrics.jsonl"
        self._resumed_at: int | None = None

    def on_start(self, engine: Run, task: Task) -> None:
        self._resumed_at = engine.progress.step if task == "fit" else None

    def on_step_end(self, engine: Run, step: Step) -> None:
        _check_lock(engine)
        self._begin(engine)

    def on_text(self, engine: Run, tag: str, text: str) -> None:
        _check_lock(engine)

    def on_histogram(self, engine: Run, tag: str, values: Sequence[float]) -> None:
        _check_lock(engine)

    def on_log(self, engine: Run, record: dict[str, Any]) -> None:
        if not is_first_rank():
            return
        _check_lock(engine)
        self._begin(engine)
        with writing(self._metrics), self._metrics.open("a+b") as file:
            if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                file.write(b"\n")  # A killed run left half a line.
            file.write(json_line(record))

    def _begin(self, engine: Run) -> None:
        if self._resumed_at is None or not is_first_rank():
            return
        with replacing(self._folder / "config.yaml") as file:
            file.write(dump(engine.configs).encode())
        with writing(self._metrics):
            drop_lines_after(self._metrics, self._resumed_at)
        self._resumed_at = None


def _check_lock(engine: Run) -> None:
    if is_first_rank():
        engine.store.check_lock()


def drop_lines_after(path: Path, step: int) -> None:
    """Remove what a killed run logged after its last checkpoint. Reads only the file's end."""
    if not path.is_file() or not path.stat().st_size:
        return
    kept: list[bytes] = []
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            end = len(text)
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                record = _whole_record(text[start:end])
                if record is not None and record["step"] <= step:
                    if record.get("kind") == "train":
                        break
                    kept.insert(0, text[start:end])
                end = start
        file.seek(end)
        file.write(b"".join(kept))
        file.truncate()


def _whole_record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if line.endswith(b"\n") and isinstance(record, dict) and type(record.get("step")) is int else None
