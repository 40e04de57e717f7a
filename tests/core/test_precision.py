"""Half precision really rounds, and its sums do not."""

import numpy as np
import pytest

from ppfleetx.errors import RunError
from tests.support.regression import Points, descend, fit, in_batches, loader, settings, weight_of
from tests.support.runs import read_metrics, tiny_config, train


def half(dtype, **more):
    return {"enable": True, "dtype": dtype, **more}


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(("dtype", "rounding"), [("bfloat16", 2**-8), ("float16", 2**-11)])
def test_a_users_linear_computes_in_half_precision(tmp_path, capsys, dtype, rounding, level):
    data = Points(4)
    engine, record = fit(settings(tmp_path, mix_precision=half(dtype, level=level, scale_loss=8)), loader(data))
    weight, (loss,), _ = descend(in_batches(data, 4), [0.1])
    assert 1e-6 < abs(record.steps[0].loss / loss - 1) < 4 * rounding
    assert weight_of(engine).dtype == np.float32
    np.testing.assert_allclose(weight_of(engine), weight, atol=rounding)
    assert f"precision {dtype} {level}" in capsys.readouterr().err


def test_the_black_list_keeps_a_product_in_float32(tmp_path):
    data = Points(4)
    precision = half("bfloat16", custom_black_list=["matmul_v2"])
    _, record = fit(settings(tmp_path, mix_precision=precision), loader(data))
    assert record.steps[0].loss == pytest.approx(descend(in_batches(data, 4), [0.1])[1][0], rel=1e-6)


def test_512_micro_batches_sum_without_drift(tmp_path):
    batch = in_batches(Points(1), 1)[0]
    norms = []
    for count in (1, 512):
        config = settings(tmp_path / str(count), batch=count, micro=1, mix_precision=half("bfloat16"))
        norms.append(fit(config, [batch] * count)[1].steps[0].grad_norm)
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)


def test_an_overflow_lowers_the_scale_and_is_no_step(tmp_path):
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


def test_the_scale_grows_after_enough_good_updates(tmp_path):
    precision = half("float16", scale_loss=2, scale_growth_interval=2)
    fit(settings(tmp_path, max_steps=5, mix_precision=precision), loader(Points(4)))
    assert [line["loss_scale"] for line in read_metrics(tmp_path)] == [2, 2, 4, 4, 8]


def test_float16_stops_only_at_the_lowest_scale(tmp_path):
    data = Points(4)
    data.x *= 1e6  # Beyond float16, but not float32.
    config = settings(tmp_path, max_steps=1, max_nonfinite_steps=2, mix_precision=half("float16", scale_loss=8))
    with pytest.raises(RunError, match="Step 1 was not finite 2 times"):
        fit(config, loader(data))
    assert len(data.reads) >= 4 * (3 + 2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_gpt_in_half_precision_follows_float32(tmp_path, dtype):
    shared = {"optimizer": "adamw", "Global__micro_batch_size": 4, "Engine__max_steps": 3}
    exact = train(tiny_config(tmp_path / "exact", **shared))
    rounded = train(tiny_config(tmp_path / "half", Engine__mix_precision=half(dtype, scale_loss=1024), **shared))
    assert rounded.column("loss") != exact.column("loss")
    np.testing.assert_allclose(rounded.column("loss"), exact.column("loss"), rtol=5e-3)
    np.testing.assert_allclose(rounded.column("grad_norm"), exact.column("grad_norm"), rtol=5e-2)
