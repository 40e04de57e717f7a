"""A user's model of plain layers, split by a plan, against the same model in one process on the CPU."""

import numpy as np
import pytest

from tests.support.on_device import every_device, grid
from tests.support.toys import toy_settings
from tests.support.trials import assert_same_training, run_cases

VARIANTS = {
    "plain": {"check": True},
    "lazy": {"module": "LazyToy"},
    "pairs of rows": {"Global.micro_batch_size": 2},
    "recompute": {"Model.use_recompute": True},
    "paddle's recompute": {"Model.paddles_recompute": True},
    "frozen first stage": {"Model.frozen": ["embed", "blocks.0", "blocks.1", "blocks.2"], "optimizer": "adamw"},
    "frozen last stage": {"Model.frozen": ["blocks.3", "blocks.4", "head"], "optimizer": "adamw"},
    "tied blocks": {"Model.ties": [[0, 3], [1, 2], [1, 4]], "optimizer": "adamw"},
    "two lengths at once": {"module": "TwiceCallingToy", "Model.use_recompute": True},
    "paddle's transformer": {"module": "PaddleTransformer"},
    "tuples": {"module": "TuplePassingToy"},
}
MATCHING = [
    *((layout, "plain") for layout in ("mp2", "mp2+sequence", "pp2", "pp2+interleaved", "mp4+sequence", "pp4")),
    ("mp2+sequence+pp2+interleaved", "plain"),
    ("pp3+interleaved", "plain"),
    ("mp2+pp2", "lazy"),
    ("mp2+sequence", "pairs of rows"),
    ("pp2+interleaved", "pairs of rows"),
    ("mp2+sequence+pp2", "recompute"),
    ("mp2+sequence+pp2", "paddle's recompute"),
    ("mp2+sequence", "two lengths at once"),
    ("pp2", "frozen first stage"),
    ("pp2+stage1", "frozen first stage"),
    ("pp2+interleaved", "frozen last stage"),
    ("mp2", "tied blocks"),
    ("pp4", "tied blocks"),
    ("pp2+interleaved", "tuples"),
    ("mp2+sequence+pp2", "tuples"),
    ("mp2", "paddle's transformer"),
    ("mp2+sequence+pp2", "paddle's transformer"),
    ("mp2+sequence+stage2", "plain"),
    ("mp2+sequence+stage3", "plain"),
]
SHORT = {
    "cpu": [("mp2", "tied blocks")],
    "standin-cuda": [("mp2+sequence", "plain"), ("pp2+interleaved", "plain")],
}


def run(device, folder, layout, variant):
    name = f"{layout} {variant}"
    return run_cases(folder, toy_settings, {name: (layout, VARIANTS[variant])}, device)[name]


@grid("layout, variant", MATCHING, SHORT)
def test_training_evaluation_and_predictions_equal_one_process(device, tmp_path, layout, variant):
    results = run(device, tmp_path, layout, variant)
    (alone,) = run("cpu", tmp_path, "", variant)
    assert_same_training(results, alone)
    for result in results if variant == "plain" else []:
        assert result.evaluation["samples"] == 7
        assert result.evaluation["loss"] == pytest.approx(alone.evaluation["loss"], rel=1e-5)
        assert [row["index"] for row in result.predictions] == list(range(7))
        outputs, expected = ([row["output"] for row in side.predictions] for side in (result, alone))
        assert np.shape(outputs) == (7, 23)
        np.testing.assert_allclose(outputs, expected, atol=1e-4)


@grid("layout, variant", [("pp2", "plain"), ("mp2+pp2", "lazy")], {"cpu": [("pp2", "plain")]})
def test_no_rank_holds_another_stages_weights(device, tmp_path, layout, variant):
    layers = [
        {name.rsplit(".", 2)[0] for name in result.with_memory} for result in run(device, tmp_path, layout, variant)
    ]
    assert layers[0] == {"embed", "blocks.0", "blocks.1", "blocks.2"}
    assert layers[-1] == {"blocks.3", "blocks.4", "head"}


@every_device()
def test_a_step_hook_that_a_pipeline_bypasses_is_noticed(device, tmp_path):
    assert any(
        "PaddleTransformer.training_step" in text
        for text in run(device, tmp_path, "mp2+sequence+pp2", "paddle's transformer")[0].notices
    )
    assert not run(device, tmp_path, "mp2+sequence+pp2", "tuples")[0].notices


@every_device()
def test_each_rank_holds_its_share_and_padding_stays_zero(device, tmp_path):
    last = run(device, tmp_path, "mp4+sequence", "plain")[-1].held
    assert last["blocks.0.up.weight"].shape == (16, 6)
    assert last["blocks.0.down.weight"].shape == (3, 16)
    assert last["embed.weight"].shape == (6, 16)
    assert not last["embed.weight"][5].any() and not last["head.weight"][:, 5].any()
