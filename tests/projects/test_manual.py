"""What the README, the starter project and the pages tell a new user to type."""

import importlib
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest

from ppfleetx.cli.main import main

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("projects/*/README.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def shell_lines(page):
    return "".join(blocks(page, "sh|bash")).replace("\\\n", " ").splitlines()


def run_in_shell(lines, folder):
    python = shlex.quote(sys.executable)
    programs = [f'python() {{ {python} "$@"; }}', 'ppfleetx() { python -m ppfleetx "$@"; }']
    script = "\n".join([*programs, *lines])
    # `timeout` ends the shell's whole process group.
    command = ["timeout", "-s", "KILL", "300", "bash", "-ec", script]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def last_evaluation(run):
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["kind"], last["samples"]) == ("eval", 500)
    assert list(run.glob(f"epoch_*_step_{last['step']}/manifest.json"))
    return last["step"], last["accuracy"] > 0.95


@pytest.mark.exhaustive
def test_the_readme_and_then_the_starter_project_work_as_written(tmp_path):
    """`make test` is this run, .ci/check_wheel.py installs, and test_demo.py runs the demo's script."""
    folder = tmp_path / "my work"
    folder.mkdir()
    lines = shell_lines(ROOT / "README.md")
    for target in re.findall(r"^make (\w+)", "\n".join(lines), re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()
    run_in_shell([line for line in lines if not line.startswith(("make ", "pip "))], folder)
    output = folder / "starter/output"
    assert last_evaluation(output / "spirals") == (300, True)

    run_in_shell(shell_lines(folder / "starter/README.md"), folder / "starter")
    assert last_evaluation(output / "spirals") == (400, True)
    assert last_evaluation(output / "script") == (256, True)
    assert (output / "spirals/export/model.json").is_file()


def test_init_replaces_nothing(tmp_path, capsys):
    assert main(["init", str(tmp_path)]) == 0
    (tmp_path / "config.yaml").write_text("mine")
    (tmp_path / "train.py").unlink()
    assert main(["init", str(tmp_path)]) == 2
    assert main(["init", str(tmp_path / "config.yaml")]) == 2
    assert "already has README.md, config.yaml, spirals.py" in capsys.readouterr().err
    assert (tmp_path / "config.yaml").read_text() == "mine"
    assert not (tmp_path / "train.py").exists()


def test_the_loop_of_the_manual_learns(tmp_path):
    (script,) = blocks(ROOT / "docs/own-loops.md", "python")
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    first, _, last = map(float, done.stdout.split())
    assert last < first / 100


def test_the_first_module_of_the_manual_learns(tmp_path, capsys):
    inputs = np.random.default_rng(0).normal(size=(9, 64, 8)).astype("float32")
    *loader, held_out = [[rows, rows[:, :3].argmax(1)] for rows in inputs]
    config = {
        "Engine": {"max_steps": 40, "save_load": {"output_dir": str(tmp_path)}},
        "Optimizer": {"name": "AdamW", "lr": {"learning_rate": 0.03}},
    }
    script = "".join(blocks(ROOT / "docs/modules.md", "python")[:2])
    paddle.seed(0)
    exec(script, {"config": config, "loader": loader, "held_out": [held_out], "__name__": __name__})
    assert float(capsys.readouterr().out.splitlines()[-1]) < np.log(3) / 3


@every_page
def test_every_command_has_the_flags_that_a_page_gives_it(page, monkeypatch):
    for line in shell_lines(page):
        if line.startswith("ppfleetx "):
            words = shlex.split(re.split(r" &&| &$| \| | > ", line)[0], comments=True)[1:]
            monkeypatch.setattr(importlib.import_module(f"ppfleetx.cli.commands.{words[0]}"), "run", lambda _: 0)
            assert main(words) == 0, line


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
