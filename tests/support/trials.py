"""Many short runs in one launch, each with what tests want to know of it."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ppfleetx import log
from ppfleetx.config import resolve
from ppfleetx.errors import FleetXError
from tests.support.devices import paddle_name
from tests.support.layouts import by_ranks, layout_keys
from tests.support.on_device import run_on


@dataclass
class Result:
    """One rank's view of a run."""

    error: Exception | None = None
    loss: list = field(default_factory=list)
    grad_norm: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)
    """The whole model."""
    held: dict = field(default_factory=dict)
    """This rank's arrays."""
    split: set = field(default_factory=set)
    with_memory: set = field(default_factory=set)
    notices: set = field(default_factory=set)
    evaluation: dict | None = None
    predictions: list | None = None


def run_cases(folder, make_settings, cases, device="cpu"):
    """`cases` maps a name to a layout and overrides. Returns each name's results, a rank at a time.

    With the override `check=True` the run ends with an evaluation and predictions.
    """
    results = {}
    for ranks, layouts in by_ranks({layout for layout, _ in cases.values()}).items():
        settings = {}
        for name, (layout, overrides) in cases.items():
            if layout in layouts:
                keys = {"Global.device": paddle_name(device), **layout_keys(layout), **overrides}
                check, output = keys.pop("check", False), keys.pop("output", name)
                settings[name] = make_settings(Path(folder, output), **keys), check
        found = run_on(device, _run_all, ranks, settings, timeout=400)
        results |= {name: [of_rank[name] for of_rank in found] for name in settings}
    return results


def assert_same_training(results, reference, tolerance=1e-5):
    for result in results:
        assert result.error is None and reference.error is None
        assert len(result.loss) == len(reference.loss) > 0
        np.testing.assert_allclose(result.loss, reference.loss, rtol=tolerance)
        np.testing.assert_allclose(result.grad_norm, reference.grad_norm, rtol=tolerance)
        assert result.weights.keys() == reference.weights.keys()
        for name, weight in reference.weights.items():
            np.testing.assert_allclose(result.weights[name], weight, atol=tolerance, err_msg=name)


def _run_all(settings):
    results = {}
    for name, (config, check) in settings.items():
        try:
            results[name] = _run(config, check)
        except FleetXError as error:
            results[name] = Result(error)
    return results


def _run(settings, check):
    from ppfleetx.core import Callback, EagerEngine
    from ppfleetx.models import build_module

    result = Result()

    class Keep(Callback):
        def on_log(self, engine, record):
            if record["kind"] == "train":
                result.loss.append(record["loss"])
                result.grad_norm.append(record["grad_norm"])

    log._noticed.clear()
    config = resolve(settings)
    engine = EagerEngine(config, build_module(config), callbacks=[Keep()])
    engine.fit()
    if check:
        result.evaluation, result.predictions = engine.evaluate(), engine.predict()
    result.weights = engine.learner.whole_weights()
    for name, entry in engine.learner.state.entries.items():
        if entry.tensor._is_initialized():
            result.held[name] = entry.tensor.numpy()
        result.split |= {name} if entry.slicing.axis is not None else set()
    result.with_memory = {name for name, weight in engine.module.model.named_parameters() if weight._is_initialized()}
    result.notices = set(log._noticed)
    return result
