"""Each family's plan, against the figures of transformers."""

import pytest

from tests.models.helpers import assert_figures, expected, recipe, train
from tests.support.ranks import run_ranks

LAYOUTS = {
    "mp2": {"mp_degree": 2},
    "sequence": {"mp_degree": 2, "sequence_parallel": True},
    "pp2": {"pp_degree": 2},
    "stage3": {"sharding": {"sharding_degree": 2, "sharding_stage": 3}},
}
FIXTURES = ["llama", "llama3", "qwen3", "vit"]
RECOMPUTED = ["qwen3", "vit"]


def train_each(folder, layout):
    return {
        name: train(recipe(folder / name, name, 3, sections={"Distributed": layout}, use_recompute=name in RECOMPUTED))
        for name in FIXTURES
    }


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_same_figures(tmp_path, layout):
    for name, records in run_ranks(train_each, 2, tmp_path, LAYOUTS[layout])[0].items():
        assert_figures(records, {key: values[:3] for key, values in expected(name)["sgd"].items()})
