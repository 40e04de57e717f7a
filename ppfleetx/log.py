"""The package's two outputs: `logger` on standard error, and `report` on standard output.

The root logger is left alone. Only rank 0 speaks, except for errors.
"""

from __future__ import annotations

import logging
import os
import sys

logger = logging.getLogger("ppfleetx")
_noticed: set[str] = set()


def is_first_rank() -> bool:
    return os.environ.get("PADDLE_TRAINER_ID", "0") == "0"


def notice(message: str) -> None:
    """Warn once per process, for a fallback or a setting without effect."""
    if message not in _noticed:
        _noticed.add(message)
        logger.warning("%s", message)


def report(line: str) -> None:
    """Print a result, such as a training log line."""
    if is_first_rank():
        print(line, flush=True)


class _StandardErrorHandler(logging.Handler):
    """Looks `sys.stderr` up for each record, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR and not is_first_rank():
            return
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        print(prefix + self.format(record), file=sys.stderr, flush=True)


logger.addHandler(_StandardErrorHandler())
logger.setLevel(logging.INFO)
logger.propagate = False
