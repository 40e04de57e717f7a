"""An optimizer's state by structural name and slice (`layers.0.mlp.up.weight/moment1`), and offloading it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from paddle.optimizer import Optimizer

from ppfleetx import device
from ppfleetx import paddle_private as private
from ppfleetx.distributed.gathering import on_host
from ppfleetx.distributed.parameters import Held
from ppfleetx.distributed.slices import LocalTensor, Slicing, TensorSource
from ppfleetx.errors import CheckpointError, ModuleError
from ppfleetx.optims.average import UNAVERAGED

_ONE_NUMBER_A_WEIGHT = ("beta1_pow_acc", "beta2_pow_acc")


def local_state(optimizer: Optimizer, optimized: list[Held]) -> dict[str, LocalTensor]:
    """What this rank must save."""
    return {
        key: on_host(tensor, slicing, pinned=True)
        for held in optimized
        if held.primary
        for key, tensor, slicing in _slots(optimizer, held)
        # What is not sliced like its weight is the same on all ranks that hold a part of the weight.
        if slicing is held.slicing or _holds_first_element(held.slicing)
    }


def check_can_be_saved(optimizer: Optimizer, optimized: list[Held]) -> None:
    """Of state that is not shaped like its weight, only one rank's is saved. It exists after the first update."""
    for held in optimized:
        if held.slicing.local_shape != held.slicing.global_shape:
            for key, tensor, slicing in _slots(optimizer, held):
                if slicing is not held.slicing and tensor.size > 1:
                    raise ModuleError(
                        f"{type(optimizer).__name__} keeps {key} in another shape than its weight, so it cannot be "
                        "split. Use another optimizer, or neither tensor parallelism nor sharding stage 3."
                    )


def load_state(optimizer: Optimizer, optimized: list[Held], source: TensorSource) -> None:
    shapes = source.shapes()
    updated_before = {name for name, _, slot in (key.rpartition("/") for key in shapes) if slot != UNAVERAGED}
    for held in optimized:
        if held.name not in updated_before:
            continue
        private.create_accumulators(optimizer, paddle.static.default_main_program().global_block(), [held.tensor])
        for key, tensor, slicing in _slots(optimizer, held):
            if shapes.get(key) != slicing.global_shape:
                raise CheckpointError(
                    f"The checkpoint has no optimizer state {key} of shape {list(slicing.global_shape)}. "
                    "Use the optimizer that saved it, or set Engine.save_load.weights_only."
                )
            dtype = np.dtype(private.dtype_name(tensor.dtype))
            device.assign(tensor, slicing.read(source, key, dtype))


def _slots(optimizer: Optimizer, held: Held) -> Iterator[tuple[str, paddle.Tensor, Slicing]]:
    for slot, tensors in private.accumulators.of(optimizer).items():
        if (tensor := tensors.get(held.tensor.name)) is None:
            continue
        shape = tuple(tensor.shape)
        sliced = shape == held.slicing.local_shape and not slot.endswith(_ONE_NUMBER_A_WEIGHT)
        yield f"{held.name}/{slot}", tensor, held.slicing if sliced else Slicing(shape)


def _holds_first_element(slicing: Slicing) -> bool:
    start, stop = slicing.flat or (0, 1)
    firsts = [*slicing.ranges[:1], slicing.leading or (0, 0)]
    return not any(first for first, _ in firsts) and start == 0 < stop


# `sharding_offload`: the optimizer's moments live in host memory, and visit the device one weight at a time.
#
# Fleet's own offload is not used: it needs half-precision weights, forbids data parallelism beside it, and loses
# exemptions from weight decay.


def keep_state_on_host(optimizer: Optimizer) -> None:
    create, update = private.create_accumulators.of(optimizer), private.append_optimize_op.of(optimizer)

    def move(parameter: paddle.Tensor, place: Any) -> None:
        for slot, tensors in private.accumulators.of(optimizer).items():
            # Paddle keeps the powers of beta on the host in any case.
            if parameter.name in tensors and not slot.endswith("_pow_acc"):
                tensors[parameter.name] = private.copy_to(tensors[parameter.name], place, True)

    def create_on_host(block: Any, parameters: Any) -> None:
        grouped = isinstance(parameters, dict)
        for parameter in parameters["params"] if grouped else parameters:
            if not any(parameter.name in tensors for tensors in private.accumulators.of(optimizer).values()):
                create(block, {**parameters, "params": [parameter]} if grouped else [parameter])
                move(parameter, paddle.CPUPlace())

    def update_on_device(block: Any, pair: Any) -> None:
        parameter = (pair["params"] if isinstance(pair, dict) else pair)[0]
        move(parameter, parameter.place)
        update(block, pair)
        move(parameter, paddle.CPUPlace())

    private.create_accumulators.set(optimizer, create_on_host)
    private.append_optimize_op.set(optimizer, update_on_device)
