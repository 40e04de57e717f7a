"""Writing a test once, for every device.

Inside `run_on` and `@on_device`, the configs that tests/support makes are for the device under test.
"""

import functools
import inspect
import os
import sys
from unittest import mock

import paddle
import pytest

from ppfleetx.core import Learner
from tests.support import devices
from tests.support.ranks import Call, run_ranks
from tests.support.runs import DEVICE_VARIABLE

EXHAUSTIVE = pytest.mark.exhaustive


def params(short, *values):
    """A param of `values` for each device. `make test` runs those on the devices in `short`, and leaves the others."""
    assert set(short) <= set(devices.NAMES)
    short = {*short, "gpu"} if short else ()
    return [devices.param(name, *values, marks=[] if name in short else [EXHAUSTIVE]) for name in devices.NAMES]


def every_device(*short):
    return pytest.mark.parametrize("device", params(short))


def grid(names, cases, short):
    """Every case on every device. `short` maps a device to those of its cases that `make test` runs."""
    assert all(case in cases for chosen in short.values() for case in chosen)
    found = []
    for case in cases:
        values = case if isinstance(case, tuple) else (case,)
        found += params([device for device, chosen in short.items() if case in chosen], *values)
    return pytest.mark.parametrize(f"device, {names}", found)


def run_on(device, function, nproc, *args, variables=None, **options):
    """`run_ranks`, which also fails if the work was not the device's."""
    variables = {DEVICE_VARIABLE: devices.paddle_name(device), **(variables or {})}
    return run_ranks(_checked, nproc, device, Call.of(function, args), device=device, variables=variables, **options)


def on_device(test):
    """Run the test's body in a process on its `device`. Its fixtures must be of kinds that can be pickled."""

    @functools.wraps(test)
    def launch(*args, **fixtures):
        arguments = inspect.signature(test).bind(*args, **fixtures).arguments
        if arguments["device"] == "cpu" or DEVICE_VARIABLE in os.environ:
            return test(**arguments)
        run_on(arguments["device"], test, 1, *arguments.values())

    return launch


def _checked(device, call):
    with mock.patch.object(Learner, "step", _checking_places(Learner.step, device)):
        result = call()
    assert paddle.get_device().partition(":")[0] == devices.paddle_name(device)
    assert device == "cpu" or "ppfleetx.distributed.cpu_backend" not in sys.modules, "the CPU adapter was loaded"
    return result


def _checking_places(step, device):
    def checked(learner, *args, **options):
        update = step(learner, *args, **options)
        here = paddle.empty([1]).place
        assert here.is_cpu_place() == (device == "cpu")
        for held in learner.executor.weights():
            assert held.tensor.place._equals(here), f"{held.name} is on {held.tensor.place}, not {here}"
        return update

    return checked
