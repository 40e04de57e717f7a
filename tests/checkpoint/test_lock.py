import errno
import fcntl
import os
import subprocess
import sys

import pytest

from ppfleetx.checkpoint import lock
from ppfleetx.errors import ConfigError
from tests.support.snapshots import assert_holds, names, resume, save, store

# The forked child stands for a data worker, and lives until its input closes.
HOLDER = """
import os, sys
from ppfleetx.checkpoint import Store
job = Store({"output_dir": sys.argv[1]})
job.lock()
if os.fork() == 0:
    print("locked", flush=True)
sys.stdin.read()
os._exit(0)
"""


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 0)


def test_a_live_job_excludes_others_and_a_dead_one_does_not(tmp_path):
    save(tmp_path, 1)
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        assert holder.stdout.readline() == "locked\n"
        in_progress = tmp_path / ".epoch_0_step_2.partial-0123456789abcdef"
        in_progress.mkdir()
        with pytest.raises(ConfigError, match=rf"Another job \(process {holder.pid} on .*\) is using {tmp_path}"):
            resume(tmp_path)
        assert in_progress.exists()
        holder.kill()
        holder.wait()
        assert_holds(resume(tmp_path), 1)
        assert names(tmp_path) == ["epoch_0_step_1"]


def test_two_jobs_in_one_process_exclude_each_other_by_any_path(tmp_path):
    first = store(tmp_path / "run")
    first.lock()
    first.lock()
    os.symlink(tmp_path / "run", tmp_path / "link")
    with pytest.raises(ConfigError, match="Another job"):
        save(tmp_path / "link", 1)
    first.close()
    save(tmp_path / "link", 1)
    assert names(tmp_path / "run") == ["epoch_0_step_1"]


def test_a_file_system_without_locks_is_mentioned(tmp_path, monkeypatch, notices):
    def unsupported(*args):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    save(tmp_path, 1)
    assert "has no locks" in notices[0]


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match=f"Cannot write to {tmp_path}/file/run.*output_dir"):
        resume(tmp_path / "file/run")
