import json

import numpy as np
import paddle
import pytest

from ppfleetx.checkpoint.tensorfile import TensorFile
from ppfleetx.distributed.slices import Box
from ppfleetx.errors import CheckpointError, ConfigError
from ppfleetx.models.hf.loading import load_language_model
from ppfleetx.models.hf.pretrained import Pretrained
from tests.models.helpers import LANGUAGE_MODELS, edited, folder, module_for, recipe, sample
from tests.support.snapshots import read_all


def logits_of(model, fixture):
    return model(paddle.to_tensor(sample(fixture)["inputs"])).numpy()


def assert_loads_as(source, fixture):
    np.testing.assert_allclose(logits_of(load_language_model(source)[0], fixture), sample(fixture)["logits"], atol=2e-5)


@pytest.mark.parametrize("fixture", LANGUAGE_MODELS)
def test_logits_match_transformers(fixture):
    assert_loads_as(folder(fixture), fixture)


@pytest.mark.parametrize("fixture", ["gpt2", "llama3", "vit"])
def test_a_region_is_read_without_the_rest(fixture, monkeypatch):
    source = Pretrained(folder(fixture)).weights()
    arrays, sizes, read = read_all(source), [], TensorFile.read
    monkeypatch.setattr(TensorFile, "read", lambda file, name, box: sizes.append(box.size) or read(file, name, box))
    random = np.random.default_rng(0)
    for name, array in arrays.items():
        edges = [np.sort(random.choice(length + 1, 2, replace=False)).tolist() for length in array.shape]
        box = Box(tuple(start for start, _ in edges), tuple(stop - start for start, stop in edges))
        sizes.clear()
        np.testing.assert_array_equal(source.read(name, box), box.cut(array))
        assert sum(sizes) == box.size or name == "embeddings.patches.weight"


def test_gpt2_as_it_was_first_published(tmp_path):
    def unprefixed(tensors):
        return {name.removeprefix("transformer."): array for name, array in tensors.items()} | {
            "h.0.attn.bias": np.ones((1, 1, 64, 64), np.float32)
        }

    assert_loads_as(edited(tmp_path, "gpt2", unprefixed, n_ctx=64, tie_word_embeddings=None), "gpt2")


@pytest.mark.parametrize("keep", [True, False])
def test_a_tied_head_may_be_stored_too_or_in_place_of_the_embedding(tmp_path, keep):
    def with_head(tensors):
        table = (tensors.get if keep else tensors.pop)("model.embed_tokens.weight")
        return tensors | {"lm_head.weight": table}

    assert_loads_as(edited(tmp_path, "qwen2", with_head), "qwen2")


def test_the_oldest_spelling_of_scaling_and_an_unused_window(tmp_path):
    older = {"rope_parameters": None, "rope_theta": 100, "rope_scaling": {"type": "linear", "factor": 2}}
    assert_loads_as(edited(tmp_path, "qwen2", sliding_window=4, **older), "qwen2")


@pytest.mark.parametrize(
    ("fixture", "changes"),
    [
        ("gpt2", {"model_type": "mistral"}),
        ("gpt2", {"architectures": ["GPT2ForTokenClassification"]}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"scale_attn_weights": False}),
        ("gpt2", {"add_cross_attention": True}),
        ("gpt2", {"activation_function": "mish"}),
        ("gpt2", {"pruned_heads": {"0": [1]}}),
        ("gpt2", {"n_head": "four"}),
        ("gpt2", {"n_head": 5}),
        ("llama", {"quantization_config": {"bits": 4}}),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}}),
        ("llama", {"rope_parameters": {"rope_type": "longrope", "factor": 4}}),
        ("llama", {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 2}}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"sliding_window": 8}),
        ("llama", {"hidden_size": None}),
        ("llama", {"tie_word_embeddings": True}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("vit", {"image_size": [12, 8]}),
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, fixture, changes):
    with pytest.raises(CheckpointError, match=next(iter(changes))):
        Pretrained(edited(tmp_path, fixture, **changes)).weights()


def test_an_unknown_key_gets_a_notice_and_known_ones_none(tmp_path, notices):
    for fixture in [*LANGUAGE_MODELS, "vit"]:
        Pretrained(folder(fixture))
    assert not notices
    Pretrained(edited(tmp_path, "llama", logit_scale=2))
    assert "logit_scale" in notices[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 5}, "lacks weights .*model.layers.4"),
        ({"num_hidden_layers": 3}, "no place: model.layers.3"),
        ({"attention_bias": True}, "q_proj.bias"),
        ({"intermediate_size": 64}, r"gate_proj.weight has shape \[72, 32\], but its config.json calls for \[64, 32\]"),
    ],
)
def test_weights_that_disagree_with_their_config_are_refused(tmp_path, changes, message):
    with pytest.raises(CheckpointError, match=message):
        load_language_model(edited(tmp_path, "llama", **changes))


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "neither a config.json nor a checkpoint"),
        ("config.json", "{\n,", "line 2"),
        ("model.safetensors.index.json", None, "pytorch_model.bin"),
        ("model.safetensors.index.json", json.dumps({"weight_map": {"a": "../config.json"}}), "not in that folder"),
        ("model-00002-of-00002.safetensors", None, "model-00002-of-00002.safetensors, which is not"),
        ("model-00002-of-00002.safetensors", "version https://git-lfs", "not a complete safetensors file"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, file, content, message):
    source = edited(tmp_path, "llama3")
    (source / file).unlink() if content is None else (source / file).write_text(content)
    with pytest.raises(CheckpointError, match=message):
        load_language_model(source)


def test_whole_numbers_are_not_taken_for_weights(tmp_path):
    source = edited(tmp_path, "llama", lambda tensors: tensors | {"model.norm.weight": np.ones(32, np.int8)})
    with pytest.raises(CheckpointError, match=r"model\.norm\.weight is stored as I8"):
        load_language_model(source)


def test_text_ends_at_every_end_token_that_the_folder_names(tmp_path):
    source = edited(tmp_path, "llama", eos_token_id=3)
    (source / "generation_config.json").write_text('{"eos_token_id": [3, 9]}')
    assert load_language_model(source)[0].spec.eos_ids == (3, 9, 256)


@pytest.mark.parametrize("fixture", ["gpt2", "llama"])
def test_new_tokens_get_the_mean_logit(tmp_path, fixture):
    keys = {"vocab_size_divisible_unit": 64, "tie_word_embeddings": False, "max_position_embeddings": 40}
    logits, known = logits_of(module_for(recipe(tmp_path, fixture, **keys)), fixture), sample(fixture)["logits"]
    np.testing.assert_allclose(logits[..., :257], known, atol=2e-5)
    np.testing.assert_allclose(logits[..., 257:], known.mean(-1, keepdims=True).repeat(63, -1), atol=2e-5)


def test_fewer_layers_keep_the_first(tmp_path, notices):
    kept = module_for(recipe(tmp_path, num_layers=2)).model.state_dict()
    trained = read_all(Pretrained(folder("gpt2")).weights())
    np.testing.assert_array_equal(kept["layers.1.mlp.up.weight"].numpy(), trained["layers.1.mlp.up.weight"])
    assert "layers.2.mlp.up.weight" not in kept
    assert "first 2 of the 4" in notices[0]


@pytest.mark.parametrize(
    "keys", [{"ffn_hidden_size": 8}, {"num_layers": 5}, {"vocab_size": 200}, {"max_position_embeddings": 65}]
)
def test_sizes_that_the_weights_cannot_follow_are_refused(tmp_path, keys):
    with pytest.raises(ConfigError, match=f"Model.{next(iter(keys))} is .* pretrained weights"):
        module_for(recipe(tmp_path, **keys))


def test_a_tied_head_that_differs_in_any_row_is_refused(tmp_path):
    def with_head(tensors):
        head = tensors["transformer.wte.weight"].copy()
        head[-1] += 1
        return tensors | {"lm_head.weight": head}

    with pytest.raises(CheckpointError, match="differs from the embedding"):
        Pretrained(edited(tmp_path, "gpt2", with_head)).weights()


def test_scaling_in_the_old_spelling_cannot_hide_the_base_in_the_new(tmp_path):
    both = {"rope_parameters": {"rope_theta": 100}, "rope_scaling": {"type": "linear", "factor": 2}}
    with pytest.raises(CheckpointError, match=r"would be 10000\.0 and not 100"):
        Pretrained(edited(tmp_path / "lost", "qwen2", **both))
    assert_loads_as(edited(tmp_path / "kept", "qwen2", rope_theta=100, **both), "qwen2")


def test_llama3_scaling_needs_its_factors_in_order(tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 4, "high_freq_factor": 1}
    with pytest.raises(CheckpointError, match="low_freq_factor must be less"):
        Pretrained(edited(tmp_path, "llama", rope_parameters=scaling))


@pytest.mark.parametrize(
    ("problem", "remedy"),
    [
        ("multi_label_classification", {"loss": {"train": {"name": "ViTCELoss"}}}),
        ("regression", {"model": {"class_num": 3}}),
        ("regression", {"model": {"representation_size": 5}}),
    ],
)
def test_a_head_that_is_no_softmax_is_not_taken_for_one(tmp_path, problem, remedy):
    source = edited(tmp_path, "vit", problem_type=problem)
    with pytest.raises(ConfigError, match=problem):
        module_for(recipe(tmp_path / "out", "vit", pretrained=source))
    spec = module_for(recipe(tmp_path / "out", "vit", pretrained=source, **remedy)).model.spec
    assert ("problem_type" in spec.carried) == ("loss" in remedy)
