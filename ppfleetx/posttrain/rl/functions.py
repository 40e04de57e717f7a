"""Calling the user's reward functions: for each rollout or for a list of them, plain or async."""

from __future__ import annotations

import asyncio
import functools
import inspect
import math
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from ppfleetx.config.schema.posttrain import RewardKeys
from ppfleetx.data.loading.fetcher import blame
from ppfleetx.distributed.rng import preserved_streams, seed_streams
from ppfleetx.distributed.topology import all_or_none
from ppfleetx.errors import DataError
from ppfleetx.posttrain.rollout import Rollout
from ppfleetx.posttrain.rollout.collector import load_function
from ppfleetx.posttrain.rollout.scoring import join_shares, own_share


class _Term(NamedTuple):
    key: str
    function: Callable[[Any], Any]
    batched: bool


class _Call(NamedTuple):
    name: str
    rollouts: Sequence[Rollout]
    result: Any


class RewardFunctions:
    def __init__(self, settings: RewardKeys) -> None:
        self._terms: dict[str, _Term] = {}
        self.weights: dict[str, float] = {}
        self._concurrency = settings.concurrency
        if settings.function is not None:
            self._add("function", "Model.reward.function", settings.function, 1.0, False)
        for name, term in settings.functions.items():
            self._add(name, f"Model.reward.functions.{name}", term.function, term.weight, term.batched)

    def _add(self, name: str, key: str, function: Any, weight: float, batched: bool) -> None:
        self._terms[name], self.weights[name] = _Term(key, load_function(function, {}, key), batched), weight

    def __call__(self, rollouts: Sequence[Rollout], seeds: Sequence[int], group_size: int) -> dict[str, np.ndarray]:
        """All ranks call this together. Only one scores a group, as a function may be slow, or answer differently."""
        if not self._terms:
            return {}
        groups = own_share([range(start, start + group_size) for start in range(0, len(rollouts), group_size)])
        mine = [index for group in groups for index in group]
        with preserved_streams():
            values = all_or_none(lambda: self._score([rollouts[at] for at in mine], [seeds[at] for at in mine]))
        joined = join_shares(list(values.reshape(len(groups), group_size, len(self._terms))))
        return dict(zip(self._terms, np.array(joined).reshape(len(rollouts), len(self._terms)).T, strict=True))

    def _score(self, rollouts: list[Rollout], seeds: list[int]) -> np.ndarray:
        """A row for each rollout, and a column for each function."""
        calls: list[_Call] = []
        try:
            for name, term in self._terms.items() if rollouts else ():
                for index, part in enumerate([rollouts] if term.batched else [[rollout] for rollout in rollouts]):
                    seed_streams(seeds[index], "reward", *[name] * (name != "function"))
                    try:
                        calls.append(_Call(name, part, term.function(list(part) if term.batched else part[0])))
                    except Exception as error:
                        raise self._failure(name, part, error) from error
            if waiting := [index for index, call in enumerate(calls) if inspect.isawaitable(call.result)]:
                for index, result in zip(waiting, self._run(self._await([calls[at] for at in waiting])), strict=True):
                    calls[index] = calls[index]._replace(result=result)
        finally:
            for call in calls:
                if inspect.iscoroutine(call.result):
                    call.result.close()
        values = [value for call in calls for value in self._checked(call)]
        return np.array(values).reshape(len(self._terms), len(rollouts)).T

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for the whole run, since a client that a function keeps is bound to it."""
        loop = asyncio.new_event_loop()
        weakref.finalize(self, loop.close)
        return loop

    def _run(self, work: Awaitable[list[Any]]) -> list[Any]:
        with ThreadPoolExecutor(1) as pool:  # This thread may have a running loop, as in a notebook.
            return pool.submit(self._loop.run_until_complete, work).result()

    async def _await(self, calls: Sequence[_Call]) -> list[Any]:
        slots = asyncio.Semaphore(self._concurrency)

        async def one(call: _Call) -> Any:
            async with slots:
                try:
                    return await call.result
                except Exception as error:
                    raise self._failure(call.name, call.rollouts, error) from error

        tasks = [asyncio.ensure_future(one(call)) for call in calls]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _failure(self, name: str, rollouts: Sequence[Rollout], error: Exception) -> Exception:
        term = self._terms[name]
        return blame(f"{term.key} failed on {'the batch from ' * term.batched}{rollouts[0].prompt.place}", error)

    def _checked(self, call: _Call) -> list[float]:
        term, values = self._terms[call.name], [call.result]
        if term.batched:
            found = call.result.tolist() if hasattr(call.result, "tolist") else call.result
            is_list = isinstance(found, Iterable) and not isinstance(found, str | bytes | Mapping | set)
            if not is_list or len(values := list(found)) != len(call.rollouts):
                raise DataError(
                    f"{term.key} gave {call.result!r:.60} for {len(call.rollouts)} rollouts. "
                    "A batched reward must give a list with a number for each."
                )
        return [finite(value, rollout, term.key) for value, rollout in zip(values, call.rollouts, strict=True)]


def finite(value: Any, rollout: Rollout, key: str) -> float:
    if not isinstance(value, int | float | np.number | np.bool_) or not math.isfinite(value):
        raise DataError(
            f"{key} gave {value!r:.60} for {rollout.prompt.place}, where the model wrote "
            f"{rollout.completion!r:.200}. A reward must be a finite number."
        )
    return float(value)
