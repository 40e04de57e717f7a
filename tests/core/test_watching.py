"""VisualDL logs, efficiency figures and the profiler."""

import json
import shutil

import pytest
from visualdl import LogReader

from ppfleetx.cli.commands.board import log_folders
from ppfleetx.core import EagerEngine
from ppfleetx.core.performance import Efficiency, RankTimes, advice, shares, slowest, warnings
from ppfleetx.distributed import timers
from ppfleetx.errors import UserError
from ppfleetx.ops.peak_flops import gpu_peak
from tests.support.ranks import run_ranks
from tests.support.regression import Points, Regression, fit, loader, settings
from tests.support.runs import FIXTURES, read_metrics, tiny_config, train


def logged(folder, component, tag):
    return LogReader(file_path=str(folder / "vdl" / "vdlrecords.ppfleetx.log")).get_data(component, tag)


def test_visualdl_reads_curves_the_config_and_samples(tmp_path):
    options = {"Engine__max_steps": 2, "Engine__eval_freq": 2, "Model__sample_prompts": ["Once"]}
    run = train(tiny_config(tmp_path, Engine__mix_precision={"enable": True, "scale_loss": 8}, **options))
    for name in ("loss", "lr", "grad_norm", "loss_scale", "tokens_per_s", "peak_memory", "mfu"):
        assert [point.value for point in logged(tmp_path, "scalar", f"train/{name}")] == pytest.approx(run.column(name))
    (evaluation,) = logged(tmp_path, "scalar", "eval/loss")
    assert (evaluation.id, evaluation.value) == (2, pytest.approx(read_metrics(tmp_path, "eval")[0]["loss"]))
    assert logged(tmp_path, "text", "config")[0].text.encoded_text_string == (tmp_path / "config.yaml").read_text()
    assert logged(tmp_path, "text", "sample/0")[0].text.encoded_text_string.startswith("Once")
    assert log_folders(tmp_path) == [tmp_path / "vdl"]


@pytest.mark.parametrize("kept", ["a checkpoint", "no checkpoint", "half of the log"])
def test_no_step_is_doubled_after_a_resume(tmp_path, kept):
    config = settings(tmp_path, max_steps=6, save_load={"save_steps": 4})
    fit(config, loader(Points(40)))
    shutil.rmtree(tmp_path / "epoch_0_step_6")
    if kept == "no checkpoint":
        shutil.rmtree(tmp_path / "epoch_0_step_4")
    elif kept == "half of the log":
        (log,) = (tmp_path / "vdl").iterdir()
        log.write_bytes(log.read_bytes()[: log.stat().st_size * 2 // 3 - 1])
    fit(config, loader(Points(40)))
    steps = [point.id for point in logged(tmp_path, "scalar", "train/loss")]
    assert steps == sorted(set(steps)) and steps[-2:] == [5, 6]
    assert len(steps) == 6 or kept == "half of the log"


def test_board_refuses_a_folder_without_logs(tmp_path):
    with pytest.raises(UserError, match="holds no curves"):
        log_folders(tmp_path)


def flops_by_hand():
    model = json.loads((FIXTURES / "gpt2" / "model" / "config.json").read_text())
    width, layers = model["n_embd"], model["n_layer"]
    inner = model.get("n_inner") or 4 * width
    total = tokens = 0
    for row in map(json.loads, (FIXTURES / "gpt2" / "rows.jsonl").read_text().splitlines()):
        labels = row.get("labels", row["input_ids"])
        length = max(index for index, label in enumerate(labels) if label != -100)
        weights = layers * (4 * width**2 + 2 * width * inner) + width * model["vocab_size"]
        total += 6 * weights * length + 12 * layers * width * length * (length + 1) // 2
        tokens += length
    return total, tokens


def profiled_line(folder, layout):
    profile = {"enable": True, "scheduler": [0, 1], "profiler_log": str(folder / "traces")}
    options = {"Engine__max_steps": 1, "Global__peak_tflops": 0.5, "Distributed": layout, "Profiler": profile}
    return train(tiny_config(folder, **options)).records[0]


def profiled_lines(folder):
    return [profiled_line(folder / key, {key: 2}) for key in ("dp_degree", "mp_degree", "pp_degree")]


def span_names(trace):
    return {event.get("name", "").partition("[")[0] for event in json.loads(trace.read_text())["traceEvents"]}


def test_utilisation_follows_a_hand_calculation_and_each_rank_is_traced(tmp_path):
    flops, tokens = flops_by_hand()
    lines = [
        (1, profiled_line(tmp_path / "one", {})),
        *((2, line) for line in run_ranks(profiled_lines, 2, tmp_path)[0]),
    ]
    for ranks, line in lines:
        assert line["tokens_per_s"] * line["step_time"] == pytest.approx(tokens)
        assert line["mfu"] == pytest.approx(flops / line["step_time"] / (ranks * 0.5e12))
        assert ("slowest_rank" in line) == (ranks > 1)
    for key in ("dp_degree", "mp_degree", "pp_degree"):
        traces = sorted((tmp_path / key / "traces").iterdir())
        assert [trace.name[:6] for trace in traces] == ["rank0_", "rank1_"]
        assert span_names(traces[1]) >= {"data", "forward", "backward", "communication", "optimizer"}


def test_a_peak_that_was_measured_on_a_busy_cpu_gives_no_utilisation_above_one(monkeypatch, notices):
    monkeypatch.setattr("ppfleetx.core.performance.peak_rate", lambda dtype: 100.0)
    monkeypatch.setattr("ppfleetx.device.is_cpu", lambda: True)
    efficiency, second = Efficiency(None), [RankTimes(0, 1.0, 0.0, 1.0)]
    shares = [efficiency.figures(1, second, flops, "float32").get("mfu") for flops in (80, 111, 80)]
    assert shares == [0.8, None, None]
    assert "Global.peak_tflops" in notices[0]


def test_what_is_unknown_has_no_utilisation(tmp_path):
    fit(settings(tmp_path), loader(Points(4)))
    assert not {"mfu", "tflops_per_s"} & read_metrics(tmp_path)[0].keys()
    assert gpu_peak("NVIDIA H100 80GB HBM3", "bfloat16") == 989e12
    assert gpu_peak("NVIDIA H100 PCIe", "bfloat16") == 756e12
    assert gpu_peak("NVIDIA A100-SXM4-40GB", "float16") == 312e12
    assert gpu_peak("NVIDIA A100-SXM4-40GB", "float32") is None
    assert gpu_peak("NVIDIA RTX A1000", "float16") is None


def test_slow_data_and_a_slow_rank_get_a_warning():
    even = [RankTimes(stage, total=10, data=0.1, busy=busy) for stage, busy in [(0, 4), (0, 4.1), (1, 9), (1, 9)]]
    assert warnings(even) == {}  # A heavier stage is no slow rank.
    uneven = [even[0], RankTimes(0, total=10, data=3, busy=7), *even[2:]]
    assert slowest(uneven) == (1, 3)
    assert warnings(uneven)["data"].startswith("30% of the time")
    assert warnings(uneven)["rank"].startswith("Rank 1 is the slowest")


def test_a_nested_span_takes_its_time_from_the_outer(monkeypatch):
    before = timers.seconds_since()
    monkeypatch.setattr(timers, "time", type("Clock", (), {"perf_counter": iter([0, 1, 4, 10]).__next__}))
    with timers.span("backward"), timers.span("communication"):
        pass
    spent = timers.seconds_since(before)
    assert (spent["backward"], spent["communication"]) == pytest.approx((7, 3))


def test_the_reading_names_the_setting_for_the_largest_cost(tmp_path):
    config = tiny_config(tmp_path, Engine__save_load__async_save=False)
    assert "num_workers" in advice(shares({"forward": 5, "data": 3, "saving": 2}, 10), config)
    assert "async_save" in advice(shares({"forward": 5, "data": 2, "saving": 3}, 10), config)
    assert "the model itself" in advice(shares({"forward": 9, "data": 1}, 10), config)


def test_the_profiler_traces_its_window_in_each_task(tmp_path, capsys):
    profile = {"enable": True, "scheduler": [1, 3], "profiler_log": str(tmp_path / "traces"), "summary": {"op": False}}
    engine, _ = fit({**settings(tmp_path, save_load={"save_steps": 2}), "Profiler": profile}, loader(Points(20)))
    printed = capsys.readouterr().out
    assert "Model Summary" in printed and "Operator Summary" not in printed
    assert "for each of 2 batches" in printed and "ppfleetx board" in printed
    (trace,) = (tmp_path / "traces").iterdir()
    names = span_names(trace)
    assert {name for name in names if name.startswith("ProfileStep")} == {"ProfileStep#1", "ProfileStep#2"}
    assert names >= {"data", "forward", "backward", "optimizer", "saving"}

    from visualdl.component.profiler.parser.event_node import load_profiler_json

    assert load_profiler_json(str(trace)).get_data()
    engine.configs.Profiler.detailed = True
    engine.evaluate(valid_data_loader=loader(Points(8)))
    engine.predict(test_data_loader=loader(Points(8)))
    assert "Memory Summary" in capsys.readouterr().out
    assert len(list((tmp_path / "traces").iterdir())) == 3
    assert log_folders(tmp_path) == [tmp_path / "vdl", tmp_path / "traces"]


def test_a_window_that_is_never_reached_is_reported(tmp_path, notices):
    config = {**settings(tmp_path), "Profiler": {"enable": True, "profiler_log": str(tmp_path / "traces")}}
    EagerEngine(config, Regression(), mode="eval").evaluate(valid_data_loader=loader(Points(4)))
    assert any("Nothing was profiled" in notice for notice in notices)
    assert not (tmp_path / "traces").exists()
