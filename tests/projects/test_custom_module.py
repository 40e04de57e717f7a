"""The starter project, as `ppfleetx init` writes it outside the checkout."""

import json
import subprocess
import sys

import pytest

from ppfleetx.cli.main import main


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "my project"
    assert main(["init", str(folder)]) == 0
    return folder


@pytest.mark.parametrize(
    ("command", "run_folder", "steps"),
    [(["-m", "ppfleetx", "train", "-c", "config.yaml"], "spirals", 300), (["train.py"], "script", 256)],
)
def test_it_learns_through_the_command_line_and_from_python(project, command, run_folder, steps):
    done = subprocess.run([sys.executable, *command], cwd=project, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    run = project / "output" / run_folder
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["kind"], last["step"], last["samples"]) == ("eval", steps, 500)
    assert last["accuracy"] > 0.95
    assert list(run.glob(f"epoch_*_step_{steps}/manifest.json"))


def test_init_replaces_nothing(project, capsys):
    (project / "config.yaml").write_text("mine")
    (project / "train.py").unlink()
    assert main(["init", str(project)]) == 2
    assert main(["init", str(project / "config.yaml")]) == 2
    assert "already has README.md, config.yaml, spirals.py" in capsys.readouterr().err
    assert (project / "config.yaml").read_text() == "mine"
    assert not (project / "train.py").exists()
