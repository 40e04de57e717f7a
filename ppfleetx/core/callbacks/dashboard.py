"""A run's VisualDL log."""

from __future__ import annotations

import math
import struct
import time
from collections.abc import Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from ppfleetx.config import dump
from ppfleetx.core.callbacks.base import Callback, Run
from ppfleetx.core.output import writing
from ppfleetx.core.types import Step, Task
from ppfleetx.log import is_first_rank

_NOT_CURVES = ("kind", "step")
_LENGTH = struct.Struct("<Q")


class Dashboard(Callback):
    """VisualDL shows one file a folder, so a resumed run cuts its file back to the checkpoint and appends.

    VisualDL's own writer cannot do that: it writes from a thread, and does not tell how far it has come.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / "vdl" / "vdlrecords.ppfleetx.log"
        self._size_at_checkpoint: int | None = 0
        self._starting = False

    def on_start(self, engine: Run, task: Task) -> None:
        self._starting = task == "fit"

    def on_step_end(self, engine: Run, step: Step) -> None:
        self._append(engine, [])

    def on_log(self, engine: Run, record: dict[str, Any]) -> None:
        if is_first_rank():
            curves = {
                f"{record['kind']}/{name}": value
                for name, value in record.items()
                if name not in _NOT_CURVES and isinstance(value, Real) and math.isfinite(value)
            }
            self._append(
                engine, [_record("scalar", tag, record["step"], float(value)) for tag, value in curves.items()]
            )

    def on_text(self, engine: Run, tag: str, text: str) -> None:
        if is_first_rank():
            self._append(engine, [_record("text", tag, engine.progress.step, text.encode(errors="replace").decode())])

    def on_histogram(self, engine: Run, tag: str, values: Sequence[float]) -> None:
        array = np.asarray(values, float)
        if is_first_rank() and len(finite := array[np.isfinite(array)]):
            counts, edges = np.histogram(finite, bins=20)
            self._append(engine, [_record("histogram", tag, engine.progress.step, counts, edges)])

    def state_dict(self) -> dict[str, Any]:
        if self._size_at_checkpoint is not None:  # Nothing has been added since.
            return {"size": self._size_at_checkpoint}
        return {"size": self._path.stat().st_size if self._path.is_file() else 0}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._size_at_checkpoint = state["size"]

    def _append(self, engine: Run, records: list[bytes]) -> None:
        if not is_first_rank() or not (records or self._starting):
            return
        with writing(self._path), self._path.open("a+b") as file:
            if self._starting:
                if self._size_at_checkpoint is not None:
                    # After a power cut the file may be shorter than it was, and end inside a record.
                    whole = file.tell() >= self._size_at_checkpoint and engine.resumed_own_run
                    file.truncate(self._size_at_checkpoint if whole else _whole_records(file, engine.progress.step))
                records = [_record("text", "config", engine.progress.step, dump(engine.configs)), *records]
                self._starting, self._size_at_checkpoint = False, None
            file.write(b"".join(records))


def _record(kind: str, tag: str, step: int, *values: Any) -> bytes:
    from visualdl.component import base_component

    # VisualDL reserves % in tags.
    record = getattr(base_component, kind)(tag.replace("%", "percent"), *values, step, round(time.time() * 1000))
    content = record.SerializeToString()
    return _LENGTH.pack(len(content)) + content


def _whole_records(file: Any, before_step: int) -> int:
    """The size of the file's start that holds whole records of earlier steps."""
    from google.protobuf.message import DecodeError
    from visualdl.proto.record_pb2 import Record

    size, end = file.seek(0, 2), file.seek(0)
    while len(header := file.read(_LENGTH.size)) == _LENGTH.size:
        (length,) = _LENGTH.unpack(header)
        try:
            if not 0 < length <= size - file.tell() or Record.FromString(file.read(length)).values[0].id >= before_step:
                break
        except (DecodeError, IndexError):
            break
        end = file.tell()
    return end
