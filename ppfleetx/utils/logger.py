"""The logging functions of PaddleFleetX's first version. Only rank 0 speaks, except for errors."""

from __future__ import annotations

import logging
import os
from pathlib import Path

from ppfleetx import log

__all__ = ["debug", "error", "info", "init_logger", "warning"]

debug = log.logger.debug
info = log.logger.info
warning = log.logger.warning
error = log.logger.error


def init_logger(
    name: str = "ppfleetx", log_file: str | os.PathLike[str] | None = None, log_level: int = logging.INFO
) -> None:
    """Set the level, and also write to `log_file`, with `name` on each line. Logging works without this call."""
    log.logger.setLevel(log_level)
    if log_file is None or not log.is_first_rank():
        return
    path = Path(os.path.abspath(Path(log_file).expanduser()))
    if any(getattr(handler, "baseFilename", None) == str(path) for handler in log.logger.handlers):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(
        logging.Formatter("[%(asctime)s] %(title)s %(levelname)s: %(message)s", defaults={"title": name})
    )
    log.logger.addHandler(handler)
