"""Each family's plan, against the figures of transformers."""

import itertools

from tests.models.helpers import assert_figures, expected, recipe, train
from tests.support.on_device import grid, run_on

LAYOUTS = {
    "one": {},
    "mp2": {"mp_degree": 2},
    "sequence": {"mp_degree": 2, "sequence_parallel": True},
    "pp2": {"pp_degree": 2},
    "stage3": {"sharding": {"sharding_degree": 2, "sharding_stage": 3}},
}
FIXTURES = ["llama", "llama3", "qwen3", "vit"]
RECOMPUTED = ["qwen3", "vit"]


def train_one(folder, layout, name):
    return train(recipe(folder, name, 3, sections={"Distributed": LAYOUTS[layout]}, use_recompute=name in RECOMPUTED))


@grid(
    "layout, name",
    list(itertools.product(LAYOUTS, FIXTURES)),
    {
        "cpu": [("sequence", "qwen3"), ("pp2", "llama3")],
        "standin-cuda": [("mp2", "vit"), ("one", "qwen3")],
    },
)
def test_a_layout_gives_the_same_figures(device, tmp_path, layout, name):
    records = run_on(device, train_one, 1 if layout == "one" else 2, tmp_path, layout, name)[0]
    assert_figures(records, {key: values[:3] for key, values in expected(name)["sgd"].items()})
