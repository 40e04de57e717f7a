"""Commands on a disk that is full or read-only, which is mounted in a namespace of the test's own."""

import subprocess
import sys

import pytest

from tests.support.runs import tiny_config, tiny_settings, train, write_config

pytestmark = pytest.mark.exhaustive


@pytest.fixture
def run_after(tmp_path):
    """Runs a command on a trained run, after a `mount`."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("mounting needs root")
    train(tiny_config(tmp_path / "run", Engine__max_steps=1))
    write_config(tmp_path / "c.yaml", tiny_settings(tmp_path / "run"))
    (tmp_path / "disk").mkdir()

    def run(mount, *arguments):
        command = ["unshare", "--mount", "sh", "-c", f'mount {mount} && exec "$@"', "sh", sys.executable, "-m"]
        command += ["ppfleetx", *arguments, "-c", "c.yaml"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    return run


@pytest.mark.parametrize("size", ["16k", "200k", "500k"])
def test_an_export_on_a_full_disk_says_so(run_after, size):
    done = run_after(f"-t tmpfs -o size={size} tmpfs disk", "export", "-o", "Export.output_dir=disk/export")
    assert done.returncode == 1 and "No space left on device" in done.stderr.splitlines()[-1], done.stderr


def test_evaluating_a_read_only_run_gets_advice_that_works(run_after):
    done = run_after("--bind -o ro run run", "eval")
    assert "Read-only file system. To read a run without writing to it, name it as" in done.stderr.splitlines()[-1]
    settings = "Engine.save_load={ckpt_dir: run, output_dir: disk}"
    assert "Evaluation at step 1" in run_after("--bind -o ro run run", "eval", "-o", settings).stdout
