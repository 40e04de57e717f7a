"""Giving a dataset's random draws their own streams, apart from the model's."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
from paddle.base import core

from ppfleetx.distributed.streams import derive_seed


def seed_generators(*keys: int | str) -> None:
    """Seed Python, NumPy and Paddle's CPU generator."""
    seed = derive_seed(*keys)
    random.seed(seed)
    np.random.seed(seed)
    core.default_cpu_generator().manual_seed(seed)


@contextlib.contextmanager
def generators_restored() -> Iterator[None]:
    outer = _get_states()
    try:
        yield
    finally:
        _set_states(outer)


class PrivateGenerators:
    """A state of the global generators that is in force only inside `active`, and goes on from use to use."""

    def __init__(self, *keys: int | str) -> None:
        with generators_restored():
            seed_generators(*keys)
            self._states = _get_states()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with generators_restored():
            _set_states(self._states)
            yield
            self._states = _get_states()


def _get_states() -> tuple[Any, Any, Any]:
    return random.getstate(), np.random.get_state(), core.default_cpu_generator().get_state()


def _set_states(states: tuple[Any, Any, Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    core.default_cpu_generator().set_state(states[2])
