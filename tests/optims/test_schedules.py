import numpy as np
import pytest
from paddle.optimizer import lr as paddle_lr

from ppfleetx.config import resolve
from ppfleetx.errors import ConfigError
from ppfleetx.optims.lr_scheduler import build_lr_scheduler

N = np.arange(30)
COSINE = {"name": "CosineAnnealingWithWarmupDecay", "max_lr": 2, "min_lr": 0.5, "warmup_rate": 0.2, "decay_steps": 20}
RUN = {"learning_rate": 2, "epochs": 4, "step_each_epoch": 5}


def bell(count, warmup, end, low=0.0):
    """Up in a line to 2, then down to `low`; cos²(x/2) is the half cosine."""
    angle = np.interp(count, [warmup, end], [0, np.pi / 2])
    return np.where(count < warmup, 2 * count / max(warmup, 1), low + (2 - low) * np.cos(angle) ** 2)


CASES = [
    (COSINE, bell(N + 1, 4, 20, 0.5)),
    ({**COSINE, "use_increments": True}, bell(N, 4, 20, 0.5)),
    ({**COSINE, "warmup_rate": 0, "use_increments": True}, bell(N, 0, 20, 0.5)),
    ({**COSINE, "warmup_rate": 1}, np.where(N < 20, (N + 1) / 10, 0.5)),
    ({**COSINE, "decay_steps": None, "total_steps": 10}, bell(N + 1, 2, 10, 0.5)),
    ({"name": "LinearDecayWithWarmup", **RUN}, np.interp(N, [0, 20], [2, 0])),
    ({"name": "LinearDecayWithWarmup", **RUN, "warmup": 5}, np.interp(N, [0, 4, 5, 20], [0, 1.6, 1.5, 0])),
    ({"name": "LinearDecayWithWarmup", **RUN, "warmup": 0.25}, np.interp(N, [0, 4, 5, 20], [0, 1.6, 1.5, 0])),
    ({"name": "LinearDecayWithWarmup", **RUN, "run_mode": "epoch"}, np.interp(N, [0, 4], [2, 0])),
    ({"name": "WarmupStableDecay", **RUN, "warmup": 4}, np.interp(N, [0, 4, 18, 20], [0, 2, 2, 0])),
    (
        {"name": "WarmupStableDecay", **RUN, "decay": 8, "min_lr": 0.5, "decay_type": "cosine"},
        np.where(N < 12, 2, bell(N, 12, 20, 0.5)),
    ),
    (
        {"name": "WarmupStableDecay", **RUN, "decay": 0.5, "decay_type": "1-sqrt"},
        2 - 2 * np.interp(N, [10, 20], [0, 1]) ** 0.5,
    ),
    ({"name": "ViTLRScheduler", **RUN, "warmup_steps": 4}, bell(N, 4, 20)),
    ({"name": "ViTLRScheduler", **RUN, "warmup_steps": 99}, bell(N, 19, 20)),
    (
        {"name": "ViTLRScheduler", **RUN, "warmup_steps": 4, "decay_type": "linear", "linear_end": 0.1},
        np.interp(N, [0, 4, 20], [0, 2, 0.1]),
    ),
    ({"name": "MultiStepDecay", **RUN, "milestones": [3, 10]}, np.select([N < 3, N < 10], [2, 0.2], 0.02)),
    ({"name": "CosineDecay", **RUN}, bell(N // 5, 0, 4)),
    ({"name": "CosineDecay", **RUN, "run_mode": "epoch", "warmups": 1}, bell(N, 1, 4)),
    ({"name": "CosineDecay", **RUN, "update_unit": "step", "warmups": 1}, bell(N, 5, 20)),
]


def rates(scheduler):
    found = []
    for _ in N:
        found.append(scheduler())
        scheduler.step()
    return found


@pytest.mark.parametrize(("settings", "expected"), CASES)
def test_a_schedule_follows_its_formula_and_resumes_from_a_count(settings, expected):
    stepped = rates(build_lr_scheduler(settings))
    np.testing.assert_allclose(stepped, expected, atol=1e-12)
    for count in (1, 7, 25):
        resumed = build_lr_scheduler(settings)
        resumed.step(count)
        assert resumed() == stepped[count]


def test_milestones_fall_where_paddles_do():
    settings = {"learning_rate": 1.0, "milestones": [2, 5], "gamma": 0.5}
    assert rates(build_lr_scheduler({"name": "MultiStepDecay", **settings})) == rates(
        paddle_lr.MultiStepDecay(**settings)
    )


def test_the_cosine_ends_with_the_run_whatever_the_batch():
    lr = {**COSINE, "decay_steps": None, "use_increments": True}
    config = resolve({"Global": {"global_batch_size": 64}, "Engine": {"max_steps": 20}, "Optimizer": {"lr": lr}})
    np.testing.assert_allclose(rates(build_lr_scheduler(config.Optimizer.lr)), bell(N, 4, 20, 0.5), atol=1e-12)


def test_without_a_name_the_rate_is_a_number():
    assert build_lr_scheduler({"learning_rate": "1e-4", "epochs": None, "total_steps": 9}) == 0.0001


def test_a_users_own_schedule_gets_its_arguments():
    settings = {"name": "paddle.optimizer.lr:LinearLR", "learning_rate": 1.0, "start_factor": 0.5, "total_steps": 4}
    np.testing.assert_allclose(rates(build_lr_scheduler(settings)), np.interp(N, [0, 4], [0.5, 1]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "ViTLRScheduler", "learning_rate": 1}, "Set Optimizer.lr.total_steps"),
        ({"name": "CosineDecay", **RUN, "warmups": 4}, "less than the run's 4 epochs"),
        ({"name": "CosineDecay", **RUN, "update_unit": "step", "run_mode": "epoch"}, "needs Optimizer.lr.run_mode"),
        ({"name": "LinearDecayWithWarmup", **RUN, "warmup": 100.0}, "without a decimal point"),
        ({"name": "MultiStepDecay", **RUN, "milestones": [5, 2]}, "must rise"),
        ({"name": "collections:Counter"}, "must be a paddle.optimizer.lr.LRScheduler"),
    ],
)
def test_a_schedule_that_cannot_be_built_says_why(settings, message):
    with pytest.raises(ConfigError, match=message):
        build_lr_scheduler(settings)
