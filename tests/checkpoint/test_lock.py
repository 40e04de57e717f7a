import errno
import fcntl
import os
import shutil
import subprocess
import sys

import pytest

from ppfleetx.checkpoint import folder, lock, open_checkpoint, reader, writer
from ppfleetx.errors import ConfigError
from tests.support.snapshots import assert_holds, names, resume, save, snapshot, store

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


def test_a_job_that_was_refused_leaves_the_first_its_lock(tmp_path):
    first = store(tmp_path)
    first.lock()
    with pytest.raises(ConfigError, match="Another job"):
        save(tmp_path, 1)
    first.save(snapshot(2))
    first.close()
    assert names(tmp_path) == ["epoch_0_step_2"]


@pytest.mark.parametrize("loss", ["folder deleted", "folder moved", "lock deleted"])
@pytest.mark.parametrize("moment", ["before the save", "while writing", "after the commit"])
def test_a_job_that_has_lost_its_lock_leaves_the_next_jobs_checkpoints_alone(tmp_path, monkeypatch, loss, moment):
    run, left = tmp_path / "run", []
    first = store(run, keep_last=1)
    first.lock()

    def lose():
        monkeypatch.undo()
        if loss == "lock deleted":
            (run / ".lock").unlink()
        else:
            shutil.rmtree(run) if loss == "folder deleted" else run.rename(tmp_path / "moved")
        save(run, 1, 2)
        left.extend(names(run))

    if moment == "before the save":
        lose()
    else:
        owner, name = (writer, "write_durably") if moment == "while writing" else (folder, "publish")
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: (original(*arguments), lose())[0])
    with pytest.raises(lock.LostFolder, match=r"another job \(process .*\) has taken it"):
        first.save(snapshot(9), wait=True)
    first.close()
    assert names(run) == left
    assert left[:2] == ["epoch_0_step_1", "epoch_0_step_2"]


READER = """
import sys
from ppfleetx.checkpoint import open_checkpoint
from tests.support.snapshots import assert_holds
checkpoint = open_checkpoint(sys.argv[1])
print("open", flush=True)
sys.stdin.read()
assert_holds(checkpoint, 1)
"""


def test_a_checkpoint_stays_while_another_process_reads_it(tmp_path, notices):
    save(tmp_path, 1)
    resumed = resume(tmp_path)
    command = [sys.executable, "-c", READER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        assert other.stdout.readline() == "open\n"
        save(tmp_path, 2, 3, keep_last=1)
        assert names(tmp_path) == ["epoch_0_step_1", "epoch_0_step_3"]
    assert other.returncode == 0
    assert "another command reads it" in notices[0]
    save(tmp_path, 4, keep_last=1)
    assert not resumed.path.exists()


@pytest.mark.parametrize("owner, name", [(folder, "_numbers_of"), (reader, "ReadLock")])
@pytest.mark.parametrize("newest", [open_checkpoint, lambda run: store(run).latest()])
def test_a_checkpoint_that_is_removed_just_after_the_listing_is_not_damaged(
    tmp_path, monkeypatch, notices, owner, name, newest
):
    save(tmp_path, 1)
    original = getattr(owner, name)

    def after_another_save(path):
        if path.name == "epoch_0_step_1":
            monkeypatch.undo()
            save(tmp_path, 2, keep_last=1)
        return original(path)

    monkeypatch.setattr(owner, name, after_another_save)
    assert_holds(newest(tmp_path), 2)
    assert not notices
