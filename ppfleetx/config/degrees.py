"""The parallel degrees and batch sizes that follow from those that are written, and the combinations refused."""

from __future__ import annotations

import math

from ppfleetx import log
from ppfleetx.config.axes import AXES, data_ranks, rank_factors, sharding_stage
from ppfleetx.config.derived import derive_if_unset, set_derived
from ppfleetx.config.schema import Config
from ppfleetx.errors import ConfigError


def derive_degrees(config: Config, world_size: int) -> None:
    degrees = {f"Distributed.{AXES[name].key}": degree for name, degree in rank_factors(config).items()}
    needed = math.prod(degrees.values())
    is_dp_written = config.Distributed.dp_degree is not None
    if world_size % needed or (is_dp_written and needed != world_size):
        layout = " x ".join(f"{key}={degree}" for key, degree in degrees.items() if degree > 1)
        fix = f"Start {needed} (--nproc {needed} on one machine), or change the degrees."
        if world_size % (needed // degrees["Distributed.dp_degree"]) == 0:
            fix = f"Start {needed}, or let dp_degree follow the ranks with -o Distributed.dp_degree=null."
        amount = ranks_in_words(needed) if is_dp_written else f"a multiple of {needed} ranks"
        raise ConfigError(
            f"{layout or 'Distributed.dp_degree=1'} needs {amount}, but the job has {ranks_in_words(world_size)}. {fix}"
        )
    derive_if_unset(config, "Distributed.dp_degree", world_size // needed)


def derive_batch_sizes(config: Config) -> None:
    sizes, count = config.Global, data_ranks(config)
    ranks = f"{ranks_in_words(count, 'data ')} (dp_degree x sharding_degree)"
    whole, local = sizes.global_batch_size, sizes.local_batch_size
    if whole is None:
        derive_if_unset(config, "Global.local_batch_size", sizes.micro_batch_size or 1)
        set_derived(config, "Global.global_batch_size", sizes.local_batch_size * count)
    elif local is not None and local * count != whole:
        raise ConfigError(
            f"Global.global_batch_size={whole} is not Global.local_batch_size={local} times {ranks}. "
            "Write only one of them, or set the other to null."
        )
    elif whole % count:
        raise ConfigError(
            f"Global.global_batch_size={whole} cannot be divided among {ranks}. Make it a multiple of {count}."
        )
    derive_if_unset(config, "Global.local_batch_size", sizes.global_batch_size // count)

    local, stages = sizes.local_batch_size, config.Distributed.pp_degree
    # A pipeline keeps its stages busy only if each has a micro-batch.
    derive_if_unset(config, "Global.micro_batch_size", local // stages if local % stages == 0 else 1)
    micro = sizes.micro_batch_size
    if local % micro:
        fitting = next(size for size in range(min(micro, local, 4096), 0, -1) if local % size == 0)
        share = f" (a global batch of {whole} among {ranks})" if whole and count > 1 else ""
        raise ConfigError(
            f"Global.micro_batch_size={micro} must divide the local batch size, {local}{share}. Try {fitting}."
        )
    if config.Engine.accumulate_steps not in (None, local // micro):
        log.notice(
            f"Engine.accumulate_steps has no effect: it is local_batch_size / micro_batch_size, {local // micro}."
        )
    set_derived(config, "Engine.accumulate_steps", local // micro)


def ranks_in_words(count: int, kind: str = "") -> str:
    return f"{count} {kind}rank{'s' * (count != 1)}"


def check_layout(config: Config) -> None:
    layout, stage = config.Distributed, sharding_stage(config)
    if (count := data_ranks(config)) % layout.ep_degree:
        raise ConfigError(
            f"Distributed.ep_degree={layout.ep_degree} must divide the {ranks_in_words(count, 'data ')} (dp_degree x "
            "sharding_degree), since it adds no ranks of its own. Start more ranks, or lower ep_degree."
        )
    if isinstance(experts := config.Model.get("num_experts"), int) and experts % layout.ep_degree:
        raise ConfigError(
            f"Model.num_experts is {experts}, which Distributed.ep_degree={layout.ep_degree} does not divide. "
            "Choose an ep_degree that does."
        )
    if stage >= 2 and layout.pp_degree > 1:
        raise ConfigError(
            f"Distributed.sharding.sharding_stage={stage} cannot be combined with Distributed.pp_degree="
            f"{layout.pp_degree}: a pipeline accumulates unsharded gradients over its micro-batches, and stage {stage} "
            "keeps only a shard of them. Set sharding_stage to 1, or pp_degree to 1."
        )
