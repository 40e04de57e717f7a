"""The plan command, the warning before a run, and the doctor."""

import json

import pytest

from ppfleetx import device
from ppfleetx.cli.main import main
from ppfleetx.config import get_config
from ppfleetx.errors import OutOfMemory
from ppfleetx.planner.layouts import Layout
from tests.support import encoders
from tests.support.ranks import run_ranks
from tests.support.regression import Points, Regression, fit, loader, settings
from tests.support.runs import FIXTURES, tiny_settings, train, write_config

GIB = 2**30


def gpt(layers, width, heads, batch, **more):
    sizes = {"num_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    return {
        "Global": {"device": "gpu", "global_batch_size": batch},
        "Engine": {"mix_precision": {"enable": True}},
        "Model": {"module": "GPTModule", "vocab_size": 51200, "max_position_embeddings": 1024, **sizes},
        "Data": {"Train": {"dataset": {"name": "GPTDataset", "input_dir": "nowhere", "max_seq_len": 1024}}},
        **more,
    }


def plan(tmp_path, capsys, config, devices, memory, *flags):
    path = write_config(tmp_path / "plan.yaml", config)
    assert main(["plan", "-c", path, "--devices", str(devices), "--memory", memory, "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.exhaustive
def test_175b_is_planned_without_weights_device_or_data(tmp_path, capsys):
    found = plan(tmp_path, capsys, gpt(96, 12288, 96, 2048), 1024, "80GiB")
    assert found["parameters"] == 96 * (12 * 12288**2 + 13 * 12288) + (51200 + 1024 + 2) * 12288
    fitting = [layout for layout in found["layouts"] if layout["fits"]]
    assert found["best"] == fitting[0] == min(fitting, key=lambda layout: layout["step_seconds"])
    assert all(layout["memory"]["peak"] <= 80 * GIB for layout in fitting)
    assert not found["configured"]["fits"] and found["configured"]["memory"]["weights"] == (
        (2 + 4) * found["parameters"] - 2 * (96 * 13 + 2) * 12288  # Vectors have no half-precision copy.
    )

    for layout in found["layouts"][:: len(found["layouts"]) // 25]:
        config = get_config(tmp_path / "plan.yaml", layout["overrides"], world_size=1024)
        assert vars(Layout.of(config)).items() <= layout.items()
        count = config.Engine.accumulate_steps * layout["virtual_pp"]
        assert layout["bubble"] == pytest.approx((layout["pp"] - 1) / (count + layout["pp"] - 1))


def test_each_listed_layout_is_what_its_flags_give_whatever_the_config_writes(tmp_path, capsys):
    config = gpt(2, 64, 2, 4, Distributed={"sharding": {"sharding_offload": True}})
    config["Data"]["Train"]["sampler"] = {"batch_size": 2}
    config["Model"] |= {"use_recompute": True, "no_recompute_layers": [0, 1]}
    found = plan(tmp_path, capsys, config, 2, "1GiB")
    for layout in found["layouts"][::8]:
        given = get_config(tmp_path / "plan.yaml", layout["overrides"], world_size=2)
        assert vars(Layout.of(given)).items() <= layout.items()
    config["Model"] |= {"use_recompute": False, "no_recompute_layers": None}
    without = plan(tmp_path, capsys, config, 2, "1GiB")["configured"]
    assert all(found["configured"][key] == without[key] for key in ("memory", "step_seconds"))


def test_with_lora_only_the_factors_have_gradients_and_moments(tmp_path, capsys):
    config = gpt(2, 64, 2, 4, Distributed={"pp_degree": 2})
    config["Model"]["lora"] = {"rank": 4, "targets": ["attention.out"]}
    memory = plan(tmp_path, capsys, config, 2, "1GiB")["configured"]["memory"]
    assert (memory["gradients"], memory["optimizer"]) == (4 * 2 * 64 * 4, 8 * 2 * 64 * 4)
    averaged = plan(tmp_path, capsys, config, 2, "1GiB", "-o", "Engine.ema_decay=0.9")["configured"]["memory"]
    assert averaged["optimizer"] == 12 * 2 * 64 * 4


def test_lora_on_llama_8b_fits_24_gib_with_its_frozen_weights_at_2_bytes(capsys):
    flags = ["--devices", "1", "--memory", "24GiB", "-o", "Model.lora.rank=16", "--json"]
    assert main(["plan", "-c", "llama_8b", *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    base, adapters, norms = 8_030_261_248, found["parameters"] - 8_030_261_248, 65 * 4096
    assert found["best"]["memory"]["weights"] == 2 * base + 2 * norms + (2 + 4) * adapters


@pytest.mark.parametrize(("stage", "whole", "sharded"), [(1, 2 + 4, 4 + 8), (2, 2, 4 + 4 + 8), (3, 0, 4 + 4 + 8)])
def test_a_stage_keeps_the_textbook_bytes_for_each_weight(tmp_path, capsys, stage, whole, sharded):
    config = gpt(4, 2048, 16, 8, Distributed={"sharding": {"sharding_degree": 8, "sharding_stage": stage}})
    found = plan(tmp_path, capsys, config, 8, "80GiB")
    kept = sum(found["configured"]["memory"][key] for key in ("weights", "gradients", "optimizer"))
    assert kept == pytest.approx(found["parameters"] * (whole + sharded / 8), rel=0.01)


def test_computation_hides_traffic_only_until_the_link_is_the_limit(tmp_path, capsys):
    config = gpt(24, 2048, 16, 64, Distributed={"sharding": {"sharding_degree": 8, "sharding_stage": 3}})
    config["Global"]["micro_batch_size"] = 8
    fast, usual, slow = (
        plan(tmp_path, capsys, config, 8, "80GiB", "--inside", rate)["configured"] for rate in ("1e9", "100", "0.1")
    )
    sent = fast["bytes_by_axis"]["sharding"]
    assert 0 < usual["step_seconds"] - fast["step_seconds"] < 0.25 * sent / 100e9 and usual["hidden"] > 0.75
    assert slow["step_seconds"] == pytest.approx(sent / 0.1e9, rel=0.01) and slow["hidden"] < 0.01


def test_traffic_is_that_of_a_ring_and_leaves_the_node_only_when_it_must(tmp_path, capsys):
    for devices, inside in ((8, True), (16, False)):
        found = plan(tmp_path, capsys, gpt(2, 64, 2, 16), devices, "1GB")
        ring = round(2 * (devices - 1) / devices * 4 * found["parameters"])
        sent = (found["configured"]["bytes_inside_node"], found["configured"]["bytes_between_nodes"])
        assert sent == ((ring, 0) if inside else (0, ring))


def test_experts_are_planned_with_their_own_degree(capsys):
    assert main(["plan", "-c", "ernie_21b_a3b", "--devices", "16", "--memory", "80GiB", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    width, routed = 2560, 27 * 64 * 3 * 2560 * 1536
    attention, sparse = 2 * width * (width + 4 * 128 + 1), 3 * width * 2 * 1536 + (width + 1) * 64
    others = (103424 + 1) * width + 28 * attention + 3 * width * 12288 + 27 * sparse
    assert found["parameters"] == routed + others
    own = found["configured"]
    assert (
        own["fits"]
        and own["ep"] == 8
        and own["memory"]["optimizer"] == pytest.approx(8 * (routed + others) / 16, rel=0.01)
    )
    # There and back, in both passes: 6 copies of each token at 2 bytes, of which 7 in 8 go elsewhere in the node.
    assert own["bytes_by_axis"]["ep"] == own["bytes_inside_node"] == 4 * 27 * 6 * 32 * 4096 * width * 2 * 7 / 8
    assert {layout["ep"] for layout in found["layouts"]} == {1, 2, 4, 8, 16}


def test_where_nothing_fits_it_says_how_many_devices_would(tmp_path, capsys):
    config = gpt(32, 4096, 32, 64, Distributed={"mp_degree": 8})  # Its own layout is not one for two devices.
    found = plan(tmp_path, capsys, config, 2, "16GiB")
    assert found["best"] is found["configured"] is None
    assert plan(tmp_path, capsys, config, found["devices_needed"], "16GiB")["best"]
    assert not plan(tmp_path, capsys, config, found["devices_needed"] // 2, "16GiB")["best"]
    assert main(["plan", "-c", str(tmp_path / "plan.yaml"), "--devices", "2", "--memory", "16GiB"]) == 0
    assert f"{found['devices_needed']} such devices would do" in capsys.readouterr().out


@pytest.mark.parametrize("model", ["gpt2", "llama", "qwen3", "vit"])
def test_parameter_counts_are_those_of_the_stored_model(tmp_path, capsys, model):
    from safetensors.numpy import load_file

    module = "GeneralClsModule" if model == "vit" else "CausalLMModule"
    config = {"Model": {"module": module, "pretrained": str(FIXTURES / model / "model")}}
    stored = load_file(FIXTURES / model / "model" / "model.safetensors")
    assert plan(tmp_path, capsys, config, 1, "1GiB")["parameters"] == sum(weight.size for weight in stored.values())


@pytest.mark.parametrize("name", ["ernie_pretraining", "bert_classes", "llama_classes"])
def test_encoders_and_classifiers_are_planned(tmp_path, capsys, name):
    from safetensors.numpy import load_file

    found = plan(tmp_path, capsys, {"Model": encoders.recipe(tmp_path, name)["Model"]}, 2, "1GiB")
    stored = load_file(encoders.folder(name) / "model.safetensors")
    assert found["best"] and found["parameters"] == sum(weight.size for weight in stored.values())


def peak_of_a_run(path):
    train(get_config(path))
    return device.peak_memory()


@pytest.mark.parametrize("layout", [{"sharding": {"sharding_degree": 2, "sharding_stage": 3}}, {"pp_degree": 2}])
def test_the_estimate_is_near_the_measured_peak(tmp_path, capsys, layout):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"input_ids": [first, *range(127)]}) + "\n" for first in range(8)))
    config = gpt(4, 192, 4, 8, Distributed=layout)
    config["Global"] |= {"device": "cpu", "micro_batch_size": 2, "peak_tflops": 1}
    config["Engine"] = {"max_steps": 2, "save_load": {"output_dir": str(tmp_path / "run")}}
    config["Model"]["vocab_size"] = 2048
    config["Data"]["Train"]["dataset"] = {"name": "JsonlDataset", "path": str(rows), "max_seq_len": 128}
    estimate = plan(tmp_path, capsys, config, 2, "1GiB")["configured"]["memory"]["peak"]
    assert estimate == pytest.approx(max(run_ranks(peak_of_a_run, 2, tmp_path / "plan.yaml")), rel=0.15)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--devices", "2", "--memory", "80"], "such as 80GiB"),
        (["--devices", "0", "--memory", "1GB"], "--devices"),
        (["--devices", "7", "--memory", "1GB"], "No layout divides"),
        (["--devices", "2", "--memory", "1GB", "-o", "Model.module=GPTEvalModule"], "not those of"),
    ],
)
def test_bad_input_is_named(tmp_path, capsys, flags, words):
    assert main(["plan", "-c", write_config(tmp_path / "plan.yaml", gpt(2, 64, 2, 16)), *flags]) == 2
    assert words in capsys.readouterr().err


def test_train_warns_when_the_estimate_exceeds_the_memory(tmp_path, monkeypatch, notices):
    path = write_config(tmp_path / "run.yaml", tiny_settings(tmp_path, Engine__max_steps=1))
    for available, warnings in ((GIB, 0), (1000, 1)):
        monkeypatch.setattr(device, "available_memory", lambda available=available: available)
        assert main(["train", "-c", path]) == 0
        assert sum("Model.use_recompute=true" in notice for notice in notices) == warnings


def test_running_out_of_memory_suggests_the_next_setting(tmp_path):
    import paddle

    module = Regression()
    module.forward = lambda x: paddle.zeros([2**30, 2**28])
    with pytest.raises(OutOfMemory, match=r"Try Global\.micro_batch_size=2\."):
        fit(settings(tmp_path), loader(Points(4)), module)


@pytest.mark.exhaustive
def test_the_doctor_reports_fast_paths_and_trains_on_two_ranks(capsys):
    assert main(["doctor"]) == 0
    facts = dict(line.split(":", 1) for line in capsys.readouterr().out.splitlines())
    assert facts.keys() >= {"Paddle", "Device", "Threads", "CPU kernels", "CPU bfloat16", "GPU fused ops"}
    assert facts["Two ranks"].strip().startswith("passed")


@pytest.mark.exhaustive
def test_a_long_context_fits_by_sharing_each_sequence(capsys):
    assert main(["plan", "-c", "llama_8b_128k", "--devices", "64", "--memory", "80GiB", "--json"]) == 0
    shared = json.loads(capsys.readouterr().out)["configured"]
    alone = ["-o", "Distributed.cp_degree=1", "--devices", "8", "--memory", "80GiB", "--json"]
    assert main(["plan", "-c", "llama_8b_128k", *alone]) == 0
    whole = json.loads(capsys.readouterr().out)["configured"]
    assert shared["memory"]["activations"] == whole["memory"]["activations"] / 8
    assert shared["fits"] and not whole["fits"]
