import os
import shutil

import pytest

from ppfleetx.checkpoint.folder import Retention, Saved
from tests.support.snapshots import assert_holds, names, resume, save, snapshot

LOSSES = {8: 3.0, 9: 1.0, 10: 2.0, 11: float("nan"), 12: 4.0}


@pytest.mark.parametrize(
    "settings, room, kept",
    [
        ({}, None, [8, 9, 10, 11, 12]),
        ({"keep_last": 2}, None, [11, 12]),
        ({"keep_last": 1}, None, [12]),
        ({"keep_last": 1, "keep_best": 1}, None, [9, 12]),
        ({"keep_best": 2}, None, [9, 10, 12]),
        ({}, 3.5, [10, 11, 12]),
        ({"keep_last": 3, "keep_best": 2}, 2.5, [9, 12]),
        ({"keep_best": 1}, 0.5, [12]),
    ],
)
def test_what_is_kept(tmp_path, settings, room, kept):
    if room:
        one = sum(path.stat().st_size for path in save(tmp_path / "measure", 10).iterdir())
        settings = {**settings, "max_total_gb": room * one / 1e9}
    # A job for each save, so that the losses must come from the disk.
    for step, loss in LOSSES.items():
        save(tmp_path / "run", snapshot(step, metric=loss), **settings)
    assert names(tmp_path / "run") == sorted(f"epoch_0_step_{step}" for step in kept)
    assert_holds(resume(tmp_path / "run"), 12)


def test_the_choice_among_very_many(tmp_path):
    """Comparing each with all the others would not end."""
    saved = [Saved(tmp_path / str(age), 10**9, -age if age % 2 else None, age == 0) for age in range(30_000)]
    removed = Retention(keep_last=20_000, keep_best=2, max_total_gb=10).choose(saved)
    assert removed == [saved[age].path for age in [*range(8, 29_997), 29_998]]


def test_steps_that_gain_a_digit(tmp_path):
    save(tmp_path, 8, 9, 10, 11, keep_last=2)
    assert names(tmp_path) == ["epoch_0_step_10", "epoch_0_step_11"]


def test_saving_the_best_step_again_keeps_its_loss(tmp_path):
    save(tmp_path, snapshot(1, metric=1.0), 1, snapshot(2, metric=2.0), 3, keep_best=1)
    assert names(tmp_path) == ["epoch_0_step_1", "epoch_0_step_3"]


def test_keep_best_says_when_it_has_no_losses(tmp_path, notices):
    save(tmp_path, 1, 2, keep_best=1)
    assert "Engine.eval_freq" in notices[0]


def test_nothing_of_the_users_is_removed(tmp_path):
    run = tmp_path / "run"
    ours = save(run, 3)
    shutil.copytree(ours, run / "epoch_0_step_3_backup")
    (ours / "notes.txt").write_text("mine")
    (run / "epoch_0_step_1").mkdir()
    (run / "epoch_0_step_1/model.pdparams").write_text("PaddleFleetX's")
    linked = save(tmp_path / "other", 2)
    os.symlink(linked, run / linked.name)
    save(run, 4, tag="milestone")
    save(run, 5, 6, keep_last=1)
    assert names(run) == [*(f"epoch_0_step_{step}" for step in (1, 2, 3, "3_backup", 6)), "milestone"]
    assert names(ours) == ["notes.txt"]
    assert names(run / "epoch_0_step_1") == ["model.pdparams"]
    assert_holds(resume(tmp_path / "other"), 2)


def test_saving_an_earlier_step_removes_neither_it_nor_the_newest(tmp_path):
    save(tmp_path, 20, 5, 6, keep_last=1)
    assert names(tmp_path) == ["epoch_0_step_20", "epoch_0_step_6"]
