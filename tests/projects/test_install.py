"""A built wheel and a git URL, each installed in a new environment and used outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest

from tests.support.runs import FIXTURES, tiny_settings, write_config

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(3600)]
ROOT = Path(__file__).resolve().parents[2]


def run(*command, cwd):
    """With no way to import the checkout."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("install")


@pytest.fixture(scope="module")
def sources(scratch):
    """Both hold the last commit. pip keeps what it builds from a named commit, so the kernels compile once."""
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    url = f"git+file://localhost{quote(str(ROOT))}@{commit}"  # Beside a name, older pips refuse a URL without a host.
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--cache-dir", scratch / "cache", url, cwd=scratch)
    (wheel,) = scratch.glob("*.whl")
    return {"wheel": wheel.as_uri(), "git": url}


@pytest.fixture(scope="module", params=["3.2.2", "3.3.1"])
def environment(request, scratch):
    folder = scratch / request.param
    run(sys.executable, "-m", "venv", folder, cwd=scratch)
    yield request.param, folder / "bin"
    shutil.rmtree(folder)


def metrics(output_dir, kind):
    records = map(json.loads, (output_dir / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if record["kind"] == kind]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_starter_and_fine_tunes_as_transformers_does(
    environment, source, sources, scratch, tmp_path
):
    version, programs = environment
    pip, ppfleetx = programs / "pip", programs / "ppfleetx"
    run(pip, "uninstall", "--yes", "ppfleetx", cwd=tmp_path)
    packages = [f"ppfleetx[cpu] @ {sources[source]}", f"paddlepaddle=={version}"]
    run(pip, "install", "--no-compile", "--cache-dir", scratch / "cache", *packages, cwd=tmp_path)
    assert list(programs.parent.glob("lib/*/site-packages/ppfleetx/ops/native/kernels-*.so"))
    facts = run(ppfleetx, "doctor", "--no-self-test", cwd=tmp_path)
    assert f" {version}, commit" in facts
    assert "on: kernels-" in facts, facts

    run(ppfleetx, "init", "starter", cwd=tmp_path)
    run(ppfleetx, "train", "-c", "config.yaml", "--nproc", 2, cwd=tmp_path / "starter")
    assert metrics(tmp_path / "starter/output/spirals", "eval")[-1]["accuracy"] > 0.95

    reference = shutil.copytree(FIXTURES / "llama", tmp_path / "llama")
    write_config(tmp_path / "tune.yaml", tiny_settings("tuned", reference, "adamw", Engine__logging_freq=1))
    run(ppfleetx, "train", "-c", "tune.yaml", cwd=tmp_path)
    for name, expected in json.loads((reference / "expected.json").read_text())["adamw"].items():
        np.testing.assert_allclose([record[name] for record in metrics(tmp_path / "tuned", "train")], expected, 1e-4)
    assert run(ppfleetx, "generate", "tuned", "--prompt", "Hello", "--max-new-tokens", 8, "--seed", 1, cwd=tmp_path)
