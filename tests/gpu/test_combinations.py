"""Features that each work alone, used together on two ranks."""

import copy

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from ppfleetx.checkpoint import open_checkpoint
from ppfleetx.core import Callback, EagerEngine
from ppfleetx.distributed.slices import Box
from ppfleetx.errors import ModuleError
from tests.gpu.test_across_ranks import (
    Classifier,
    Holder,
    Samples,
    arrays,
    assert_close,
    configured,
    fitted,
    mlp,
    plain,
    seeded,
)
from tests.support.on_device import grid, run_on

BFLOAT16 = {"enable": True, "dtype": "bfloat16"}


class Twice(Holder):
    static_graph = True

    def training_step(self, batch):
        return (self.model(batch[0]) - self.model(batch[1]).tanh()).square().mean()


def check_late_gradients(folder, layout):
    """Each recomputed block has a second backward pass after its bucket has left. SGD shows a gradient's size."""
    config, samples = configured(folder, layout, 2, {"use_recompute": True}), Samples(16)
    assert_close(fitted(Twice, mlp(2), samples, config).learner.whole_weights(), plain(Twice, mlp(2), samples))


class Penalised(Holder):
    def training_step(self, batch):
        x = batch[0].detach()
        x.stop_gradient = False
        return paddle.grad(self.model(x).tanh().sum(), x, create_graph=True)[0].square().mean()


def check_synchronised_statistics(folder, layout):
    """Under a gradient penalty, and with a last batch of one sample."""

    def model():
        return seeded(nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1D(5), nn.Tanh(), nn.Linear(5, 2)))

    for kind, samples in ((Penalised, Samples(16)), (Classifier, Samples(9))):
        engine = fitted(kind, model(), samples, configured(folder / kind.__name__, layout, 2, sync_batch_norm=True))
        assert_close(engine.learner.whole_weights(), plain(kind, model(), samples))


class Following(Holder):
    half_weights = True

    def training_step(self, batch):
        return (self.model[0](batch[0]) - self.model[1](batch[1])).square().mean()


class Follow(Callback):
    def on_step_end(self, engine, step):
        before, (query, key) = engine.learner.whole_weights(), engine.module.model
        with engine.learner.unsharded(), paddle.no_grad():
            for new, old in zip(query.parameters(), key.parameters(), strict=True):
                old.set_value(0.999 * old + 0.001 * new)
            query[0].weight.set_value(query[0].weight * 0.999)
            query[2].weight.clip_(-0.5, 0.5)
            twin = copy.deepcopy(key)
        expected = {
            name: values if name[0] == "0" else 0.999 * values + 0.001 * before[f"0{name[1:]}"]
            for name, values in before.items()
        }
        expected |= {"0.0.weight": before["0.0.weight"] * 0.999, "0.2.weight": before["0.2.weight"].clip(-0.5, 0.5)}
        for name, values in engine.learner.whole_weights().items():
            np.testing.assert_allclose(values, expected[name], 1e-6, 1e-7, err_msg=name)
        plain_twin = mlp(4)
        plain_twin.set_state_dict({name[2:]: values for name, values in expected.items() if name[0] == "1"})
        np.testing.assert_allclose(twin(paddle.ones([1, 6])).numpy(), plain_twin(paddle.ones([1, 6])).numpy(), 1e-4)


def check_writing_half_weights(folder, layout):
    model = nn.LayerList([mlp(4), mlp(4, 1)])
    for weight in model[1].parameters():
        weight.trainable = False
    fitted(Following, model, Samples(16), configured(folder, layout, 2, mix_precision=BFLOAT16), callbacks=[Follow()])


class Overwrite(Callback):
    def on_step_end(self, engine, step):
        query, key = engine.module.model
        with paddle.no_grad():
            query[0].weight.copy_(paddle.full([6, 12], 0.25).astype(query[0].weight.dtype), False)
            key[0].weight[:1] = 0.25


def check_writing_half_weights_in_place(folder, layout):
    model = nn.LayerList([mlp(4), mlp(4, 1)])
    model[1][0].weight.trainable = False
    expected = arrays(model)
    expected["0.0.weight"][:] = expected["1.0.weight"][:1] = 0.25
    config = configured(folder, layout.replace("stage3", "stage1"), 2, mix_precision=BFLOAT16)
    engine = fitted(Following, model, Samples(16), config, rate=0.0, callbacks=[Overwrite()])
    assert_close(engine.learner.whole_weights(), expected, atol=0)


class Looking(Holder):
    def training_step(self, batch):
        return F.cross_entropy(self.model((8 * batch[0][:, 0].abs()).astype("int64") % 40), batch[2])


def check_offloaded_lazy_adam(folder, layout):
    found = []
    for offload in (False, True):
        model = seeded(nn.Sequential(nn.Embedding(40, 4, sparse=True), nn.Linear(4, 2)))
        config = configured(folder / str(offload), layout, 4)
        engine = EagerEngine(
            config, Looking(config, model), paddle.optimizer.Adam(0.1, parameters=model.parameters(), lazy_mode=True)
        )
        if offload:
            engine.learner.offload_optimizer("offload")
        engine.fit(train_data_loader=Samples(16).loader())
        found.append(engine.learner.whole_weights())
    assert_close(*found, atol=0)


class Diverging(Holder):
    static_graph, calls = True, 0

    def training_step(self, batch):
        self.calls, x = self.calls + 1, batch[0]
        for block in list(self.model)[:: -1 if self.calls > 2 and paddle.distributed.get_rank() else 1]:
            x = block(x).tanh()
        return x.square().mean()


def check_diverging_ranks_save_frozen_weights(folder, layout):
    model = seeded(nn.LayerList(nn.Sequential(nn.Linear(6, 40), nn.Linear(40, 6)) for _ in range(3)))
    for block in model:
        block[0].weight.trainable = False
    frozen = {name: values for name, values in arrays(model).items() if name.endswith("0.weight")}
    with pytest.raises(ModuleError, match="static_graph needs"):
        fitted(Diverging, model, Samples(32), configured(folder, "stage3", 4))
    saved = open_checkpoint(folder).weights()
    assert_close({name: saved.read(name, Box((0, 0), (6, 40))) for name in frozen}, frozen, atol=0)


class Failing(Classifier):
    def validation_step(self, batch):
        self.feed_metrics(batch[2])
        return self.training_step(batch)

    def evaluation_metrics(self):
        return {"ratio": lambda labels: 1 / 0}


def check_a_failing_metric_loses_no_step(folder, layout):
    config, model, loader = configured(folder, layout, eval_freq=2), mlp(2), Samples(8).loader()
    engine = EagerEngine(config, Failing(config, model), paddle.optimizer.SGD(0.1, model.parameters()))
    with pytest.raises(ModuleError, match="'ratio' gave no number: ZeroDivisionError"):
        engine.fit(train_data_loader=loader, valid_data_loader=loader)
    assert open_checkpoint(folder).step == 2


def check_all(folder, layouts):
    checks = [check for name, check in globals().items() if name.startswith("check_") and check is not check_all]
    for layout in layouts:
        for check in checks:
            check(folder / layout / check.__name__, layout)


@grid("layouts", ["stage2", "dp2 stage1 stage3"], {"cpu": ["stage2"]})
def test_two_ranks(device, layouts, tmp_path):
    run_on(device, check_all, 2, tmp_path, layouts.split(), timeout=300)


class Counting(paddle.optimizer.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        super().step()


class Taking(Holder):
    def training_step(self, batch, optimizer):
        return self.model[optimizer](batch[0]).square().mean()


def test_optimizers_in_turns_step_once_a_batch_and_so_does_a_schedule_that_they_share(tmp_path):
    config, model = configured(tmp_path), nn.LayerDict({"one": mlp(2), "other": mlp(2)})
    schedule = paddle.optimizer.lr.ExponentialDecay(0.1, 0.5)
    optimizers = {name: Counting(schedule, layer.parameters()) for name, layer in model.items()}
    EagerEngine(config, Taking(config, model), optimizers).fit(train_data_loader=Samples(24).loader())
    assert [schedule.last_epoch, *(optimizer.steps for optimizer in optimizers.values())] == [3, 3, 3]
