"""The GAN, contrastive and recommender projects against loops in plain Paddle, in each layout and across a resume."""

import contextlib
import copy
import os
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from ppfleetx.checkpoint import Checkpoint
from ppfleetx.config import get_config
from ppfleetx.core import EagerEngine
from ppfleetx.data import build_dataloader
from ppfleetx.distributed.slices import Box
from ppfleetx.models import build_module
from tests.support.on_device import grid, run_on
from tests.support.runs import default_device

PROJECTS = Path(__file__).parents[2] / "projects"
# Batches of 16, 16 and 3 samples, and of 16 and 11: on two ranks, the last have a filler or are uneven.
STEPS, BATCH, SAMPLES, HELD_OUT = 5, 16, 35, 27


@contextlib.contextmanager
def inside(project):
    before = os.getcwd()
    os.chdir(PROJECTS / project)
    try:
        yield
    finally:
        os.chdir(before)


def configured(output, steps, *overrides):
    sizes = [f"Global.global_batch_size={BATCH}", f"Data.Train.dataset.size={SAMPLES}", "Data.Train.sampler.shuffle=no"]
    sizes += [f"Data.Eval.dataset.size={HELD_OUT}", f"Engine.max_steps={steps}", "Model.width=12"]
    run = [f"Engine.save_load.output_dir={output}", f"Global.device={default_device()}"]
    return get_config("config.yaml", [*sizes, *run, *overrides])


def built(config):
    """With weights from NumPy, as devices draw differently."""
    module, random = build_module(config), np.random.default_rng(0)
    for tensor in module.model.state_dict().values():
        tensor.set_value(random.normal(0, 0.4, tensor.shape).astype("float32"))
    return module


def columns(config, mode, start, stop):
    dataset = build_dataloader(config.Data, mode).dataset
    rows = [dataset[index] for index in range(start, min(stop, len(dataset)))]
    return [paddle.to_tensor(np.stack(column)) for column in zip(*rows, strict=True)]


def batches(config):
    return [columns(config, "Train", step % 3 * BATCH, step % 3 * BATCH + BATCH) for step in range(STEPS)]


def descend(loss, *optimizers):
    for optimizer in optimizers:
        optimizer.clear_grad(False)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()


def arrays(model):
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def plain_gan(config, module):
    generator, judge = module.model["generator"], module.model["discriminator"]
    first, second = module.configure_optimizers().values()
    average, decay = arrays(module.model), config.Engine.ema_decay
    for real, noise in batches(config):
        descend(F.softplus(-judge(real)).mean() + F.softplus(judge(generator(noise).detach())).mean(), first)
        descend(F.softplus(-judge(generator(noise))).mean(), second)
        average = {name: decay * average[name] + (1 - decay) * now for name, now in arrays(module.model).items()}
    averaged = copy.deepcopy(module.model)
    averaged.set_state_dict(average)
    points = averaged["generator"](columns(config, "Eval", 0, HELD_OUT)[1]).numpy()
    metrics = {"loss": np.abs(np.linalg.norm(points, axis=1) - 2).mean()}
    return arrays(module.model), average, {**metrics, "coverage": module.evaluation_metrics()["coverage"](points)}


def plain_contrastive(config, module):
    model, momentum = module.model, config.Model.momentum
    optimizer = paddle.optimizer.Adam(0.005, parameters=model.query.parameters())
    for one, other in batches(config):
        keys = F.normalize(model.key(other))
        logits = F.normalize(model.query(one)) @ paddle.concat([keys, model.queue]).T / 0.2
        descend(F.cross_entropy(logits, paddle.arange(len(one))), optimizer)
        model.queue = paddle.concat([keys, model.queue])[: len(model.queue)]
        for query, key in zip(model.query.parameters(), model.key.parameters(), strict=True):
            key.set_value(momentum * key.numpy() + (1 - momentum) * query.numpy())
    one, other = columns(config, "Eval", 0, HELD_OUT)
    nearest = (F.normalize(model.query(one)) @ F.normalize(model.key(other)).T).argmax(1).numpy()
    return arrays(model), arrays(model), {"retrieval": (nearest == np.arange(HELD_OUT)).mean()}


def plain_recommender(config, module):
    model, optimizers = module.model, module.configure_optimizers().values()
    assert all(isinstance(table, nn.Embedding) and table._sparse for table in model.tables)
    # Paddle's sparse Adam on CPU corrects its bias for one step too many, so its count starts one step earlier.
    adam = next(iter(optimizers))
    adam._create_accumulators(paddle.static.default_main_program().global_block(), model.tables.parameters())
    for power in (*adam._accumulators["beta1_pow_acc"].values(), *adam._accumulators["beta2_pow_acc"].values()):
        power.fill_(1)
    for users, items, clicks in batches(config):
        descend(F.cross_entropy(model(users, items), clicks), *optimizers)
    users, items, clicks = columns(config, "Eval", 0, HELD_OUT)
    chance, clicked = F.softmax(model(users, items))[:, 1].numpy(), clicks.numpy() == 1
    steps = (chance * 4095).astype(int)  # As Paddle's Auc rounds.
    pairs = np.sign(steps[clicked][:, None] - steps[~clicked][None])
    return arrays(model), arrays(model), {"auc": (pairs.mean() + 1) / 2}


PLAIN = {"gan": plain_gan, "contrastive": plain_contrastive, "recommender": plain_recommender}


@pytest.fixture(scope="module")
def expected():
    found = {}
    for project, loop in PLAIN.items():
        with inside(project):
            config = configured("unused", STEPS)
            found[project] = loop(config, built(config))
    return found


def trained(output, lengths, layout):
    for steps in lengths:
        config = configured(output, steps, *layout)
        engine = EagerEngine(config, built(config))
        engine.fit()
        metrics = engine.evaluate()
    saved = Checkpoint(engine.save()).weights()
    whole = {name: saved.read(name, Box((0,) * len(shape), shape)) for name, shape in saved.shapes().items()}
    return engine.learner.whole_weights(), whole, metrics


def train_all(folder, stages):
    results = {}
    for project in PLAIN:
        for stage in stages:
            layout = [f"Distributed.sharding.sharding_{key}" for key in (f"stage={stage}", "degree=2") if stage]
            with inside(project):
                results[project, stage] = [
                    trained(folder / f"{project}{stage}-{len(lengths)}", lengths, layout)
                    for lengths in ([STEPS], [2, STEPS])
                ]
    return results


def check(results, expected):
    for (project, stage), (unbroken, resumed) in results.items():
        for wanted, found, again in zip(expected[project], unbroken, resumed, strict=True):
            for name, value in wanted.items():
                np.testing.assert_allclose(found[name], value, 1e-4, 1e-6, err_msg=f"{project} {stage} {name}")
                np.testing.assert_array_equal(again[name], found[name], err_msg=f"{project} {stage} {name}")
        assert unbroken[2]["samples"] == HELD_OUT


def test_one_process_equals_a_plain_loop(expected, tmp_path):
    check(train_all(tmp_path, [0]), expected)


@grid("stages", ["23", "01"], {"cpu": ["23"]})
@pytest.mark.exhaustive
def test_two_ranks_equal_a_plain_loop(device, stages, expected, tmp_path):
    for results in run_on(device, train_all, 2, tmp_path, list(map(int, stages))):
        check(results, expected)
