from pathlib import Path

import pytest

from ppfleetx.checkpoint import check_resume, open_checkpoint
from ppfleetx.config import resolve
from ppfleetx.errors import CheckpointError
from tests.support.snapshots import save, snapshot

ARCHITECTURE = {"width": 8, "rope": {"theta": 1e4}, "eos_ids": (1, 2)}


def config(world_size=1, seed=1, batch=8, path="a.jsonl", sampler=None, steps=10, rate=0.1, **distributed):
    return resolve(
        {
            "Global": {"seed": seed, "global_batch_size": batch, "micro_batch_size": 2 // world_size},
            "Engine": {"max_steps": steps},
            "Distributed": distributed,
            "Data": {
                "Train": {"dataset": {"name": "JsonlDataset", "path": path, "max_seq_len": 8}, "sampler": sampler or {}}
            },
            "Optimizer": {"name": "AdamW", "lr": {"learning_rate": rate}},
        },
        world_size=world_size,
    )


@pytest.fixture
def checkpoint(tmp_path):
    return open_checkpoint(save(tmp_path, snapshot(1, config=config(), architecture=ARCHITECTURE)))


def test_another_layout_and_more_steps_pass_in_silence(checkpoint, notices):
    check_resume(checkpoint, config(2, steps=99), ARCHITECTURE)
    check_resume(checkpoint, config(2, sharding={"sharding_degree": 2}), {**ARCHITECTURE, "added_later": 1})
    assert notices == []


@pytest.mark.parametrize(
    "change, message",
    [
        ({"seed": 2}, "Global.seed was 1 in the checkpoint, and is now 2"),
        ({"sampler": {"seed": 2}}, "Data.Train.sampler.seed was 1 in the checkpoint, and is now 2"),
        ({"batch": 4}, "Global.global_batch_size was 8 in the checkpoint, and is now 4"),
        ({"path": "b.jsonl"}, 'Data.Train.dataset.path was "a.jsonl" in the checkpoint, and is now "b.jsonl"'),
        ({"rate": 0.2}, "Optimizer.lr.learning_rate was 0.1 in the checkpoint, and is now 0.2"),
    ],
)
def test_a_change_is_reported_once_by_key(checkpoint, notices, change, message):
    check_resume(checkpoint, config(**change), ARCHITECTURE)
    assert len(notices) == 1 and notices[0].startswith(message)


def test_another_architecture_is_refused_by_key(checkpoint):
    with pytest.raises(CheckpointError, match=r"rope\.theta was 10000.0 .* now 5; width was 8 .* now 16"):
        check_resume(checkpoint, config(), {**ARCHITECTURE, "width": 16, "rope": {"theta": 5}})


def test_objects_in_a_config_neither_stop_a_save_nor_count_as_changes(tmp_path, notices):
    def with_objects():
        return {"Model": {"thing": object(), "limit": float("inf"), "file": Path("a"), "by_id": {1: (2,)}}}

    check_resume(open_checkpoint(save(tmp_path, snapshot(1, config=with_objects()))), with_objects(), None)
    assert notices == []
