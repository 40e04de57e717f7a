"""The `Profiler` section: a trace of a few steps from each rank, its tables, and a reading in plain words."""

from __future__ import annotations

import gc
import shlex
import time
from pathlib import Path

from paddle import profiler

from ppfleetx import device
from ppfleetx.config.schema.engine import ProfilerKeys
from ppfleetx.core.callbacks.base import Callback, Run
from ppfleetx.core.output import replacing
from ppfleetx.core.performance import advice, shares
from ppfleetx.core.types import Task
from ppfleetx.distributed import timers, topology
from ppfleetx.log import is_first_rank, logger, report

_VIEWS = {
    "device": profiler.SummaryView.DeviceView,
    "overview": profiler.SummaryView.OverView,
    "model": profiler.SummaryView.ModelView,
    "dist": profiler.SummaryView.DistributedView,
    "kernel": profiler.SummaryView.KernelView,
    "op": profiler.SummaryView.OperatorView,
    "mem": profiler.SummaryView.MemoryView,
    "memcpy": profiler.SummaryView.MemoryManipulationView,
    "udf": profiler.SummaryView.UDFView,
}


class Profiling(Callback):
    """Counts global batches from the start of each `fit`, `evaluate` or `predict`."""

    def __init__(self, settings: ProfilerKeys) -> None:
        self._settings = settings
        self._first, self._stop = settings.scheduler
        self._folder = Path(settings.profiler_log).expanduser()
        self._profiler: profiler.Profiler | None = None
        self._recording = False

    def on_start(self, engine: Run, task: Task) -> None:
        self._task, self._batches, self._recorded = task, 0, 0
        self._at_boundary()

    def on_batch_end(self, engine: Run, task: Task) -> None:
        if task == self._task:  # An evaluation in the course of training is a part of its step.
            self._batches += 1
            self._recorded += self._recording
            self._at_boundary()

    def on_end(self, engine: Run, task: Task) -> None:
        if self._recording:
            self._stop_recording()
        if self._recorded:
            self._write_trace()
            if is_first_rank():
                self._report(engine)
        else:
            logger.warning(
                "Nothing was profiled: Profiler.scheduler starts at batch %d, and there were %d. Start it earlier.",
                self._first,
                self._batches,
            )
        # Paddle cannot start another profiler while this one is alive.
        self._profiler = None
        gc.collect()

    def _at_boundary(self) -> None:
        if self._batches == self._first:
            self._profiler = profiler.Profiler(
                scheduler=lambda _: profiler.ProfilerState.RECORD,
                on_trace_ready=lambda _: None,
                record_shapes=self._settings.record_shapes,
                profile_memory=self._settings.profile_memory,
            )
            self._profiler.step_num = self._first
            self._profiler.start()
            self._recording, self._clocks, self._started = True, timers.seconds_since(), time.perf_counter()
        elif self._recording and self._batches == self._stop:
            self._stop_recording()
        elif self._recording and self._profiler is not None:
            self._profiler.step()

    def _stop_recording(self) -> None:
        assert self._profiler is not None
        self._shares = shares(timers.seconds_since(self._clocks), seconds := time.perf_counter() - self._started)
        self._seconds, self._recording = seconds, False
        self._profiler.stop()

    def _write_trace(self) -> None:
        assert self._profiler is not None
        name = f"rank{topology.current().world.rank}_time_{time.strftime('%Y_%m_%d_%H_%M_%S')}_{self._task}"
        self._trace, raw = self._folder / f"{name}.paddle_trace.json", self._folder / f".{name}"
        with replacing(self._trace) as file:
            self._profiler.export(str(raw), "json")
            with raw.open("rb") as lines:
                # VisualDL knows this key only by its older spelling.
                file.writelines(line.replace(b'"span_index"', b'"span_indx"') for line in lines)
            raw.unlink()

    def _report(self, engine: Run) -> None:
        assert self._profiler is not None
        views = [
            view for key, view in _VIEWS.items() if self._settings.detailed or getattr(self._settings.summary, key)
        ]
        if views:
            by_time = profiler.SortedKeys.CPUTotal if device.is_cpu() else profiler.SortedKeys.GPUTotal
            self._profiler.summary(by_time, op_detail=self._settings.detailed, views=views)
        parts = ", ".join(f"{kind} {share:.0%}" for kind, share in self._shares.items() if share >= 0.005)
        report(f"Rank 0 took {self._seconds / self._recorded:.3g} s for each of {self._recorded} batches: {parts}.")
        report(advice(self._shares, engine.configs))
        report(f"Open the trace with `ppfleetx board {shlex.quote(str(self._folder))}`, or {self._trace} in Perfetto.")
