"""The single process's half: take the same steps, and print how they compare. The first rank runs this file.

Each step starts from the layout's weights. Rounding errors then cannot grow from step to step, so the tolerance can
be tight, and a step's difference is that step's own.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from dataclasses import replace

import numpy as np

from ppfleetx import device
from ppfleetx.config import get_config
from ppfleetx.distributed.failure import Failure
from ppfleetx.distributed.slices import ArraySource
from ppfleetx.errors import ModuleError
from ppfleetx.log import logger, notice, report
from ppfleetx.verification.comparison import HEADER, Arrays, Comparison, Record

_ADVICE = (
    "Check the module's plan, and that nothing but dropout is random in its step. "
    "For batch normalisation, set Engine.sync_batch_norm."
)


def compare(record: Record, steps: int, tolerance: float) -> str | None:
    """Print a row for each step, and return the first mismatch."""
    device.prepare_process()
    from ppfleetx.verification.trial import Trial

    logger.disabled = True  # The ranks have given the same notices.
    trial = Trial(get_config(str(record.config)))
    logger.disabled = False
    before: Arrays = record.read_start()
    _check_start(before, trial.weights())
    comparison = Comparison([name for name, entry in trial.learner.state.entries.items() if entry.trainable], tolerance)
    mismatch = None
    report(HEADER)
    with contextlib.closing(trial.outcomes()) as outcomes:
        for step in range(1, steps + 1):
            trial.learner.load_weights(ArraySource(before), "the layout")
            layout = record.read(step)
            verdict = comparison.judge(step, before, layout, next(outcomes))
            report(verdict.row)
            before, mismatch = layout.weights, mismatch or verdict.mismatch
    if mismatch is None:
        report(f"The layout matches one process within {tolerance:g}.")
    return mismatch


def _check_start(layout: Arrays, alone: Arrays) -> None:
    for name in {**alone, **layout}:
        if name not in layout or name not in alone or layout[name].shape != alone[name].shape:
            found, expected = (list(side[name].shape) if name in side else "missing" for side in (layout, alone))
            raise ModuleError(
                f"{name} is {found} in the layout and {expected} here, so the two cannot be compared. "
                "Have the module build the same layers for any number of ranks."
            )
    if drawn := [name for name in alone if not np.array_equal(layout[name], alone[name], equal_nan=True)]:
        notice(f"The first values of {drawn[0]} depend on the layout. One process takes over the layout's weights.")


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def main(folder: str, steps: str, tolerance: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    record = Record(folder)
    try:
        mismatch = compare(record, int(steps), float(tolerance))
        failure = Failure(0, f"{mismatch} {_ADVICE}") if mismatch else None
    except Exception as error:
        failure = Failure.of(error, 0)
        failure = replace(failure, message=f"In one process: {failure.message}")
    if failure:
        record.failure.write_bytes(failure.encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
