import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from ppfleetx.config import AttrDict, dump, get_config, resolve
from ppfleetx.errors import ConfigError

DATA = {"Train": {"dataset": {"name": "GPTDataset", "input_dir": "data"}}}


def sizes(config):
    batch = config.Global
    return batch.global_batch_size, batch.local_batch_size, batch.micro_batch_size, config.Engine.accumulate_steps


def test_nothing_at_all_is_a_config():
    config = resolve(None)
    assert sizes(config) == (1, 1, 1, 1)
    assert (config.Global.device, config.Engine.max_steps, config.Engine.num_train_epochs) == ("auto", 500_000, None)
    assert (config.Model, config.Data, config.Optimizer, config.Offline_Eval) == ({}, {}, None, None)
    assert resolve(config) == config == resolve(json.loads(json.dumps(config)))


@pytest.mark.parametrize(
    ("written", "layout", "ranks", "dp", "expected"),
    [
        ({"global_batch_size": 16}, {}, 4, 4, (16, 4, 4, 1)),
        ({"local_batch_size": 6, "micro_batch_size": 2}, {"mp_degree": 2}, 4, 2, (12, 6, 2, 3)),
        ({"micro_batch_size": 3}, {"sharding": {"sharding_degree": 2}}, 4, 2, (12, 3, 3, 1)),
        ({"global_batch_size": 16, "local_batch_size": 8}, {"dp_degree": 2}, 2, 2, (16, 8, 8, 1)),
        ({"global_batch_size": 8}, {"pp_degree": 4}, 4, 1, (8, 8, 2, 4)),
    ],
)
def test_batch_arithmetic(written, layout, ranks, dp, expected):
    config = resolve({"Global": written, "Distributed": layout, "Data": DATA}, world_size=ranks)
    assert (config.Distributed.dp_degree, sizes(config)) == (dp, expected)
    assert config.Data.Train.sampler.batch_size == expected[1]
    assert resolve(config, world_size=ranks) == config


def test_the_launcher_gives_the_world_size(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "3")
    assert resolve(None).Distributed.dp_degree == 3
    with pytest.raises(ConfigError, match="global_batch_size=8 cannot be divided among 3 data ranks"):
        resolve({"Global": {"global_batch_size": 8}})


def test_a_samplers_batch_size_beats_the_local_one_but_not_the_global(notices):
    data = {"Train": {**DATA["Train"], "sampler": {"batch_size": 32}}}
    config = resolve({"Global": {"local_batch_size": 1, "micro_batch_size": 1}, "Data": data}, world_size=2)
    assert sizes(config) == (64, 32, 32, 1)
    assert resolve(config, world_size=2) == config
    assert notices == ["Global.local_batch_size has no effect: Data.Train.sampler.batch_size is 32."]
    with pytest.raises(ConfigError, match=r"does not give Global\.global_batch_size=8"):
        resolve({"Global": {"global_batch_size": 8}, "Data": data})


@pytest.mark.parametrize("carry", [copy.deepcopy, dict, AttrDict.copy, lambda c: pickle.loads(pickle.dumps(c))])
def test_a_change_to_a_resolved_config_reaches_what_was_derived(carry):
    optimizer = {"lr": {"name": "CosineAnnealingWithWarmupDecay", "max_lr": 1}}
    config = carry(resolve({"Global": {"global_batch_size": 8}, "Data": DATA, "Optimizer": optimizer}))
    config["Global"].update(global_batch_size=32, seed=7)
    config["Engine"].update(max_steps=50, eval_iters=2)
    config["Optimizer"].name = "SGD"
    config["Model"].sequence_parallel = True
    config = resolve(config, world_size=2)
    assert sizes(config) == (32, 16, 16, 1)
    assert config.Data.Train.dataset.seed == config.Data.Train.sampler.seed == 7
    assert (config.Optimizer.lr.decay_steps, config.Engine.test_iters) == (50, 20)
    assert config.Optimizer.weight_decay == 0
    assert config.Distributed.sequence_parallel


def test_assigning_the_value_that_was_derived_fixes_it():
    config = resolve({"Optimizer": {"name": "SGD"}})
    config.Global.update(global_batch_size=8, micro_batch_size=1)
    config.Optimizer.update(name="AdamW", weight_decay=0)
    config = resolve(config)
    assert (sizes(config), config.Optimizer.weight_decay) == ((8, 8, 1, 8), 0)


def test_the_argument_is_left_alone_and_may_hold_python_objects():
    written = {"Model": {"module": Path, "rows": np.arange(3)}, "Global": {"seed": np.int64(3)}}
    written["Engine"] = {"save_load": {"output_dir": Path("out")}}
    config = resolve(written)
    assert set(written["Global"]) == {"seed"}
    assert config.Model.rows is written["Model"]["rows"]
    assert (config.Global.seed, config.Engine.save_load.output_dir) == (3, "out")
    assert f"module: {Path.__module__}:Path" in dump(config)


def test_a_dump_reproduces_the_run_on_any_number_of_ranks(write):
    written = {"Global": {"local_batch_size": 4, "micro_batch_size": 2}, "Distributed": {"dp_degree": 4}, "Data": DATA}
    config = resolve(written, world_size=4)
    name = write(dump(config))
    assert get_config(name, world_size=4) == config
    moved = get_config(name, ["Distributed.mp_degree=2", "Global.seed=5"], world_size=2)
    assert sizes(moved) == (16, 16, 2, 8)
    assert moved.Data.Train.sampler == {"batch_size": 16, "seed": 5}


def test_a_derived_key_of_a_dump_can_be_edited_or_overridden(write):
    text = dump(resolve({"Global": {"global_batch_size": 8}}))
    assert sizes(get_config(write(text.replace("  micro_batch_size: 8", "  micro_batch_size: 2")))) == (8, 8, 2, 4)
    overrides = ["Global.global_batch_size=16", "Global.micro_batch_size=8"]
    assert sizes(get_config(write(text), overrides)) == (16, 16, 8, 2)


@pytest.mark.parametrize("carry", [copy.deepcopy, AttrDict.to_dict])
def test_one_process_keeps_the_batches(carry):
    layout = {"mp_degree": 2, "pp_degree": 2, "sharding": {"sharding_degree": 2}}
    written = {"Global": {"local_batch_size": 4}, "Distributed": layout, "Data": DATA}
    written["Model"] = {"sequence_parallel": True}
    config = resolve(carry(resolve(written, world_size=16)), one_process=True)
    assert sizes(config) == (16, 16, 2, 8)
    assert config.Distributed == resolve(None).Distributed


def test_older_keys_are_moved_or_noticed_once(notices):
    written = {
        "Engine": {"mix_precision": {"use_pure_fp16": True}, "eval_freq": -1, "accumulate_steps": 9},
        "Model": {"module": "GPTModule", "virtual_pp_degree": 2, "ffn_hidden_size": None, "type_vocab_size": 16},
        "Optimizer": {"name": "SGD", "beta1": 0.9, "tensor_fusion": True, "grad_clip": {"clip_norm": 0}},
        "Distributed": {"pp_degree": 2},
        "Global": {"local_batch_size": 2},
    }
    config = resolve(written, world_size=2)
    assert resolve(written, world_size=2) == config == resolve(config, world_size=2)
    assert (config.Engine.mix_precision.enable, config.Engine.eval_freq, config.Optimizer.grad_clip) == (True, 0, None)
    assert (config.Distributed.virtual_pp_degree, config.Distributed.tensor_fusion) == (2, True)
    assert config.Model == {"module": "GPTModule"}
    noticed = [notice.partition(" has no effect")[0] for notice in notices]
    assert {"Model.type_vocab_size", "Optimizer.beta1", "Engine.accumulate_steps"} <= set(noticed)
    assert len(noticed) == len(set(noticed))


@pytest.mark.parametrize(
    ("written", "notice"),
    [
        ({"Engine": {"mix_precision": {"enable": False, "use_pure_fp16": True}}}, "use_pure_fp16 has no effect"),
        ({"Engine": {"mix_precision": {"dtype": "bfloat16"}}}, "dtype has no effect until"),
    ],
)
def test_a_precision_setting_that_does_nothing_is_noticed(notices, written, notice):
    assert not resolve(written).Engine.mix_precision.enable
    assert [notice in text for text in notices] == [True]


GPT, GENERATING, SCORING = ({"module": name} for name in ("GPTModule", "GPTGenerationModule", "GPTEvalModule"))
VIT_RATE = {"name": "ViTLRScheduler", "learning_rate": 1}
IDLE = {
    "Distributed.sequence_parallel": {"Model": {**GPT, "sequence_parallel": True}},
    "Distributed.virtual_pp_degree": {"Distributed": {"virtual_pp_degree": 2}},
    "Distributed.sharding.sharding_stage": {"Distributed": {"sharding": {"sharding_stage": 3}}},
    "Engine.mix_precision.level": {"Engine": {"mix_precision": {"level": "O1"}}},
    "Engine.mix_precision.min_scale": {
        "Engine": {"mix_precision": {"enable": True, "dtype": "bfloat16", "min_scale": 2}}
    },
    "Engine.save_load.save_epoch": {"Engine": {"save_load": {"save_epoch": 2}}},
    "Engine.save_load.weights_only": {"Engine": {"save_load": {"weights_only": True}}},
    "Engine.num_train_epochs": {"Engine": {"num_train_epochs": 3}, "Data": DATA},
    "Data.Train.sampler.seed": {"Data": {"Train": {**DATA["Train"], "sampler": {"seed": 1}}}},
    "Profiler.summary": {"Profiler": {"summary": {"mem": True}}},
    "Optimizer.lr.use_increments": {"Optimizer": {"lr": {"use_increments": True}}},
    "Optimizer.lr.linear_end": {"Optimizer": {"lr": {**VIT_RATE, "linear_end": 0.1}}},
    "Model.use_flash_attn": {"Model": {**GPT, "use_flash_attn": True, "attn_implementation": "eager"}},
    "Generation": {"Model": GPT, "Generation": {"top_k": 5}},
    "Generation.top_k": {"Model": GENERATING, "Generation": {"decode_strategy": "greedy_search", "top_k": 5}},
    "Offline_Eval": {"Model": GPT, "Offline_Eval": {"eval_path": "a"}},
    "Offline_Eval.detokenize": {
        "Model": SCORING,
        "Offline_Eval": {"eval_path": "a", "cloze_eval": True, "detokenize": True},
    },
    "Data.Eval": {"Model": SCORING, "Offline_Eval": {"eval_path": "a"}, "Data": {"Eval": DATA["Train"]}},
}


@pytest.mark.parametrize("key", IDLE)
def test_a_key_that_other_settings_leave_idle_gets_one_notice(notices, key):
    resolve(resolve(IDLE[key], world_size=2), world_size=2)
    assert [notice.partition(" has no effect")[0] for notice in notices] == [key]


def test_what_is_switched_off_in_writing_or_may_be_read_by_a_users_module_gets_no_notice(notices):
    precision, profiler = {"enable": False, "dtype": "bfloat16"}, {"enable": False, "detailed": True}
    resolve({"Engine": {"mix_precision": precision}, "Profiler": profiler, "Generation": {"top_k": 5}})
    assert notices == []


@pytest.mark.parametrize(
    ("training", "evaluation", "overlaps"),
    [
        ({"split": [99, 1]}, {}, True),
        ({}, {"mode": "Train"}, True),
        ({"split": [1], "input_dir": ["other", "./data/"]}, {}, True),
        ({"split": [1], "input_dir": "other"}, {}, False),
        ({"split": [0.9, 0.07, 0.03]}, {"split": [90, 7, 3]}, False),
        ({"split": [90, 10]}, {}, False),
    ],
)
def test_an_evaluation_on_training_documents_is_noticed(notices, training, evaluation, overlaps):
    corpus = DATA["Train"]["dataset"]
    resolve({"Data": {"Train": {"dataset": corpus | training}, "Eval": {"dataset": corpus | evaluation}}})
    assert ["not held out" in notice for notice in notices] == [True] * overlaps


def test_one_process_still_refuses_a_mistake_in_the_layout():
    with pytest.raises(ConfigError, match="Did you mean mp_degree"):
        resolve({"Distributed": {"mp_degre": 2}}, one_process=True)


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("3h", 10800), ("1h 30m", 5400), ("01:00:05", 3605)])
def test_times(text, seconds):
    assert resolve({"Engine": {"time_limit": text}}).Engine.time_limit == seconds


def test_epoch_mode_has_no_step_limit_of_its_own():
    for written in ({}, {"max_steps": -1}):
        assert resolve({"Engine": {"run_mode": "epoch", **written}}).Engine.max_steps is None


def test_the_older_vision_keys_are_accepted():
    written = {
        "Global": {"enable_cublas_tensor_op_math": True},
        "Engine": {"run_mode": "epoch", "eval_iters": -1, "test_iters": -1, "save_load": {"save_steps": -1}},
        "Model": {"module": "GeneralClsModule"},
        "Fused": {"tensor_fusion": True},
    }
    config = resolve(written)
    assert (config.Engine.eval_iters, config.Engine.test_iters, config.Engine.save_load.save_steps) == (0, 0, 0)
    assert config.Distributed.tensor_fusion


def test_a_users_own_keys_pass_unchanged():
    written = {
        "Model": {"module": "m.py:M", "size": "12", "extra": None, "inner": {"a": [{"b": 1}]}},
        "Data": {"Train": {"dataset": {"name": "m.py:D", "rows": None}}, "vocabulary": "v.txt"},
        "Generator": {"depth": 2},
        "Engine": {"callbacks": ["m.py:C", {"name": "m.py:E", "every": 2}]},
    }
    config = resolve(written)
    assert (config.Model, config.Generator) == (written["Model"], {"depth": 2})
    assert config.Model.inner.a[0].b == 1
    assert (config.Data.Train.dataset, config.Data.vocabulary) == ({"name": "m.py:D", "rows": None}, "v.txt")
    assert config.Engine.callbacks == [{"name": "m.py:C"}, {"name": "m.py:E", "every": 2}]


def test_an_engine_key_at_the_top_level_is_noticed_beside_a_users_module(notices):
    assert resolve({"max_steps": 3}).Engine.max_steps != 3
    assert notices == ["The top-level key max_steps is left to your own module. The engine reads Engine.max_steps."]


def test_a_dataset_gets_its_mode_and_the_models_tokenizer():
    data = {"Eval": {"dataset": {"name": "JsonlDataset", "path": "a"}}, "Test": None}
    config = resolve({"Model": {"module": "CausalLMModule", "pretrained": "p"}, "Data": data})
    assert (list(config.Data), config.Data.Eval.dataset.mode, config.Data.Eval.dataset.tokenizer) == (
        ["Eval"],
        "Eval",
        "p",
    )
    config.Model.tokenizer = "t"
    assert resolve(config).Data.Eval.dataset.tokenizer == "t"
