"""The package's two outputs: `logger` on standard error, and `report` on standard output.

The root logger is left alone. Only rank 0 speaks, except for errors.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ppfleetx import _fleetx_paths

logger = logging.getLogger("ppfleetx")
_noticed: set[str] = set()
_gathered: list[dict[str, str]] = []
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def is_first_rank() -> bool:
    return os.environ.get("PADDLE_TRAINER_ID", "0") == "0"


def notice(message: str) -> None:
    """Warn once per process, for a fallback or a setting without effect."""
    if message not in _noticed:
        _noticed.add(message)
        logger.warning("%s", message)


def without_credentials(text: str) -> str:
    """Hide the password and the query of each URL, and a user name that stands alone, as it may be a token."""
    # A bucket has no port, so digits after its colon are a key's.
    text = re.sub(r"\b((?:s3a?|gc?s)://?)[^\s/@:]*:\S*@", r"\1***@", text)
    text = re.sub(r"(://?)(?:[^\s/@:\[]*:(?![0-9]+/)\S*|[^\s/]*)@", r"\1***@", text)
    return re.sub(r"(://?[^\s?]{0,2000}\?)[^\s'\"]+", r"\1***", text)


def notice_unused(key: str, message: str) -> None:
    """As `notice`, once for each key, for the harmless settings of which PaddleFleetX's recipes have a dozen."""
    if key not in _noticed:
        _noticed.add(key)
        if _gathered:
            _gathered[-1][key] = message
        else:
            notice(message)


@contextlib.contextmanager
def summarizing_unused() -> Iterator[None]:
    """Several calls of `notice_unused` give one warning, which names every key."""
    _gathered.append({})
    try:
        yield
    finally:
        unused = _gathered.pop()
        if len(unused) == 1:
            notice(*unused.values())
        elif unused:
            notice(
                f"{len(unused)} settings from PaddleFleetX have no effect here, and can be removed: "
                f"{', '.join(sorted(unused))}. docs/config.md gives the reason for each."
            )


def report(line: str) -> None:
    """Print a result, such as a training log line."""
    if is_first_rank():
        print(as_text(line) if sys.stdout and sys.stdout.isatty() else line, flush=True)


def as_text(message: str) -> str:
    """With control characters spelt out, as a terminal would obey those in a user's key, path or data."""
    return _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], message)


@contextlib.contextmanager
def outlasting_readers(on_loss: Callable[[], None]) -> Iterator[None]:
    """If a pipe or terminal closes, discard the output and call `on_loss`, where `print` would raise.

    Ctrl-C also ends a `tee`, and a hangup the terminal, just before the run has to be saved.
    """
    output, errors = _Outlasting(sys.stdout, on_loss), _Outlasting(sys.stderr, on_loss)
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        yield


class _Outlasting:
    def __init__(self, stream: Any, on_loss: Callable[[], None]) -> None:
        self._stream, self._on_loss = stream, on_loss

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt("write", text)
        return len(text)

    def flush(self) -> None:
        self._attempt("flush")

    def _attempt(self, method: str, *arguments: str) -> None:
        try:
            if self._stream is not None:  # It is None in a process that was started without it.
                getattr(self._stream, method)(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            self._on_loss()


class _StandardErrorHandler(logging.Handler):
    """Looks `sys.stderr` up for each record, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR and not is_first_rank():
            return
        prefix = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        print(prefix + as_text(without_credentials(self.format(record))), file=sys.stderr, flush=True)


logger.addHandler(_StandardErrorHandler())
logger.setLevel(logging.INFO)
logger.propagate = False


_fleetx_paths.add_names(globals())
