"""Half precision really rounds, and its sums do not."""

import contextlib
import io
import itertools

import numpy as np
import paddle
import pytest

from ppfleetx.errors import RunError
from tests.models.helpers import ADAMW, expected, recipe
from tests.models.helpers import train as train_recipe
from tests.support.layouts import KINDS, layout_keys, ranks_of
from tests.support.on_device import every_device, grid, on_device, run_on
from tests.support.regression import Points, descend, fit, in_batches, loader, settings, weight_of
from tests.support.runs import FIXTURES, read_metrics, tiny_config, tiny_settings, train

HALVES = ["bfloat16", "float16"]


def half(dtype, **more):
    return {"enable": True, "dtype": dtype, **more}


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(("dtype", "rounding"), [("bfloat16", 2**-8), ("float16", 2**-11)])
@every_device("cpu", "standin-cuda")
@on_device
def test_a_users_linear_computes_in_half_precision(device, tmp_path, dtype, rounding, level):
    data = Points(4)
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        engine, record = fit(settings(tmp_path, mix_precision=half(dtype, level=level, scale_loss=8)), loader(data))
    weight, (loss,), _ = descend(in_batches(data, 4), [0.1])
    assert 1e-6 < abs(record.steps[0].loss / loss - 1) < 4 * rounding
    assert weight_of(engine).dtype == np.float32
    np.testing.assert_allclose(weight_of(engine), weight, atol=rounding)
    assert f"precision {dtype} {level}" in printed.getvalue()


@every_device("cpu", "standin-cuda")
@on_device
def test_the_black_list_keeps_a_product_in_float32(device, tmp_path):
    data = Points(4)
    precision = half("bfloat16", custom_black_list=["matmul_v2"])
    _, record = fit(settings(tmp_path, mix_precision=precision), loader(data))
    assert record.steps[0].loss == pytest.approx(descend(in_batches(data, 4), [0.1])[1][0], rel=1e-6)


@every_device("cpu")
@on_device
def test_512_micro_batches_sum_without_drift(device, tmp_path):
    batch = in_batches(Points(1), 1)[0]
    norms = []
    for count in (1, 512):
        config = settings(tmp_path / str(count), batch=count, micro=1, mix_precision=half("bfloat16"))
        norms.append(fit(config, [batch] * count)[1].steps[0].grad_norm)
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)


@every_device("cpu", "standin-cuda")
@on_device
def test_an_overflow_lowers_the_scale_and_is_no_step(device, tmp_path):
    batch = in_batches(Points(4), 4)[0]
    schedule = {"name": "MultiStepDecay", "learning_rate": 0.1, "milestones": [1], "gamma": 0.5}
    config = settings(tmp_path, rate=schedule, max_steps=2, mix_precision=half("float16", scale_loss=2**24))
    engine, record = fit(config, [batch])
    assert len(record.skips) > 5 and {step.update.skipped for step in record.skips} == {"overflow"}
    lines = read_metrics(tmp_path)
    assert [line["lr"] for line in lines] == [0.1, 0.05]
    assert lines[-1]["loss_scale"] == 2 ** (24 - len(record.skips))
    assert lines[-1]["samples"] == 4 * (2 + len(record.skips))
    np.testing.assert_allclose(weight_of(engine), descend([batch] * 2, [0.1, 0.05])[0], atol=1e-3)


@every_device("cpu")
@on_device
def test_the_scale_grows_after_enough_good_updates(device, tmp_path):
    precision = half("float16", scale_loss=2, scale_growth_interval=2)
    fit(settings(tmp_path, max_steps=5, mix_precision=precision), loader(Points(4)))
    assert [line["loss_scale"] for line in read_metrics(tmp_path)] == [2, 2, 4, 4, 8]


@every_device("cpu", "standin-cuda")
@on_device
def test_float16_stops_only_at_the_lowest_scale(device, tmp_path):
    data = Points(4)
    data.x *= 1e6  # Beyond float16, but not float32.
    config = settings(tmp_path, max_steps=1, max_nonfinite_steps=2, mix_precision=half("float16", scale_loss=8))
    with pytest.raises(RunError, match="Step 1 was not finite 2 times"):
        fit(config, loader(data))
    assert len(data.reads) >= 4 * (3 + 2)


@contextlib.contextmanager
def counting_matmuls(dtype):
    """Paddle's own count of the forward matmuls in `dtype`, put in a list at the end."""
    counted, column = [], ["float16", "bfloat16"].index(dtype)
    paddle.set_flags({"FLAGS_low_precision_op_list": 1})
    try:
        yield counted
        calls, names = paddle.base.core.get_low_precision_op_list(), ("matmul", "matmul_v2", "linear_v2")
        counted.append(sum(int(calls[name].split(",")[column]) for name in names if name in calls))
    finally:
        paddle.set_flags({"FLAGS_low_precision_op_list": 0})


# The heads of llama3 are wide enough for flash attention, and share their keys. Those of llama are too narrow.
@grid(
    "model, dtype",
    list(itertools.product(["gpt2", "llama", "llama3"], HALVES)),
    {
        "cpu": [("gpt2", "bfloat16"), ("gpt2", "float16")],
        "standin-cuda": [("gpt2", "float16"), ("llama", "bfloat16")],
    },
)
@on_device
def test_a_language_model_in_half_precision_follows_float32(device, tmp_path, model, dtype):
    shared = {
        "reference": FIXTURES / model,
        "optimizer": "adamw",
        "Global__micro_batch_size": 4,
        "Engine__max_steps": 3,
    }
    exact = train(tiny_config(tmp_path / "exact", **shared))
    with counting_matmuls(dtype) as counted:
        rounded = train(tiny_config(tmp_path / "half", Engine__mix_precision=half(dtype, scale_loss=1024), **shared))
    assert rounded.column("loss") != exact.column("loss")
    np.testing.assert_allclose(rounded.column("loss"), exact.column("loss"), rtol=5e-3)
    np.testing.assert_allclose(rounded.column("grad_norm"), exact.column("grad_norm"), rtol=5e-2)
    if device != "cpu":  # The CPU's kernels are our own, so Paddle does not count them.
        linears = sum(name.startswith("layers.") and weight.ndim == 2 for name, weight in exact.weights.items())
        assert counted[0] >= 6 * linears > 0


def assert_follows(records, model):
    for name, tolerance in (("loss", 5e-3), ("grad_norm", 5e-2)):
        found = [record[name] for record in records]
        assert found == pytest.approx(expected(model)["adamw"][name][:3], rel=tolerance), name
    assert records[0]["loss"] != pytest.approx(expected(model)["adamw"]["loss"][0], rel=2e-7), "nothing was rounded"


def recomputed_in_half(folder, layout, model, dtype):
    sections = {"Optimizer": ADAMW | {"grad_clip": {"clip_norm": 1.0}}}
    config = recipe(folder, model, 3, micro=2 if "pp" in layout else 4, sections=sections, use_recompute=True)
    config["Engine"]["mix_precision"] = half(dtype, scale_loss=1024)
    config["Distributed"] = tiny_settings(folder, **layout_keys(layout)).get("Distributed", {})
    return train_recipe(config)


@grid(
    "layout, model, dtype",
    [
        *itertools.product(KINDS, ["gpt2", "llama", "vit"], HALVES),
        *itertools.product(["one", "mp2+sequence", "stage3"], ["llama3", "qwen3"], HALVES),
    ],
    {
        "standin-cuda": [
            ("one", "vit", "float16"),
            ("mp2+sequence", "llama3", "bfloat16"),
            ("pp2+interleaved", "gpt2", "float16"),
        ]
    },
)
def test_half_precision_with_recomputation_follows_transformers(device, tmp_path, layout, model, dtype):
    assert_follows(run_on(device, recomputed_in_half, ranks_of(layout), tmp_path, layout, model, dtype)[0], model)


def with_dropout(folder, layout, dtype):
    def run(name, **overrides):
        keys = {"Model.hidden_dropout_prob": 0.2, "Model.attention_probs_dropout_prob": 0.2, **layout_keys(layout)}
        if dtype != "float32":
            keys["Engine.mix_precision"] = half(dtype, scale_loss=1024)
        return train(tiny_config(folder / name, Engine__max_steps=1, Global__micro_batch_size=4, **keys, **overrides))

    return run("kept"), run("recomputed", Model__use_recompute=True), run("reseeded", Global__seed=7)


@grid(
    "layout, dtype",
    list(itertools.product(["one", "mp2", "mp2+sequence", "pp2+interleaved", "stage3"], ["float32", *HALVES])),
    {"standin-cuda": [("one", "bfloat16")]},
)
def test_recomputation_draws_the_same_dropout_masks(device, tmp_path, layout, dtype):
    kept, recomputed, reseeded = run_on(device, with_dropout, ranks_of(layout), tmp_path, layout, dtype)[0]
    assert recomputed.column("loss") == kept.column("loss") != pytest.approx(reseeded.column("loss"), rel=1e-4)
    for name, weight in kept.weights.items():
        np.testing.assert_allclose(recomputed.weights[name], weight, atol=1e-6, err_msg=name)
