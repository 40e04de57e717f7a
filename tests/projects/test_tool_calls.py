"""The tool-calling project's steps on a tiny model, and its judge."""

import runpy
from pathlib import Path

import pytest

from ppfleetx.config import get_config
from tests.support.runs import FIXTURES, read_metrics, train

PROJECT = Path(__file__).resolve().parents[2] / "projects/tool_calls"


@pytest.mark.exhaustive
def test_every_step_runs_on_a_tiny_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(PROJECT / "prepare.py")["main"](str(FIXTURES / "llama/model"))
    short = ["Engine.max_steps=2", "Global.device=cpu"]
    tiny = [f"Model.pretrained={FIXTURES / 'llama/model'}", "Model.max_position_embeddings=512"]
    train(get_config(PROJECT / "sft.yaml", [*short, *tiny]))
    train(get_config(PROJECT / "dpo.yaml", [*short, "Engine.eval_freq=2"]))
    (record,) = read_metrics("output/tool_calls/dpo", "eval")
    assert record["samples"] == 8 and record["margin"] != 0

    held_out = Path("data/tool_calls/held_out.jsonl")
    held_out.write_text(held_out.read_text().splitlines()[0])
    runpy.run_path(PROJECT / "evaluate.py")["main"]("output/tool_calls/dpo")
    assert "0 of 1 calls are valid" in capsys.readouterr().out


def test_a_call_is_valid_only_with_an_offered_name_and_its_parameters():
    judge, tools = (
        runpy.run_path(PROJECT / "evaluate.py"),
        [runpy.run_path(PROJECT / "prepare.py")["schema"]("set_timer")],
    )
    answers = {
        'Sure! {"name": "set_timer", "arguments": {"minutes": 5}} Done.': True,
        '{"name": "set_timer", "arguments": {"minutes": "5"}}': False,
        '{"name": "set_timer", "arguments": {"minutes": 5, "loud": true}}': False,
        '{"name": "set_timer", "arguments": [5]}': False,
        '{"name": "set_alarm", "arguments": {"minutes": 5}}': False,
        '{"name": "set_timer", "arguments": {"minutes": 5}': False,
        "set_timer(5)": False,
    }
    assert {text: judge["is_valid"](judge["call_in"](text), tools) for text in answers} == answers
