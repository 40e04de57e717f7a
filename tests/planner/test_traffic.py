"""The bytes that a rank sends in an update on the stand-in, against `plan` and against the textbook formulas."""

import json

import paddle
import pytest

from ppfleetx.cli.main import main
from ppfleetx.config import resolve
from ppfleetx.core import Callback, EagerEngine
from ppfleetx.models import build_module
from tests import standin
from tests.support.dense import FFN, LAYERS, LENGTH, MICRO_BATCHES, VOCABULARY, WIDTH, settings_of
from tests.support.layouts import ranks_of
from tests.support.on_device import EXHAUSTIVE, run_on
from tests.support.runs import write_config

EMBEDDING = VOCABULARY * WIDTH
MATRICES = 2 * EMBEDDING + LAYERS * (4 * WIDTH**2 + 3 * WIDTH * FFN)
KINDS = ["dp2", "stage1", "stage2", "stage3", "mp2", "pp2"]
COMBINED = [
    "cp2+stage3",
    "cp2+mp2",
    "cp4",
    "dp2+stage1",
    "dp2+stage2",
    "dp2+stage3",
    "mp2+sequence+stage3",
    "mp2+pp2",
    "pp2+stage1",
    "pp4",
    "mp4",
]
VARIANTS = {
    "float32": {"Engine.mix_precision": {}},
    "O1": {"Engine.mix_precision.level": "O1"},
    "recompute": {"Model.use_recompute": True},
    "tied": {"Model.tie_word_embeddings": True},
    "lora": {"Model.lora": {"rank": 16}},
}


class Meter(Callback):
    def __init__(self):
        self.sent = []

    def on_step_end(self, engine, step):
        paddle.device.synchronize()
        self.sent.append(standin.link().sent)


def sent_in_an_update(runs):
    found = []
    for config in map(resolve, runs):
        meter = Meter()
        EagerEngine(config, build_module(config), callbacks=[meter]).fit()
        found.append(meter.sent[-1] - meter.sent[-2])
    return found


def measured_and_planned(folder, capsys, layouts, changes):
    """For each layout, what the busiest rank sent, and the plan's figure for each axis."""
    runs, ranks = [settings_of(folder, layout, changes) for layout in layouts], ranks_of(layouts[0])
    measured = map(max, zip(*run_on("standin", sent_in_an_update, ranks, runs, timeout=300), strict=True))
    for layout, run, sent in zip(layouts, runs, measured, strict=True):
        capsys.readouterr()
        path = write_config(folder / "plan.yaml", run)
        assert main(["plan", "-c", path, "--devices", str(ranks), "--memory", "1GiB", "--json"]) == 0
        yield layout, sent, json.loads(capsys.readouterr().out)["configured"]["bytes_by_axis"]


def test_each_kind_of_layout_sends_what_theory_and_the_plan_say(tmp_path, capsys):
    """Of two ranks, each sends half of a tensor to gather or to scatter it, and all of it to all-reduce it."""
    gradients, weights, state = 4 * MATRICES, 2 * MATRICES, 2 * LENGTH * WIDTH
    theory = {
        "dp2": ("dp", gradients),
        "stage1": ("sharding", (gradients + weights) / 2),
        "stage2": ("sharding", (MICRO_BATCHES * gradients + weights) / 2),
        "stage3": ("sharding", MICRO_BATCHES * (gradients + 2 * weights) / 2),
        "mp2": ("mp", MICRO_BATCHES * (4 * LAYERS + 2) * state),
        "pp2": ("pp", MICRO_BATCHES * state),
    }
    for layout, sent, planned in measured_and_planned(tmp_path, capsys, KINDS, {}):
        axis, expected = theory[layout]
        assert sent == pytest.approx(expected, rel=0.1), layout
        assert sent == pytest.approx(planned.pop(axis), rel=0.1), layout
        assert not any(planned.values()), layout


@EXHAUSTIVE
@pytest.mark.parametrize(
    "layouts",
    [
        ["dp2+ep2", "stage1+ep2", "stage3+ep2", "stage3", "mp2", "pp2"],
        ["dp2+stage2+ep2", "dp2+stage1+ep4", "stage3+shards4+ep2", "dp2+mp2+sequence+ep2"],
    ],
)
def test_the_plan_follows_experts(tmp_path, capsys, layouts):
    """Every token takes every expert, so the load is as even as the plan assumes."""
    experts = {"name": "Ernie4.5-MoE", "num_experts": 4, "num_experts_per_tok": 4, "num_shared_experts": 1}
    experts |= {"moe_ffn_hidden_size": 32, "dense_layers": [0], "use_recompute": True}
    found = measured_and_planned(tmp_path, capsys, layouts, {f"Model.{key}": value for key, value in experts.items()})
    ratios = {layout: sent / sum(planned.values()) for layout, sent, planned in found}
    assert ratios == pytest.approx(dict.fromkeys(layouts, 1), abs=0.1)


@EXHAUSTIVE
@pytest.mark.parametrize(
    ("layouts", "variant"),
    [(COMBINED, None), *(([*KINDS, "mp2+sequence", "pp2+interleaved", "cp2"], variant) for variant in VARIANTS)],
)
def test_the_plan_follows_combined_layouts_and_other_settings(tmp_path, capsys, layouts, variant):
    found = measured_and_planned(tmp_path, capsys, layouts, VARIANTS.get(variant, {}))
    ratios = {layout: sent / sum(planned.values()) for layout, sent, planned in found}
    assert ratios == pytest.approx(dict.fromkeys(layouts, 1), abs=0.1)
