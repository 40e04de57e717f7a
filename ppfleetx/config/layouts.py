"""The combinations of `Distributed` settings that are refused. All others give the result of one process."""

from __future__ import annotations

from typing import Any

from ppfleetx.errors import ConfigError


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
