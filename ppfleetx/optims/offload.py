"""`sharding_offload`: the optimizer's moments live in host memory, and visit the device one weight at a time.

Fleet's own offload is not used: it needs half-precision weights, forbids data parallelism beside it, and loses
exemptions from weight decay.
"""

from __future__ import annotations

from typing import Any

import paddle
from paddle.optimizer import Optimizer


def keep_state_on_host(optimizer: Optimizer) -> None:
    create, update = optimizer._create_accumulators, optimizer._append_optimize_op

    def move(parameter: paddle.Tensor, place: Any) -> None:
        for slot, tensors in optimizer._accumulators.items():
            # Paddle keeps the powers of beta on the host in any case.
            if parameter.name in tensors and not slot.endswith("_pow_acc"):
                tensors[parameter.name] = tensors[parameter.name]._copy_to(place, True)

    def create_on_host(block: Any, parameters: Any) -> None:
        grouped = isinstance(parameters, dict)
        for parameter in parameters["params"] if grouped else parameters:
            if not any(parameter.name in tensors for tensors in optimizer._accumulators.values()):
                create(block, {**parameters, "params": [parameter]} if grouped else [parameter])
                move(parameter, paddle.CPUPlace())

    def update_on_device(block: Any, pair: Any) -> None:
        parameter = (pair["params"] if isinstance(pair, dict) else pair)[0]
        move(parameter, parameter.place)
        update(block, pair)
        move(parameter, paddle.CPUPlace())

    optimizer._create_accumulators, optimizer._append_optimize_op = create_on_host, update_on_device
