"""The fault benchmark in short. The moments are seeded, and it must pass wherever they fall."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[2] / "benchmarks/faults.py"


@pytest.mark.exhaustive
def test_a_job_killed_at_random_moments_ends_as_the_unbroken_one():
    command = [sys.executable, BENCHMARK, "--kills", "4", "--pauses", "2", "--seed", "1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    layouts = ["one", "stage3", "pipeline", "experts"]
    assert [line.split(" (")[0] for line in result.stdout.splitlines()] == [f"{name}: 4 kills" for name in layouts]


@pytest.mark.exhaustive
def test_a_job_that_loses_its_disk_at_each_kill_ends_as_the_unbroken_one():
    pytest.importorskip("moto")
    command = [sys.executable, BENCHMARK, "--kills", "6", "--layouts", "stage3", "--mirror"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("stage3: 6 kills")


def test_a_model_with_large_matmuls_is_unharmed_by_sigterm_and_a_signal_every_2_ms():
    command = [
        sys.executable,
        BENCHMARK,
        "--kills",
        "3",
        "--layouts",
        "one",
        "--model",
        "demo",
        "--signals",
        "TERM",
        "--alarms",
    ]
    variables = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("one: 3 kills")
