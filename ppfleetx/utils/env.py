"""The path that PaddleFleetX's first version had for `ppfleetx.distributed.apis.env`."""

from ppfleetx.distributed.apis.env import (
    get_data_world_rank,
    get_data_world_size,
    get_dp_seed,
    get_hcg,
    get_local_rank,
    get_seed,
    init_dist_env,
    set_hcg,
    set_seed,
)

__all__ = [
    "get_data_world_rank",
    "get_data_world_size",
    "get_dp_seed",
    "get_hcg",
    "get_local_rank",
    "get_seed",
    "init_dist_env",
    "set_hcg",
    "set_seed",
]
