"""The parallel degrees and batch sizes that follow from those that are written, and the combinations refused."""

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


def check_layout(config: Any) -> None:
    layout = config.Distributed
    stage = layout.sharding.sharding_stage if layout.sharding.sharding_degree > 1 else 0
    if stage >= 2 and layout.pp_degree > 1:
        raise ConfigError(
            f"Distributed.sharding.sharding_stage={stage} cannot be combined with Distributed.pp_degree="
            f"{layout.pp_degree}: a pipeline adds up whole gradients over its micro-batches, and stage {stage} keeps "
            "only a shard of them. Set sharding_stage to 1, or pp_degree to 1."
        )
    if layout.pp_degree > 1 and config.Model.get("module") in ("GRPOModule", "PPOModule"):
        raise ConfigError(
            f"Model.module: {config.Model.module} cannot be combined with Distributed.pp_degree={layout.pp_degree}: "
            "its reference model and critic are not run through a pipeline. Use sharding or mp_degree."
        )
    if layout.pp_degree > 1 and config.Model.get("module") == "DistillModule" and config.Model.get("sampled_share"):
        raise ConfigError(
            f"Model.sampled_share cannot be combined with Distributed.pp_degree={layout.pp_degree}: no rank of a "
            "pipeline has the whole student to sample from. Use sharding or mp_degree, or set sampled_share to 0."
        )
