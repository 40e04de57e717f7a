"""The branches that only a CUDA build takes, on the stand-in, for GPUs and Paddle releases of several ages."""

import json
import warnings
from unittest import mock

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from safetensors.numpy import load_file

from ppfleetx import log, ops
from ppfleetx.errors import ConfigError
from ppfleetx.export.folder import TensorInfo
from ppfleetx.export.tracing import flat_forward, save_program
from ppfleetx.ops import layers
from tests import standin
from tests.ops import formulas
from tests.ops.formulas import check, normal
from tests.standin import cuda
from tests.support import devices
from tests.support.exporting import export, inputs_for
from tests.support.ranks import run_ranks
from tests.support.runs import FIXTURES, run_cli, tiny_config, tiny_settings, train, write_config

needs_3_3 = pytest.mark.skipif(not hasattr(F, "rms_norm"), reason="needs Paddle 3.3")
V100, A10, H100 = (7, 0), (8, 6), (9, 0)

# Queries, keys, head size, causal, and where each row's second document starts.
FORMS = {
    "causal": (40, 40, 16, True, None),
    "bidirectional": (9, 9, 16, False, None),
    "packed after the first block of keys": (80, 80, 16, True, [70, 3]),
    "packed in an odd length": (13, 13, 16, True, [7, 3]),
    "prompts of 152 and 5 tokens": (1, 152, 16, True, [0, 147]),
    "decoding": (1, 9, 16, True, None),
    "several tokens after a cache": (3, 16, 16, True, None),
    "an odd head size and length": (33, 33, 6, True, None),
    "wide heads": (8, 16, 200, True, [10, 0]),
    "heads too wide for flash": (8, 8, 264, True, None),
}


def on_cuda(function, *arguments):
    return run_ranks(function, 1, *arguments, device="standin-cuda")[0]


def check_attention(form, precision, implementation="auto"):
    queries, keys, dim, causal, second = FORMS[form]
    random, starts = np.random.default_rng(0), None
    arrays = [normal(random, 2, queries, 4, dim), normal(random, 2, keys, 2, dim), normal(random, 2, keys, 2, dim)]
    if second:
        second = np.array(second)[:, None]
        starts = np.where(np.arange(keys - queries, keys) >= second, second, 0)
    options = {"causal": causal, "starts": None if starts is None else paddle.to_tensor(starts), "scale": 0.125}
    check(
        lambda *qkv: ops.attention(*qkv, **options, implementation=implementation),
        lambda *qkv: formulas.attention(*qkv, causal, starts, 0.125),
        arrays,
        precision,
    )


def kernels_of_each_form(capability, paddle_3_2, dtype):
    cuda.force(capability, paddle_3_2)
    kernels = {}
    for form in FORMS:
        cuda.calls.clear()
        check_attention(form, (dtype, "O2"))
        kernels[form] = set(cuda.calls)
    return kernels, " ".join(log._noticed)


@needs_3_3
@pytest.mark.parametrize(("capability", "dtype"), [(H100, "float32"), (V100, "float16")])
def test_memory_efficient_attention_is_the_formula(capability, dtype):
    kernels, _ = on_cuda(kernels_of_each_form, capability, False, dtype)
    for form in ("causal", "packed after the first block of keys", "prompts of 152 and 5 tokens"):
        assert kernels[form] == {"memory_efficient_attention"}


@pytest.mark.parametrize(("capability", "paddle_3_2", "dtype"), [(H100, False, "bfloat16"), (A10, True, "float16")])
def test_flash_attention_is_the_formula(capability, paddle_3_2, dtype):
    kernels, _ = on_cuda(kernels_of_each_form, capability, paddle_3_2, dtype)
    assert kernels["packed in an odd length"] == {"flashmask_attention"}
    for form in ("causal", "bidirectional", "prompts of 152 and 5 tokens", "several tokens after a cache"):
        assert kernels[form] == {"flash_attn"}


@pytest.mark.parametrize(("capability", "dtype"), [(H100, "float32"), (V100, "float16")])
def test_paddle_3_2_attends_without_flash_and_says_how(capability, dtype):
    kernels, notices = on_cuda(kernels_of_each_form, capability, True, dtype)
    assert not any(kernels.values()) and "needs Paddle 3.3" in notices


def refuse():
    x, half = paddle.ones([1, 4, 2, 8]), paddle.ones([1, 4, 2, 12], "float16")
    with pytest.raises(ConfigError, match="mix_precision"):
        ops.attention(x, x, x, implementation="flash")
    for refused, words in ((x, "not registered"), (half, "head size")):
        with pytest.raises(ValueError, match=words):
            F.flashmask_attention(refused, refused, refused, causal=True)
    with pytest.raises(ValueError, match="type"):
        paddle.incubate.nn.functional.fused_rotary_position_embedding(
            half, sin=x[0, :, 0, :1].tile([12]), cos=half[0, :, 0]
        )
    if hasattr(F, "rms_norm"):
        keys = paddle.ones([1, 72, 2, 8])
        for hidden in (-np.inf, np.finfo("float32").min):
            mask = paddle.to_tensor(np.where(np.arange(72) < 64, hidden, 0).reshape(1, 1, 1, 72), "float32")
            assert np.isnan(F.scaled_dot_product_attention(x[:, :1], keys, keys, mask).numpy()).all()


def test_the_formulas_fail_where_the_kernels_do():
    on_cuda(refuse)


def attend_under_a_black_list():
    for implementation in ("auto", "sdpa", "eager"):
        with mock.patch.dict(formulas.TOLERANCE, bfloat16=formulas.TOLERANCE["float32"]):
            for form in ("causal", "packed in an odd length"):
                check_attention(form, ("bfloat16", "O2", (), ["flash_attn"]), implementation)
    if hasattr(F, "rms_norm"):
        layer, x = nn.Linear(8, 8), paddle.randn([1, 8, 2, 8])
        with ops.autocast("bfloat16", black=["flash_attn"]):
            own = ops.recompute(lambda x: F.scaled_dot_product_attention(*[layer(x)] * 3), x)
        own.sum().backward()
        assert own.dtype == paddle.float32 and np.isfinite(layer.weight.grad.numpy()).all()


def test_the_black_list_keeps_attention_in_float32():
    on_cuda(attend_under_a_black_list)


def train_llama(folder):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(tiny_config(folder, FIXTURES / "llama", Global__device=standin.NAME, Engine__max_steps=1))
    return [str(warning.message) for warning in caught if "swiglu" in str(warning.message)], set(cuda.calls)


def test_llama_trains_without_a_deprecation_warning(tmp_path):
    caught, kernels = on_cuda(train_llama, tmp_path)
    assert not caught and "fused_rotary_position_embedding" in kernels


class Mixed(nn.Layer):
    def __init__(self):
        super().__init__()
        self.ours, self.theirs = layers.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = self.theirs(self.ours(x))
        return F.scaled_dot_product_attention(x, x, x)


def traced_operators(folder):
    save_program(Mixed(), flat_forward, [TensorInfo(name="x", dtype="float32", shape=[-1, 8, 2, 8])], folder / "model")
    assert not paddle.get_flags("FLAGS_use_legacy_linear")["FLAGS_use_legacy_linear"]
    spec = paddle.static.InputSpec([None, 8])
    paddle.jit.save(paddle.jit.to_static(layers.Linear(8, 8), [spec], full_graph=True), str(folder / "own"))
    programs = (json.loads((folder / name).read_text())["program"] for name in ("model.json", "own.json"))
    return [{op["#"].partition(".")[2] for op in each["regions"][0]["blocks"][0]["ops"]} for each in programs]


@needs_3_3
def test_a_traced_program_has_no_operator_that_only_cuda_has(tmp_path):
    exported, own = on_cuda(traced_operators, tmp_path)
    assert {"matmul", "softmax"} <= exported and "matmul" in own
    assert not (exported | own) & {"linear_v2", "flash_attn", "memory_efficient_attention"}


def export_gpt_to_onnx(folder):
    return export(folder, "gpt2_square", Export__onnx=True, Global__device=standin.NAME)


@pytest.mark.exhaustive
def test_gpt_converts_to_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("paddle2onnx")
    session = onnxruntime.InferenceSession(on_cuda(export_gpt_to_onnx, tmp_path) / "model.onnx")
    expected = load_file(FIXTURES / "gpt2_square/logits.safetensors")
    logits = session.run(None, dict(zip(["tokens", "ids"], inputs_for(expected["inputs"]), strict=True)))[0]
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=1e-4)


def ask_a_v100_for_bfloat16(folder):
    from ppfleetx.core import EagerEngine
    from ppfleetx.models import build_module
    from ppfleetx.serving.loading import load_generator

    cuda.force(V100)
    refused = pytest.raises(ConfigError, match=r"cannot compute in bfloat16 .* to float16, or compute in float32")
    config = tiny_config(
        folder, Global__device=standin.NAME, Engine__mix_precision={"enable": True, "dtype": "bfloat16"}
    )
    with refused:
        EagerEngine(config, build_module(config))
    with refused:
        load_generator(FIXTURES / "gpt2" / "model", dtype="bfloat16")
    with refused, ops.autocast("bfloat16"):
        pass
    assert load_generator(FIXTURES / "gpt2" / "model", dtype="float16").generate([[1, 2]])


def test_a_precision_that_the_device_lacks_is_refused_at_the_start(tmp_path):
    on_cuda(ask_a_v100_for_bfloat16, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("command", ["train", "generate", "serve"])
def test_each_command_refuses_bfloat16_on_a_device_that_paddle_does_not_know(command, tmp_path):
    devices.require("standin")
    precision = {"enable": True, "dtype": "bfloat16"}
    settings = tiny_settings(tmp_path, Global__device="standin", Engine__mix_precision=precision)
    arguments = {
        "train": ["-c", write_config(tmp_path / "config.yaml", settings), "--nproc", 2],
        "generate": [FIXTURES / "gpt2/model", "--dtype", "bfloat16", "--prompt", "Hi"],
        "serve": [FIXTURES / "gpt2/model", "--dtype", "bfloat16", "--port", 0],
    }
    result = run_cli(command, *arguments[command], variables=standin.environment(name="standin"))
    assert result.returncode == 2 and result.stderr.count("cannot compute in bfloat16") == 1, result.stderr
    assert "Traceback" not in result.stderr and "bfloat16 O2" not in result.stderr
