"""docs/migrating.md's tables of recipes and of Python names, on small recipes with PaddleFleetX's keys."""

import importlib
import pickle
import re
from pathlib import Path

import numpy as np
import paddle
import pytest

from ppfleetx import _fleetx_paths
from ppfleetx.config import get_config, resolve
from ppfleetx.config.loading import dump
from ppfleetx.config.modules import REFUSED_MODULES
from ppfleetx.core import EagerEngine
from ppfleetx.errors import ConfigError
from ppfleetx.models import build_module
from tests.models.test_fleetx_checkpoints import MODEL, save
from tests.support.encoders import save_tokenizer, write_glue
from tests.support.runs import FIXTURES, read_metrics, write_config

PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| [^|]+ \| (\d+) \| (`.+`) \| (Runs|Refused)", PAGE, re.MULTILINE)
NAMED = {result: [n for _, names, r in ROWS if r == result for n in re.findall(r"\w+", names)] for *_, result in ROWS}
KEYS = {key: value for key, value in MODEL.items() if key != "module"}
TOKENIZER = str(FIXTURES / "gpt2/model")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    np.save(root / "corpus_ids.npy", random.integers(5, 18, 2400).astype("uint16"))
    np.savez(root / "corpus_idx.npz", lens=np.full(400, 6, "int32"), docs=np.arange(0, 401, 2))
    save_tokenizer(root / "vocabulary")
    write_glue(root / "STS-B", "STSB")
    (root / "reviews").mkdir()
    (root / "reviews/train.tsv").write_text("label\ttext_a\n" + "1\t好看\n0\t坏\n" * 2, encoding="utf-8")
    (root / "reviews/dev.tsv").write_text("qid\tlabel\ttext_a\n0\t1\t好\n", encoding="utf-8")
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        (root / name).write_bytes(pickle.dumps({b"data": random.integers(0, 256, (1, 3072), "uint8"), b"labels": [9]}))
    (root / "text.txt").write_text("words to score " * 4)
    return root


def recipe(module, files, output):
    is_auto, plain = module.endswith("Auto"), module.removesuffix("Auto")
    gpt = {"name": "GPT", "vocab_size": 257, "hidden_size": 8, "num_layers": 1, "num_attention_heads": 2}
    gpt |= {"type_vocab_size": 16, "fuse_attn_qkv": True, "tokenizer": TOKENIZER}
    ernie = {"name": "Ernie", "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    ernie |= {"intermediate_size": None, "type_vocab_size": 4, "pad_token_id": 0, "use_task_id": True, "task_id": 0}
    corpus, vocabulary = {"input_dir": str(files), "split": [8, 2, 0]}, {"tokenizer_type": str(files / "vocabulary")}
    config = {
        "Global": {"device": "cpu", "local_batch_size": 2, "micro_batch_size": 1},
        "Engine": {"max_steps": 1, "eval_iters": 1, "save_load": {"output_dir": str(output)}},
        "Model": gpt,
        "Optimizer": {"name": "FusedAdamW", "lr": {"learning_rate": 0.01}},
    }
    dataset, collator = {"name": "GPTDataset", **corpus, "max_seq_len": 8}, "gpt_collate_fn"
    if plain == "GPTGenerationModule":
        config["Generation"] = {"max_dec_len": 2, "early_finish": True}
    elif plain == "GPTEvalModule":
        config["Offline_Eval"] = {"eval_path": str(files / "text.txt"), "max_seq_len": 32}
    elif plain == "GPTFinetuneModule":
        losses = {mode: {"name": "MSELoss"} for mode in ("train", "eval")}
        gpt |= {"num_classes": 1, "loss": losses, "metric": {"eval": {"name": "PearsonAndSpearman"}}}
        dataset, collator = {"name": "STSB", "root": str(files / "STS-B"), "split": "dev", "max_length": 40}, None
    elif plain == "MoEModule":
        gpt |= {"name": "MoE", "moe_configs": {"expert_mode": True, "gate": "gshard", "top_k": 2, "num_experts": 3}}
        config["Engine"]["balance_loss_weight"] = 0.5
        config["Optimizer"]["grad_clip"] = {"name": "ClipGradForMOEByGlobalNorm", "clip_norm": 1.0}
        config["Distributed"] = {"hcg": "HybridCommGroupForMoE"}
    elif plain.startswith("Ernie"):
        config["Model"], config["Global"]["binary_head"] = ernie, True
        dataset = {"name": "ErnieDataset", **corpus, **vocabulary, "max_seq_length": 16, "share_folder": False}
        collator = {"name": "ErnieCollateData", "micro_batch_size": None}
        if plain == "ErnieSeqClsModule":
            dataset = {"name": "ErnieSeqClsDataset", "dataset_type": str(files / "reviews"), **vocabulary}
            collator = {"name": "DataCollatorWithPadding"}
    elif plain == "GeneralClsModule":
        sizes = {"name": "ViT_base_patch16_384", "embed_dim": 16, "depth": 1, "num_heads": 2, "class_num": 10}
        sizes |= {"img_size": 48, "pretrained": {"prefix_path": str(FIXTURES / "fleetx/vit"), "finetune": True}}
        loss = {"name": "ViTCELoss"}
        config["Model"] = {"model": sizes, "loss": loss if is_auto else {"train": loss}}
        config["Global"]["flags"] = {"FLAGS_gemm_use_half_precision_compute_type": False}
        operations = [{"ResizeImage": {"size": 48}}, {"NormalizeImage": {"order": ""}}, {"ToCHWImage": None}]
        dataset, collator = {"name": "CIFAR10", "root": str(files), "transform_ops": operations}, None
    section = {"dataset": dataset, "loader": {"collate_fn": collator}}
    if is_auto:
        section = {"dataset": dataset, "collate_fn": collator, "sample_split": 2}
        config["Engine"]["mix_precision"] = {"enable": False, "level": "o2", "use_fp16_guard": False}
        config["Tuning"] = {"enable": True}
    config["Model"]["module"] = module
    return config | {"Data": {"Train": section, "Eval": section}}


def test_the_counts_add_up_and_no_refusal_is_missing():
    totals = [sum(int(count) for count, _, found in ROWS if found == result) for result in ("Runs", "Refused")]
    assert "76 recipes, {} run, {} are refused by name, and {} name".format(*totals, 76 - sum(totals)) in PAGE
    assert REFUSED_MODULES.keys() <= set(NAMED["Refused"])


@pytest.mark.parametrize("module", NAMED["Runs"])
def test_each_recipe_that_runs_takes_a_step(tmp_path, files, notices, module):
    config = get_config(write_config(tmp_path / "recipe.yaml", recipe(module, files, tmp_path / "run")))
    assert any(f"{module} runs as" in notice for notice in notices) == module.endswith("Auto")
    (tmp_path / "again.yaml").write_text(dump(config))
    assert get_config(tmp_path / "again.yaml") == config
    engine = EagerEngine(config, build_module(config))
    engine.fit()
    (step,), record, spec = read_metrics(tmp_path / "run"), engine.evaluate(), engine.module.model.spec
    assert step["step"] == 1 and step["grad_norm"] > 0 and record["loss"] > 0
    if module == "MoEModule":
        assert (spec.num_experts, spec.num_experts_per_tok, spec.router_aux_loss_coef) == (3, 2, 0.5)
        assert step["balance_loss"] > 0 and any("gshard runs as top-2" in notice for notice in notices)
    elif module.startswith("ErnieModule"):
        assert step["loss"] == pytest.approx(step["masked_loss"] + step["binary_loss"])
        assert (spec.name, spec.num_layers, spec.ffn_hidden_size) == ("ERNIE", 1, 32)
    elif module.startswith("General"):  # Ten sigmoids of a classifier that starts at zero.
        assert step["loss"] == pytest.approx(10 * np.log(2))
    elif module.startswith(("ErnieSeq", "GPTFine")):
        assert ("matthews" if module.startswith("Ernie") else "spearman") in record


@pytest.mark.parametrize("name", NAMED["Refused"])
def test_each_refusal_names_what_is_not_implemented(name):
    config = {"Model": {"module": name, "its_own_key": 1}}
    if not name.endswith("Module"):
        switch = {"enable": True}
        config = {"Model": {"module": "GPTModule"}, name: {"Prune": switch} if name == "Compress" else switch}
    with pytest.raises(ConfigError, match=f"{name}.* is not implemented"):
        resolve(config)


def test_the_stock_gpt_settings_get_one_warning_that_names_each(tmp_path, files, notices):
    config = recipe("GPTModule", files, tmp_path / "run")
    config["Model"] |= {"fused_linear": False, "scale_qk_by_layer_num": True, "fused_softmax_with_triangular": True}
    config["Distributed"] = {"fuse_sequence_parallel_allreduce": False}
    precision = {"enable": True, "dtype": "bfloat16", "custom_white_list": ["lookup_table", "lookup_table_v2"]}
    config["Engine"] |= {"num_train_epochs": 1, "eval_freq": 1, "mix_precision": precision}
    config["Global"]["local_batch_size"] = 7  # Leaves a short last batch.
    config["Data"]["Train"] |= {"sampler": {"shuffle": False, "drop_last": True}, "loader": {"return_list": False}}
    config["Data"]["Eval"] = config["Data"]["Train"]
    config = get_config(write_config(tmp_path / "recipe.yaml", config))
    EagerEngine(config, build_module(config)).fit()
    (summary,) = notices
    assert summary.startswith("12 settings from PaddleFleetX have no effect")
    assert re.findall(r"[A-Z]\w+(?:\.\w+)+", summary) == [
        "Data.Eval.loader.return_list",
        "Data.Eval.sampler.drop_last",
        "Data.Train.loader.return_list",
        "Data.Train.sampler.shuffle",
        "Distributed.fuse_sequence_parallel_allreduce",
        "Engine.mix_precision.custom_white_list",
        "Engine.num_train_epochs",
        "Model.fuse_attn_qkv",
        "Model.fused_linear",
        "Model.fused_softmax_with_triangular",
        "Model.scale_qk_by_layer_num",
        "Model.type_vocab_size",
    ]


def test_compression_that_is_switched_off_is_no_obstacle():
    off = {"pretrained": None, "Quantization": {"enable": False, "weight_bits": 8}}
    assert "Compress" not in resolve({"Model": {"module": "GPTModule"}, "Compress": off})


def test_glue_starts_from_a_gpt_file_named_without_its_ending(tmp_path, files, notices):
    old = save(tmp_path / "old")
    config = recipe("GPTFinetuneModule", files, tmp_path / "run")
    config["Model"] |= KEYS | {"pretrained": str(old / "model")}
    weights = EagerEngine(config, build_module(config), mode="eval").learner.whole_weights()
    saved = paddle.load(str(old / "model.pdparams"))["gpt.decoder.layers.1.linear2.weight"]
    np.testing.assert_array_equal(weights["layers.1.mlp.down.weight"], saved)
    assert "The pretrained weights lack score.weight, which start from their initialisers." in notices


def test_a_script_without_an_engine_generates_from_its_checkpoint(tmp_path, files):
    config = recipe("GPTGenerationModule", files, tmp_path / "run")
    config["Model"] |= KEYS
    config["Engine"]["save_load"]["ckpt_dir"] = str(old := save(tmp_path / "old"))
    module = build_module(config)
    module.generate("Hi")
    saved = paddle.load(str(old / "model.pdparams"))["gpt.decoder.norm.weight"]
    np.testing.assert_array_equal(module.model.norm.weight, saved)


# Python


def test_every_name_works_or_is_refused_as_the_page_says():
    table = PAGE.partition("| Under")[2].partition("\n\n")[0]
    listed = re.findall(r"[\w.]+", " ".join(re.findall(r"^\| (`.+?`) \|", table, re.MULTILINE)))
    refusing = set()
    for path, names in (_fleetx_paths.PATHS | _fleetx_paths.FURTHER_NAMES).items():
        module = importlib.import_module(f"ppfleetx.{path}")
        for name in names:
            found = getattr(module, name)
            assert callable(found), name
            if isinstance(found, _fleetx_paths.Refused):
                refusing.add(next(page for page in listed if f"{path}.".startswith(f"{page}.")))
                for use in (found, lambda found=found: found.from_pretrained):
                    with pytest.raises(ConfigError, match=f"{name} is not implemented"):
                        use()
    assert refusing == set(listed)


def test_the_scripts_names_do_their_work(tmp_path, files):
    from ppfleetx.core import AutoEngine
    from ppfleetx.data import build_auto_dataset, sampler, tokenizers
    from ppfleetx.optims import grad_clip, lr_scheduler, optimizer
    from ppfleetx.utils import check, config, device, log

    settings = config.get_auto_config(write_config(tmp_path / "c.yaml", recipe("GPTModuleAuto", files, tmp_path)))
    engine = AutoEngine(configs=settings, module=build_module(settings))
    engine.fit(train_dataset=build_auto_dataset(settings.Data, "Train"), valid_dataset=None, epoch=1)
    assert engine.progress.step == 1

    tokenizer = tokenizers.GPTTokenizer.from_pretrained(TOKENIZER)
    fields = tokenizer("Hi!", padding=True, return_attention_mask=True)
    assert tokenizer.convert_ids_to_string(fields["input_ids"]) == "Hi!" and tokenizer.eos_token_id == 256
    assert fields["attention_mask"] == [1, 1, 1]
    ids, labels = sampler.Tuple(sampler.Stack(), sampler.Stack(dtype="float32"))([([1, 2], 0), ([3, 4], 1)])
    assert ids.tolist() == [[1, 2], [3, 4]] and labels.dtype == "float32"

    schedule = lr_scheduler.MultiStepDecay(0.5, 10, 3, milestones=[1])
    layer = paddle.nn.Linear(1, 1, paddle.nn.initializer.Constant(1.0), paddle.nn.initializer.Constant(1.0))
    adamw = optimizer.FusedAdamW(schedule, layer.parameters(), grad_clip.ClipGradByGlobalNorm(1.0), weight_decay=0.2)
    (layer(paddle.ones([1, 1])) * 0).backward()
    adamw.step()
    schedule.step()
    assert (layer.weight.item(), layer.bias.item(), schedule()) == pytest.approx((0.9, 1, 0.05))
    check.check_version()
    device.synchronize()
    assert log.convert_timestamp_to_data(3661.5) == "1:01:01" and log.get_timestamp() > 0
