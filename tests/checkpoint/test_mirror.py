"""The mirror, on fsspec's file systems for memory and for a local disk. test_mirror_s3.py has a real protocol."""

import contextlib
import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import fsspec
import paddle
import pytest
from fsspec.implementations.local import LocalFileSystem

from ppfleetx.checkpoint import Store, open_checkpoint
from ppfleetx.cli.main import main
from ppfleetx.config import resolve
from ppfleetx.core import BasicModule, Callback, Learner, loops
from ppfleetx.errors import CheckpointError, ConfigError, RunError, Stopped
from tests.support.ranks import run_ranks
from tests.support.resuming import TWO_RANKS, StopAt, assert_same_run, eventful_config
from tests.support.runs import FIXTURES, read_metrics, tiny_config, tiny_settings, train, write_config
from tests.support.snapshots import OPTIMIZER_FILE, WEIGHTS_FILE, assert_holds, flip_bit, names, snapshot

PUT = LocalFileSystem.put_file


class Machine:
    """Starts jobs as the engine does, without one."""

    def __init__(self, run, url, **settings):
        self.run = run
        self.settings = {"output_dir": str(run), "mirror": str(url), "ckpt_dir": None, "resume": "auto", **settings}
        self.config = {"Engine": {"save_load": self.settings}, "Global": {"seed": 1}}

    def start(self):
        self.store = Store(self.settings)
        try:
            self.store.lock()
            self.store.download(self.config, training=True)
            checkpoint = self.store.latest()
            self.store.start_uploads()
        except BaseException:
            self.store.close()
            raise
        return checkpoint

    def save(self, step, tag=None, upload=True, **fields):
        self.store.save(snapshot(step, config=self.config, **fields), tag, wait=True)
        assert not upload or self.store._uploader.wait(30)

    def end(self):
        with contextlib.closing(self.store):
            self.store.finish_uploads()

    def job(self, *steps):
        checkpoint = self.start()
        for step in steps:
            self.save(step)
        self.end()
        return checkpoint

    def wiped(self):
        shutil.rmtree(self.run)
        return self


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr("ppfleetx.checkpoint.download.START_PAUSES", (0.0,))
    monkeypatch.setattr("ppfleetx.checkpoint.upload.FIRST_PAUSE", 0.01)


@pytest.fixture
def bucket(tmp_path):
    return tmp_path / "bucket"


@pytest.fixture
def machine(tmp_path, bucket):
    return Machine(tmp_path / "run", f"file://{bucket}", keep_last=2)


def steps(folder):
    return sorted(int(path.parent.name.rpartition("_")[2]) for path in folder.glob("epoch_*[0-9]/manifest.json"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def outage():
    return mock.patch.object(LocalFileSystem, "cat_file", side_effect=ConnectionError("no route to s3://id:secret@b"))


def test_the_mirror_is_a_copy_of_the_run_with_its_retention(machine, bucket, notices):
    assert machine.job(1, 2, 3) is None
    assert names(bucket) == names(machine.run) == ["epoch_0_step_2", "epoch_0_step_3", "mirror.json"]
    assert all((machine.run / path.relative_to(bucket)).read_bytes() == data for path, data in contents(bucket).items())
    assert_holds(machine.wiped().job(4), 3)
    assert steps(bucket) == [3, 4] and not notices
    assert_holds(open_checkpoint(bucket), 4)


def test_the_best_checkpoint_and_tags_stay_although_a_new_machine_lacks_them(tmp_path):
    url = f"memory://{tmp_path.name}"
    machine = Machine(tmp_path / "run", url, keep_last=1, keep_best=1)
    machine.start()
    machine.save(1, metric=0.5)
    machine.save(1, "mine")
    machine.save(2, metric=0.7)
    machine.end()
    assert_holds(machine.wiped().start(), 2)
    machine.save(3, metric=0.6)
    machine.save(4, metric=0.8)
    machine.end()
    held = sorted(name.rpartition("/")[2] for name in fsspec.filesystem("memory").ls(url, detail=False))
    assert held == ["epoch_0_step_1", "epoch_0_step_4", "mine", "mirror.json"]


def test_after_any_request_the_mirror_has_a_whole_checkpoint_and_never_an_older_one(tmp_path, bucket, monkeypatch):
    """Also while its only one is replaced."""
    machine = Machine(tmp_path / "run", bucket, keep_last=1)
    machine.job(1)
    copies = []
    for name, method in {"put_file": PUT, "rm_file": LocalFileSystem.rm_file, "mv": LocalFileSystem.mv}.items():

        def recording(*arguments, original=method):
            original(*arguments)
            copies.append(shutil.copytree(bucket, tmp_path / f"copy{len(copies)}"))

        monkeypatch.setattr(LocalFileSystem, name, recording)
    machine.start()
    for version, (step, tag) in enumerate([(2, None), (2, None), (3, "latest"), (4, "latest")], 1):
        machine.save(step, tag, state={"version": version})
    machine.end()
    monkeypatch.undo()
    versions = []
    for copy in copies:
        checkpoint = Machine(tmp_path / f"{copy.name}-run", copy, keep_last=1).job()
        assert_holds(checkpoint, checkpoint.step)
        versions.append(checkpoint.state().get("version", 0))
    assert versions == sorted(versions) and set(versions) == {0, 1, 2, 3, 4}
    assert names(bucket) == ["epoch_0_step_2", "latest", "mirror.json"]


@pytest.mark.parametrize(
    ("harm", "warning"),
    [
        (lambda path: flip_bit(path / OPTIMIZER_FILE), "fails its checksum"),
        (lambda path: (path / WEIGHTS_FILE).unlink(), "is missing"),
        (lambda path: os.truncate(path / "manifest.json", 50), "manifest.json is damaged"),
        (lambda path: (path / "manifest.json").unlink(), "did not finish"),
    ],
)
def test_a_bad_checkpoint_is_passed_over_and_uploaded_again(machine, bucket, notices, harm, warning):
    machine.job(1, 2)
    harm(bucket / "epoch_0_step_2")
    assert_holds(machine.wiped().job(2), 1)
    assert len(notices) == 1 and warning in notices[0] and f"file://{bucket}/epoch_0_step_2" in notices[0]
    assert_holds(machine.wiped().job(), 2)


def test_with_only_damaged_checkpoints_in_the_mirror_nothing_starts(machine, bucket):
    machine.job(1)
    flip_bit(bucket / "epoch_0_step_1" / WEIGHTS_FILE)
    before = contents(bucket)
    with pytest.raises(CheckpointError, match="Every checkpoint in the mirror"):
        machine.wiped().start()
    assert contents(bucket) == before and not names(machine.run)


def test_the_mirror_repairs_a_damaged_local_checkpoint_and_is_not_given_one(machine, bucket, notices):
    machine.job(1, 2)
    flip_bit(machine.run / "epoch_0_step_2" / WEIGHTS_FILE)
    assert_holds(machine.job(), 2)
    assert "Using the mirror's epoch_0_step_2" in notices.pop()
    shutil.rmtree(bucket)
    flip_bit(machine.run / "epoch_0_step_1" / WEIGHTS_FILE)
    machine.job()
    assert steps(bucket) == [2] and "It is not uploaded" in notices.pop()


def test_an_unreachable_mirror_is_not_an_empty_one(tmp_path, machine, bucket, notices):
    machine.job(1)
    with outage():
        assert_holds(machine.start(), 1)
        machine.store.close()
        assert "The run continues from" in notices[0]
        with pytest.raises(RunError, match=r"no route to s3://\*\*\*@b. It may hold this run"):
            machine.wiped().start()
    with pytest.raises(CheckpointError, match="parent folder must exist"):
        Machine(tmp_path / "other", tmp_path / "not-mounted/run").start()
    assert steps(bucket) == [1] and not (tmp_path / "not-mounted").exists()
    assert "secret" not in str(notices)


def test_an_old_disk_is_not_used_in_place_of_a_newer_checkpoint_whose_download_fails(tmp_path, machine, bucket):
    machine.job(1)
    Machine(tmp_path / "successor", bucket).job(2, 3)
    broken = mock.patch.object(LocalFileSystem, "get_file", side_effect=ConnectionError("reset"))
    with broken, pytest.raises(RunError, match=r"Cannot download .*epoch_0_step_3.* reset"):
        machine.start()
    assert_holds(machine.job(), 3)


def test_a_mirror_on_a_disk_has_synced_a_checkpoint_before_it_deletes_the_last(tmp_path, bucket, monkeypatch):
    """A preemption is a power cut."""
    machine = Machine(tmp_path / "run", bucket, keep_last=1)
    machine.job(1)
    events, fsync, remove = [], os.fsync, LocalFileSystem.rm_file
    monkeypatch.setattr(os, "fsync", lambda file: events.append(os.fstat(file).st_ino) or fsync(file))
    monkeypatch.setattr(
        LocalFileSystem, "rm_file", lambda files, path: events.append(Path(path)) or remove(files, path)
    )
    machine.job(2)
    new = bucket / "epoch_0_step_2"
    synced = events[: events.index(bucket / "epoch_0_step_1/manifest.json")]
    assert not [path for path in (bucket, new, *new.iterdir()) if path.stat().st_ino not in synced]


def test_a_last_checkpoint_that_is_damaged_before_its_upload_leaves_the_mirror_behind(machine, bucket):
    machine.job(1)
    machine.start()
    with outage():
        machine.save(2, upload=False)
        flip_bit(machine.run / "epoch_0_step_2" / WEIGHTS_FILE)
        machine.store._uploader.stop()
    machine.store._uploader = None
    machine.store.start_uploads()
    with pytest.raises(RunError, match=r"is not up to date: .*epoch_0_step_2 is damaged"):
        machine.end()
    assert_holds(machine.job(), 1)


def test_a_failed_upload_is_retried_and_one_that_never_works_is_reported(machine, bucket, notices):
    machine.settings["mirror_timeout"] = 0.1
    machine.start()
    failures = iter([OSError("reset"), ValueError("odd")])

    def flaky(*arguments):
        if error := next(failures, None):
            raise error
        PUT(*arguments)

    with mock.patch.object(LocalFileSystem, "put_file", flaky):
        machine.save(1)
    assert steps(bucket) == [1] and ["Retrying" in message for message in notices] == [True, True]
    with outage():
        for step in (2, 3, 4):
            machine.save(step, upload=False)
        with pytest.raises(RunError, match=r"is not up to date.* newest checkpoint is epoch_0_step_1"):
            machine.end()
    assert (steps(machine.run), steps(bucket)) == ([3, 4], [1])
    machine.settings["mirror_timeout"] = 30
    machine.job()
    assert steps(bucket) == [3, 4]


def test_a_truncated_upload_is_not_committed(machine, bucket, notices):
    cuts = iter([10])

    def truncating(files, source, target):
        PUT(files, source, target)
        os.truncate(target, next(cuts, os.path.getsize(source)))

    with mock.patch.object(LocalFileSystem, "put_file", truncating):
        machine.job(1)
    assert "is incomplete" in notices[0]
    assert_holds(open_checkpoint(bucket), 1)


@pytest.mark.parametrize("links", [True, False])
def test_saves_go_on_during_a_slow_upload_and_rotation_does_not_harm_it(machine, bucket, notices, monkeypatch, links):
    begun, go, uploaded = threading.Event(), threading.Event(), []

    def slow(files, source, target):
        begun.set()
        assert go.wait(30)
        PUT(files, source, target)
        uploaded.append(target.split("/")[-2])

    monkeypatch.setattr(LocalFileSystem, "put_file", slow)
    if not links:
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=PermissionError))
    machine.start()
    machine.save(1, upload=False)
    assert begun.wait(30)
    for step in (2, 3, 4):
        machine.save(step, upload=False)
    assert steps(machine.run) == [3, 4]
    go.set()
    machine.end()
    assert list(dict.fromkeys(uploaded)) == ["epoch_0_step_1", "epoch_0_step_4", "epoch_0_step_3"]
    assert names(bucket) == names(machine.run) and len(notices) == (not links)


def test_a_store_that_hangs_does_not_hold_up_the_end(machine, bucket):
    machine.settings["mirror_timeout"], go = 0.1, threading.Event()
    machine.start()
    uploader = machine.store._uploader
    with mock.patch.object(LocalFileSystem, "put_file", lambda *arguments: go.wait(30) and PUT(*arguments)):
        machine.save(1, upload=False)
        with pytest.raises(RunError, match=r"Raise Engine\.save_load\.mirror_timeout"):
            machine.end()
        go.set()
        uploader._thread.join()
    assert not steps(bucket)


def test_another_runs_mirror_is_left_as_it_is(tmp_path, machine, bucket, notices):
    machine.job(1, 2)
    before = contents(bucket)
    other = Machine(tmp_path / "other", tmp_path / "its-own")
    other.job(5)
    other.settings["mirror"] = str(bucket)
    with pytest.raises(CheckpointError, match="of another run than the one in"):
        other.start()
    other.config["Global"]["seed"] = 2
    with pytest.raises(CheckpointError, match=r"of a run with other settings .* Global\.seed was 1"):
        other.wiped().start()
    with pytest.raises(CheckpointError, match="resume is never"):
        Machine(tmp_path / "fresh", bucket, resume="never").start()
    store = Store(other.settings)  # As a loop that saves without loading.
    store.save(snapshot(2))
    store.close()
    assert "holds checkpoints of another job" in notices[0] and contents(bucket) == before
    (bucket / "mirror.json").unlink()
    with pytest.raises(CheckpointError, match=r"but no mirror\.json"):
        other.wiped().start()
    with pytest.raises(ConfigError, match="within output_dir"):
        Machine(tmp_path, bucket).start()


def test_the_earlier_of_two_live_jobs_stops_uploading_and_catches_up_later(tmp_path, machine, bucket, notices):
    machine.start()
    machine.save(1)
    assert Machine(tmp_path / "successor", bucket, keep_last=2).job(2, 3).step == 1
    assert f"continues the run that had the output_dir {machine.run}" in notices.pop()
    before = contents(bucket)
    machine.save(2, state={"late": True})
    with pytest.raises(CheckpointError, match=r"is not up to date: another job .* Give this run"):
        machine.end()
    assert "another job has taken it over" in notices[0] and contents(bucket) == before
    assert_holds(machine.job(4), 3)
    assert steps(bucket) == [3, 4]


@pytest.mark.parametrize(("metric", "left"), [(0.1, ["epoch_0_step_1~next"]), (0.9, [])])
def test_a_stand_in_that_a_kill_has_left_alone_falls_under_the_retention(tmp_path, bucket, metric, left):
    machine = Machine(tmp_path / "run", bucket, keep_last=1, keep_best=1)
    machine.start()
    machine.save(1, metric=metric)
    machine.end()
    (bucket / "epoch_0_step_1").rename(bucket / "epoch_0_step_1~next")
    successor = Store(machine.wiped().settings)
    successor.download(machine.config, training=True)
    (machine.run / "epoch_0_step_1").rename(tmp_path / "gone before its upload")
    successor.save(snapshot(2, config=machine.config, metric=0.5))
    successor.close()
    assert names(bucket) == [*left, "epoch_0_step_2", "mirror.json"]


def test_files_of_others_in_the_mirror_stay(machine, bucket):
    machine.job(1)
    theirs = [bucket / "data/manifest.json", bucket / "epoch_0_step_1/notes", bucket / "epoch_0_step_9/model.pdparams"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("{}")
    machine.job(2, 3)
    assert steps(bucket) == [2, 3] and all(path.exists() for path in theirs)


@pytest.mark.parametrize("old_disk", [False, True])
def test_a_mirror_of_the_first_format_resumes(tmp_path, bucket, notices, old_disk):
    """If this fails, mend the code and leave the fixture."""
    shutil.copytree(FIXTURES / "mirror_v1/bucket", bucket)
    machine, owner = Machine(tmp_path / "run", bucket, keep_last=1, keep_best=1), (bucket / "mirror.json").read_text()
    if old_disk:
        shutil.copytree(FIXTURES / "mirror_v1/old_disk", machine.run)
    assert_holds(machine.start(), 2)
    machine.save(5, metric=0.7)
    machine.end()
    assert len(notices) == 2 - old_disk and "epoch_0_step_4 did not finish" in notices[-1]
    assert read_metrics(machine.run) == [{"kind": "train", "step": 1, "loss": 0.5}]
    assert names(bucket) == [
        "epoch_0_step_1",
        "epoch_0_step_3",
        "epoch_0_step_5",
        "metrics.jsonl",
        "mine",
        "mirror.json",
    ]
    assert json.loads((bucket / "mirror.json").read_text())["run"] == json.loads(owner)["run"]


class TerminatedAt(Callback):
    def on_step_end(self, engine, step):
        if step.step == 3:
            signal.raise_signal(signal.SIGTERM)


def test_a_stopped_run_continues_on_an_empty_disk_bit_for_bit(tmp_path, bucket, notices):
    run = tmp_path / "run"
    config = eventful_config(run, Engine__save_load__mirror=f"file://{bucket}", Engine__save_load__save_steps=2)

    def slow(*arguments):
        if steps(run)[-1] == 3:
            signal.raise_signal(signal.SIGTERM)  # Paddle's launcher sends it three times.
        time.sleep(0.02)
        PUT(*arguments)

    with mock.patch.object(LocalFileSystem, "put_file", slow), pytest.raises(Stopped):
        train(config, [TerminatedAt()])
    shutil.rmtree(run)
    assert train(config).column("step") == [4, 5, 6, 7]
    train(eventful_config(tmp_path / "unbroken"))
    assert_same_run(bucket, tmp_path / "unbroken")
    assert not [message for message in notices if "mirror" in message]


def test_a_complete_run_whose_upload_is_not_ends_with_status_1_and_the_same_command_finishes_it(tmp_path, bucket):
    run = tmp_path / "run"
    settings = tiny_settings(run, Engine__max_steps=3, Engine__save_load__mirror=str(bucket))
    command = ["train", "-c", write_config(tmp_path / "run.yaml", settings)]
    with mock.patch.object(LocalFileSystem, "put_file", side_effect=ConnectionError):
        assert main([*command, "-o", "Engine.save_load.mirror_timeout=0.1"]) == 1
    last = open_checkpoint(run)
    saved = contents(last.path)
    assert last.step == 3 and not steps(bucket)
    assert main(command) == 0
    assert contents(last.path) == saved and open_checkpoint(bucket).step == 3
    assert [line["step"] for line in read_metrics(bucket)] == [1, 2, 3]


def test_a_stopped_run_keeps_its_status_when_the_mirror_is_behind(tmp_path, bucket, notices):
    keys = {"Engine.save_load.mirror": str(bucket), "Engine.save_load.mirror_timeout": 0.1}
    with mock.patch.object(LocalFileSystem, "put_file", side_effect=ConnectionError), pytest.raises(Stopped):
        train(tiny_config(tmp_path / "run", **keys), [TerminatedAt()])
    assert "is not up to date" in notices[-1]


def train_without_uploads(run, bucket):
    LocalFileSystem.put_file = mock.Mock(side_effect=ConnectionError)
    keys = {"Engine.save_load.mirror": str(bucket), "Engine.save_load.mirror_timeout": 0.1, "Engine.max_steps": 1}
    with pytest.raises(RunError, match="is not up to date") as failure:
        train(tiny_config(run, **keys))
    return failure.value.exit_status


@pytest.mark.exhaustive
def test_every_rank_fails_when_the_mirror_is_behind_so_that_all_nodes_are_restarted(tmp_path, bucket):
    assert run_ranks(train_without_uploads, 2, tmp_path / "run", bucket) == [1, 1]


def test_commands_on_a_new_machine_use_the_mirror_although_the_pretrained_model_is_gone(tmp_path, bucket):
    run, model = tmp_path / "run", shutil.copytree(FIXTURES / "gpt2/model", tmp_path / "model")
    keys = {"Engine.max_steps": 2, "Engine.save_load.mirror": str(bucket), "Model.pretrained": str(model)}
    recipe = write_config(tmp_path / "run.yaml", tiny_settings(run, **keys))
    assert main(["train", "-c", recipe]) == main(["eval", "-c", recipe]) == 0
    expected = read_metrics(run, "eval")[0]
    shutil.rmtree(run)
    shutil.rmtree(model)
    assert main(["eval", "-c", recipe]) == 0
    assert [(line["step"], line["loss"]) for line in read_metrics(run, "eval")] == [(2, expected["loss"])]


def test_a_loop_of_your_own_is_mirrored_and_outlasts_a_failure(tmp_path, bucket, notices):
    class Linear(BasicModule):
        def get_model(self):
            return paddle.nn.Linear(2, 1)

    folders = {"output_dir": str(tmp_path / "run"), "mirror": str(bucket)}
    config = resolve({"Global": {"device": "cpu", "global_batch_size": 1}, "Engine": {"save_load": folders}})
    learners = {"main": Learner(Linear(config), config)}
    assert loops.load(learners) is None
    loops.save(learners, 1)
    with outage():
        loops.save(learners, 2)
    assert steps(bucket) == [1] and any("is not up to date" in message for message in notices)
    loops.save(learners, 3, {"step": 3})
    shutil.rmtree(tmp_path / "run")
    assert loops.load(learners) == {"step": 3} and steps(bucket) == [1, 2, 3]


def train_with_a_slow_mirror(run, bucket, layout, stop):
    """Each transfer takes longer than the ranks wait for each other."""
    keys = {"Engine.save_load.mirror": str(bucket), "Distributed": TWO_RANKS[layout] | {"timeout": 8}}
    delays = {"put_file": 12, "get_file": 12}
    for name, method in {"put_file": PUT, "get_file": LocalFileSystem.get_file}.items():

        def slow(*arguments, original=method):
            time.sleep(delays.pop(original.__name__, 0))
            original(*arguments)

        setattr(LocalFileSystem, name, slow)
    return train(tiny_config(run, optimizer="adamw", **keys), [StopAt(stop)]).column("step")


@pytest.mark.exhaustive
def test_a_new_machine_resumes_in_another_layout(tmp_path, bucket):
    run = tmp_path / "run"
    assert run_ranks(train_with_a_slow_mirror, 2, run, bucket, "stage 3", 2)[0] == [1, 2]
    shutil.rmtree(run)
    assert run_ranks(train_with_a_slow_mirror, 2, run, bucket, "pp2", 4)[0] == [3, 4]
    shutil.rmtree(run)
    assert train(tiny_config(run, optimizer="adamw", Engine__save_load__mirror=str(bucket))).column("step") == [5, 6]
    unbroken = train(tiny_config(tmp_path / "unbroken", optimizer="adamw"))
    assert [line["loss"] for line in read_metrics(bucket)] == pytest.approx(unbroken.column("loss"), rel=1e-4)
