"""Every combination of layouts gives the figures of transformers, or is refused before any process starts."""

import functools
import re
from pathlib import Path

import pytest

from ppfleetx.cli import launcher
from ppfleetx.cli.main import main
from ppfleetx.config import resolve
from tests.support import layouts
from tests.support.layouts import OTHERS, PRINCIPAL, REFUSED, TOLERANCE, layout_keys, ranks_of
from tests.support.ranks import run_ranks
from tests.support.runs import FIXTURES, tiny_settings, write_config

# No optimizer knows the model, so the second model needs only the one that shows a wrongly scaled gradient.
CASES = [("gpt2", "sgd"), ("gpt2", "adamw"), ("llama", "sgd")]


def all_differences(folder, ranks):
    principal, others = ([name for name in names if ranks_of(name) == ranks] for names in (PRINCIPAL, OTHERS))
    found = {"gpt2": {}, "llama": {}}
    for model, optimizer in CASES:
        cases = [(name, optimizer) for name in principal]
        found[model] |= layouts.differences(folder, FIXTURES / model, cases, quick=True)
    found["gpt2"] |= layouts.differences(
        folder, FIXTURES / "gpt2", [(name, "adamw") for name in others], quick=True, steps=2
    )
    return found


@pytest.fixture(scope="module")
def largest_difference(tmp_path_factory):
    """One launch for each number of ranks."""
    folder = tmp_path_factory.mktemp("layouts")

    @functools.cache
    def launch(ranks):
        try:
            return run_ranks(all_differences, ranks, folder, ranks, timeout=550)
        except AssertionError as error:  # Kept, so that the launch's other tests do not repeat it.
            return error

    def look_up(model, layout, optimizer):
        if isinstance(results := launch(ranks_of(layout)), Exception):
            raise results
        return max(result[model][layout, optimizer] for result in results)

    return look_up


@pytest.mark.parametrize(("model", "optimizer"), CASES)
@pytest.mark.parametrize("layout", PRINCIPAL)
def test_losses_and_norms_are_those_of_transformers(largest_difference, layout, model, optimizer):
    assert largest_difference(model, layout, optimizer) < TOLERANCE


@pytest.mark.parametrize("layout", OTHERS)
def test_every_other_accepted_combination_matches(largest_difference, layout):
    assert largest_difference("gpt2", layout, "adamw") < TOLERANCE


@pytest.mark.parametrize("layout", REFUSED)
def test_the_rest_are_refused_by_key_before_any_process_starts(tmp_path, monkeypatch, capsys, layout):
    monkeypatch.setattr(launcher, "launch", lambda *_: pytest.fail("ranks were started"))
    config = write_config(tmp_path / "config.yaml", tiny_settings(tmp_path / "run", **layout_keys(layout)))
    assert main(["train", "-c", config, "--nproc", str(ranks_of(layout))]) == 2
    message = capsys.readouterr().err
    assert "Distributed.sharding.sharding_stage" in message and "Distributed.pp_degree" in message
    assert not (tmp_path / "run").exists()


def test_the_documented_table_says_which_is_which():
    page = (Path(__file__).parents[2] / "docs/parallelism.md").read_text(encoding="utf-8")
    table = re.search(r"^\| Model split by .*?\n\n", page, re.MULTILINE | re.DOTALL).group()
    documented = {}
    for line in table.strip().splitlines()[2:]:
        split, *cells = (cell.strip(" `") for cell in line.strip("|").split("|"))
        for stage, cell in zip(("", "stage1", "stage2", "stage3"), cells, strict=True):
            for data in ("", "dp2"):
                parts = [data, *re.findall(r"mp2|sequence|pp2|interleaved", split), stage]
                documented["+".join(filter(None, parts))] = cell
    del documented[""]
    assert documented == {name: "refused" if name in REFUSED else "yes" for name in layouts.combinations()}


@pytest.mark.parametrize(("setting", "degree"), [("sequence", "mp_degree"), ("interleaved", "pp_degree")])
def test_a_setting_that_needs_another_degree_is_noticed(tmp_path, notices, setting, degree):
    resolve(tiny_settings(tmp_path, **layout_keys(setting)))
    assert [degree in text for text in notices] == [True]
