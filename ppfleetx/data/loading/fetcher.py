"""Reading and collating the samples of a micro-batch, with random streams apart from the model's."""

from __future__ import annotations

import contextlib
import random
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from ppfleetx import device
from ppfleetx import paddle_private as private
from ppfleetx.distributed.rng import derive_seed
from ppfleetx.errors import DataError, FleetXError


def seed_generators(*keys: int | str) -> None:
    """Seed Python, NumPy and Paddle's CPU generator."""
    seed = derive_seed(*keys)
    random.seed(seed)
    np.random.seed(seed)
    private.core.default_cpu_generator().manual_seed(seed)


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
    return random.getstate(), np.random.get_state(), private.core.default_cpu_generator().get_state()


def _set_states(states: tuple[Any, Any, Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    private.core.default_cpu_generator().set_state(states[2])


_LIBRARY_FOLDERS = tuple(
    f"{folder}/"
    for folder in (Path(__file__).parents[2], Path(paddle.__file__).parents[1], sysconfig.get_path("stdlib"))
)


@dataclass(frozen=True)
class Request:
    """Samples that are yet to be read."""

    indices: Sequence[Any]
    epoch: int
    place: int
    """The first one's place in the epoch. With the epoch, it seeds each sample's random draws."""
    owner: int = 0
    """The data rank, if each has an order of its own."""


@dataclass
class Reader:
    dataset: Any
    collate: Callable[[list[Any]], Any]
    seed: int
    _epoch: int | None = None

    @property
    def draws(self) -> bool:
        """Whether reading may use the global generators. Our token datasets say that it does not."""
        return not all(getattr(function, "pure", False) for function in (self.dataset.__getitem__, self.collate))

    def read(self, requests: Sequence[Request]) -> list[Any]:
        if not self.draws:  # This may be a thread, which must leave the generators and the device alone.
            return [self._read(request, False) for request in requests]
        # On the CPU, as in a worker: that is the generator that a sample's seed is given to.
        with generators_restored(), device.on_cpu():
            return [self._read(request, True) for request in requests]

    def _read(self, request: Request, draws: bool) -> Any:
        if request.epoch != self._epoch:
            self._epoch = request.epoch
            set_epoch(self.dataset, request.epoch)
        name, samples = type(self.dataset).__name__, []
        for place, index in enumerate(request.indices, request.place):
            if draws:
                seed_generators("sample", self.seed, request.epoch, place, request.owner)
            try:
                samples.append(self.dataset[index])
            except Exception as error:
                raise blame(f"{name} failed on sample {index}", error) from error
        try:
            return self.collate(samples)
        except Exception as error:
            shown = ", ".join(map(str, request.indices[:8])) + (", ..." if len(samples) > 8 else "")
            raise blame(f"Samples {shown} of {name} could not be joined into a batch", error) from error


def length_of(dataset: Any) -> int:
    try:
        return len(dataset)
    except Exception as error:
        raise blame(f"{type(dataset).__name__} could not give its length", error) from error


def set_epoch(target: Any, epoch: int) -> bool:
    """Tell a dataset, sampler or stream the epoch, if it wants to know."""
    if callable(getattr(target, "set_epoch", None)):
        target.set_epoch(epoch)
        return True
    return False


def blame(what: str, error: Exception) -> FleetXError:
    """One message for an exception in the user's data code, with the line of theirs that raised it."""
    if isinstance(error, FleetXError):
        return type(error)(str(error))
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename.endswith(".py") and not frame.filename.startswith(_LIBRARY_FOLDERS)
    ]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return DataError(f"{what}: {type(error).__name__}: {error}{where}")
