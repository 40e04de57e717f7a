"""docs/tutorial.md, from its install to its last request, as written."""

import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(encoding="utf-8"), re.S | re.M)


def copy_checkout(folder):
    listed = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True, check=True)
    for name in filter(None, listed.stdout.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)


@pytest.mark.download
@pytest.mark.timeout(3600)
def test_the_tutorial_runs_as_written(tmp_path):
    copy_checkout(tmp_path)
    *commands, serve = [text for language, text in BLOCKS if language == "sh"]
    (client,) = [text for language, text in BLOCKS if language == "python"]
    *_, generated, served = [text for language, text in BLOCKS if language == "text"]
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "OMP_NUM_THREADS")}
    script = "".join([*commands, "exec ", serve])
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(["bash", "-ec", script], cwd=tmp_path, env=variables, **options) as terminal:
        try:
            # The server prints its address once it holds the port, so the client cannot reach anyone else's.
            output = ""
            while "http://127.0.0.1:8000" not in output:
                line = terminal.stdout.readline()
                assert line, output
                output += line
            python = tmp_path / ".venv-tutorial/bin/python"
            asked = subprocess.run([python, "-c", client], env=variables, capture_output=True, text=True)
            terminal.send_signal(signal.SIGINT)
            terminal.communicate(timeout=60)
        finally:
            if terminal.poll() is None:
                os.killpg(terminal.pid, signal.SIGKILL)

    assert asked.stdout == served, asked.stderr
    assert output.count(generated) == 1, output  # Only after training.
    assert '⟦{"name": "Grace", "day": "Sunday", "guests": 8}<|im_end|>⟧' in output
    assert "warning" not in output[output.index('{"messages"') :], output
    records = map(json.loads, (tmp_path / "output/tutorial/bookings/metrics.jsonl").read_text().splitlines())
    steps = [record["step"] for record in records if record["kind"] == "train"]
    assert steps == list(range(2, 21, 2))
