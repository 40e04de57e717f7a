"""The fault benchmark in short. The moments are seeded, and it must pass wherever they fall."""

import subprocess
import sys
from pathlib import Path

BENCHMARK = Path(__file__).parents[2] / "benchmarks/faults.py"


def test_a_job_killed_at_random_moments_ends_as_the_unbroken_one():
    command = [sys.executable, BENCHMARK, "--kills", "6", "--ranks", "1", "2", "--seed", "1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    assert [line.split(",")[0] for line in result.stdout.splitlines()] == ["1 rank(s): 6 kills", "2 rank(s): 6 kills"]
