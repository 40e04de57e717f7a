"""Sharding stages 2 and 3.

Fleet's group-sharded classes divide the weights and make the exchanges. When they make them is decided here, because
fleet's own hooks assume that every rank uses every weight, once, inside the layer that owns it.
"""

from ppfleetx.distributed.sharded.stage2 import Stage2Executor
from ppfleetx.distributed.sharded.stage3 import Stage3Executor

__all__ = ["Stage2Executor", "Stage3Executor"]
