"""One pass over evaluation or test data."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ppfleetx import ops
from ppfleetx.core.callbacks.base import Run
from ppfleetx.core.module.basic_module import BasicModule
from ppfleetx.core.output import json_line, replacing
from ppfleetx.core.types import Hook, Totals
from ppfleetx.data.loading.feed import Feed
from ppfleetx.distributed import topology
from ppfleetx.distributed.timers import timed
from ppfleetx.errors import DataError, Stopped
from ppfleetx.log import is_first_rank, logger

Rows = list[tuple[int, Any]]


def evaluate(engine: Run, module: BasicModule, feeds: Mapping[str, Feed], epoch: int) -> dict[str, Any] | None:
    """One line for a pass over each set, or None if a signal cut it short.

    A named set's metrics are `NAME/metric`. The first set's also stand under their plain names.
    """
    started, record = time.perf_counter(), {"kind": "eval", "step": engine.progress.step}
    means: dict[str, float] = {}
    with engine.learner.averaged():
        for name, feed in feeds.items():
            if (result := _evaluate_set(engine, module, feed, epoch, name)) is None:
                return None
            own_means, samples = result
            metrics = {**own_means, **module.summarize(own_means), "samples": samples}
            for prefix in dict.fromkeys([*([] if means else [""]), name and f"{name}/"]):
                record |= {prefix + key: value for key, value in metrics.items()}
                means |= {prefix + key: value for key, value in own_means.items()}
    record["seconds"] = seconds = time.perf_counter() - started
    engine.log(record)
    engine.console.evaluated(record)
    module.validation_epoch_end({"epoch": epoch, "eval_cost": seconds, **means})
    return record


def _evaluate_set(
    engine: Run, module: BasicModule, feed: Feed, epoch: int, name: str
) -> tuple[dict[str, float], int] | None:
    def log(log_dict: dict[str, Any], seconds: float) -> None:
        log_dict["eval_cost"] = seconds
        engine.console.evaluating(log_dict)
        module.validation_step_end(log_dict)

    totals, samples = Totals(), 0
    with engine.learner.measuring() as metrics:
        for batch_totals, batch_samples, _ in _run(engine, module, feed, "validation_step", epoch, log):
            totals.include(batch_totals)
            samples += batch_samples
    if engine.requests.signal:
        return None
    if not totals.weight:
        where = f" of {name}" if name else ""
        error = DataError(f"No target counts in the {samples} evaluation samples{where}. Check their labels and masks.")
        error.on_all_ranks = True
        raise error
    results = topology.all_or_none(lambda: metrics.results(list(totals.sums))) if metrics else {}
    return {**totals.means(), **results}, samples


def predict(engine: Run, module: BasicModule, feed: Feed, epoch: int, collect: bool) -> list[dict[str, Any]]:
    def log(log_dict: dict[str, Any], seconds: float) -> None:
        module.test_step_end({**log_dict, "test_cost": seconds})

    path = engine.store.path / "predictions.jsonl"
    collected, count = [], 0
    with engine.learner.averaged(), replacing(path) if is_first_rank() else contextlib.nullcontext() as file:
        for _, _, predictions in _run(engine, module, feed, "test_step", epoch, log):
            rows = [{"index": index, **outputs} for index, outputs in predictions]
            count += len(rows)
            collected += rows if collect else []
            if file is not None:
                file.writelines(map(json_line, rows))
        if engine.requests.signal:
            raise Stopped(engine.requests.signal)
    logger.info("Wrote %d predictions to %s.", count, path)
    return collected


def _run(
    engine: Run, module: BasicModule, feed: Feed, hook: Hook, epoch: int, log: Callable[[dict[str, Any], float], None]
) -> Iterator[tuple[Totals, int, Rows]]:
    """Each global batch's totals, sample count and predictions. `log` gets each window, the last short one too."""
    settings = engine.configs.Engine
    limit = (settings.test_iters if hook == "test_step" else settings.eval_iters) or None
    if getattr(feed.dataset, "scored_whole", False):  # A benchmark, whose score would be wrong for a part.
        limit = None
    total = min(filter(None, (limit, feed.batches_per_epoch)), default=None)
    window: list[Totals] = []
    ops.weights_changed()  # The user's own code may have written to them.
    with (
        engine.learner.evaluating(),
        engine.console.showing("predict" if hook == "test_step" else "eval", total),
        contextlib.closing(feed.batches(feed.start, epochs=1)) as batches,  # type: ignore[type-var, unused-ignore]
    ):
        started = time.perf_counter()
        for index, batch in enumerate(itertools.islice(timed(batches), limit)):
            totals, predictions = module.run_evaluation(engine.learner, batch, hook)
            yield totals, batch.samples, predictions
            window.append(totals)
            if len(window) == settings.logging_freq or batch.ends_epoch or index + 1 == limit:
                means = {"loss": float("nan"), **Totals.of(window).means()}
                seconds = (time.perf_counter() - started) / len(window)
                log({"epoch": epoch, "batch": index, "total_batch": total, **means}, seconds)
                window, started = [], time.perf_counter()
            engine.console.advance()
            engine.emit("on_batch_end", "predict" if hook == "test_step" else "evaluate")
            engine.requests.agree()
            if engine.requests.signal:
                return
