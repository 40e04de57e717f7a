"""What looks across samples, models or shards, against plain Paddle on the whole batch."""

import copy

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from ppfleetx.config import resolve
from ppfleetx.core import BasicModule, Callback, EagerEngine, Learner, Plan, loops
from ppfleetx.errors import ModuleError
from tests.support.on_device import every_device, grid, run_on
from tests.support.runs import default_device, run_cli, write_config

LAYOUTS = {
    "dp2": {},
    "mp2": {"mp_degree": 2},
    "pp2": {"pp_degree": 2},
    **{f"stage{stage}": {"sharding": {"sharding_degree": 2, "sharding_stage": stage}} for stage in (1, 2, 3)},
}


def configured(folder, layout="dp2", steps=3, model=(), **engine):
    return resolve(
        {
            "Global": {"global_batch_size": 8, "device": default_device()},
            "Engine": {"max_steps": steps, "save_load": {"output_dir": str(folder)}, **engine},
            "Distributed": LAYOUTS[layout],
            "Model": dict(model),
        }
    )


def seeded(layer, seed=0):
    random = np.random.default_rng(seed)
    for weight in layer.parameters():
        if weight.ndim > 1:
            spread = np.sqrt(weight.shape[0] / weight.size) if weight.ndim > 2 else 0.4
            weight.set_value(random.normal(0, spread, weight.shape).astype("float32"))
    return layer


def mlp(outputs, seed=0):
    return seeded(nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, outputs)), seed)


class Samples(paddle.io.Dataset):
    def __init__(self, count, shape=(6,)):
        random = np.random.default_rng(1)
        self.inputs = random.normal(1, 2, (2, count, *shape)).astype("float32")
        self.labels = random.integers(2, size=count)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.inputs[0, index], self.inputs[1, index], self.labels[index]

    def loader(self):
        return paddle.io.DataLoader(self, batch_size=8)

    def batches(self):
        return [list(map(paddle.to_tensor, self[at : at + 8])) for at in range(0, len(self), 8)]


class Holder(BasicModule):
    def __init__(self, config, model):
        super().__init__(config)
        self.model = model


def arrays(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def plain(kind, model, samples, rate=0.1):
    module, optimizer = kind(None, model), paddle.optimizer.SGD(rate, model.parameters())
    for batch in samples.batches():
        module.training_step(batch).backward()
        optimizer.step()
        optimizer.clear_grad()
    return arrays(model)


def fitted(kind, model, samples, config, rate=0.1, callbacks=()):
    engine = EagerEngine(
        config, kind(config, model), paddle.optimizer.SGD(rate, model.parameters()), callbacks=callbacks
    )
    engine.fit(train_data_loader=samples.loader())
    return engine


def assert_close(found, expected, atol=2e-6):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, 1e-4, atol, err_msg=name)


class Classifier(Holder):
    def training_step(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[2])


class Matching(Holder):
    def training_step(self, batch):
        others, start = loops.gather_with_gradients(self.model[1](batch[1]))
        return F.cross_entropy(self.model[0](batch[0]) @ others.T, start + paddle.arange(len(batch[0])))


def normed(last=nn.BatchNorm1D):
    blocks = [
        nn.Sequential(nn.Conv2D(2, 3, 3), nn.BatchNorm2D(3), nn.Tanh()),
        nn.Sequential(nn.BatchNorm(3, act="tanh"), nn.BatchNorm2D(2, data_format="NHWC", weight_attr=False)),
        nn.Sequential(nn.Flatten(), nn.Linear(12, 5), last(5, momentum=0.5), nn.Tanh(), nn.Linear(5, 2)),
    ]
    return seeded(nn.Sequential(*blocks))


IMAGES = (2, 4, 4)


def check_synchronised(folder):
    # The last batch leaves the second rank a filler, or fewer samples than the first.
    for count, layout, recompute in ((19, "dp2", False), (22, "stage3", True), (19, "stage2", True)):
        samples, place = Samples(count, IMAGES), folder / f"norm{layout}"
        config = configured(place, layout, model={"use_recompute": recompute}, sync_batch_norm=True)
        engine = fitted(Classifier, normed(nn.SyncBatchNorm), samples, config)
        assert_close(engine.learner.whole_weights(), plain(Classifier, normed(), samples))
        assert np.isfinite(engine.evaluate(valid_data_loader=samples.loader())["loss"])


def check_gathered(folder):
    for count, layout in ((19, "dp2"), (22, "stage3")):
        samples, towers = Samples(count), nn.LayerList([mlp(4), mlp(4, 1)])
        twin, optimizer = (twin := copy.deepcopy(towers)), paddle.optimizer.SGD(0.1, twin.parameters())
        for one, other, _ in samples.batches():
            F.cross_entropy(twin[0](one) @ twin[1](other).T, paddle.arange(len(one))).backward()
            optimizer.step()
            optimizer.clear_grad()
        engine = fitted(Matching, towers, samples, configured(folder / f"gather{layout}", layout))
        assert_close(engine.learner.whole_weights(), arrays(twin))


class Borrowing(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = mlp(1, 2)

    def forward(self, x):
        return self.layers(x) + self.layers[2].weight.mean()


def check_two_learners(folder):
    def losses(artist, judge):
        return (
            lambda batch: (F.softplus(-judge(batch[0])) + F.softplus(judge(artist(batch[1])))).mean(),
            lambda batch: F.softplus(-judge(artist(batch[1]))).mean(),
        )

    samples, models = Samples(24), (Borrowing(), mlp(6))
    optimizers = [paddle.optimizer.Momentum(0.2, parameters=model.parameters()) for model in models]
    for batch in samples.batches():
        for loss, optimizer in zip(losses(*models[::-1]), optimizers, strict=True):
            optimizer.clear_grad()
            loss(batch).backward()
            optimizer.step()
    for layout in ("dp2", "stage2", "stage3"):
        config, twins = configured(folder, layout), (Borrowing(), mlp(6))
        learners = [
            Learner(Holder(config, twin), config, paddle.optimizer.Momentum(0.2, parameters=twin.parameters()))
            for twin in twins
        ]
        for batch in loops.batches(samples.loader(), config):
            for loss, learner in zip(losses(*twins[::-1]), learners, strict=True):
                learner.backward(batch, loss)
                learner.step()
        for learner, model in zip(learners, models, strict=True):
            assert_close(learner.whole_weights(), arrays(model))


class Reading(Callback):
    def on_step_end(self, engine, step):
        weight = engine.module.model[2].weight
        reads = [weight.numpy, weight.detach, weight.sum, lambda: weight.data, lambda: 2 * weight]
        reads += [lambda: np.array(weight), lambda: copy.deepcopy(weight), lambda: weight.set_value(np.ones((12, 6)))]
        for read in (*reads, lambda: paddle.zeros([12, 6]).copy_(weight, False)):
            with pytest.raises(ModuleError, match=r"2\.weight has no values here.*unsharded"):
                read()
        with engine.learner.unsharded():
            assert_close(arrays(engine.module.model), engine.learner.whole_weights(), atol=0)
        paddle.assign(paddle.full([12, 6], float(step.step)), weight)


def check_reading_shards(folder):
    config = configured(folder / "reading", "stage3", steps=2)
    engine = fitted(Classifier, mlp(2), Samples(16), config, callbacks=[Reading()])
    np.testing.assert_array_equal(engine.learner.whole_weights()["2.weight"], np.full((12, 6), 2))


class Ranked(Holder):
    seen = 0

    def run_unit(self, unit, hidden, batch):
        return unit(batch[0] if hidden is None else hidden)

    def training_step(self, batch):
        return self.loss_from_output(self.model(batch[0]), batch)

    def loss_from_output(self, output, batch):
        self.seen += 0 if loops.is_filler() else len(output)
        self.feed_metrics(F.softmax(output), batch[2])
        return F.cross_entropy(output, batch[2])

    def evaluation_metrics(self):
        return {"auc": paddle.metric.Auc(), "order": lambda _, labels: labels @ 2.0 ** np.arange(len(labels))}

    def parallel_plan(self):
        return Plan(column=["0"], row=["2"], stages=["*"])


def check_metrics_and_average(folder):
    samples, model = Samples(17), mlp(2)
    start, trained = arrays(model), plain(Classifier, model, Samples(8), rate=1.0)
    model.set_state_dict({name: (start[name] + trained[name]) / 2 for name in start})
    chance = F.softmax(model(paddle.to_tensor(samples.inputs[0]))).numpy()[:, 1]
    auc = (chance[samples.labels == 1][:, None] > chance[samples.labels == 0]).mean()
    for layout in LAYOUTS:
        engine = fitted(Ranked, mlp(2), Samples(8), configured(folder / layout, layout, 1, ema_decay=0.5), rate=1.0)
        engine.module.seen = 0
        record = engine.evaluate(valid_data_loader=samples.loader())
        assert (record["auc"], record["samples"]) == (pytest.approx(auc, abs=1e-12), 17), layout
        assert record["order"] == samples.labels @ 2.0 ** np.arange(17)
        assert layout == "pp2" or loops.reduce(engine.module.seen, "sum") == 17
        assert_close(engine.learner.whole_weights(), trained)


def check_all(folder):
    checks = check_synchronised, check_gathered, check_two_learners, check_reading_shards, check_metrics_and_average
    for check in checks:
        check(folder)


@every_device("cpu")
def test_two_ranks_give_the_numbers_of_plain_paddle(device, tmp_path):
    run_on(device, check_all, 2, tmp_path)


def test_recomputation_changes_running_state_once(tmp_path):
    class Counting(nn.Layer):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(2, 2)
            self.register_buffer("calls", paddle.zeros([1]))

        def forward(self, x):
            self.calls = self.calls + 1
            return self.linear(x) * self.calls

    def model():
        return seeded(nn.Sequential(*normed(), Counting()))

    samples = Samples(24, IMAGES)
    engine = fitted(Classifier, model(), samples, configured(tmp_path, model={"use_recompute": True}))
    assert_close(engine.learner.whole_weights(), plain(Classifier, model(), samples))


def resnet(folder):
    from paddle.vision.models import resnet18

    config = configured(folder, steps=1, sync_batch_norm=True)
    # In float32, twenty normalisations magnify rounding to 1e-5.
    model = seeded(resnet18(num_classes=2))
    model.to(dtype="float64")
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].astype("float64"))
    return fitted(Classifier, model, Samples(7, (3, 64, 64)), config, rate=0.01).learner.whole_weights()


@grid("ranks", [2], {})
def test_a_synchronised_resnet_equals_one_process(device, ranks, tmp_path):
    assert_close(run_on(device, resnet, ranks, tmp_path / "ranks")[0], resnet(tmp_path / "alone"), atol=1e-7)


class Normed(Classifier):
    def __init__(self, config):
        super().__init__(config, normed())


@pytest.mark.exhaustive
def test_verify_compares_with_the_micro_batch_of_one_process(tmp_path):
    dataset = {"name": f"{__file__}:Samples", "count": 32, "shape": list(IMAGES)}
    settings = {"Global": {"global_batch_size": 8}, "Model": {"module": f"{__file__}:Normed"}}
    settings |= {"Data": {"Train": {"dataset": dataset}}, "Optimizer": {"name": "SGD", "lr": 0.1}}
    command = "verify", "-c", write_config(tmp_path / "run.yaml", settings), "--nproc", 2
    apart, together = run_cli(*command), run_cli(*command, "-o", "Engine.sync_batch_norm=true")
    assert (apart.returncode, together.returncode) == (1, 0), together.stderr
    assert "Engine.sync_batch_norm" in apart.stderr
