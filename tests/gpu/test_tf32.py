"""The comparisons that would fail under TF32, which NVIDIA's GPUs use for float32 unless they are told not to."""

import contextlib

import numpy as np
import paddle
import pytest

from ppfleetx import device as hardware
from ppfleetx.config import resolve
from ppfleetx.verification.trial import Trial
from tests import standin
from tests.support import devices
from tests.support.exporting import export
from tests.support.on_device import run_on
from tests.support.regression import START, Points, Regression, loader, loss_and_gradient, settings

accelerators = pytest.mark.parametrize("device", [devices.param("standin"), devices.param("gpu")])


def with_tf32(device, function, *args):
    run_on(device, function, 1, device, *args, variables={"NVIDIA_TF32_OVERRIDE": ""} if device == "gpu" else {})


def allow_tf32(device):
    paddle.set_device(devices.paddle_name(device))
    if device == "standin":
        standin.allow_tf32()


def errors():
    """Of a matmul and a convolution, relative to their largest result."""
    a, b = np.random.default_rng(0).normal(size=(2, 64, 64)).astype("float32")
    x, y, exact = paddle.to_tensor(a), paddle.to_tensor(b), a.astype("float64") @ b.T
    convolved = paddle.nn.functional.conv2d(x.reshape([64, 64, 1, 1]), y.reshape([64, 64, 1, 1]))
    results = [paddle.matmul(x, y, transpose_y=True), convolved.reshape([64, 64])]
    return [np.abs(result.numpy() - exact).max() / np.abs(exact).max() for result in results]


def _check_the_guard(device):
    allow_tf32(device)
    before = errors()
    with contextlib.suppress(KeyError), hardware.full_float32():
        assert max(errors()) < 1e-6
        raise KeyError
    assert errors() == before
    assert device == "gpu" or min(before) > 1e-4  # Older GPUs have no TF32.


@accelerators
def test_tf32_is_off_inside_the_guard_and_as_it_was_afterwards(device):
    with_tf32(device, _check_the_guard)


def test_the_guard_also_clears_the_flags_of_a_cuda_build(monkeypatch):
    flags = {"FLAGS_cublas_allow_tf32": False, "FLAGS_cudnn_allow_tf32": True}
    monkeypatch.setattr(paddle, "get_flags", lambda name: {name: flags[name]})
    monkeypatch.setattr(paddle, "set_flags", flags.update)
    with hardware.full_float32():
        assert list(flags.values()) == [False, False]
    assert list(flags.values()) == [False, True]


def _export(device, folder):
    allow_tf32(device)
    assert (export(folder, "gpt2") / "decode.json").exists()


@accelerators
def test_an_export_is_published(device, tmp_path):
    with_tf32(device, _export, tmp_path)


class Sixteen(Regression):
    def build_dataloader(self, mode):
        return loader(Points(16), 16)


def _take_a_trial_step(device, folder):
    allow_tf32(device)
    trial = Trial(resolve({**settings(folder, batch=16), "Model": {"module": f"{__file__}:Sixteen"}}))
    with contextlib.closing(trial.outcomes()) as outcomes:
        outcome = next(outcomes)
    loss, gradient = loss_and_gradient(START, Points(16).x, Points(16).y)
    np.testing.assert_allclose(outcome.loss, loss, rtol=1e-6)
    np.testing.assert_allclose(outcome.gradients["weight"], gradient, rtol=5e-6)


@accelerators
def test_verify_takes_its_steps_in_full_float32(device, tmp_path):
    """Both the ranks and the single process step through a `Trial`, in `verify` and in `doctor`."""
    with_tf32(device, _take_a_trial_step, tmp_path)
