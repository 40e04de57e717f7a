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


def train_each(folder, layout):
    from ppfleetx.distributed import topology

    records = {}
    for fixture in FIXTURES:
        recompute = {"use_recompute": fixture in ("qwen3", "vit"), "recompute_granularity": "full"}
        records[fixture] = train(recipe(folder / fixture, fixture, sections={"Distributed": layout}, **recompute))
        topology.current().world.gather(None)
    return records


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_same_figures(tmp_path, layout):
    for fixture, records in run_ranks(train_each, 2, tmp_path, LAYOUTS[layout])[0].items():
        assert_figures(records, expected(fixture)["sgd"])
