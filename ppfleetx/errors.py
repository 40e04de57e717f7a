"""Errors that the command line shows as one message, without a traceback, and suggestions for their texts."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class FleetXError(Exception):
    """A failure whose message names the cause and the fix."""

    exit_status = 1
    on_all_ranks = False
    """Whether every rank raises it at the same point, between updates, so that the run can still be saved."""


class UserError(FleetXError):
    """The user's input is wrong."""

    exit_status = 2


class ConfigError(UserError, ValueError):
    """A setting is wrong, or cannot be honoured."""


class DataError(UserError, ValueError):
    """A data file, a row or a dataset is wrong."""


class CheckpointError(UserError):
    """A checkpoint is missing, damaged or belongs to another model."""


class ModuleError(UserError, TypeError):
    """A module, its model, its plan or what a hook returned is not what the engine needs."""


class InstallError(UserError, ImportError):
    """A needed package is missing or too old."""


class RunError(FleetXError, RuntimeError):
    """The run cannot go on, although its input was accepted."""


class OutOfMemory(FleetXError, MemoryError):
    """The run does not fit its device."""


class Stopped(SystemExit):
    """A signal or a time limit ended the run, after it was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)


def nearest(name: object, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lowercase = {str(candidate).lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=cutoff)
    return by_lowercase[matches[0]] if matches else None


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or all of them if none is near."""
    names = sorted(map(str, known))
    if match := nearest(name, names):
        return f"Did you mean {match}?"
    return f"The choices are {', '.join(names)}." if names else "Remove it."
