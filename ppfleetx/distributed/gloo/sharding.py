"""What fleet's group-sharded classes assume of an accelerator."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.base import core
from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_optimizer_stage2, group_sharded_stage3
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_storage import ParamStorage


def install() -> None:
    # Stands in for the accelerator that both constructors assert.
    group_sharded_optimizer_stage2.core = group_sharded_stage3.core = _Except(core, is_compiled_with_cuda=lambda: True)
    # Stands in for a device name of the form `gpu:0`, which stage 2 takes apart.
    group_sharded_optimizer_stage2.paddle = _Except(paddle, get_device=lambda: "cpu:0")
    group_sharded_optimizer_stage2.ParamStorage = _HostStorage


class _Except:
    """A module, but for some of its names."""

    def __init__(self, module: Any, **replacements: Any) -> None:
        vars(self).update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _HostStorage(ParamStorage):
    """Stands in for the move to the accelerator, before which fleet frees the weight that it has "copied" to CPU."""

    def add_rank_params(self, trainable_params: Any, param2align: Any, convert_gpu: bool = True) -> None:
        super().add_rank_params(trainable_params, param2align, convert_gpu=False)
