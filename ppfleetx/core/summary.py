"""The one message of an update or an evaluation step: every rank's losses, metrics and flags, read in one download."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import paddle
import paddle.distributed as dist

from ppfleetx import device
from ppfleetx.core.micro_batches import MicroBatches, total
from ppfleetx.core.types import Number, Totals
from ppfleetx.distributed import topology

Fields = Mapping[str, Sequence[Number]]


def gather_fields(fields: Fields) -> dict[str, np.ndarray]:
    """Each field with a row for each rank. All ranks give the same keys and lengths."""
    numbers = [number for field in fields.values() for number in field]
    row = np.array([0.0 if isinstance(number, paddle.Tensor) else number for number in numbers], "float64")
    on_device = {index: number for index, number in enumerate(numbers) if isinstance(number, paddle.Tensor)}
    world, table = topology.current().world, row[None]
    if on_device or world.size > 1:
        message = device.to_tensor(row)
        if on_device:
            terms = paddle.stack([number.astype("float64").reshape([]) for number in on_device.values()])
            message = paddle.scatter(message, device.to_tensor(list(on_device), "int64"), terms)
        if world.size > 1:
            message, mine = paddle.empty([world.size * len(row)], "float64"), message
            dist.stream.all_gather(message, mine, world.group)
        table = message.numpy().reshape(world.size, -1)
    borders = np.cumsum([len(field) for field in fields.values()])[:-1]
    return dict(zip(fields, np.split(table, borders, axis=1), strict=True))


class Summary:
    """It keeps the metrics' names, so that only numbers travel once every rank knows them."""

    def __init__(self) -> None:
        self._names = ["loss"]

    def exchange(self, works: list[MicroBatches], further: Fields) -> tuple[Totals, dict[str, np.ndarray]]:
        """The totals of all ranks' micro-batches, and the `further` fields. All raise what one finds wrong."""
        terms: dict[str, list[tuple[Number, Number]]] = {}
        for name, value, weight in (term for work in works for term in work.sums()):
            terms.setdefault(name, []).append((value, weight))
        sums = {name: [1, *map(total, zip(*pairs, strict=True))] for name, pairs in terms.items()}
        counts = [total([count for work in works for count in work.tokens()]), sum(work.flops() for work in works)]
        faults = total([fault for work in works for fault in work.faults()])
        while True:
            mine = [number for name in self._names for number in sums.get(name, (0, 0, 0))]
            flags = [faults, not sums.keys() <= set(self._names)]
            found = gather_fields({"sums": mine, "counts": counts, "flags": flags, **further})
            has_faults, has_new_names = found["flags"].max(axis=0)
            if has_faults:
                topology.all_or_none(lambda: list(map(MicroBatches.check, works)))
            if not has_new_names:
                break
            names = topology.current().world.gather(list(sums))
            self._names = list(dict.fromkeys([*self._names, *(name for part in names for name in part)]))
        with np.errstate(invalid="ignore"):
            rows = found["sums"].sum(axis=0).reshape(-1, 3).tolist()
        tokens, flops = found["counts"].sum(axis=0).tolist()
        named = {name: (value, weight) for name, (seen, value, weight) in zip(self._names, rows, strict=True) if seen}
        return Totals(named, int(tokens), flops), found
