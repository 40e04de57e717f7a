"""The store on three ranks. One launch goes through every situation, and each test looks at one."""

import errno
import os
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from ppfleetx.checkpoint import LearnerState, Snapshot, files, lock, open_checkpoint, open_on_all_ranks, writer
from ppfleetx.checkpoint.folder import find_checkpoints
from ppfleetx.config import resolve
from ppfleetx.distributed import startup, topology
from ppfleetx.distributed.slices import ArraySource, LocalTensor, Slicing
from ppfleetx.errors import FleetXError
from tests.support.ranks import run_ranks
from tests.support.snapshots import assert_holds, flip_bit, names, read_all, resume, save, store, values, whole

RANKS = 3
CUBE = np.arange(60, dtype="f4").reshape(3, 4, 5)


def held(array, slicing):
    return LocalTensor(slicing.read(ArraySource({"": array}), "", array.dtype), slicing)


def share(step, rank):
    """Fused columns with padding, uneven flat shards, and a tensor that only the last rank has."""
    columns = [((0, 1), (3, 5)), ((1, 2), (5, 6)), ((2, 3), (6, 7))][rank]
    weights = {
        "w": held(values(step), Slicing((5, 7), 1, columns, padding=min(rank, 1))),
        "cube": held(CUBE, Slicing(CUBE.shape).flattened(23 * rank, 23 * (rank + 1))),
    }
    if rank == RANKS - 1:
        weights["last"] = whole(np.array(rank))
    moments = {"w/moment1": held(-values(step), Slicing((5, 7)).flattened(12 * rank, 12 * (rank + 1)))}
    return Snapshot(step, 0, {"main": LearnerState(weights, moments)}, state={"rank": rank})


def commits_with_no_call_from_training(path, rank):
    job = store(path)
    folder = job.save(share(1, rank))
    while not folder.exists():
        time.sleep(0.01)
    job.close()


def waits_for_the_slowest_rank(path, rank):
    go = threading.Event()
    job = store(path)
    with mock.patch.object(writer, "write_durably", lambda *a: (rank < 2 or go.wait()) and files.write_durably(*a)):
        folder = job.save(share(1, rank))
        if rank < 2:
            job._writer.wait_until_written()
        topology.current().world.gather(None)
        early = folder.exists()
        go.set()
        job.wait()
    job.close()
    return early, folder.exists()


def fails_to_write(path, rank, failing):
    def write(file, chunks):
        if rank == failing and "optimizer" in file.name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return files.write_durably(file, chunks)

    job = store(path, keep_last=1)
    try:
        job.save(share(1, rank), wait=True)
        with mock.patch.object(writer, "write_durably", write):
            job.save(share(2, rank))
            job.wait()
    finally:
        job.close()


def first_disk_is_full(path, rank):
    fails_to_write(path, rank, 0)


def last_disk_is_full(path, rank):
    fails_to_write(path, rank, 2)


def one_rank_falls_silent(path, rank):
    write = mock.Mock() if rank else writer.Writer._write_share
    with mock.patch.object(writer, "ABANDON_SECONDS", 0.1), mock.patch.object(writer.Writer, "_write_share", write):
        save(path, share(1, rank))


def saves_a_replica_twice(path, rank):
    save(path, share(1, min(rank, 1)), async_save=False)


def saves_other_steps(path, rank):
    save(path, share(rank, rank))


def has_state_that_cannot_be_saved(path, rank):
    save(path, Snapshot(1, 0, {}, state={"mine": object()}))


def resumes_past_damage(path, rank):
    newest = save(path, share(1, rank), share(2, rank), async_save=False)
    if rank == 0:
        flip_bit(newest / "main.weights.00002.safetensors")
    return resume(path).step


def locks_another_folder(path, rank):
    save(path, share(1, rank), async_save=False)
    with mock.patch.object(lock, "PATIENCE_SECONDS", 0):
        resume(path / "elsewhere" if rank == 1 else path)


def reads_another_folder(path, rank):
    save(path, share(1, rank), async_save=False)
    store(path / "elsewhere" if rank == 1 else path).latest()


def opens_a_run_that_goes_on(path, rank):
    """The others look after another job has saved again."""
    save(path, share(1, rank), share(2, rank), async_save=False)
    seen = find_checkpoints(path)[0 if rank else 1 :]
    with mock.patch("ppfleetx.checkpoint.folder.find_checkpoints", lambda _: seen):
        return open_on_all_ranks(path).step


SITUATIONS = [
    commits_with_no_call_from_training,
    waits_for_the_slowest_rank,
    first_disk_is_full,
    last_disk_is_full,
    one_rank_falls_silent,
    saves_a_replica_twice,
    saves_other_steps,
    has_state_that_cannot_be_saved,
    resumes_past_damage,
    locks_another_folder,
    reads_another_folder,
    opens_a_run_that_goes_on,
]


def go_through_situations(root):
    rank = startup.start(resolve(None)).world.rank
    outcomes = {}
    for situation in SITUATIONS:
        try:
            outcomes[situation.__name__] = situation(root / situation.__name__, rank)
        except FleetXError as error:
            outcomes[situation.__name__] = str(error)
    return outcomes


@pytest.fixture(scope="module")
def after(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    outcomes = run_ranks(go_through_situations, RANKS, root)
    return lambda situation: (root / situation.__name__, [rank[situation.__name__] for rank in outcomes])


def test_one_process_reads_the_slices_of_three(after):
    checkpoint = resume(after(commits_with_no_call_from_training)[0])
    assert_holds(checkpoint, 1)
    weights = read_all(checkpoint.weights())
    np.testing.assert_array_equal(weights["cube"], CUBE)
    assert weights["last"] == 2 and checkpoint.state() == {"rank": 0}
    for start in range(0, 40, 7):
        slicing = Slicing(CUBE.shape, 2, ((3, 5), (0, 1)), padding=1).flattened(start, start + 11)
        expected = np.concatenate([CUBE[..., 3:], CUBE[..., :1], np.zeros((3, 4, 1))], 2).ravel()[start : start + 11]
        np.testing.assert_array_equal(slicing.read(checkpoint.weights(), "cube", CUBE.dtype), expected)


def test_a_rank_opens_only_the_files_that_hold_its_slices(after, monkeypatch):
    weights = open_checkpoint(after(commits_with_no_call_from_training)[0] / "epoch_0_step_1").weights()
    opened, real_open = set(), Path.open
    monkeypatch.setattr(Path, "open", lambda path, *args: opened.add(path.name) or real_open(path, *args))
    Slicing((5, 7), 1, ((5, 6),)).read(weights, "w", np.dtype("f4"))
    assert opened == {"main.weights.00001.safetensors"}


def test_nothing_is_committed_until_every_rank_has_written(after):
    assert after(waits_for_the_slowest_rank)[1] == [(False, True)] * RANKS


@pytest.mark.parametrize("situation", [first_disk_is_full, last_disk_is_full])
def test_one_full_disk_stops_every_rank(after, situation):
    path, errors = after(situation)
    assert all("No space left on device" in error for error in errors)
    assert names(path) == ["epoch_0_step_1"]
    assert_holds(resume(path), 1)


def test_closing_does_not_wait_for_ever(after):
    path, errors = after(one_rank_falls_silent)
    assert "rank 1 did not finish" in errors[0] and names(path) == []


@pytest.mark.parametrize(
    "situation, message",
    [
        (saves_a_replica_twice, "exactly once"),
        (saves_other_steps, "All must save the same"),
        (has_state_that_cannot_be_saved, "Cannot save state['mine']"),
    ],
)
def test_a_wrong_save_fails_on_every_rank_and_commits_nothing(after, situation, message):
    path, errors = after(situation)
    assert all(message in error for error in errors) and names(path) == []


def test_all_ranks_fall_back_when_one_finds_damage(after):
    path, steps = after(resumes_past_damage)
    assert steps == [1] * RANKS and names(path) == ["epoch_0_step_1", "epoch_0_step_2.damaged"]


@pytest.mark.parametrize("situation", [locks_another_folder, reads_another_folder])
def test_every_rank_names_the_folder_that_is_not_shared(after, situation):
    path, errors = after(situation)
    assert all(error.startswith("Rank 1") and f"{path}/elsewhere" in error for error in errors)
    assert names(path) == ["epoch_0_step_1"]


def test_all_ranks_open_the_checkpoint_that_the_first_found(after):
    assert after(opens_a_run_that_goes_on)[1] == [1] * RANKS
