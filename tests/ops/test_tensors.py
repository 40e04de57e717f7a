import sys

import numpy as np
import paddle
import pytest

from ppfleetx import device

GRID = np.arange(6).reshape(2, 3)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("array", [GRID, GRID.T, GRID[:, ::-2], GRID[:0], np.array(5)], ids=lambda a: str(a.strides))
def test_to_tensor_gives_a_copy_as_paddles_does(array, dtype):
    source = array.astype(dtype, copy=False)
    ours, theirs = device.to_tensor(source), paddle.to_tensor(source)
    assert (ours.dtype, ours.shape, ours.stop_gradient) == (theirs.dtype, theirs.shape, True)
    np.testing.assert_array_equal(ours.numpy(), source)
    assert not np.shares_memory(device.host_array(ours), source)


def test_to_tensor_leaves_nothing_behind():
    before = sys.getallocatedblocks()
    for _ in range(5000):
        device.to_tensor(GRID)
    assert sys.getallocatedblocks() - before < 1000
