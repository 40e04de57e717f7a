"""The degrees and batch sizes that follow from those that are written."""

from __future__ import annotations

from typing import Any

from ppfleetx import log
from ppfleetx.config.derived import derive_if_unset, set_derived, value_at
from ppfleetx.errors import ConfigError

_SAMPLER_BATCH = "Data.Train.sampler.batch_size"


def derive_degrees(config: dict[str, Any], world_size: int) -> None:
    keys = ["dp_degree", "mp_degree", "pp_degree", "sharding.sharding_degree"]
    degrees = {f"Distributed.{key}": value_at(config["Distributed"], key) or 1 for key in keys}
    needed = 1
    for degree in degrees.values():
        needed *= degree
    is_dp_written = config["Distributed"]["dp_degree"] is not None
    if world_size % needed or (is_dp_written and needed != world_size):
        layout = " x ".join(f"{key}={degree}" for key, degree in degrees.items() if degree > 1)
        mend = f"Start {needed} (--nproc {needed} on one machine), or change the degrees."
        if world_size % (needed // degrees["Distributed.dp_degree"]) == 0:
            mend = f"Start {needed}, or let dp_degree follow the ranks with -o Distributed.dp_degree=null."
        amount = _ranks(needed) if is_dp_written else f"a multiple of {needed} ranks"
        raise ConfigError(
            f"{layout or 'Distributed.dp_degree=1'} needs {amount}, but the job has {_ranks(world_size)}. {mend}"
        )
    derive_if_unset(config, "Distributed.dp_degree", world_size // needed)


def derive_batch_sizes(config: dict[str, Any]) -> None:
    sizes, layout = config["Global"], config["Distributed"]
    data_ranks = layout["dp_degree"] * layout["sharding"]["sharding_degree"]
    ranks = f"{_ranks(data_ranks, 'data ')} (dp_degree x sharding_degree)"
    _follow_the_sampler(config, data_ranks)

    whole, local = sizes["global_batch_size"], sizes["local_batch_size"]
    if whole is None:
        derive_if_unset(config, "Global.local_batch_size", sizes["micro_batch_size"] or 1)
        set_derived(config, "Global.global_batch_size", sizes["local_batch_size"] * data_ranks)
    elif local is not None and local * data_ranks != whole:
        raise ConfigError(
            f"Global.global_batch_size={whole} is not Global.local_batch_size={local} times {ranks}. "
            "Write only one of them, or set the other to null."
        )
    elif whole % data_ranks:
        raise ConfigError(
            f"Global.global_batch_size={whole} cannot be divided among {ranks}. Make it a multiple of {data_ranks}."
        )
    derive_if_unset(config, "Global.local_batch_size", sizes["global_batch_size"] // data_ranks)

    local, stages = sizes["local_batch_size"], layout["pp_degree"]
    # A pipeline keeps its stages busy only if each has a micro-batch.
    derive_if_unset(config, "Global.micro_batch_size", local // stages if local % stages == 0 else 1)
    micro = sizes["micro_batch_size"]
    if local % micro:
        fitting = next(size for size in range(min(micro, local, 4096), 0, -1) if local % size == 0)
        share = f" (a global batch of {whole} among {ranks})" if whole and data_ranks > 1 else ""
        raise ConfigError(
            f"Global.micro_batch_size={micro} must divide the local batch size, {local}{share}. Try {fitting}."
        )
    if config["Engine"]["accumulate_steps"] not in (None, local // micro):
        log.notice(
            f"Engine.accumulate_steps has no effect: it is local_batch_size / micro_batch_size, {local // micro}."
        )
    set_derived(config, "Engine.accumulate_steps", local // micro)


def _follow_the_sampler(config: dict[str, Any], data_ranks: int) -> None:
    """PaddleFleetX's vision recipes give the batch size to the sampler, beside a `Global` that says 1."""
    sizes, size = config["Global"], value_at(config, _SAMPLER_BATCH)
    if size is None or size == sizes["local_batch_size"]:
        return
    if sizes["global_batch_size"] not in (None, size * data_ranks):
        raise ConfigError(
            f"{_SAMPLER_BATCH}={size} on {_ranks(data_ranks, 'data ')} does not give "
            f"Global.global_batch_size={sizes['global_batch_size']}. Remove the sampler's."
        )
    if sizes["local_batch_size"] is not None:
        log.notice(f"Global.local_batch_size has no effect: {_SAMPLER_BATCH} is {size}.")
        if sizes["micro_batch_size"] == sizes["local_batch_size"]:
            sizes["micro_batch_size"] = None
    set_derived(config, "Global.local_batch_size", size)


def _ranks(count: int, kind: str = "") -> str:
    return f"{count} {kind}rank{'s' * (count != 1)}"
