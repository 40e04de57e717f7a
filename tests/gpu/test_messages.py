"""The bytes, downloads and overlap of tensor- and pipeline-parallel messages, against docs/parallelism.md."""

import contextlib
import itertools
import json
import math
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from ppfleetx.config import resolve
from ppfleetx.core import EagerEngine
from ppfleetx.core.micro_batches import MicroBatches
from ppfleetx.errors import ModuleError
from ppfleetx.models.tasks.language_modeling import CausalLMModule
from ppfleetx.ops import reference
from tests import standin
from tests.support import devices
from tests.support.layouts import layout_keys, ranks_of
from tests.support.on_device import EXHAUSTIVE, run_on
from tests.support.ranks import RankError
from tests.support.runs import tiny_settings

WIDTH, LENGTH, VOCABULARY, MICRO_BATCHES, LORA_RANK = 64, 16, 101, 4, 16
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}

pytestmark = pytest.mark.skipif(bool(devices.absence("standin")), reason="needs the stand-in")


class UsersModule(CausalLMModule):
    static_graph = half_weights = False


class Shrinking(CausalLMModule):
    """Its hidden states have other shapes in each call, whatever the batch."""

    static_graph = True
    calls = itertools.count(1)

    def run_unit(self, unit, hidden, batch):
        output = super().run_unit(unit, None if hidden is None else hidden[0], batch)
        return output, paddle.zeros([next(self.calls)])

    def loss_from_output(self, output, batch):
        return super().loss_from_output(output[0], batch)


class Traffic(NamedTuple):
    """Of one rank, in the forward and backward passes of one update."""

    sent: int
    downloads: int
    overlapped: int
    """How many of its messages had a matmul or a chunk of the model between their start and the wait for them."""


@contextlib.contextmanager
def counting_overlap():
    work, overlapped = [], []

    def computing(function):
        return lambda *arguments, **options: work.append(1) or function(*arguments, **options)

    def starting(function):
        def start(*arguments, **options):
            task, before = function(*arguments, **options), len(work)
            return SimpleNamespace(wait=lambda: overlapped.append(len(work) > before) or task.wait())

        return start

    with contextlib.ExitStack() as stack:
        for wrap, owner, name in [
            (computing, reference, "matmul"),
            (computing, MicroBatches, "run_unit"),
            (computing, paddle.autograd, "backward"),
            *((starting, dist, name) for name in ("isend", "irecv")),
            *((starting, dist.stream, name) for name in ("all_reduce", "reduce_scatter")),
        ]:
            stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))
        yield overlapped


def measure(settings, module):
    config = resolve(settings)
    engine = EagerEngine(config, globals()[module](config))
    run, found = engine.learner.executor.run, []

    def counting(runner):
        paddle.device.synchronize()
        sent, downloads = standin.link().sent, standin.counts()["d2h"].calls
        with counting_overlap() as overlapped:
            run(runner)
        paddle.device.synchronize()
        found.append(Traffic(standin.link().sent - sent, standin.counts()["d2h"].calls - downloads, sum(overlapped)))

    engine.learner.executor.run = counting
    engine.fit()
    return found


def traffic(folder, layout, dtype="bfloat16", lengths=(LENGTH, LENGTH), module="CausalLMModule", **keys):
    """For each rank and update. The rows of an update have one of the `lengths`."""
    random = np.random.default_rng(0)
    rows = [random.integers(0, VOCABULARY, length).tolist() for length in lengths for _ in range(MICRO_BATCHES)]
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    settings = tiny_settings(folder / "run", folder, Engine__max_steps=len(lengths), **layout_keys(layout))
    settings["Global"] |= {"device": standin.NAME, "global_batch_size": MICRO_BATCHES}
    settings["Data"] = {"Train": settings["Data"]["Train"] | {"sampler": {"shuffle": False}}}
    if dtype != "float32":
        settings["Engine"]["mix_precision"] = {"enable": True, "dtype": dtype, "scale_loss": 64}
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_attention_heads": 4, "max_position_embeddings": 64}
    settings["Model"] = {"module": "CausalLMModule", "name": "Llama", "num_layers": layers(layout), **sizes, **keys}
    return run_on("standin", measure, ranks_of(layout), settings, module)


def degrees(layout):
    return [layout_keys(layout).get(f"Distributed.{name}_degree", 1) for name in ("mp", "pp", "virtual_pp")]


def layers(layout):
    return max(2, math.prod(degrees(layout)[1:]))


def documented_bytes(layout, rank, item_bytes):
    t, stages, chunks = degrees(layout)
    sequence, stage = "sequence" in layout, rank // t
    state = LENGTH * WIDTH * item_bytes
    all_reduce = 2 * state * (t - 1) / t
    ends = (stage == 0) + (stage == stages - 1)
    tensor = all_reduce * (4 * layers(layout) / stages + ends * (1.5 if sequence else 1))
    loss = 8 * (t - 1) * LENGTH * (stage == stages - 1)
    pipeline = (2 * chunks - ends) * state / (t if sequence else 1)
    return MICRO_BATCHES * (tensor + loss + pipeline)


SHORT = ["mp2", "mp2+sequence", "pp2+interleaved"]
LAYOUTS = [*SHORT, "pp2", "mp4", "mp4+sequence", "pp4", "pp4+interleaved", "mp2+pp2", "mp2+sequence+pp2+interleaved"]


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        pytest.param(layout, dtype, marks=[] if layout in SHORT and dtype == "bfloat16" else [EXHAUSTIVE])
        for layout, dtype in itertools.product(LAYOUTS, ITEM_BYTES)
    ],
)
def test_a_rank_sends_the_documented_bytes_and_downloads_nothing(tmp_path, layout, dtype):
    for rank, (_, second) in enumerate(traffic(tmp_path, layout, dtype)):
        assert second.sent == documented_bytes(layout, rank, ITEM_BYTES[dtype])
        assert second.downloads == 0
        if "pp" not in layout:  # Both column layers of each block.
            assert second.overlapped == 2 * layers(layout) * MICRO_BATCHES
        elif "mp" not in layout:  # Every send but the last. Past its warm-up, an interleaved stage hides receipts too.
            sends = second.sent // (LENGTH * WIDTH * ITEM_BYTES[dtype])
            assert second.overlapped >= (1.5 * sends if layout == "pp2+interleaved" else sends - 1)


@EXHAUSTIVE
@pytest.mark.parametrize(("granularity", "more"), [("full", 2), ("full_attn", 1), ("core_attn", 0)])
@pytest.mark.parametrize("layout", ["mp2", "mp2+sequence"])
def test_recomputation_repeats_the_forward_messages_that_it_covers(tmp_path, layout, granularity, more):
    (_, second), _ = traffic(tmp_path, layout, use_recompute=True, recompute_granularity=granularity)
    assert second.sent == documented_bytes(layout, 0, 2) + more * layers(layout) * MICRO_BATCHES * LENGTH * WIDTH * 2
    assert second.downloads == 0


@EXHAUSTIVE
@pytest.mark.parametrize("layout", ["mp2", "mp2+sequence"])
def test_adapters_send_messages_as_narrow_as_their_rank(tmp_path, layout):
    (_, second), _ = traffic(tmp_path, layout, lora={"rank": LORA_RANK})
    state = MICRO_BATCHES * LENGTH * WIDTH * 2
    # No gradient goes back from the first block's first layer to the frozen embedding.
    spared = state
    assert second.sent == documented_bytes(layout, 0, 2) + 4 * layers(layout) * state * LORA_RANK / WIDTH - spared
    assert second.downloads == 0


def test_shapes_are_sent_once_for_each_length(tmp_path):
    first, last = traffic(tmp_path, "pp2", lengths=(5, 9, 5, 9))
    assert [update.downloads for update in last] == [1, 1, 0, 0]
    assert [update.downloads for update in first] == [0] * 4
    assert [update.sent for update in last] == [MICRO_BATCHES * length * WIDTH * 2 for length in (5, 9, 5, 9)]


@EXHAUSTIVE
def test_a_users_module_sends_what_it_returns_and_a_header_with_each_output(tmp_path):
    (_, first), (_, last) = traffic(tmp_path, "pp2", module="UsersModule")
    assert last.sent == MICRO_BATCHES * LENGTH * WIDTH * 4
    assert (first.downloads, last.downloads) == (0, MICRO_BATCHES)


@EXHAUSTIVE
def test_a_static_graph_whose_shapes_do_not_follow_its_batch_is_an_error(tmp_path):
    with pytest.raises(RankError, match=f"{ModuleError.__name__}.*static_graph = False"):
        traffic(tmp_path, "pp2", module="Shrinking")
