"""An optimizer's state by structural name and slice: `layers.0.mlp.up.weight/moment1`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import paddle
from paddle.optimizer import Optimizer

from ppfleetx import device
from ppfleetx.distributed.executor import Held
from ppfleetx.distributed.slices import LocalTensor, Slicing, TensorSource
from ppfleetx.errors import CheckpointError, ModuleError

_ONE_NUMBER_A_WEIGHT = ("beta1_pow_acc", "beta2_pow_acc")


def local_state(optimizer: Optimizer, optimized: list[Held]) -> dict[str, LocalTensor]:
    """What this rank must save."""
    return {
        key: LocalTensor(device.host_array(tensor), slicing)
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
    updated_before = {key.rpartition("/")[0] for key in shapes}
    for held in optimized:
        if held.name not in updated_before:
            continue
        optimizer._create_accumulators(paddle.base.framework.default_main_program().global_block(), [held.tensor])
        for key, tensor, slicing in _slots(optimizer, held):
            if shapes.get(key) != slicing.global_shape:
                raise CheckpointError(
                    f"The checkpoint has no optimizer state {key} of shape {list(slicing.global_shape)}. "
                    "Use the optimizer that saved it, or set Engine.save_load.weights_only."
                )
            dtype = np.dtype(paddle.base.data_feeder.convert_dtype(tensor.dtype))
            device.assign(tensor, slicing.read(source, key, dtype))


def _slots(optimizer: Optimizer, held: Held) -> Iterator[tuple[str, paddle.Tensor, Slicing]]:
    for slot, tensors in optimizer._accumulators.items():
        if (tensor := tensors.get(held.tensor.name)) is None:
            continue
        shape = tuple(tensor.shape)
        sliced = shape == held.slicing.local_shape and not slot.endswith(_ONE_NUMBER_A_WEIGHT)
        yield f"{held.name}/{slot}", tensor, held.slicing if sliced else Slicing(shape)


def _holds_first_element(slicing: Slicing) -> bool:
    return (not slicing.ranges or slicing.ranges[0][0] == 0) and (slicing.flat is None or slicing.flat[0] == 0)
