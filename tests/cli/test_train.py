"""The train, eval and predict commands, as a user runs them."""

import json
import os
import pty
import subprocess
import sys

import pytest

from ppfleetx.cli.main import main
from tests.support.runs import FIXTURES, read_metrics, run_cli, tiny_settings, write_config

EXPECTED = json.loads((FIXTURES / "gpt2" / "expected.json").read_text())["sgd"]["loss"]


def test_train_is_quiet_and_its_config_reproduces_the_run(tmp_path):
    config = write_config(tmp_path / "run.yaml", tiny_settings(tmp_path / "first", Engine__max_steps=2))
    result = run_cli("train", "-c", config)
    assert result.returncode == 0, result.stderr
    assert [line[:8] for line in result.stdout.splitlines()] == ["[train] "] * 2
    assert [line.split()[0] for line in result.stderr.splitlines()] == ["CausalLMModule", "Saved"]

    saved = str(tmp_path / "first" / "config.yaml")
    assert main(["train", "-c", saved, "-o", f"Engine.save_load.output_dir={tmp_path / 'second'}"]) == 0
    first, second = ([line["loss"] for line in read_metrics(tmp_path / name)] for name in ("first", "second"))
    assert first == second


def test_eval_and_predict_take_the_newest_weights(tmp_path):
    config = write_config(tmp_path / "run.yaml", tiny_settings(tmp_path, Engine__max_steps=2))
    for command in ("eval", "train", "eval", "predict"):
        assert main([command, "-c", config]) == 0
    evaluations = [(line["step"], line["loss"]) for line in read_metrics(tmp_path, "eval")]
    assert evaluations == [(0, pytest.approx(EXPECTED[0], rel=1e-4)), (2, pytest.approx(EXPECTED[2], rel=1e-4))]
    rows = map(json.loads, (tmp_path / "predictions.jsonl").read_text().splitlines())
    assert [row["index"] for row in rows] == list(range(8))


def test_a_terminal_gets_a_bar_in_place_of_lines(tmp_path):
    config = write_config(tmp_path / "run.yaml", tiny_settings(tmp_path, Engine__max_steps=2, Engine__eval_freq=1))
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "ppfleetx", "train", "-c", config]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        try:
            while chunk := os.read(ours, 65536):
                shown += chunk
        except OSError:  # Linux reports the closed terminal so.
            pass
    os.close(ours)
    assert process.returncode == 0
    assert b"2/2" in shown and b"tokens/s" in shown and b"Evaluation at step 2" in shown
    assert b"[train]" not in shown


ROWS = "Data.Train.dataset.path"
BAD_INPUT = {
    "a misspelt key": (["Engine.max_step=3"], None, "max_steps"),
    "a wrong type": (["Engine.max_steps=many"], None, "Engine.max_steps"),
    "batches that do not divide": (["Global.micro_batch_size=3"], None, "micro_batch_size"),
    "a missing file": ([f"{ROWS}=nowhere.jsonl"], None, "nowhere.jsonl"),
    "an empty file": ([], "", "bad.jsonl"),
    "a broken row": ([], '{"input_ids": [1, 2]}\n{"input_ids": [1,\n', "line 2"),
    "a token beyond the vocabulary": ([], '{"input_ids": [1, 2]}\n{"input_ids": [1, 999]}\n', "999"),
    "a sequence beyond the positions": (
        ["Data.Train.dataset.max_seq_len=100"],
        json.dumps({"input_ids": [1] * 100}),
        "64",
    ),
    "a GPU that is not there": (["Global.device=gpu"], None, "gpu"),
}


@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input_gets_one_message_and_overwrites_nothing(tmp_path, capsys, case):
    overrides, rows, words = BAD_INPUT[case]
    if "Global.device=gpu" in overrides and pytest.importorskip("paddle").is_compiled_with_cuda():
        pytest.skip("this machine may have a GPU")
    folder = tmp_path / "run"
    folder.mkdir()
    earlier = {"metrics.jsonl": '{"kind": "train", "step": 1}\n', "config.yaml": "# earlier\n"}
    for name, text in earlier.items():
        (folder / name).write_text(text)
    if rows is not None:
        (tmp_path / "bad.jsonl").write_text(rows)
        overrides = [*overrides, f"{ROWS}={tmp_path / 'bad.jsonl'}"]

    config = write_config(tmp_path / "run.yaml", tiny_settings(folder))
    assert main(["train", "-c", config, *(part for override in overrides for part in ("-o", override))]) == 2
    errors = capsys.readouterr().err
    assert errors.count("error:") == 1 and "Traceback" not in errors
    assert words in errors.partition("error:")[2]
    assert {path.name: path.read_text() for path in folder.glob("[!.]*")} == earlier
