"""A trained weight or moment that is not finite is never committed, and never resumed from."""

import json
import shutil
import zlib

import numpy as np
import paddle
import pytest
import safetensors.numpy

from ppfleetx import device
from ppfleetx.checkpoint import open_checkpoint
from ppfleetx.checkpoint.files import Damaged
from ppfleetx.checkpoint.manifest import checksum
from ppfleetx.core import Callback, EagerEngine
from ppfleetx.errors import CheckpointError, RunError
from ppfleetx.models import build_module
from tests.fixtures.make_checkpoint import SCHEDULE
from tests.support import regression, snapshots
from tests.support.ranks import run_ranks
from tests.support.resuming import layout
from tests.support.runs import FIXTURES, tiny_config, train

RELEASED = FIXTURES / "checkpoint_v1"


def spoil(checkpoint, file, key, value=np.nan, index=-1):
    """As damage in memory leaves it: the checksums agree with the wrong value."""
    arrays = safetensors.numpy.load_file(checkpoint / file)
    arrays[key].reshape(-1)[index] = value
    (checkpoint / file).write_bytes(content := safetensors.numpy.save(arrays))
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    block = manifest["block_bytes"]
    crc32 = [zlib.crc32(content[at : at + block]) for at in range(0, len(content), block)]
    manifest["files"][file] = {"size": len(content), "crc32": crc32}
    (checkpoint / "manifest.json").write_text(json.dumps(manifest | {"checksum": checksum(manifest)}))


class Spoil(Callback):
    """After step 2, in the largest tensor that the last rank updates."""

    def __init__(self, slot, value):
        self.slot, self.value = slot, value

    def on_step_end(self, engine, step):
        if step.step == 2 and paddle.distributed.get_rank() == paddle.distributed.get_world_size() - 1:
            tensor = max((held.tensor for held in engine.learner.executor.optimized()), key=lambda one: one.size)
            if self.slot:
                tensor = engine.learner.optimizer._accumulators[self.slot][tensor.name]
            device.assign(tensor, np.full(tensor.shape, self.value, "float32"))


def fail_to_save(folder, optimizer, slot, value, keys):
    saving = {"Engine.save_load.save_steps": 1, "Engine.save_load.keep_last": 1, "Engine.max_steps": 2}
    with pytest.raises(RunError, match=r"holds values that are not finite\. Earlier checkpoints are untouched"):
        train(tiny_config(folder, optimizer=optimizer, **saving | keys), [Spoil(slot, value)])


@pytest.mark.parametrize(
    ("optimizer", "slot", "value", "keys"),
    [
        ("sgd", None, np.nan, {}),
        ("adamw", None, -np.inf, {"Engine.save_load.async_save": False}),
        ("adamw", "moment2", np.inf, {}),
        ("adamw", "moment1", np.nan, {"Distributed": layout(sharding=2)}),
        ("sgd", None, np.nan, {"Distributed": layout(sharding=2, stage=3)}),
    ],
)
def test_it_does_not_replace_a_good_checkpoint(tmp_path, optimizer, slot, value, keys):
    run_ranks(fail_to_save, 2 if "Distributed" in keys else 1, tmp_path, optimizer, slot, value, keys)
    assert [path.name for path in tmp_path.glob("*step*")] == ["epoch_0_step_1"]


@pytest.mark.parametrize("part", ["weights", "optimizer"])
def test_a_released_checkpoint_is_set_aside_and_the_run_goes_on_from_the_one_before(tmp_path, notices, part):
    settings = {"Engine.max_steps": 4, "Optimizer.lr": SCHEDULE, "Model.pretrained": str(FIXTURES / "gpt2/model")}
    train(tiny_config(tmp_path, RELEASED, "adamw", **settings | {"Engine.max_steps": 2}))
    spoilt = shutil.copytree(RELEASED / "epoch_2_step_3", tmp_path / "epoch_2_step_3")
    file = f"main.{part}.00002.safetensors"
    spoil(spoilt, file, key := max(safetensors.numpy.load_file(spoilt / file)))
    assert open_checkpoint(tmp_path).step == (2 if part == "weights" else 3)

    run = train(tiny_config(tmp_path, RELEASED, "adamw", **settings))
    assert run.column("loss") == pytest.approx(
        json.loads((RELEASED / "expected.json").read_text())["adamw"]["loss"][2:4], rel=1e-4
    )
    assert (tmp_path / "epoch_2_step_3.damaged").is_dir()
    assert any(f"{key.partition('@')[0]} holds values that are not finite" in notice for notice in notices)


def test_without_moments_the_resuming_model_says_what_is_trained(tmp_path):
    config = tiny_config(tmp_path / "run", Engine__max_steps=2, Engine__save_load__save_steps=1)
    unbroken = train(config)
    spoil(spoilt := tmp_path / "run/epoch_1_step_2", snapshots.WEIGHTS_FILE, "norm.weight")

    for weights_only in (False, True):
        saving = {"output_dir": str(tmp_path / "branch"), "ckpt_dir": str(spoilt), "weights_only": weights_only}
        branch = tiny_config(tmp_path, Engine__save_load=saving)
        with pytest.raises(CheckpointError, match=r"norm\.weight holds values that are not finite\. Name an earlier"):
            EagerEngine(branch, build_module(branch)).load()
    assert train(config).column("loss") == unbroken.column("loss")[1:]
    assert spoilt.with_suffix(".damaged").is_dir()


def test_the_ranks_shares_cover_every_element(tmp_path):
    for index in range(35):
        spoil(path := snapshots.save(tmp_path / str(index), 1), snapshots.WEIGHTS_FILE, "w", index=index)
        finders = 0
        for rank in range(13):
            try:
                open_checkpoint(path).verify(rank, 13)
            except Damaged:
                finders += 1
        assert finders == 1


class Masked(regression.Regression):
    def get_model(self):
        model = regression.linear()
        model.register_buffer("mask", paddle.to_tensor([-np.inf, np.nan]))
        model.frozen = model.create_parameter([1], default_initializer=paddle.nn.initializer.Assign([np.inf]))
        model.frozen.trainable = False
        return model

    def extra_state(self):
        return {"best": np.array([np.inf])}


def test_buffers_frozen_weights_and_users_state_may_hold_any_value(tmp_path):
    for steps in (1, 2):
        config = regression.settings(tmp_path, max_steps=steps) | {"Optimizer": {"name": "AdamW"}}
        engine, record = regression.fit(config, regression.loader(regression.Points(8)), Masked())
        assert [step.step for step in record.steps] == [steps]
    np.testing.assert_array_equal(engine.learner.whole_weights()["mask"], [-np.inf, np.nan])
    assert engine.learner.whole_weights()["frozen"] == np.inf
