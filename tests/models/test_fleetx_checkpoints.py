"""The checkpoints are the GPT-2 fixture under PaddleFleetX's names, so transformers' loss is the answer."""

import os
import pickle

import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

from ppfleetx.config import resolve
from ppfleetx.data import build_dataloader
from ppfleetx.distributed.slices import Box
from ppfleetx.errors import CheckpointError
from ppfleetx.models import build_module
from ppfleetx.models.gpt.fleetx import as_float32, load_arrays
from tests.models.helpers import engine_for, expected, folder, recipe
from tests.support.snapshots import read_all

MODEL = {
    "module": "GPTModule",
    "pretrained": None,
    "vocab_size": 257,
    "hidden_size": 32,
    "num_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
PARTS = {"ln_1": "norm1", "attn.c_proj": "self_attn.out_proj", "ln_2": "norm2", "mlp.c_fc": "linear1"}
PARTS["mlp.c_proj"] = "linear2"


def units(fused, rows):
    """The embeddings, each layer and the last norm."""
    gpt2 = {name.removeprefix("transformer."): t for name, t in load_file(folder("gpt2") / "model.safetensors").items()}
    table = np.pad(gpt2["wte.weight"], [(0, rows - 257), (0, 0)], constant_values=1)
    yield {"word_embeddings.weight": table, "position_embeddings.weight": gpt2["wpe.weight"]}
    for index in range(4):
        layer = {}
        for kind in ("weight", "bias"):
            layer |= {f"{theirs}.{kind}": gpt2[f"h.{index}.{name}.{kind}"] for name, theirs in PARTS.items()}
            qkv = gpt2[f"h.{index}.attn.c_attn.{kind}"]
            if fused:
                by_head = qkv.reshape(*qkv.shape[:-1], 3, 4, 8).swapaxes(-2, -3)
                layer[f"self_attn.qkv_proj.{kind}"] = by_head.reshape(qkv.shape)
            else:
                layer |= {f"self_attn.{p}_proj.{kind}": t for p, t in zip("qkv", np.split(qkv, 3, -1), strict=True)}
        yield layer
    yield {"norm.weight": gpt2["ln_f.weight"], "norm.bias": gpt2["ln_f.bias"]}


def part_of(name, array, rank, degree):
    if name in ("word_embeddings.weight", "self_attn.out_proj.weight", "linear2.weight"):
        return np.split(array, degree)[rank]
    by_column = name.startswith(("self_attn.q", "self_attn.k", "self_attn.v", "linear1"))
    return np.split(array, degree, -1)[rank] if by_column else array


def save(path, fused=True, mp=1, pp=1, interleaved=False):
    every = list(units(fused, 257 if mp == 1 else 512))
    for rank, stage in np.ndindex(mp, pp):
        if pp == 1:
            prefixes = ["gpt.embeddings.", *(f"gpt.decoder.layers.{index}." for index in range(4)), "gpt.decoder."]
        elif interleaved:
            prefixes = [["0.0.", "0.1.", None, "3.0.", None, None], [None, None, "2.0.", None, "4.0.", "4.1."]][stage]
        else:
            prefixes = [f"{index}." if index and index // 3 == stage else None for index in range(6)]
        named = [(prefix, unit) for prefix, unit in zip(prefixes, every, strict=True) if prefix]
        if pp > 1:
            untrained = {"position_embeddings.weight": np.zeros((64, 32), np.float32)} if stage else {}
            named.append(("shared_layers.embed.", every[0] | untrained))
        state = {
            prefix + name: paddle.to_tensor(part_of(name, array, rank, mp).copy())
            for prefix, unit in named
            for name, array in unit.items()
        }
        for sharding in range(1 if mp == pp == 1 else 2):
            place = "" if mp == pp == 1 else f"mp_{rank:02}_sharding_{sharding:02}_pp_{stage:02}"
            paddle.save(state, str(path / place / "model.pdparams"))
    return path


def weights_in(path, **keys):
    return read_all(build_module(recipe(path / "out", **MODEL | keys)).foreign_weights(path))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("layout", [{}, {"mp": 2}, {"mp": 2, "pp": 2}, {"pp": 2, "interleaved": True}], ids=str)
def test_every_form_gives_the_loss(tmp_path, fused, layout):
    saved = save(tmp_path / "epoch_0_step_9", fused, **layout)
    config = resolve(recipe(tmp_path / "out", save_load={"ckpt_dir": str(saved)}, **MODEL))
    result = engine_for(config, "eval").evaluate(valid_data_loader=build_dataloader(config.Data, "Train"))
    assert result["loss"] == pytest.approx(expected("gpt2")["sgd"]["loss"][0], rel=1e-5)


def test_fused_columns_can_be_read_from_any_point(tmp_path):
    source = build_module(recipe(tmp_path / "out", **MODEL)).foreign_weights(save(tmp_path, mp=2))
    wanted = load_file(folder("gpt2") / "model.safetensors")["transformer.h.1.attn.c_attn.weight"]
    np.testing.assert_array_equal(
        source.read("layers.1.attention.qkv.weight", Box((3, 13), (5, 62))), wanted[3:8, 13:75]
    )


def test_a_padded_model_takes_an_unpadded_checkpoint(tmp_path):
    table = weights_in(save(tmp_path), vocab_size_divisible_unit=128)["embeddings.tokens.weight"]
    np.testing.assert_allclose(table[257:], np.tile(table[:257].mean(0), (127, 1)), atol=1e-6)


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"num_layers": 3}, "layers.3"), ({"vocab_size": 100}, "word_embeddings"), ({"name": "Llama"}, "only a GPT")],
)
def test_another_model_is_refused(tmp_path, keys, message):
    with pytest.raises(CheckpointError, match=message):
        weights_in(save(tmp_path), **keys)


def test_a_missing_rank_is_named(tmp_path):
    (save(tmp_path, mp=2, pp=2) / "mp_01_sharding_00_pp_00/model.pdparams").unlink()
    with pytest.raises(CheckpointError, match="mp_01_sharding_00_pp_00"):
        weights_in(tmp_path)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_what_paddle_saves_is_read(tmp_path, dtype, protocol):
    tensors = {"small": paddle.randn([3]).astype(dtype), "large": paddle.randn([300, 200]).astype(dtype)}
    paddle.save(tensors, str(tmp_path / "file"), protocol=protocol)
    for name, array in load_arrays(tmp_path / "file").items():
        np.testing.assert_array_equal(as_float32(array), tensors.pop(name).astype("float32").numpy())
    assert not tensors


def test_a_pickle_cannot_run_code_or_hold_objects(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    whole_file = pickle.dumps({"weight": np.zeros(9000, np.float32)})
    for content, message in [
        (pickle.dumps({"weight": MakesFolder()}), "mkdir, and only arrays are read"),
        (pickle.dumps({"weight": np.array([None])}), "no weight"),
        (whole_file[:-100], "cut short"),
        (b"", "cut short"),
    ]:
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(CheckpointError, match=message):
            load_arrays(tmp_path / "file")
    assert not (tmp_path / "made").exists()
