"""A language batch crosses to the device once and never back, and is a list to hooks, whatever they do to it."""

import copy
import pickle
import traceback
from ctypes import c_float

import numpy as np
import paddle
import pytest
from paddle.io.dataloader.collate import default_collate_fn

from ppfleetx.config import resolve
from ppfleetx.data import LanguageBatch, Loader, gpt_collate_fn
from ppfleetx.data.datasets.prompts import Prompt
from ppfleetx.data.loading.batches import to_tensors
from ppfleetx.data.loading.feed import Feed
from ppfleetx.data.loading.language_batch import read_batch
from ppfleetx.errors import DataError, ModuleError
from ppfleetx.models import CausalLMModule
from ppfleetx.posttrain.distill import DistillModule
from ppfleetx.posttrain.distill.teacher import DistillBatch
from ppfleetx.posttrain.rollout import Rollout
from ppfleetx.posttrain.rollout.experience import Experience
from tests.models.helpers import engine_for, folder, module_for, recipe
from tests.standin import inside as standin
from tests.support.on_device import EXHAUSTIVE, every_device, on_device, run_on

LENGTH = 13  # No other array of a step has the size of a part.


def samples(count=2, unscored=0):
    ids = np.random.default_rng(0).integers(0, 257, (count, LENGTH + 1))
    mask = ((np.arange(LENGTH) >= unscored) & (np.arange(LENGTH) < LENGTH - 2)).astype(np.float32)
    return [[row[:-1], np.arange(LENGTH), row[1:], mask] for row in ids]


def plain(**options):
    return [np.stack(field) for field in zip(*samples(**options), strict=True)]


def transfers(output, micro, layout):
    """The sizes of the last update's uploads, and of its downloads with the file that asked for each."""
    engine = engine_for(recipe(output, steps=2, micro=micro, sections={"Distributed": layout}))
    updates = [([], [])]

    def note(kind, size):
        if kind == "h2d":
            updates[-1][0].append(size)
        elif kind == "d2h":
            files = (frame.filename for frame in traceback.extract_stack())
            updates[-1][1].append((size, [file for file in files if "/ppfleetx/" in file][-1].split("/ppfleetx/")[-1]))

    engine.module.training_step_end = lambda _: updates.append(([], []))
    with standin.observing(note):
        engine.fit(train_data_loader=Loader(samples(16), collate_fn=gpt_collate_fn))
    return updates[1]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=EXHAUSTIVE)])
def test_each_part_is_uploaded_once_and_nothing_of_it_is_downloaded(ranks, tmp_path):
    for uploads, downloads in run_on("standin", transfers, ranks, tmp_path, 2, {"pp_degree": ranks}):
        ids, mask = 2 * LENGTH * 8, 2 * LENGTH * 4
        assert (uploads.count(ids), uploads.count(mask)) == (4 * 3, 4)
        assert downloads and not {size for size, _ in downloads} & {ids, mask}
        assert not [file for _, file in downloads if file.startswith(("data/", "models/", "ops/bounds"))]


CHANGES = [
    "batch[3][:, :5] = 0",
    "batch[2][:, :5] = -100",
    "batch.loss_mask[:, :5] = 0",
    "batch.loss_mask = paddle.to_tensor(wanted)",
    "batch[3] = wanted",
    "*_, mask = batch; mask.set_value(wanted)",
    "batch[2:][1].copy_(paddle.to_tensor(wanted), True)",
    "paddle.assign(wanted, next(reversed(batch)))",
    "([] + batch)[3].data = paddle.to_tensor(wanted)",
    "(batch + [])[3].T[:5] = 0",
    "(batch * 2)[7][:, :5].zero_()",
    "(2 * batch)[7].detach()[:, :5] = 0",
    "batch.copy()[3].set_value(wanted)",
    "copy.copy(batch)[3].set_value(wanted)",
    "tuple(batch)[3].set_value(wanted)",
    "other = []; other += batch; other[3].set_value(wanted)",
    "mask = batch.pop(); mask.set_value(wanted); batch.append(mask)",
    "mask = batch[3]; module.loss_weight(batch); mask.set_value(wanted)",
]


@every_device("cpu", "standin")
@on_device
def test_the_model_sees_every_change_to_its_batch(device, tmp_path):
    module = module_for(recipe(tmp_path))
    wanted = module.training_step(plain(unscored=5)).sum.item()
    assert module.training_step(to_tensors(gpt_collate_fn(samples()))).sum.item() > wanted
    through_numpy = ["np.ctypeslib.as_array((c_float * 26).from_address(batch[3].data_ptr()))[:] = wanted.ravel()"]
    for change in CHANGES + through_numpy * (device == "cpu"):
        batch = to_tensors(gpt_collate_fn(samples()))
        assert module.loss_weight(batch) == 22
        names = {"batch": batch, "module": module, "wanted": plain(unscored=5)[3], "c_float": c_float}
        exec(change, {"copy": copy, "np": np, "paddle": paddle} | names)
        loss = module.training_step(batch)
        assert (loss.sum.item(), loss.weight, module.loss_weight(batch)) == (wanted, 12, 12), change

    batch[3][:, 8:] = 0
    assert module.count_tokens(batch) == 16
    batch[0][0, 0] = 257
    with pytest.raises(DataError, match="token 257, but the model's vocabulary is 0 to 256"):
        module.training_step(batch)


class Pretreating(CausalLMModule):
    def pretreating_batch(self, batch):
        batch[3][:, :5] = 0
        return batch


class Stepping(CausalLMModule):
    def training_step(self, batch):
        batch[3] = batch[3] * (paddle.arange(LENGTH) >= 5).astype("float32")
        loss = super().training_step(batch)
        batch[0].zero_()  # The backward pass still needs the tokens.
        return loss


class Averaging(Stepping):
    def get_loss_fn(self):
        def mean(logits, labels, mask):
            losses = paddle.nn.functional.cross_entropy(logits, labels, reduction="none").reshape(mask.shape)
            return (losses * mask).sum() / mask.sum()

        return mean


class Popping(Pretreating):
    def training_step(self, batch):
        mask, labels = batch.pop(), batch.pop()
        losses = paddle.nn.functional.cross_entropy(self.model(*batch), labels, reduction="none").reshape(mask.shape)
        return (losses * mask).sum() / mask.sum()


class Scaling(Pretreating):
    def training_step(self, batch):
        batch[3] = batch[3] / batch[3].sum()
        return super().training_step(batch).sum


class Scoring(CausalLMModule):
    def loss_from_output(self, output, batch):
        batch[3][:, :5] = 0
        return super().loss_from_output(output, batch)


class Distilling(DistillModule):
    pretreating_batch = Pretreating.pretreating_batch


def masking_collator(rows):
    batch = gpt_collate_fn(rows)
    batch[3][:, :5] = 0
    return batch


@pytest.mark.parametrize(
    "changer", ["Pretreating", "Stepping", "Averaging", "Popping", "Scaling", "Scoring", "Distilling", "collator"]
)
def test_a_hook_that_masks_tokens_trains_as_data_that_masks_them(changer, tmp_path):
    keys = (
        {"module": "DistillModule", "teacher": {"pretrained": str(folder("llama"))}} if changer == "Distilling" else {}
    )

    def weights(name, rows, collate, **changes):
        for row in rows[:4]:  # The micro-batches lose unequal shares.
            row[3] = row[3] * (np.arange(LENGTH) < 7)
        engine = engine_for(recipe(tmp_path / name, steps=1, **keys | changes))
        engine.fit(train_data_loader=Loader(rows, collate_fn=collate))
        return engine.learner.whole_weights()

    if changer == "collator":
        found = weights("changed", samples(8), masking_collator)
    else:
        found = weights("changed", samples(8), gpt_collate_fn, module=f"{__file__}:{changer}")
    for name, wanted in weights("masked", samples(8, unscored=5), default_collate_fn).items():
        np.testing.assert_allclose(found[name], wanted, atol=1e-6, err_msg=name)


def test_a_hook_may_reweigh_the_tokens_of_rollouts_but_add_none():
    rollouts = [Rollout.start(Prompt(ids, {}, "a row")) for ids in [(1, 2), (4,)]]
    for rollout, ids in zip(rollouts, [[3], [5, 6, 7]], strict=True):
        rollout.extend(ids, own=True)
    batch = Experience.of(rollouts, packed_length=8)
    labels = batch.pick(batch.labels).astype("float32")
    assert labels.tolist() == [3, 5, 6, 7]
    batch.loss_mask[batch.labels == 6] = 0
    loss = batch.loss(labels, twice=2 * labels)
    assert (loss.sum.item(), loss.weight, loss.metrics["twice"].item()) == (15, 3, 30)
    batch.loss_mask[:] = 1
    with pytest.raises(ModuleError, match="further tokens with loss"):
        batch.loss(labels)


def test_it_is_a_list_and_its_copies_are_checked_on_their_own(tmp_path):
    spec, batch = module_for(recipe(tmp_path)).model.spec, gpt_collate_fn(samples())
    assert isinstance(batch, list) and len(batch) == 4 and type(batch[:2]) is type(batch + batch) is list
    np.testing.assert_equal([batch.tokens, batch.position_ids, batch.labels, batch.loss_mask], plain())
    batch.extras["images"] = np.ones((2, 3))
    for twin in (pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch), copy.deepcopy(to_tensors(batch))):
        assert read_batch(twin, spec).weight == 22 and list(twin.extras["images"].shape) == [2, 3]
        twin[3][0] = 0
        assert (read_batch(twin, spec).weight, read_batch(batch, spec).weight) == (11, 22)


def test_the_collator_joins_samples_of_other_kinds_too():
    features, classes = to_tensors(gpt_collate_fn([[np.ones(3), 4], [np.zeros(3), -5]]))
    assert (features.sum(1).tolist(), classes.tolist()) == ([3, 0], [4, -5])


@every_device("cpu")
@on_device
def test_extras_are_split_given_to_fillers_and_uploaded(device, tmp_path):
    config = resolve(recipe(tmp_path, micro=2))
    spec, images = module_for(config).model.spec, np.arange(16, dtype=np.float32).reshape(8, 2)
    feed = Feed([LanguageBatch(plain(count=8), {"images": images})], config, training=True, multiple_of=5)
    micro_batches = [micro.batch for micro in next(feed.batches(feed.start, epochs=1)).micro_batches]
    for batch, rows in zip(micro_batches, [[0, 1], [2, 3], [4, 5], [6, 7], [0, 1]], strict=True):
        assert batch.extras["images"].place._equals(paddle.empty([1]).place)
        assert batch.extras["images"].tolist() == images[rows].tolist()
        assert read_batch(batch, spec).weight == 11 * len(rows)


def test_a_students_hooks_get_four_parts_and_no_labels_without_loss(tmp_path):
    spec, parts = module_for(recipe(tmp_path)).model.spec, plain(unscored=5)
    _, _, labels, _ = DistillBatch.of_batch(to_tensors(parts), spec, filler=False)
    np.testing.assert_equal(labels.numpy(), np.where(parts[3] > 0, parts[2], -1))
    assert len(DistillBatch.of_batch(to_tensors(parts[:2]), spec, filler=False)) == 4
