"""One pass over evaluation or test data."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from ppfleetx import ops
from ppfleetx.core.callbacks.base import Run
from ppfleetx.core.module.basic_module import BasicModule
from ppfleetx.core.output import json_line, replacing
from ppfleetx.core.types import Hook, Totals
from ppfleetx.data.loading.feed import Feed
from ppfleetx.distributed.timers import timed
from ppfleetx.errors import DataError, Stopped
from ppfleetx.log import is_first_rank, logger

Rows = list[tuple[int, Any]]


def evaluate(engine: Run, module: BasicModule, feed: Feed, epoch: int) -> dict[str, Any] | None:
    """The figures over the whole pass, or None if a signal cut it short."""

    def log(log_dict: dict[str, Any], seconds: float) -> None:
        log_dict["eval_cost"] = seconds
        engine.console.evaluating(log_dict)
        module.validation_step_end(log_dict)

    started = time.perf_counter()
    totals, samples = Totals(), 0
    for batch_totals, batch_samples, _ in _run(engine, module, feed, "validation_step", epoch, log):
        totals.include(batch_totals)
        samples += batch_samples
    if engine.requests.signal:
        return None
    if not totals.weight:
        raise DataError(f"No target counts in the {samples} evaluation samples. Check their labels and masks.")
    means = totals.means()
    seconds = time.perf_counter() - started
    record = {"kind": "eval", "step": engine.progress.step, **means, **module.summarize(means)}
    record.update(samples=samples, seconds=seconds)
    engine.log(record)
    engine.console.evaluated(record)
    module.validation_epoch_end({"epoch": epoch, "eval_cost": seconds, **means})
    return record


def predict(engine: Run, module: BasicModule, feed: Feed, epoch: int, collect: bool) -> list[dict[str, Any]]:
    def log(log_dict: dict[str, Any], seconds: float) -> None:
        module.test_step_end({**log_dict, "test_cost": seconds})

    path = engine.store.path / "predictions.jsonl"
    collected, count = [], 0
    with replacing(path) if is_first_rank() else contextlib.nullcontext() as file:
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
    if getattr(feed.dataset, "scored_whole", False):  # A benchmark, whose figure would be wrong for a part.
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
