"""Another library's models inside a `BasicModule`. `make test-all` builds their environment."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
PYTHON = ROOT / ".venv-paddleformers/bin/python"


@pytest.mark.exhaustive
@pytest.mark.skipif(not PYTHON.exists(), reason="needs `make .venv-paddleformers/installed`")
def test_llama_and_ernie_train_as_in_plain_paddle_and_export(tmp_path):
    command = [PYTHON, ROOT / "tests/support/paddleformers_models.py", tmp_path]
    done = subprocess.run(
        command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout.splitlines()[-1])
    print(results)
    assert results.keys() == {"Llama", "Ernie4_5"}
    for result in results.values():
        np.testing.assert_allclose(result["engine"], result["plain"], rtol=1e-5)
        assert result["plain"][-1] < result["plain"][0] - 0.2 and result["weights"] < 1e-5 and result["export"] < 1e-4
