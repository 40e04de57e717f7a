"""Wherever memory runs out, and however Paddle says it, the error names a setting to try."""

import os

import paddle
import pytest

from ppfleetx import device as hardware
from ppfleetx.core import EagerEngine
from ppfleetx.errors import OutOfMemory
from ppfleetx.models import build_module
from tests import standin
from tests.support import devices
from tests.support.on_device import every_device, on_device, run_on
from tests.support.regression import Points, Regression, fit, loader, settings
from tests.support.runs import tiny_config


def too_much(*_):
    # The stand-in computes on the host first, so there it must fit the host and not the device.
    return paddle.zeros([2**22] if paddle.get_device().startswith(standin.NAME) else [2**30, 2**18])


class FailsBackward(paddle.autograd.PyLayer):
    """As recomputation would."""

    @staticmethod
    def forward(context, x):
        return x * 1

    backward = staticmethod(too_much)


class LargeForward(Regression):
    forward = too_much


class LargeBackward(Regression):
    def forward(self, x):
        return FailsBackward.apply(self.model(x))


class TooLarge(Regression):
    get_model = too_much


class LargeOptimizer(Regression):
    configure_optimizers = too_much


@every_device("cpu", "standin")
@on_device
def test_a_step_gets_advice_on_activations_and_building_gets_advice_on_weights(device, tmp_path):
    paddle.set_device(devices.paddle_name(device))
    if device.startswith("standin"):
        os.environ["STANDIN_MEMORY_MB"] = "8"
    for module in (LargeForward(), LargeBackward()):
        with pytest.raises(OutOfMemory, match=r"out of memory\. Try Global\.micro_batch_size=2\."):
            fit(settings(tmp_path), loader(Points(4)), module)

    advice = r"while the weights .* Try more devices, or a smaller model"
    with pytest.raises(OutOfMemory, match=advice):
        build_module({**settings(tmp_path), "Model": {"module": f"{__file__}:TooLarge"}})
    with pytest.raises(OutOfMemory, match=advice):
        EagerEngine({**settings(tmp_path), "Optimizer": None}, LargeOptimizer())

    module = Regression()
    module.forward = lambda x: (tmp_path / "absent").read_text()
    with pytest.raises(FileNotFoundError):
        fit(settings(tmp_path), loader(Points(4)), module)


def _fill_a_small_device(folder):
    config = tiny_config(folder)
    module = build_module(config)
    os.environ["STANDIN_MEMORY_MB"] = "0.1"  # The weights take twice that.
    with pytest.raises(OutOfMemory, match=r"while the weights .* Try more devices"):
        EagerEngine(config, module).fit()


def test_a_built_in_model_that_does_not_fit_gets_advice(tmp_path):
    run_on("standin", _fill_a_small_device, 1, tmp_path)


def _peak_on_the_second_device(device):
    paddle.set_device(f"{devices.paddle_name(device)}:1")
    paddle.ones([2**20])
    return hardware.peak_memory()


@pytest.mark.parametrize("device", [devices.param("standin"), devices.param("gpu")])
def test_the_peak_memory_is_that_of_the_ranks_own_device(device):
    devices.require(device, 2)
    assert 2**22 <= run_on(device, _peak_on_the_second_device, 1, device)[0] < 2**23
