"""The layouts that are refused, before any process starts. tests/gpu/test_layouts.py runs all the others."""

import re
from pathlib import Path

import pytest

from ppfleetx.cli.launch import launcher
from ppfleetx.cli.main import main
from ppfleetx.config import resolve
from tests.support import layouts
from tests.support.layouts import REFUSED, layout_keys, ranks_of
from tests.support.runs import tiny_settings, write_config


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
