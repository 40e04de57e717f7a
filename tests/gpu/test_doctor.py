"""The doctor's comparison of fused operations, and switching one off."""

import contextlib
import io
import os
import re

import numpy as np
import paddle
import pytest
from paddle import _C_ops

from ppfleetx.cli.main import main
from ppfleetx.errors import ConfigError
from ppfleetx.generation import Sampling
from ppfleetx.serving.loading import load_generator
from tests import standin
from tests.standin import cuda
from tests.support import devices
from tests.support.ranks import run_ranks
from tests.support.runs import FIXTURES, read_metrics, run_cli, tiny_config, tiny_settings, train, write_config

VARIABLE = "PPFLEETX_DISABLE_FUSED"
EVERYWHERE = {"linear", "layer_norm", "cross_entropy"}
CUDA_ONLY = {"rms_norm", "rotary", "swiglu", "flashmask", "sdpa"}


def doctor():
    """Its exit status, its output, and the rows of its table by operation."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        status = main(["doctor", "--no-self-test"])
    table = {}
    for line in [line for line in printed.getvalue().splitlines() if line.startswith("|")][2:]:
        name, _, dtype, forward, backward, _, result = (cell.strip() for cell in line.strip("|").split("|"))
        table.setdefault(name, []).append({"dtype": dtype, "forward": forward, "backward": backward, "result": result})
    return status, printed.getvalue(), table


def results(table, name):
    return {row["result"] for row in table[name]}


@pytest.mark.parametrize("device", devices.ACCELERATORS)
def test_every_fused_operation_agrees(device):
    ((status, printed, table),) = run_ranks(doctor, 1, device=device)
    assert status == 0 and table.keys() == EVERYWHERE | CUDA_ONLY and VARIABLE not in printed
    for name in EVERYWHERE:
        assert results(table, name) == {"agrees"}
    if device == "standin":
        assert all(results(table, name) == {"not used: it needs CUDA"} for name in CUDA_ONLY)
    elif device == "standin-cuda" and hasattr(paddle.nn.functional, "rms_norm"):
        assert all(results(table, name) == {"agrees"} for name in CUDA_ONLY)
        assert {row["dtype"] for row in table["sdpa"]} == {"float32", "bfloat16", "float16"}


def doctor_on_an_old_gpu():
    cuda.force((7, 0), paddle_3_2=True)
    return doctor()


def test_what_an_old_gpu_and_paddle_lack_is_no_failure():
    ((status, printed, table),) = run_ranks(doctor_on_an_old_gpu, 1, device="standin")
    assert status == 0 and "bfloat16 is refused, float16 works" in printed
    assert results(table, "rms_norm") == results(table, "sdpa") == {"not used: it needs Paddle 3.3"}
    assert "compute capability" in table["flashmask"][0]["result"]
    assert [row["dtype"] for row in table["swiglu"]] == ["float32", "float16"]


def plant(kernel, fault):
    original = getattr(_C_ops, kernel)

    def wrong(*arguments):
        result = original(*arguments)
        return (fault(result[0]), *result[1:]) if isinstance(result, tuple) else fault(result)

    setattr(_C_ops, kernel, wrong)


def crash(_):
    raise OSError("no kernel image\nis available | for this GPU")


def doctor_with_faults():
    plant("swiglu", lambda y: y + y.detach() / 8)
    plant("fused_rotary_position_embedding", lambda y: y + (y - y.detach()) / 8)
    plant("flashmask_attention", crash)
    plant("layer_norm", lambda y: y * np.nan)
    os.environ[VARIABLE] = "sdpa"
    first = doctor()
    os.environ[VARIABLE] = re.search(rf"{VARIABLE}=(\S+)", first[1])[1]
    return first, doctor()


def test_a_wrong_kernel_is_found_and_the_advice_mends_it():
    (((status, printed, table), (status_after, _, table_after)),) = run_ranks(
        doctor_with_faults, 1, device="standin-cuda"
    )
    assert status == 1 and f"{VARIABLE}=flashmask,layer_norm,rotary,sdpa,swiglu " in printed
    for name, wrong, right in (("swiglu", "forward", "backward"), ("rotary", "backward", "forward")):
        assert results(table, name) == {"DISAGREES"}
        assert all(float(row[wrong]) > 0.1 > 10 * float(row[right]) for row in table[name])
    assert results(table, "layer_norm") == {"DISAGREES"} and results(table, "linear") == {"agrees"}
    assert "RAISES OSError: no kernel image is available / for this GPU" in results(table, "flashmask")
    assert status_after == 0 and results(table_after, "rotary") == {f"switched off by {VARIABLE}"}


def train_and_generate(folder, family, ranks, names):
    if names:
        os.environ[VARIABLE] = names
        for kernel in ("linear", "linear_v2", "layer_norm", "swiglu", *cuda._KERNELS):
            setattr(_C_ops, kernel, crash)
        paddle.logsumexp = crash  # Only the chunked loss calls it.
    keys = {"Global.device": standin.NAME, "Global.micro_batch_size": 8, "Distributed.mp_degree": ranks}
    run = train(tiny_config(folder, FIXTURES / family, Engine__max_steps=2, **keys))
    if ranks > 1:
        return run.column("loss"), None
    generator = load_generator(FIXTURES / family / "model")
    return run.column("loss"), generator.generate([[1, 2, 3]], Sampling(max_new_tokens=4, temperature=0))[0].token_ids


@pytest.mark.parametrize(("family", "ranks"), [("gpt2", 1), ("llama", 1), ("llama", 2)])
def test_training_and_generation_give_the_same_with_everything_switched_off(family, ranks, tmp_path):
    ((losses, tokens),) = run_ranks(train_and_generate, 1, tmp_path / "on", family, 1, "", device="standin-cuda")
    for plain in run_ranks(train_and_generate, ranks, tmp_path / "off", family, ranks, "all", device="standin-cuda"):
        assert plain[1] == (tokens if ranks == 1 else None)
    np.testing.assert_allclose([record["loss"] for record in read_metrics(tmp_path / "off")], losses, rtol=1e-5)


def test_an_unknown_name_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv(VARIABLE, "rotary,flash_mask")
    refused = pytest.raises(ConfigError, match=r"'flash_mask'.* Did you mean flashmask\?")
    with refused:
        train(tiny_config(tmp_path))
    with refused:
        load_generator(FIXTURES / "gpt2" / "model")
    assert main(["doctor"]) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", [devices.param("standin-cuda"), devices.param("gpu")])
def test_the_self_test_runs_on_two_accelerators(device):
    devices.require(device, 2)
    result = run_cli("doctor", variables=devices.environment(device), timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"passed: two {devices.paddle_name(device).upper()} ranks" in result.stdout


@pytest.mark.exhaustive
def test_the_switch_reaches_the_ranks_of_a_launch(tmp_path):
    devices.require("standin-cuda")
    settings = tiny_settings(tmp_path, FIXTURES / "llama", Global__device=standin.NAME, Engine__max_steps=1)
    variables = {**devices.environment("standin-cuda"), VARIABLE: "rotary"}
    result = run_cli("train", "-c", write_config(tmp_path / "config.yaml", settings), "--nproc", 2, variables=variables)
    assert result.returncode == 0 and f"{VARIABLE} switches off: rotary" in result.stderr, result.stderr
