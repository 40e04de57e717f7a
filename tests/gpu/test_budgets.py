"""What an update asks of the stand-in: downloads, collectives and memory, for a built-in dense model."""

import gc
from unittest import mock

import paddle
import pytest

from ppfleetx.config import resolve
from ppfleetx.core import Callback, EagerEngine, Learner
from ppfleetx.distributed import startup
from ppfleetx.models import build_module
from tests import standin
from tests.support.dense import FFN, LAYERS, VOCABULARY, WIDTH, settings_of
from tests.support.layouts import ranks_of
from tests.support.on_device import EXHAUSTIVE, run_on

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "reduce", "broadcast")
TWO_RANKS = ["dp2", "stage1", "stage2", "stage3", "mp2", "pp2"]
FOUR_RANKS = ["dp2+stage1", "dp2+stage2", "dp2+stage3", "mp2+sequence+stage3", "mp2+pp2", "pp2+stage1", "pp4"]


def counted_updates(runs, callbacks):
    """For each run, the calls from one update's start to the next one's, with its log line and its hooks."""
    found = []
    for config in map(resolve, runs):
        marks, module = [], build_module(config)

        def update(learner, batch, marks=marks, update=Learner.update):
            marks.append(standin.counts())
            return update(learner, batch)

        with mock.patch.object(Learner, "update", update):
            EagerEngine(config, module, callbacks=[kind() for kind in callbacks]).fit()
        found.append({kind: marks[-1][kind].calls - marks[-2][kind].calls for kind in ("d2h", *COLLECTIVES)})
    return found


class Users(Callback):
    pass


def check_budgets(folder, layouts, changes, callbacks=(), micro_batches=2):
    runs = [settings_of(folder, layout, {"Engine.logging_freq": 1, **changes}) for layout in layouts]
    layers = changes.get("Model.num_layers", LAYERS)
    for run in runs:
        run["Global"]["global_batch_size"] = run["Global"]["global_batch_size"] // 2 * micro_batches
    for rank in run_on("standin", counted_updates, ranks_of(layouts[0]), runs, callbacks, timeout=300):
        for layout, calls in zip(layouts, rank, strict=True):
            assert calls.pop("d2h") == 1 + (bool(callbacks) and layout != "one"), layout
            if "stage3" in layout and "mp" not in layout:
                units = layers + 1 + (not changes.get("Model.tie_word_embeddings"))
                assert 2 * units * micro_batches < sum(calls.values()) <= 3 * units * micro_batches + 6, (layout, calls)


def test_an_update_has_one_download_and_stage_3_three_collectives_a_unit(tmp_path):
    check_budgets(tmp_path, TWO_RANKS, {})


@EXHAUSTIVE
@pytest.mark.parametrize("layouts", [["one"], [*TWO_RANKS, "pp2+interleaved"], FOUR_RANKS], ids=["1", "2", "4"])
@pytest.mark.parametrize(
    "changes",
    [
        {"Model.num_layers": 8, "Model.use_recompute": True},
        {"Model.tie_word_embeddings": True, "Engine.mix_precision.dtype": "float16"},
        {"Engine.mix_precision": {}},
    ],
    ids=["deep", "tied", "float32"],
)
def test_more_layers_and_micro_batches_add_no_download_and_a_users_callback_one(tmp_path, layouts, changes):
    check_budgets(tmp_path, layouts, changes, callbacks=[Users], micro_batches=4)


def memory_of(runs):
    """For each run: the bytes that the engine holds after an update, and the most during the last."""
    found = []
    for config in map(resolve, runs):
        gc.collect()
        startup.start(config)
        before, peaks = paddle.device.memory_allocated(paddle.get_device()), []

        class Meter(Callback):
            def on_step_end(self, engine, step, peaks=peaks):
                here = paddle.get_device()
                peaks.append((paddle.device.memory_allocated(here), paddle.device.max_memory_allocated(here)))
                paddle.device.reset_max_memory_allocated(here)

        EagerEngine(config, build_module(config), callbacks=[Meter()]).fit()
        found.append([amount - before for amount in peaks[-1]])
    return found


def test_stage_3_peaks_at_theory_plus_two_units_and_a_frozen_weight_takes_two_bytes(tmp_path):
    layers, width, ffn = 8, 4 * WIDTH, 4 * FFN
    sizes = {"Model.num_layers": layers, "Model.hidden_size": width, "Model.ffn_hidden_size": ffn}
    sizes |= {"Optimizer": {"name": "AdamW"}, "Data.Train.dataset.max_seq_len": 2, "Engine.max_steps": 2}
    block = 4 * width**2 + 3 * width * ffn
    weights = layers * block + 2 * VOCABULARY * width
    lora = {**sizes, "Model.lora": {"rank": 1}}
    runs = [settings_of(tmp_path, *case) for case in [("stage3", sizes), ("dp2", lora), ("stage3", lora)]]
    for run, name in zip(runs, "abc", strict=True):
        run["Engine"]["save_load"]["output_dir"] += name
    for (at_rest, peak), (frozen, _), (sharded, _) in run_on("standin", memory_of, 2, runs):
        # The master and two moments; in an update also the gradient. A unit has half weights and a float32 gradient.
        assert at_rest == pytest.approx(12 * weights / 2, rel=0.02)
        # About 32 float32 vectors for each token and layer; and the largest matmul's result, with its cast.
        activations = 2 * layers * 32 * 4 * width + 6 * width * 2 * ffn
        assert 16 * weights / 2 < peak <= 16 * weights / 2 + 2 * 6 * block + activations
        assert frozen == pytest.approx(2 * weights, rel=0.1)
        assert sharded == pytest.approx(2 * weights / 2, rel=0.15)
