"""Sending a run's metrics, texts and config to TensorBoard, Weights & Biases and MLflow."""

from __future__ import annotations

import contextlib
import html
import importlib.util
import logging
import math
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from ppfleetx.checkpoint.compare import plain
from ppfleetx.config import dump
from ppfleetx.core.callbacks.base import Callback, Run
from ppfleetx.core.types import Task
from ppfleetx.errors import InstallError
from ppfleetx.log import is_first_rank, logger


class Tracker:
    """One library, on the first rank. Its files are in `folder`."""

    needs: ClassVar[str]

    def __init__(self, engine: Run, folder: Path, first_step: int | None) -> None:
        """`first_step` is the first that `fit` makes, and None for an evaluation alone."""
        self._folder, self._id_file = folder, folder / "run_id"
        self._name = engine.store.path.name
        continues = first_step != 1 and self._id_file.is_file()
        self._earlier_id = self._id_file.read_text().strip() if continues else None
        folder.mkdir(parents=True, exist_ok=True)

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        raise NotImplementedError

    def text(self, tag: str, text: str, step: int) -> None:
        raise NotImplementedError

    def histogram(self, tag: str, values: np.ndarray, step: int) -> None:
        raise NotImplementedError

    def close(self, outcome: str) -> None:
        """`outcome` is `FINISHED`, `KILLED` or `FAILED`."""
        raise NotImplementedError


class TensorBoard(Tracker):
    needs = "tensorboardX"

    def __init__(self, engine: Run, folder: Path, first_step: int | None) -> None:
        from tensorboardX import SummaryWriter

        super().__init__(engine, folder, first_step)
        # TensorBoard then hides what a killed run logged after its checkpoint. A file's name has only whole seconds.
        self._writer = SummaryWriter(str(folder), purge_step=first_step, filename_suffix=f".{time.time_ns()}")
        if first_step is not None:
            self.text("config", dump(engine.configs), first_step)

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        for tag, value in values.items():
            self._writer.add_scalar(tag, value, step)
        self._writer.flush()

    def text(self, tag: str, text: str, step: int) -> None:
        self._writer.add_text(tag, f"<pre>{html.escape(text, quote=False)}</pre>", step)  # It would read Markdown.

    def histogram(self, tag: str, values: np.ndarray, step: int) -> None:
        self._writer.add_histogram(tag, values, step, bins=20)

    def close(self, outcome: str) -> None:
        self._writer.close()


class WeightsAndBiases(Tracker):
    needs = "wandb"

    def __init__(self, engine: Run, folder: Path, first_step: int | None) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        super().__init__(engine, folder, first_step)
        mode: Any = os.environ.get("WANDB_MODE", "offline")
        # Its system monitor would ask a cloud's metadata service, and its console would replace our streams.
        quiet = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True, "console": "off"}
        first = self._earlier_id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "ppfleetx"),
            name=os.environ.get("WANDB_NAME", self._name),
            # An offline run cannot be resumed, so each start is a run of its own in one group.
            id=first if mode == "online" or not self._earlier_id else uuid.uuid4().hex[:12],
            group=os.environ.get("WANDB_RUN_GROUP", None if mode == "online" else first),
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            mode=mode,
            dir=folder.parent,
            config=None if first_step is None else plain(engine.configs),
            settings=wandb.Settings(silent=mode != "online", **quiet),
        )
        self._id_file.write_text(first)
        # Its own step may never go back, and ours does after a kill.
        self._run.define_metric("*", step_metric="step")

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        self._run.log({**values, "step": step})

    def text(self, tag: str, text: str, step: int) -> None:
        self._run.log({tag: text, "step": step})

    def histogram(self, tag: str, values: np.ndarray, step: int) -> None:
        import wandb

        self._run.log({tag: wandb.Histogram(values.tolist(), num_bins=20), "step": step})

    def close(self, outcome: str) -> None:
        self._run.finish(exit_code=int(outcome == "FAILED"))


class MLflow(Tracker):
    needs = "mlflow"

    def __init__(self, engine: Run, folder: Path, first_step: int | None) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        super().__init__(engine, folder, first_step)
        for name in ("mlflow", "alembic"):  # They narrate the making of a database.
            logging.getLogger(name).setLevel(logging.WARNING)
        address = os.environ.get("MLFLOW_TRACKING_URI")
        self._client = client = mlflow.MlflowClient(address or f"sqlite:///{folder / 'mlflow.db'}")
        self._id = self._earlier_id or ""
        if self._id:
            client.update_run(self._id, status="RUNNING")
        else:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "ppfleetx")
            found = client.get_experiment_by_name(name)
            artifacts = None if address else (folder / "artifacts").as_uri()
            experiment = found.experiment_id if found else client.create_experiment(name, artifacts)
            self._id = client.create_run(experiment, run_name=self._name).info.run_id
            self._id_file.write_text(self._id)
            # A parameter cannot change, so a resumed run's config is only a text.
            flat = _flattened(plain(engine.configs))
            client.log_batch(self._id, params=[mlflow.entities.Param(_key(key), value[:6000]) for key, value in flat])
        if first_step is not None:
            self.text("config", dump(engine.configs), first_step)

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = round(time.time() * 1000)
        self._client.log_batch(self._id, [Metric(_key(tag), value, now, step) for tag, value in values.items()])

    def text(self, tag: str, text: str, step: int) -> None:
        self._client.log_text(self._id, text, f"{_key(tag)}/{step}.txt")

    def histogram(self, tag: str, values: np.ndarray, step: int) -> None:
        """MLflow has none, so it gets the quartiles."""
        quartiles = zip(("min", "q1", "median", "q3", "max"), np.percentile(values, range(0, 101, 25)), strict=True)
        self.scalars({f"{tag}/{name}": float(value) for name, value in quartiles}, step)

    def close(self, outcome: str) -> None:
        self._client.set_terminated(self._id, outcome)


_TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases, "mlflow": MLflow}


class Trackers(Callback):
    """They start with the first thing to log, so that bad input leaves no empty run. A failing one ends no training."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = list(dict.fromkeys(names))
        for name in self._names:
            if importlib.util.find_spec(_TRACKERS[name].needs) is None:
                raise InstallError(f'Engine.report_to names {name}, which needs: pip install "ppfleetx[{name}]"')
        self._open: dict[str, Tracker] | None = None
        self._first_step: int | None = None
        self._failing: set[str] = set()
        self._running = False

    def on_start(self, engine: Run, task: Task) -> None:
        self._first_step, self._running = engine.progress.step + 1 if task == "fit" else None, True

    def on_log(self, engine: Run, record: dict[str, Any]) -> None:
        values = {
            f"{record['kind']}/{name}": float(value)
            for name, value in record.items()
            if name != "step" and isinstance(value, Real) and math.isfinite(value)
        }
        self._send(engine, lambda tracker: tracker.scalars(values, record["step"]))

    def on_text(self, engine: Run, tag: str, text: str) -> None:
        self._send(
            engine, lambda tracker: tracker.text(tag, text.encode(errors="replace").decode(), engine.progress.step)
        )

    def on_histogram(self, engine: Run, tag: str, values: Sequence[float]) -> None:
        array = np.asarray(values, float)
        if len(finite := array[np.isfinite(array)]):
            self._send(engine, lambda tracker: tracker.histogram(tag, finite, engine.progress.step))

    def on_end(self, engine: Run, task: Task) -> None:
        outcome = "KILLED" if engine.requests.signal else "FAILED" if sys.exc_info()[1] else "FINISHED"
        self._close(outcome)

    def _send(self, engine: Run, send: Callable[[Tracker], None]) -> None:
        if not is_first_rank():
            return
        if self._open is None:
            self._open = {}
            for name in self._names:
                with self._surviving(name, "could not start, and gets nothing of this run"):
                    self._open[name] = _TRACKERS[name](engine, engine.store.path / name, self._first_step)
        for name, tracker in self._open.items():
            with self._surviving(name, "has missed some of the log"):
                send(tracker)
        if not self._running:  # A script has logged something between two tasks.
            self._close("FINISHED")

    def _close(self, outcome: str) -> None:
        for name, tracker in (self._open or {}).items():
            with self._surviving(name, "may lack the end of the log"):
                tracker.close(outcome)
        self._open, self._first_step, self._running = None, None, False

    @contextlib.contextmanager
    def _surviving(self, name: str, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name not in self._failing:
                self._failing.add(name)
                logger.warning("%s %s, which metrics.jsonl still has: %s", name, consequence, error)


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _flattened(item, f"{key}.{name}" if key else name)
    elif value is not None:
        yield key, str(value)


def _key(name: str) -> str:
    """MLflow takes only some characters, and nothing that a path would read otherwise."""
    return "/".join(part.strip(".") or "_" for part in re.sub(r"[^\w./ -]", "_", name).split("/"))
