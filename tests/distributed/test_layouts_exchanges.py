"""What passes between the ranks, and what must differ between them."""

from collections import Counter
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from ppfleetx.config import resolve
from ppfleetx.core import Callback, EagerEngine
from ppfleetx.distributed import topology
from ppfleetx.models import build_module
from tests.support.layouts import layout_keys
from tests.support.ranks import run_ranks
from tests.support.toys import INNER, Rows, pad, toy_settings

pytestmark = pytest.mark.exhaustive  # Most need four ranks.

PIPELINES = [("pp2", 5), ("pp2+interleaved", 2), ("pp2+interleaved", 6), ("pp4", 2), ("pp4", 6)]
PIPELINES += [("pp4+interleaved", 4), ("pp4+interleaved", 12)]


def make_engine(folder, layout, callbacks=(), **overrides):
    config = resolve(toy_settings(folder, **layout_keys(layout), **overrides))
    return EagerEngine(config, build_module(config), callbacks=callbacks)


def rows(*indices):
    return [[paddle.to_tensor(array) for array in pad([Rows()[index]])] for index in indices]


def dropout_masks(folder, layout):
    """The first masks of a split tensor and of the residual branch, where every rank reads the same row."""
    engine = make_engine(folder, layout, Model__dropout=0.5, Engine__max_steps=1)
    masks = {}

    def keep(layer, inputs, output):
        masks.setdefault("inner" if output.shape[-1] == INNER // 2 else "residual", (output == 0).numpy())

    engine.module.model.blocks[0].dropout.register_forward_post_hook(keep)
    engine.fit(train_data_loader=rows(3, 3))
    return topology.current().data.rank, topology.current().mp.rank, masks


def uneven_streams(folder, layout):
    engine = make_engine(folder, layout, Engine__max_steps=9, Engine__num_train_epochs=1)
    mine = rows(0, 1, 2, 3, 4) if topology.current().data.rank == 0 else rows(4, 5, 6)
    engine.fit(train_data_loader=iter(mine))
    evaluation = engine.evaluate(valid_data_loader=iter(mine))
    return engine.progress.position["samples"], evaluation["samples"], evaluation["loss"]


def overflow_on_one_rank(folder, layout):
    """The last rank's first gradient is infinite."""
    skips = []

    class Watch(Callback):
        def on_skip(self, engine, step):
            skips.append((step.update.skipped, engine.learner.whole_weights()))

    precision = {"enable": True, "dtype": "float16", "scale_loss": 8}
    engine = make_engine(folder, layout, [Watch()], Engine__mix_precision=precision, Engine__max_steps=1)
    before = engine.learner.whole_weights()
    if dist.get_rank() == dist.get_world_size() - 1:
        engine.module.model.blocks[4].norm.weight.register_hook(lambda gradient: gradient if skips else gradient / 0)
    engine.fit()
    unchanged = all(np.array_equal(before[name], weights[name]) for _, weights in skips for name in before)
    finite = all(np.isfinite(weight).all() for weight in engine.learner.whole_weights().values())
    return [reason for reason, _ in skips], unchanged, finite, engine.learner.precision.loss_scale


def data_parallel_reductions(folder, accumulate):
    engine = make_engine(folder, "dp2+pp2", Global__global_batch_size=2 * accumulate, Engine__max_steps=1)
    group = topology.current().data.group.process_group
    with mock.patch.object(group, "all_reduce", wraps=group.all_reduce) as all_reduce:
        engine.fit(train_data_loader=rows(*range(accumulate)))
    return sum(call.args[0].size for call in all_reduce.call_args_list if call.args[0].dtype == paddle.float32)


def messages(folder, layout, count):
    """This rank's sends and receives in a step of training and one of evaluation, in order."""
    engine = make_engine(folder, layout, Global__global_batch_size=count, Model__num_layers=8, Engine__max_steps=1)
    order = []

    def noting(kind, function):
        def note(tensor, peer, group):
            order.append((kind, peer))
            return function(tensor, peer, group)

        return note

    with mock.patch.multiple(dist, isend=noting("send", dist.isend), irecv=noting("receive", dist.irecv)):
        engine.fit(train_data_loader=rows(*[2] * count))
        engine.evaluate(valid_data_loader=rows(*[2] * count))
    return order


def observe(folder, checks):
    return {
        (function, *arguments): globals()[function](folder / "-".join(map(str, [function, *arguments])), *arguments)
        for function, *arguments in checks
    }


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exchanges")
    two = [("uneven_streams", "dp2"), *(("messages", *case) for case in PIPELINES if "pp2" in case[0])]
    four = [
        *(("dropout_masks", layout) for layout in ("dp2+mp2", "dp2+mp2+sequence")),
        *(("uneven_streams", layout) for layout in ("dp2+pp2+interleaved", "mp2+stage3")),
        *(("overflow_on_one_rank", layout) for layout in ("dp2+pp2", "mp2+sequence+pp2")),
        *(("data_parallel_reductions", accumulate) for accumulate in (1, 4)),
        *(("messages", *case) for case in PIPELINES if "pp4" in case[0]),
    ]
    found = {}
    for ranks, checks in ((2, two), (4, four)):
        results = run_ranks(observe, ranks, folder, checks, timeout=300)
        found |= {check: [result[check] for result in results] for check in checks}
    return found


@pytest.mark.parametrize(("layout", "residual_is_split"), [("dp2+mp2", False), ("dp2+mp2+sequence", True)])
def test_dropout_agrees_only_where_a_tensor_is_replicated(observed, layout, residual_is_split):
    masks = {(data, mp): found for data, mp, found in observed["dropout_masks", layout]}
    assert len({found["inner"].tobytes() for found in masks.values()}) == 4
    assert len({found["residual"].tobytes() for found in masks.values()}) == (4 if residual_is_split else 2)
    assert np.array_equal(masks[0, 0]["residual"], masks[0, 1]["residual"]) != residual_is_split


@pytest.mark.parametrize("layout", ["dp2", "dp2+pp2+interleaved", "mp2+stage3"])
def test_streams_of_5_and_3_batches_end_and_count_all_8(observed, layout):
    for trained, evaluated, loss in observed["uneven_streams", layout]:
        assert trained == evaluated == 8
        assert loss == pytest.approx(observed["uneven_streams", "dp2"][0][2], rel=1e-5)


@pytest.mark.parametrize("layout", ["dp2+pp2", "mp2+sequence+pp2"])
def test_an_overflow_on_one_rank_skips_the_update_on_every_stage(observed, layout):
    assert observed["overflow_on_one_rank", layout] == [(["overflow"], True, True, 4)] * 4


def test_a_pipeline_reduces_its_gradients_once_however_many_micro_batches(observed):
    assert observed["data_parallel_reductions", 1] == observed["data_parallel_reductions", 4]
    # Each weight is padded to a multiple of 64: a table of 368, a block's 649 in all, and the head's 368 and 23.
    assert Counter(observed["data_parallel_reductions", 4]) == {384 + 3 * 896: 2, 2 * 896 + 384 + 64: 2}


@pytest.mark.parametrize(("layout", "count"), PIPELINES)
def test_no_schedule_hangs_where_a_send_waits_for_its_receiver(observed, layout, count):
    """NCCL's sends may wait so. The CPU's never do, so the runs themselves cannot show this."""
    queues = [list(order) for order in observed["messages", layout, count]]
    assert all(queues)
    while any(queues):
        sends = [(rank, queue[0][1]) for rank, queue in enumerate(queues) if queue and queue[0][0] == "send"]
        met = [(rank, peer) for rank, peer in sends if queues[peer][:1] == [("receive", rank)]]
        assert met, f"every rank waits: {[queue[:1] for queue in queues]}"
        for pair in met:
            for rank in pair:
                queues[rank].pop(0)
