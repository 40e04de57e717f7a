"""What a save and a gather of the weights copy and send."""

import math
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist

from ppfleetx import device as devices
from ppfleetx.checkpoint import open_checkpoint
from ppfleetx.checkpoint.writer import Buffer
from ppfleetx.core import EagerEngine
from ppfleetx.distributed import topology
from ppfleetx.distributed.gathering import each_joined, on_host
from ppfleetx.distributed.slices import ArraySource, Slicing
from ppfleetx.models import build_module
from tests import standin
from tests.support.on_device import grid, run_on
from tests.support.resuming import TWO_RANKS, tensors
from tests.support.runs import tiny_config
from tests.support.snapshots import read_all


def downloaded(device):
    return standin.counts()["d2h"].bytes if device.startswith("standin") else 0


def no_pickles():
    return mock.patch.object(dist, "all_gather_object", side_effect=AssertionError("pickled"))


def save_and_gather(device, run, degrees):
    config = tiny_config(run, optimizer="adamw", Distributed=degrees, Engine__max_steps=1)
    engine = EagerEngine(config, build_module(config))
    engine.fit()

    before = downloaded(device)
    snapshot = engine.persistence._snapshot()
    copied = downloaded(device) - before
    with mock.patch.object(Buffer, "_grow", autospec=True, side_effect=Buffer._grow) as grow:
        engine.store.save(snapshot, "again")
    engine.store.wait()
    engine.store.close()

    with no_pickles():
        weights = engine.learner.whole_weights()
    join_odd_parts(device)
    return copied, grow.call_args.args[1], weights


def join_odd_parts(device):
    rank, rng = topology.current().world.rank, np.random.default_rng(0)
    bits = rng.integers(0, 2**32, (37, 50), np.uint32)  # NaNs and subnormals among them
    bits[0, 0] = 2**31  # minus zero
    whole = {
        "flat": bits.view("f4"),
        "columns": rng.random((5, 8), "f4"),
        "half": rng.integers(-99, 99, (3, 4)).astype("f4"),
        "unrounded": rng.random((3, 4), "f4"),
        "flags": rng.random(7) < 0.5,
        "count": np.array(2**40 + 1),
    }
    slicings = {
        "flat": Slicing((37, 50), flat=[(0, 1013), (1013, 1900)][rank]),
        "columns": Slicing((5, 8), 1, ((2 * rank, 2 * rank + 2), (2 * rank + 4, 2 * rank + 6))).flattened(0, 20),
        "half": Slicing((3, 4), flat=[(0, 0), (0, 12)][rank]),
        **{name: Slicing(whole[name].shape) for name in [["flags"], ["unrounded", "count"]][rank]},
    }
    parts = {name: cut.read(ArraySource(whole), name, whole[name].dtype) for name, cut in slicings.items()}
    mine = {name: paddle.to_tensor(part) for name, part in parts.items()}
    mine |= {name: mine[name].astype("bfloat16") for name in mine.keys() & {"half", "unrounded"}}
    if rank == 1:
        mine["unrounded"].unrounded = whole["unrounded"]
    mine["flat"] = paddle.concat([paddle.zeros([50_000]), mine["flat"]])[50_000:]  # A view of a bucket.

    before = downloaded(device)
    for name, tensor in mine.items():
        saved = on_host(tensor, slicings[name]).array
        assert (saved.dtype, saved.tobytes()) == (parts[name].dtype, parts[name].tobytes()), name
    assert downloaded(device) - before <= sum(part.nbytes for part in parts.values())

    shapes = {name: array.shape for name, array in whole.items()} | {"nowhere": (2,)}
    with no_pickles():
        joined = dict(each_joined({name: (mine[name], slicings[name]) for name in mine}, shapes))
    assert list(joined) == list(whole)
    assert isinstance(joined["flat"], paddle.Tensor) == (device != "cpu")
    for name, values in joined.items():
        array = values if isinstance(values, np.ndarray) else devices.download(values)
        assert (array.dtype, array.shape, array.tobytes()) == (whole[name].dtype, shapes[name], whole[name].tobytes())


@grid("name", list(TWO_RANKS), {"standin": ["dp2"], "cpu": ["stage 1"]})
def test_ranks_save_equal_shares_with_one_copy_and_gather_without_pickles(device, tmp_path, name):
    results = run_on(device, save_and_gather, 2, device, tmp_path, TWO_RANKS[name])
    total = sum(array.nbytes for array in tensors(tmp_path / "again").values())
    shares = [sum(path.stat().st_size for path in (tmp_path / "again").glob(f"main.*.0000{rank}.*")) for rank in (0, 1)]
    assert name == "pp2" or math.isclose(*shares, rel_tol=0.15)  # The first stage saves a tied weight.
    for _, buffered, weights in results:
        assert device == "cpu" or buffered < 0.05 * total  # Only what Paddle keeps on the host.
        np.testing.assert_equal(weights, read_all(open_checkpoint(tmp_path / "again").weights()))
    if device.startswith("standin"):
        assert math.isclose(sum(copied for copied, _, _ in results), total, rel_tol=0.02)
