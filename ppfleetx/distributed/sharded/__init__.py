"""Sharding stages 2 and 3."""

from ppfleetx.distributed.sharded.stage2 import Stage2Executor
from ppfleetx.distributed.sharded.stage3 import Stage3Executor

__all__ = ["Stage2Executor", "Stage3Executor"]
