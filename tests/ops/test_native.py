"""Threads, other instruction sets, building, and doing without."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest

from ppfleetx import device, ops
from ppfleetx.errors import ConfigError
from ppfleetx.ops import functional, loss
from ppfleetx.ops.native import build, library
from tests.ops import formulas
from tests.ops.formulas import normal

LENGTH, IDS = 401, np.random.default_rng(0).integers(0, 211, (1, 401))
ANGLES = np.random.default_rng(0).uniform(0, 7, (1, LENGTH, 13))


def model(table, scale, qkv, up, bias):
    """Every differentiable kernel, on shapes large enough to be shared among threads."""
    x = functional.embedding(paddle.to_tensor(IDS), table)
    normed = functional.norm(x, None, scale, None, 1e-5, True)[0]
    attended = ops.self_attention(ops.linear(normed, qkv), 6, 2, rotary=formulas.cos_and_sin(ANGLES))
    normed, x = functional.norm(attended, x, scale, None, 1e-5, False)
    x = ops.add(ops.swiglu(ops.linear(normed, up, bias, "gelu")), x)
    heads = x.reshape([1, LENGTH, 6, 26])
    decoded = ops.linear(ops.attention(heads[:, -3:], heads, heads).flatten(2), up)
    return loss.cross_entropy(x, table, paddle.to_tensor(IDS), None, None, 200), decoded


def formula(table, scale, qkv, up, bias):
    x = table[paddle.to_tensor(IDS)]
    q, k, v = (formulas.norm(x, scale, None, 1e-5, True) @ qkv).reshape([1, LENGTH, 10, 26]).split([6, 2, 2], axis=2)
    x = x + formulas.attention(formulas.rotary(q, ANGLES), formulas.rotary(k, ANGLES), v).flatten(2)
    gate, value = formulas.ACTIVATIONS["gelu"](formulas.norm(x, scale, None, 1e-5, False) @ up + bias).split(2, axis=-1)
    x = x + formulas.ACTIVATIONS["silu"](gate) * value
    heads = x.reshape([1, LENGTH, 6, 26])
    return formulas.token_losses(x, table, IDS), formulas.attention(heads[:, -3:], heads, heads).flatten(2) @ up


def check_model(threads):
    random = np.random.default_rng(0)
    shapes = {(211, 156): 1 / 8, (156,): 1, (156, 260): 1 / 16, (156, 312): 1 / 16, (312,): 1 / 8}
    arrays = [normal(random, *shape, scale=scale) for shape, scale in shapes.items()]
    expected = formulas.run(formula, arrays, "float64")
    library.kernels().set_threads(threads)
    try:
        for dtype in ("float32", "bfloat16"):
            with ops.autocast(dtype):
                first, second = (formulas.run(model, arrays, "float32") for _ in range(2))
            for actual, again, right in zip(first, second, expected, strict=True):
                np.testing.assert_array_equal(actual, again)
                formulas.assert_close(actual, right, formulas.TOLERANCE[dtype])
        assert ops.sum_of_squares([paddle.ones([500001])]).item() == 500001
    finally:
        library.kernels().set_threads(device.threads())


@pytest.mark.parametrize("threads", [2, 3, 5, 7])
def test_threads_give_the_right_result_every_time(native, threads):
    check_model(threads)


def test_a_processor_with_only_avx2(native):
    if "avx2" not in build.supported_variants():
        pytest.skip("this processor has no AVX2")
    settings = {"PPFLEETX_KERNELS": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "OMP_WAIT_POLICY": "passive"}
    script = "from tests.ops.test_native import check_model; check_model(2)"
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True, timeout=200)


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "_folders", lambda: [tmp_path])
    monkeypatch.delenv("PPFLEETX_KERNELS", raising=False)
    library.kernels.cache_clear()
    yield tmp_path
    library.kernels.cache_clear()


@pytest.mark.parametrize("compiler", ["/no/such/compiler", "false"])
def test_without_a_compiler_everything_works_and_says_so_once(native, unbuilt, monkeypatch, notices, compiler):
    monkeypatch.setenv("CXX", compiler)
    for _ in range(2):
        assert ops.linear(paddle.ones([2, 3]), paddle.ones([3, 1])).tolist() == [[3], [3]]
    assert not ops.has_fused_adamw() and not list(unbuilt.iterdir())
    assert len(notices) == 1 and compiler in notices[0] and "slower" in notices[0]


def test_an_unknown_variant_is_refused(unbuilt, monkeypatch):
    monkeypatch.setenv("PPFLEETX_KERNELS", "avx1024")
    with pytest.raises(ConfigError, match="PPFLEETX_KERNELS"):
        library.kernels()


def test_concurrent_builds_compile_once_and_changed_sources_rebuild(native, monkeypatch, tmp_path):
    (tmp_path / "one.cc").write_text("int one() { return 1; }")
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    commands, run = [], build._run
    monkeypatch.setattr(build, "_run", lambda command: (commands.append(command), run(command)))
    monkeypatch.setattr(library, "_folders", lambda: [tmp_path / "cache"])
    with ThreadPoolExecutor(4) as pool:
        (path,) = set(pool.map(lambda _: library._find_or_build(["sse2"]), range(4)))
    assert len(commands) == 2 and list(path.parent.iterdir()) == [path]
    (tmp_path / "one.cc").write_text("int one() { return 2; }")
    assert build.build("sse2", tmp_path / "cache") != path
