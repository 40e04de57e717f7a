"""The command with which users try their own module, run from a starter project."""

import json
import os
import runpy
import subprocess
import sys

import pytest

from ppfleetx.cli.main import main
from tests.standin.build import ROOT
from tests.support import devices

SCRIPT = """
import os, paddle
from ppfleetx import device
from ppfleetx.ops import accelerator
paddle.set_device("gpu:1")
print(paddle.ones([1]).place, device.select("gpu"), accelerator.takes(paddle.ones([1])), device.select("cpu"))
print(*(os.environ["STANDIN_" + name] for name in ("DEVICES", "MEMORY_MB", "LATENCY_US", "BANDWIDTH_GB_S")))
"""


@pytest.fixture
def project(tmp_path):
    assert main(["init", str(tmp_path)]) == 0
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/__init__.py").touch()  # It must not hide ours.
    return tmp_path


def try_out(folder, *arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    command = [sys.executable, ROOT / "tests/standin", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process:
        try:
            output = process.communicate(timeout=200)
        finally:
            process.terminate()  # A launcher passes it on to its ranks.
    return subprocess.CompletedProcess(command, process.returncode, *output)


def losses(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line["loss"] for line in lines if line["kind"] == "train"]


@pytest.mark.parametrize(
    "device, flags, nproc",
    [("cpu", [], "1"), pytest.param("gpu", ["--cuda", "--latency", "100"], "2", marks=pytest.mark.exhaustive)],
)
def test_the_starter_project_trains_as_on_the_cpu(project, monkeypatch, device, flags, nproc):
    devices.require("standin")
    train = ["train", "-c", "config.yaml", "-o", "Engine.max_steps=3", "-o", "Engine.logging_freq=1"]
    result = try_out(project, *flags, *train, "-o", f"Global.device={device}", "--nproc", nproc)
    assert result.returncode == 0, result.stderr
    assert "replaces the config's Global.device" in result.stderr
    assert "weights on intel_hpu:0" in result.stdout + result.stderr
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", sys.path.copy())  # Loading the project's module adds its folder.
    assert main([*train, "-o", "Global.device=cpu", "-o", "Engine.save_load.output_dir=cpu"]) == 0
    assert len(losses(project / "cpu")) == 3
    assert losses(project / "output/spirals") == pytest.approx(losses(project / "cpu"), rel=1e-5)


def test_in_a_script_gpu_means_the_standin(project):
    devices.require("standin")
    (project / "script.py").write_text(SCRIPT)
    flags = ["--cuda", "--devices", "2", "--memory", "64", "--latency", "5", "--bandwidth", "12.5"]
    result = try_out(project, *flags, "python", "script.py", PYTHONPATH=str(project))
    assert result.stdout.splitlines() == ["Place(intel_hpu:1) intel_hpu True cpu", "2 64 5.0 12.5"], result.stderr


@pytest.mark.exhaustive
def test_a_script_runs_under_paddles_launcher(project):
    devices.require("standin")
    launch = ["-m", "paddle.distributed.launch", "--nproc_per_node", "2"]
    result = try_out(project, "python", *launch, "train.py", POD_IP="127.0.0.1")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "weights on intel_hpu:0" in result.stdout and "dp 2" in result.stdout
    assert float(result.stdout.split("accuracy: ")[-1].split()[0]) > 0.9


@pytest.mark.parametrize(
    "arguments, words",
    [
        ([], "name a ppfleetx command"),
        (["script.py"], "write `python script.py`"),
        (["--bandwidth", "-1", "doctor"], "-1 is not a number of at least 0"),
    ],
)
def test_a_wrong_command_line_is_named(tmp_path, arguments, words):
    result = try_out(tmp_path, *arguments)
    assert result.returncode == 2 and words in result.stderr


def test_without_a_compiler_building_says_so_and_running_fails(tmp_path, monkeypatch, capsys):
    devices.require("standin")
    monkeypatch.setattr(sys.modules["tests.standin.build"], "CACHE", tmp_path)
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(sys, "argv", ["standin", "--build"])
    runpy.run_module("tests.standin", run_name="__main__")
    assert "Not built: the stand-in needs a C++ compiler" in capsys.readouterr().out
    monkeypatch.setattr(sys, "argv", ["standin", "doctor"])
    with pytest.raises(SystemExit, match=r"install g\+\+ or set CXX"):
        runpy.run_module("tests.standin", run_name="__main__")
