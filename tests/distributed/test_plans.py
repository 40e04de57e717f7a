"""Plans that cannot work, and the division into stages. tests/gpu/test_plans.py trains with those that can."""

import pytest

from ppfleetx.distributed.pipeline.executor import boundaries
from ppfleetx.errors import ConfigError, DataError, ModuleError
from tests.support.toys import toy_settings
from tests.support.trials import run_cases


def plan(**fields):
    return {"Model.plan": fields}


REFUSED = {
    "no plan for mp": ("mp2", {"Model.plan": False}, ModuleError, "mp_degree is 2, but .* parallel_plan"),
    "no plan for pp": ("pp2", {"Model.plan": False}, ModuleError, "pp_degree is 2, but .* parallel_plan"),
    "misspelt": ("mp2", plan(row=["block.*.down"]), ModuleError, r"Plan.row .* Did you mean 'blocks.\*.down'"),
    "text for a list": ("mp2", plan(column="blocks.*.up"), ModuleError, "Plan.column is a list"),
    "not linear": ("mp2", plan(row=["blocks.*.norm"]), ModuleError, "blocks.0.norm, a LayerNorm"),
    "both ways": ("mp2", plan(row=["blocks.*.up"]), ModuleError, "both Plan.column and Plan.row"),
    "own forward": ("mp2", {"Model.doubling": True}, ModuleError, "head is a Doubling with a forward of its own"),
    "heads": ("mp2", plan(divisible={"heads": 3}), ConfigError, "heads is 3, .*mp_degree=2"),
    "odd section": ("mp2", plan(sections={"blocks.*.up": [11, 13]}), ConfigError, "section of 11 .*mp_degree=2"),
    "short sections": ("mp2", plan(sections={"blocks.*.up": [12]}), ModuleError, "has 24 outputs"),
    "stray sections": ("mp2", plan(sections={"head": [23]}), ModuleError, "head, which is not in Plan.column"),
    "row alone": ("mp2", plan(column=[], sections={}), ModuleError, "feeds a row layer belongs in Plan.column"),
    "half a tie": (
        "mp2",
        {"Model.ties": [[0, 1]], **plan(column=["blocks.0.up"], row=["blocks.0.down"], sections={})},
        ModuleError,
        "blocks.1.up shares a weight with blocks.0.up",
    ),
    "id out of range": ("mp2", {"Model.vocabulary": 3}, DataError, "embed has 3 rows"),
    "lamb": ("mp2", {"Optimizer.name": "paddle.optimizer:Lamb"}, ModuleError, "Lamb .* Distributed.mp_degree"),
    "no blocks": ("mp2+sequence", plan(sequence=[]), ModuleError, "Plan.sequence"),
    "weight on no stage": ("pp2", plan(head=[]), ModuleError, "head.weight is on no pipeline stage"),
    "nested stages": ("pp2", plan(stages=["embed", "blocks", "blocks.*"]), ModuleError, "lies inside"),
    "too few units": ("pp2+interleaved", {"Model.num_layers": 2}, ConfigError, "3 pipeline units, .*virtual_pp"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    cases = {name: case[:2] for name, case in REFUSED.items()}
    return run_cases(tmp_path_factory.mktemp("plans"), toy_settings, cases)


@pytest.mark.parametrize("name", REFUSED)
def test_a_plan_that_cannot_work_is_one_clear_error_on_every_rank(results, name):
    kind, message = REFUSED[name][2:]
    for result in results[name]:
        with pytest.raises(kind, match=message):
            raise result.error or AssertionError("it trained")


@pytest.mark.parametrize(
    ("units", "blocks", "count", "expected"),
    [
        (5, [1, 2, 3, 4], 2, [0, 3, 5]),
        (7, [1, 2, 3, 4, 5], 4, [0, 3, 4, 5, 7]),
        (3, [1, 2], 3, [0, 1, 2, 3]),
        (5, [0, 2, 4], 2, [0, 4, 5]),
        (4, [], 2, [0, 2, 4]),
    ],
)
def test_blocks_spread_evenly_and_other_units_stay_with_their_neighbours(units, blocks, count, expected):
    assert boundaries(units, blocks, count) == expected
