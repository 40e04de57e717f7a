import errno
import json
import os
import resource
import shutil
import sys
import threading
import tracemalloc

import numpy as np
import pytest

from ppfleetx.checkpoint import LearnerState, files, open_checkpoint, tensorfile, writer
from ppfleetx.checkpoint.writer import Buffer
from ppfleetx.distributed.slices import LocalTensor, Slicing
from ppfleetx.errors import CheckpointError, RunError
from tests.support.snapshots import (
    OPTIMIZER_FILE,
    WEIGHTS_FILE,
    assert_holds,
    flip_bit,
    names,
    read_all,
    resume,
    save,
    snapshot,
    store,
    values,
    whole,
)

DAMAGE = {
    "truncated": lambda folder: os.truncate(folder / WEIGHTS_FILE, 100),
    "removed": lambda folder: (folder / OPTIMIZER_FILE).unlink(),
    "one bit of the weights": lambda folder: flip_bit(folder / WEIGHTS_FILE),
    "one bit of the moments": lambda folder: flip_bit(folder / OPTIMIZER_FILE),
    "one bit of the state": lambda folder: flip_bit(folder / "state.json"),
    "a file of another step": lambda folder: shutil.copy(folder / "../epoch_0_step_1" / WEIGHTS_FILE, folder),
    "all of another step": lambda folder: shutil.copytree(folder / "../epoch_0_step_1", folder, dirs_exist_ok=True),
    "no manifest": lambda folder: (folder / "manifest.json").unlink(),
    "empty manifest": lambda folder: os.truncate(folder / "manifest.json", 0),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_newest_checkpoint_is_reported_and_set_aside(tmp_path, notices, kind):
    save(tmp_path, 1)
    for suffix in (".damaged", ".damaged-2"):
        newest = save(tmp_path, 2)
        DAMAGE[kind](newest)
        left = names(newest)
        assert_holds(resume(tmp_path), 1)
        assert f"epoch_0_step_2{suffix}. Using {tmp_path}/epoch_0_step_1" in notices[-1]
        assert not newest.exists() and names(tmp_path / f"epoch_0_step_2{suffix}") == left


def test_a_job_without_the_lock_moves_nothing(tmp_path, notices):
    flip_bit(save(tmp_path, 1, 2) / WEIGHTS_FILE)
    assert_holds(store(tmp_path).latest(), 1)
    assert "epoch_0_step_2" in notices[0]
    assert names(tmp_path) == ["epoch_0_step_1", "epoch_0_step_2"]


def test_a_file_that_cannot_be_opened_is_not_damaged(tmp_path, monkeypatch):
    newest = save(tmp_path, 1, 2)
    real_open = type(newest).open

    def refuse(path, *args, **kwargs):
        if path == newest / WEIGHTS_FILE:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        return real_open(path, *args, **kwargs)

    monkeypatch.setattr(type(newest), "open", refuse)
    with pytest.raises(CheckpointError, match="Permission denied"):
        resume(tmp_path)
    assert names(tmp_path) == ["epoch_0_step_1", "epoch_0_step_2"]


@pytest.mark.parametrize("how", ["all damaged", "only one set aside", "only a damaged tag", "only a damaged label"])
def test_with_no_whole_checkpoint_every_attempt_stops(tmp_path, how):
    if how == "only a damaged tag":
        os.truncate(save(tmp_path, 1, tag="mine") / "manifest.json", 5)
    elif how == "only a damaged label":
        os.truncate(save(tmp_path, snapshot(1, label="epoch_0_step_9")) / "manifest.json", 5)
    else:
        flip_bit(save(tmp_path, 1, 2) / WEIGHTS_FILE)
        if how == "all damaged":
            (tmp_path / "epoch_0_step_1/manifest.json").unlink()
        else:
            shutil.rmtree(resume(tmp_path).path)
    for attempt in (resume, resume, open_checkpoint):
        with pytest.raises(CheckpointError, match=f"Every checkpoint in {tmp_path} is damaged"):
            attempt(tmp_path)
    assert store(tmp_path).has_checkpoints()


def test_looking_for_checkpoints_creates_nothing(tmp_path):
    job = store(tmp_path / "new")
    assert job.latest() is None and not job.has_checkpoints()
    job.close()
    assert names(tmp_path) == []


def test_a_folder_of_another_program_is_mentioned_and_never_overwritten(tmp_path, notices):
    (tmp_path / "epoch_0_step_1").mkdir()
    (tmp_path / "epoch_0_step_1/model.pdparams").write_text("theirs")
    assert resume(tmp_path) is None
    assert "not a checkpoint of ours" in notices[0]
    assert_holds(open_checkpoint(save(tmp_path, 1)), 1)
    assert (tmp_path / "epoch_0_step_1.moved/model.pdparams").read_text() == "theirs"


watches_os = pytest.mark.skipif(sys.version_info < (3, 11), reason="pathlib keeps its own copies of os's functions")


@watches_os
def test_a_kill_at_any_point_of_a_save_loses_nothing(tmp_path, monkeypatch, notices):
    """Before each change to the folder, copy it: that is what a kill would leave."""
    run, moments = tmp_path / "run", []
    (save(run, 1) / "notes.txt").write_text("mine")

    def copying_first(function):
        def wrapper(*args, **kwargs):
            moments.append((shutil.copytree(run, tmp_path / str(len(moments))), committed))
            return function(*args, **kwargs)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        for committed, step in [(1, 1), (1, 2), (2, 2), (2, 3)]:  # noqa: B007
            save(run, step, keep_last=1)
    assert len(moments) > 50
    for copy, step in moments:
        checkpoint = resume(copy)
        assert checkpoint.step in (step, step + 1)
        assert_holds(checkpoint, checkpoint.step)
        assert not [name for name in names(copy) if name.startswith(".")]
        assert (copy / "epoch_0_step_1/notes.txt").read_text() == "mine"
    assert notices == []


@watches_os
def test_everything_is_synced_before_the_commit_and_the_commit_before_any_removal(tmp_path, monkeypatch):
    save(tmp_path, 1)
    events, real_sync, real_rename = [], os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda file: (events.append(os.fstat(file).st_ino), real_sync(file)))
    monkeypatch.setattr(os, "rename", lambda old, new: (events.append(os.path.basename(new)), real_rename(old, new)))
    folder = save(tmp_path, snapshot(2, files={"tokenizer.json": b"{}"}), keep_last=1)
    commit = events.index(folder.name)
    assert {path.stat().st_ino for path in [folder, *folder.iterdir()]} <= set(events[:commit])
    assert events[commit + 1 : commit + 3] == [tmp_path.stat().st_ino, ".epoch_0_step_1.removed"]


def test_a_slow_writer_saves_the_step_that_it_was_given(tmp_path, monkeypatch):
    def mutable():
        return snapshot(1, state={"seen": [1], "array": np.ones(3)}, config={"a": [1]})

    expected = save(tmp_path / "sync", mutable(), async_save=False)
    go = threading.Event()
    monkeypatch.setattr(writer, "write_durably", lambda *args: go.wait(60) and files.write_durably(*args))
    job, live = store(tmp_path / "async"), mutable()
    folder = job.save(live)
    learner = live.learners["main"]
    for array in (learner.weights["w"].array, learner.optimizer["w/moment1"].array, live.state["array"]):
        array += 1
    live.state["seen"].append(2)
    live.config["a"].append(2)
    learner.meta["scale"] = 4.0
    committed_early = folder.exists()
    go.set()
    job.close()
    assert not committed_early
    assert {p.name: p.read_bytes() for p in folder.iterdir()} == {p.name: p.read_bytes() for p in expected.iterdir()}


@pytest.mark.parametrize(
    "asynchronous, reserved, copies", [(True, False, [1, 0]), (True, True, [0, 0]), (False, False, [0, 0])]
)
def test_the_copy_is_allocated_once_and_only_for_asynchronous_saves(tmp_path, asynchronous, reserved, copies):
    array = np.ones(2**21, "f4")
    job, allocated = store(tmp_path, async_save=asynchronous), []
    if reserved:
        job.reserve(LearnerState({"w": whole(array)}))
    for step in (1, 2):
        tracemalloc.start()
        job.save(snapshot(step, learners={"main": LearnerState({"w": whole(array)})}))
        job.wait()
        allocated.append(round(tracemalloc.get_traced_memory()[1] / array.nbytes))
        tracemalloc.stop()
    job.close()
    assert allocated == copies
    assert read_all(open_checkpoint(tmp_path / "epoch_0_step_1").weights())["w"].all()


def test_without_memory_for_a_copy_the_save_waits(tmp_path, monkeypatch, notices):
    monkeypatch.setattr(Buffer, "_grow", lambda *args: np.empty(2**60, np.uint8))
    job = store(tmp_path)
    job.reserve(*snapshot(1).learners.values())
    assert_holds(open_checkpoint(job.save(snapshot(1))), 1)
    job.close()
    assert "no memory for a copy" in notices[0]


@pytest.mark.parametrize("found_by", ["poll", "wait", "save", "close"])
def test_a_full_disk_fails_the_run_and_leaves_earlier_checkpoints(tmp_path, monkeypatch, found_by):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    job = store(tmp_path, keep_last=1)
    job.save(snapshot(1), wait=True)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        job.save(snapshot(2))
        job._writer.join(0)
    with pytest.raises(RunError, match=r"epoch_0_step_2: No space left on device.*Free some space"):
        job.save(snapshot(3)) if found_by == "save" else getattr(job, found_by)()
    job.close()
    assert names(tmp_path) == ["epoch_0_step_1"]
    assert_holds(resume(tmp_path), 1)


def test_a_write_that_the_kernel_cuts_short_keeps_the_step_that_it_would_replace(tmp_path):
    save(tmp_path, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(RunError, match="File too large"):
            save(tmp_path, snapshot(1, state={"large": np.ones(2**20)}))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert names(tmp_path) == ["epoch_0_step_1"]
    assert_holds(resume(tmp_path), 1)


def test_a_tensor_with_a_part_missing_is_not_committed(tmp_path):
    rows = LocalTensor(values(1)[:3], Slicing((5, 7), 0, ((0, 3),)))
    with pytest.raises(RunError, match=r"slices of w .* exactly once"):
        save(tmp_path, snapshot(1, learners={"main": LearnerState({"w": rows})}))
    assert names(tmp_path) == []


def test_a_tag_is_a_folder_that_can_be_saved_again_and_resumed(tmp_path):
    save(tmp_path, 1)
    assert save(tmp_path, 2, 3, tag="before-decay") == tmp_path / "before-decay"
    shutil.copytree(save(tmp_path / "elsewhere", 9), tmp_path / "a_copy")
    assert_holds(resume(tmp_path), 3)
    save(tmp_path, 4)
    assert_holds(resume(tmp_path), 4)
    assert_holds(open_checkpoint(tmp_path / "before-decay"), 3)


def test_a_label_is_a_tag_whatever_step_it_names(tmp_path):
    high = save(tmp_path, snapshot(2, label="epoch_0_step_99"))
    assert (high / "label").read_text() == json.loads((high / "manifest.json").read_text())["tag"] == high.name
    save(tmp_path, 3, 4, keep_last=1)
    assert_holds(resume(tmp_path), 4)
    save(tmp_path, *(snapshot(step, label="epoch_0_step_0") for step in (5, 6)), keep_last=1)
    assert_holds(resume(tmp_path), 6)
    assert names(tmp_path) == ["epoch_0_step_0", "epoch_0_step_4", "epoch_0_step_99"]


def test_a_users_file_named_label_does_not_hide_a_checkpoint(tmp_path):
    (save(tmp_path, 1, 2) / "label").write_text("good one")
    assert_holds(resume(tmp_path), 2)


def test_a_header_too_large_to_be_read_is_not_committed(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorfile, "MAX_HEADER_BYTES", 200)
    with pytest.raises(RunError, match="9 arrays are too many"):
        save(tmp_path, snapshot(1, state={"many": [np.ones(1)] * 9}))
    assert names(tmp_path) == []


def test_a_tag_whose_step_cannot_be_read_is_reported(tmp_path, notices):
    save(tmp_path, 1)
    (save(tmp_path, 2, tag="mine") / "manifest.json").unlink()
    assert_holds(resume(tmp_path), 1)
    assert f"{tmp_path}/mine is damaged" in notices[0]
    save(tmp_path, 3, tag="mine")
    assert names(tmp_path) == ["epoch_0_step_1", "mine", "mine.damaged"]


@pytest.mark.parametrize("tag", ["", "../up", ".hidden", "a/b", "export", "epoch_0_step_9", "x.damaged", "mine", 7])
def test_a_tag_cannot_take_the_place_of_anything(tmp_path, tag):
    (tmp_path / "mine").mkdir()
    with pytest.raises(CheckpointError, match="The tag"):
        save(tmp_path, 1, tag=tag)
    assert names(tmp_path) == ["mine"]
