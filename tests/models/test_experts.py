"""The families with experts, ERNIE 4.5, Gemma 3 and YaRN, in one process."""

import json
import shutil

import numpy as np
import paddle
import pytest

from ppfleetx.config import resolve
from ppfleetx.errors import CheckpointError, ConfigError, RunError
from ppfleetx.generation import Generator
from ppfleetx.models import build_module
from ppfleetx.models.common.rotary import attention_factor, frequencies
from ppfleetx.models.hf.convert import convert_to_hf
from ppfleetx.models.hf.loading import load_language_model
from ppfleetx.models.hf.pretrained import Pretrained
from ppfleetx.serving import load_generator
from tests.gpu.test_mistral import assert_greedy_tokens
from tests.models.helpers import (
    FIXTURES,
    WITH_EXPERTS,
    edited,
    engine_for,
    folder,
    module_for,
    recipe,
    sample,
    train,
)
from tests.support.snapshots import read_all

NAMES = [*WITH_EXPERTS, "ernie4_5", "gemma3"]
SIZES = {"vocab_size": 257, "hidden_size": 16, "num_layers": 4, "num_attention_heads": 2, "initializer_range": 0.2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "beta_fast": 2.0}
FROM_SCRATCH = {
    "Mixtral": {"num_experts": 3, "rope_scaling": YARN},
    "Qwen3-MoE": {"dense_layers": [2], "moe_ffn_hidden_size": 8, "norm_topk_prob": False},
    "Ernie4.5": {"attention_bias": True},
    "Ernie4.5-MoE": {"dense_layers": [0, 2], "num_shared_experts": 1, "router_bias_update_rate": 0.05},
    "Gemma3": {"full_attention_layers": [1], "sliding_window": 4, "rope_scaling": {"rope_type": "linear", "factor": 2}},
    "GPT": {"num_experts": 4, "dense_layers": [1], "router_bias_update_rate": 0.05},
}


def from_scratch(output, name, steps=2, **keys):
    return recipe(output, steps=steps, pretrained=None, name=name, **SIZES | keys)


@pytest.mark.parametrize("name", NAMES)
def test_greedy_tokens_are_those_of_transformers(name):
    assert_greedy_tokens(Generator(load_language_model(folder(name))[0]), name)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_an_export_generates_them_too(tmp_path, name):
    engine_for(recipe(tmp_path, name, sections={"Export": {"onnx": name == "ernie4_5_moe"}}), "export").export()
    assert_greedy_tokens(load_generator(tmp_path / "export"), name)


@pytest.mark.parametrize("name", FROM_SCRATCH)
def test_a_checkpoint_describes_a_new_model_whole(tmp_path, name):
    config = from_scratch(tmp_path, name, steps=1, **FROM_SCRATCH[name])
    train(config)
    spec, saved = build_module(config).model.spec, Pretrained(tmp_path).spec
    assert saved.architecture() == spec.architecture()
    assert [saved.block(index) for index in range(4)] == [spec.block(index) for index in range(4)]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in FROM_SCRATCH if name != "GPT"])
def test_transformers_runs_a_model_that_was_trained_from_scratch(tmp_path, name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    train(from_scratch(tmp_path / "run", name, **FROM_SCRATCH[name]))
    convert_to_hf(str(tmp_path / "run"), tmp_path / "out")
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    ids = sample("llama")["inputs"]
    ours = load_language_model(tmp_path / "run")[0](paddle.to_tensor(ids)).numpy()
    np.testing.assert_allclose(ours, theirs(torch.tensor(ids)).logits.detach().numpy(), atol=1e-4, rtol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"truncate": False, "beta_fast": 16, "beta_slow": 2},
        {"attention_factor": 1.5},
        {"mscale": 0.7, "mscale_all_dim": 2},
    ],
)
def test_yarn_at_a_published_size_is_that_of_transformers(options):
    transformers = pytest.importorskip("transformers")
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768, **options}
    config = transformers.Qwen3Config(max_position_embeddings=131072, rope_parameters={"rope_theta": 1e6, **scaling})
    radians, factor = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["yarn"](config)
    np.testing.assert_allclose(frequencies(128, 1e6, scaling), radians.numpy(), rtol=1e-6)
    assert attention_factor(scaling) == pytest.approx(factor)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("qwen3_moe", {"num_hidden_layers": 1, "head_dim": 128, "norm_topk_prob": True}),
        ("ernie4_5", {"num_hidden_layers": 2}),
        ("gemma3_text", {"num_hidden_layers": 6, "hidden_size": 640, "intermediate_size": 2048, "sliding_window": 512}),
    ],
)
def test_layers_of_published_widths_read_a_page_as_transformers_does(tmp_path, kind, sizes):
    """Random weights, and a token for each byte."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, vocab_size=256, **sizes)
    )
    theirs.eval().save_pretrained(tmp_path / "model")
    ids = np.array([list((FIXTURES.parents[1] / "LICENSE").read_bytes()[1000:1600])])
    with torch.no_grad(), paddle.no_grad():
        wanted = theirs(torch.tensor(ids)).logits.numpy()
        del theirs
        found = load_language_model(tmp_path / "model")[0](paddle.to_tensor(ids)).numpy()
    shutil.rmtree(tmp_path / "model")
    np.testing.assert_allclose(found, wanted, atol=1e-4, rtol=0)


def test_a_gpt_with_experts_is_not_converted(tmp_path):
    train(from_scratch(tmp_path / "run", "GPT", steps=1, num_experts=2))
    with pytest.raises(CheckpointError, match="GPT with experts"):
        convert_to_hf(str(tmp_path / "run"), tmp_path / "out")


def test_a_published_balance_loss_counts_only_with_output_router_logits(tmp_path):
    for on in (False, True):
        source = edited(tmp_path / str(on), "mixtral", output_router_logits=on, router_aux_loss_coef=0.02)
        assert Pretrained(source).spec.router_aux_loss_coef == 0.02 * on
        convert_to_hf(str(source), out := tmp_path / f"{on}-out")
        written = json.loads((out / "config.json").read_text())
        assert (written["output_router_logits"], written["router_aux_loss_coef"]) == (on, 0.02)


def test_evaluation_has_no_balance_loss(tmp_path):
    config = recipe(tmp_path, "mixtral", steps=1, router_aux_loss_coef=0.5)
    config["Data"]["Eval"] = config["Data"]["Train"]
    evaluated = engine_for(config, "eval").evaluate()["loss"]
    (record,) = train(config)
    assert record["balance_loss"] > 2 and record["loss"] == pytest.approx(evaluated + 0.5 * record["balance_loss"])


def test_an_update_that_is_skipped_leaves_the_biases(tmp_path):
    def poisoned(tensors):
        return tensors | {"model.layers.0.input_layernorm.weight": np.full(16, np.inf, "float32")}

    source = edited(tmp_path, "ernie4_5_moe", poisoned)
    engine = engine_for(recipe(tmp_path / "run", "ernie4_5_moe", pretrained=source, router_bias_update_rate=0.1))
    with pytest.raises(RunError, match="finite"):
        engine.fit()
    name = "layers.1.mlp.router.bias"
    np.testing.assert_array_equal(engine.learner.whole_weights()[name], read_all(Pretrained(source).weights())[name])


def test_a_released_gpt_with_experts_opens():
    model, _ = load_language_model(FIXTURES / "experts_v1")
    wanted = np.array(json.loads((FIXTURES / "experts_v1/expected.json").read_text()))
    np.testing.assert_allclose(model(paddle.to_tensor([[1, 2, 3]])).numpy(), wanted, atol=1e-5)


def test_lora_leaves_the_experts_and_their_biases(tmp_path):
    train(recipe(tmp_path, "ernie4_5_moe", steps=2, lora={"rank": 2}, router_bias_update_rate=0.1))
    before, after = (read_all(Pretrained(source).weights()) for source in (folder("ernie4_5_moe"), tmp_path))
    changed = {name.split(".", 2)[2] for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {f"{name}.weight" for name in ("attention.qkv", "attention.out", "mlp.up", "mlp.down")}


def test_flops_count_the_chosen_and_the_shared_experts_and_the_router(tmp_path):
    rows = [np.zeros((1, 9), "int64"), np.arange(9)[None]]
    keys = {"num_experts": 8, "moe_ffn_hidden_size": 4, "num_shared_experts": 1, "dense_layers": [0]}
    sparse = build_module(from_scratch(tmp_path, "Ernie4.5-MoE", ffn_hidden_size=12, **keys))
    dense = build_module(from_scratch(tmp_path, "Ernie4.5", ffn_hidden_size=12))
    # For 8 scored tokens, three routers of 16 by 8, at 6 FLOPs a weight.
    assert sparse.count_flops(rows) - dense.count_flops(rows) == 8 * 3 * 16 * 8 * 6


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma3"])
def test_the_first_layer_alone_can_be_kept(tmp_path, name):
    spec = module_for(recipe(tmp_path, name, num_layers=1)).model.spec
    assert spec.block(0).window == Pretrained(folder(name)).spec.block(0).window and spec.num_layers == 1


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("GPT", {"num_experts": 2, "num_experts_per_tok": 3}, "at most Model.num_experts"),
        ("GPT", {"router_aux_loss_coef": 0.1}, "needs experts"),
        ("GPT", {"num_experts": 2, "dense_layers": [4]}, "names layer 4"),
        ("Llama", {"num_experts": 2}, "num_experts"),
        ("Mixtral", {"num_experts": 0}, "1 or more"),
        ("Mixtral", {"router_bias_update_rate": 0.1}, "Ernie4.5-MoE"),
        ("Qwen3-MoE", {"num_shared_experts": 1}, "num_shared_experts"),
        ("Ernie4.5-MoE", {"dense_layers": [1]}, "every n-th layer"),
        ("Ernie4.5", {"attention_bias": True, "mlp_bias": False}, "everywhere or nowhere"),
        ("Llama", {"rope_scaling": {"rope_type": "linear", "factor": 2, "beta_fast": 8}}, "beta_fast is no key"),
    ],
)
def test_a_model_that_cannot_be_is_refused(tmp_path, name, keys, message):
    with pytest.raises(ConfigError, match=message):
        build_module(from_scratch(tmp_path, name, **keys))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mixtral", {"router_jitter_noise": 0.1}),
        ("qwen3_moe", {"use_sliding_window": True}),
        ("qwen3_moe", {"mlp_only_layers": "1"}),
        ("ernie4_5_moe", {"use_bias": True}),
        ("gemma3", {"final_logit_softcapping": 30.0}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"layer_types": ["full_attention"]}),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, name, changes):
    with pytest.raises(CheckpointError, match=next(iter(changes))):
        Pretrained(edited(tmp_path, name, **changes))


def test_another_architecture_is_refused_with_those_that_work(tmp_path):
    with pytest.raises(CheckpointError, match=r"olmoe.*mixtral, qwen3_moe, ernie4_5, ernie4_5_moe, gemma3_text"):
        Pretrained(edited(tmp_path, "mixtral", model_type="olmoe"))


@pytest.mark.parametrize(
    ("layout", "ranks", "message"),
    [({"ep_degree": 2, "mp_degree": 2}, 2, "must divide the 1 data rank"), ({"ep_degree": 4}, 4, "num_experts is 6")],
)
def test_an_ep_degree_that_cannot_be_is_refused_with_the_config(tmp_path, layout, ranks, message):
    with pytest.raises(ConfigError, match=message):
        resolve(from_scratch(tmp_path, "Mixtral", micro=2, num_experts=6) | {"Distributed": layout}, world_size=ranks)
