"""Every way to lay a workload out over some devices."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ppfleetx.config import Config, axes
from ppfleetx.planner.workload import Workload

_LARGEST_MICRO_BATCH = 256
_SHORTEST_PART = 8192  # Tokens. Below that, recomputation is the cheaper way to save memory.


@dataclass(frozen=True)
class Layout:
    """The degrees are named as in `AXES`."""

    dp: int
    sharding: int
    stage: int
    """0 without sharding."""
    mp: int
    pp: int
    virtual_pp: int
    sequence_parallel: bool
    micro_batch: int
    recompute: str | None
    offload: bool = False
    no_recompute_layers: int = 0
    ep: int = 1
    cp: int = 1

    @staticmethod
    def of(config: Config) -> Layout:
        layout, model = config.Distributed, config.Model
        return Layout(
            **axes.degrees(config),
            stage=axes.sharding_stage(config),
            virtual_pp=layout.virtual_pp_degree if layout.pp_degree > 1 else 1,
            sequence_parallel=layout.sequence_parallel and layout.mp_degree > 1,
            micro_batch=config.Global.micro_batch_size,
            recompute=(model.get("recompute_granularity") or "full") if model.get("use_recompute") else None,
            offload=layout.sharding.sharding_offload,
            no_recompute_layers=len(set(model.get("no_recompute_layers") or ())),
        )

    def tokens(self, workload: Workload) -> int:
        """Of a micro-batch, on one rank."""
        return self.micro_batch * math.ceil(workload.length / self.cp)

    def micro_batches(self, global_batch: int) -> int:
        return global_batch // (self.dp * self.sharding * self.micro_batch)

    @property
    def expert_shards(self) -> int:
        """The ranks that shard the same experts."""
        return 1 if self.sharding % self.ep else self.sharding // self.ep

    def name(self) -> str:
        degrees = {name.replace("sharding", f"stage{self.stage}:"): getattr(self, name) for name in axes.AXES}
        parts = [f"{kind}{degree}" for kind, degree in degrees.items() if degree > 1] or ["one device"]
        parts += ["sequence"] * self.sequence_parallel + [f"virtual{self.virtual_pp}"] * (self.virtual_pp > 1)
        return " ".join(parts)

    def overrides(self, workload: Workload) -> list[str]:
        """Every key that decides the layout, so that they replace whichever the config has."""
        keys = {
            "Global.global_batch_size": workload.global_batch,
            "Global.local_batch_size": "null",
            "Global.micro_batch_size": self.micro_batch,
            **{f"Distributed.{axis.key}": getattr(self, name) for name, axis in axes.AXES.items()},
            "Distributed.virtual_pp_degree": self.virtual_pp,
            "Distributed.sequence_parallel": str(self.sequence_parallel).lower(),
            "Distributed.sharding.sharding_stage": self.stage or 1,
            "Model.use_recompute": str(self.recompute is not None).lower(),
            "Model.recompute_granularity": self.recompute or "null",
        }
        if workload.has_sampler_batch:
            keys["Data.Train.sampler.batch_size"] = "null"
        if workload.has_no_recompute_layers and not self.no_recompute_layers:
            keys["Model.no_recompute_layers"] = "null"
        return [f"{key}={value}" for key, value in keys.items()]


def valid_layouts(workload: Workload, devices: int) -> Iterator[Layout]:
    for mp in _divisors(math.gcd(devices, *workload.divisible)):
        for pp in (degree for degree in _divisors(devices // mp) if degree <= workload.layers):
            shared = math.gcd(devices // (mp * pp), workload.block.heads // mp) if workload.block.causal else 1
            for cp in (degree for degree in _divisors(shared) if degree <= max(workload.length / _SHORTEST_PART, 1)):
                data = devices // (mp * pp * cp)
                for ep in _divisors(math.gcd(data, workload.experts)) if workload.global_batch % data == 0 else ():
                    yield from (replace(layout, cp=cp) for layout in _with_degrees(workload, data, mp, pp, ep))


def _with_degrees(workload: Workload, data: int, mp: int, pp: int, ep: int) -> Iterator[Layout]:
    local = workload.global_batch // data
    stages = (1,) if pp > 1 else (1, 2, 3)
    shardings = [(1, 0), *itertools.product(_divisors(data)[1:], stages)]
    micro_batches = [size for size in _divisors(local) if size <= _LARGEST_MICRO_BATCH]
    # Recomputing attention alone saves nothing where its scores are never stored.
    recomputes = (None, "core_attn", "full") if workload.stores_attention_scores else (None, "full")
    sequences = (False, True) if mp > 1 else (False,)
    for (sharding, stage), micro, recompute, sequence in itertools.product(
        shardings, micro_batches, recomputes, sequences
    ):
        for virtual in (1, 2, 4):
            if virtual == 1 or (pp > 1 and workload.layers % (pp * virtual) == 0 and local // micro % pp == 0):
                degrees = data // sharding, sharding, stage, mp, pp, virtual
                yield Layout(*degrees, sequence, micro, recompute, workload.offload, ep=ep)


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
