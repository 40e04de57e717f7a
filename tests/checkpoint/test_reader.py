import shutil

import numpy as np
import pytest
import safetensors.numpy

from ppfleetx.checkpoint import LearnerState, files, is_checkpoint, open_checkpoint
from ppfleetx.distributed.slices import Box
from ppfleetx.errors import CheckpointError
from tests.support.snapshots import (
    WEIGHTS_FILE,
    assert_holds,
    flip_bit,
    names,
    read_all,
    save,
    snapshot,
    values,
    whole,
)


def test_everything_saved_comes_back(tmp_path):
    odd = {"flag": np.array([True, False]), "count": np.array(7), "none": np.zeros((0, 3), "f4")}
    saved = snapshot(3, epoch=1, config={"a": {"b": [1]}}, architecture={"width": 7}, files={"tokenizer.json": b"{}"})
    saved.learners["critic"] = LearnerState({name: whole(array) for name, array in odd.items()})
    checkpoint = open_checkpoint(save(tmp_path, saved))
    assert_holds(checkpoint, 3)
    assert checkpoint.path == tmp_path / "epoch_1_step_3"
    assert (checkpoint.epoch, checkpoint.config, checkpoint.architecture) == (1, {"a": {"b": [1]}}, {"width": 7})
    assert checkpoint.meta() == {"scale": 2.0}
    assert (checkpoint.path / "tokenizer.json").read_bytes() == b"{}"
    for name, array in read_all(checkpoint.weights("critic")).items():
        np.testing.assert_array_equal(array, odd.pop(name), strict=True)
    assert not odd
    with pytest.raises(CheckpointError, match="no learner 'actor', only: main, critic"):
        checkpoint.weights("actor")


def test_one_process_writes_a_plain_safetensors_file(tmp_path):
    np.testing.assert_array_equal(safetensors.numpy.load_file(save(tmp_path, 1) / WEIGHTS_FILE)["w"], values(1))


def test_only_the_blocks_of_a_region_are_read_and_each_is_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 16)
    folder = save(tmp_path, 1)
    flip_bit(folder / WEIGHTS_FILE)
    weights = open_checkpoint(folder).weights()
    np.testing.assert_array_equal(weights.read("w", Box((0, 0), (4, 7))), values(1)[:4])
    with pytest.raises(CheckpointError, match=f"{WEIGHTS_FILE} is damaged"):
        weights.read("w", Box((4, 6), (1, 1)))


@pytest.mark.parametrize("ranks", [1, 2, 7])
def test_ranks_check_every_byte_between_them(tmp_path, monkeypatch, ranks):
    monkeypatch.setattr(files, "BLOCK_BYTES", 16)
    folder = save(tmp_path, snapshot(1, state={"a": np.arange(3)}))
    for path in set(folder.iterdir()) - {folder / "manifest.json"}:
        for position in [*range(0, path.stat().st_size, 16), -1]:
            flip_bit(path, position)
            with pytest.raises(CheckpointError, match=path.name):
                for rank in range(ranks):
                    open_checkpoint(folder).verify(rank, ranks)
            flip_bit(path, position)


def test_a_run_gives_its_newest_whole_checkpoint_and_is_not_changed(tmp_path, notices):
    flip_bit(save(tmp_path, 9, 10, 11) / WEIGHTS_FILE)
    assert_holds(open_checkpoint(tmp_path), 10)
    assert "epoch_0_step_11" in notices[0]
    assert names(tmp_path) == ["epoch_0_step_10", "epoch_0_step_11", "epoch_0_step_9"]


def test_a_named_checkpoint_is_never_swapped_for_another(tmp_path):
    newest = save(tmp_path, 1, snapshot(2, files={"tokenizer.json": b"{}"}))
    flip_bit(newest / "tokenizer.json")
    with pytest.raises(CheckpointError, match=r"tokenizer\.json is damaged"):
        open_checkpoint(newest)
    (newest / "manifest.json").unlink()
    with pytest.raises(CheckpointError, match=r"manifest\.json is missing"):
        open_checkpoint(newest)


def test_what_is_not_a_checkpoint(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web page"}')
    (tmp_path / "model.safetensors").touch()
    for name, message in [("", "holds no checkpoint"), ("x", "does not exist"), ("manifest.json", "is not a folder")]:
        assert not is_checkpoint(tmp_path / name)
        with pytest.raises(CheckpointError, match=message):
            open_checkpoint(tmp_path / name)


def test_a_checkpoint_may_be_moved_and_renamed(tmp_path, monkeypatch):
    shutil.move(save(tmp_path / "run", 4, 5), tmp_path / "my model [v2]")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert is_checkpoint("~/my model [v2]") and is_checkpoint("~/run")
    assert_holds(open_checkpoint("~/my model [v2]"), 5)
