"""The end of a message about an unknown name."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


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
