"""The table of parallel axes. The number of ranks, the groups, and who reduces and reports what all follow from it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple


class AxisSpec(NamedTuple):
    key: str
    """Its degree's key within `Distributed`."""
    fleet_name: str
    """Its name in fleet's topology."""
    fleet_group: str
    """The method of fleet's `HybridCommunicateGroup` that gives its group."""
    other_samples: bool
    """Whether its ranks read different samples."""
    loss: Literal["terms", "copies", "shares", "last"]
    """Its ranks each hold a term of the loss, or all the same loss, or only the last has any.

    With `shares`, all have the same loss, and each differentiates an equal share of it.
    """
    splits: Literal["weights", "layers"] | None = None
    """What its ranks divide of the model itself."""
    adds_ranks: bool = True
    """If not, it divides the ranks that read different samples, and fleet does not know it."""

    @property
    def reduces_gradients(self) -> bool:
        """A term of the loss gives a term of each replicated weight's gradient, whatever samples it came from."""
        return self.loss in ("terms", "shares")


AXES = {
    "dp": AxisSpec("dp_degree", "data", "get_data_parallel_group", True, "terms"),
    "sharding": AxisSpec("sharding.sharding_degree", "sharding", "get_sharding_parallel_group", True, "terms"),
    "cp": AxisSpec("cp_degree", "sep", "get_sep_parallel_group", False, "shares"),
    "mp": AxisSpec("mp_degree", "model", "get_model_parallel_group", False, "copies", splits="weights"),
    "pp": AxisSpec("pp_degree", "pipe", "get_pipe_parallel_group", False, "last", splits="layers"),
    "ep": AxisSpec("ep_degree", "", "", True, "terms", splits="weights", adds_ranks=False),
}


def degrees(config: Mapping[str, Any]) -> dict[str, int]:
    """Each axis's degree. One that is still to be derived counts as 1."""
    layout = config["Distributed"]
    return {name: functools.reduce(operator.getitem, axis.key.split("."), layout) or 1 for name, axis in AXES.items()}


def rank_factors(config: Mapping[str, Any]) -> dict[str, int]:
    """The degrees that multiply to the number of ranks."""
    return {name: degree for name, degree in degrees(config).items() if AXES[name].adds_ranks}


def data_ranks(config: Mapping[str, Any]) -> int:
    """How many ranks read different samples."""
    return math.prod(degree for name, degree in rank_factors(config).items() if AXES[name].other_samples)


def sharding_stage(config: Mapping[str, Any]) -> int:
    """0 without sharding."""
    return int(config["Distributed"]["sharding"]["sharding_stage"]) if degrees(config)["sharding"] > 1 else 0


def splits_weights(config: Mapping[str, Any]) -> bool:
    """Whether a rank holds only a part of some weights."""
    split = (degree > 1 for name, degree in degrees(config).items() if AXES[name].splits == "weights")
    return any(split) or sharding_stage(config) == 3


def replicating(split: Collection[str]) -> list[str]:
    """The axes along all of which a tensor is equal, if `split` are those that split it. Stages are not among them."""
    divides_data = any(not AXES[name].adds_ranks for name in split)
    return [
        name
        for name, axis in AXES.items()
        if name not in split and axis.splits != "layers" and not (divides_data and axis.other_samples)
    ]
