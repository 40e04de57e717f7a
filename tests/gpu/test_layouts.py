"""The comparison of tests/distributed/test_layouts.py on GPUs, through the command line and NCCL."""

import paddle
import pytest

from tests.support.layouts import OTHERS, PRINCIPAL, TOLERANCE, difference, layout_keys, ranks_of
from tests.support.runs import FIXTURES, OPTIMIZERS, read_metrics, run_cli, tiny_settings, write_config

pytestmark = pytest.mark.gpu

CASES = [(layout, model, name) for layout in ["", *PRINCIPAL] for model in ("gpt2", "llama") for name in OPTIMIZERS]
CASES += [(layout, "gpt2", "adamw") for layout in OTHERS]


@pytest.fixture(autouse=True)
def _full_float32(monkeypatch):
    """TF32 rounds the factors of a product to 10 bits."""
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")


def run_on_gpus(command, tmp_path, layout, model, optimizer, **overrides):
    ranks = ranks_of(layout)
    if not paddle.is_compiled_with_cuda() or paddle.device.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    keys = {"Global.device": "gpu", **layout_keys(layout), **overrides}
    config = write_config(
        tmp_path / "config.yaml", tiny_settings(tmp_path / "run", FIXTURES / model, optimizer, **keys)
    )
    done = run_cli(command, "-c", config, "--nproc", ranks, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("layout", "model", "optimizer"), CASES)
def test_losses_and_norms_are_those_of_transformers(tmp_path, layout, model, optimizer):
    run_on_gpus("train", tmp_path, layout, model, optimizer)
    records = read_metrics(tmp_path / "run")
    assert len(records) == 6
    assert difference(records, FIXTURES / model, optimizer) < TOLERANCE


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("layout", ["mp2+sequence", "pp2+interleaved", "stage2", "stage3"])
def test_half_precision_with_recomputation_follows_one_gpu(tmp_path, layout, dtype):
    keys = {"Engine.mix_precision": {"enable": True, "dtype": dtype}, "Model.use_recompute": True}
    run_on_gpus("verify", tmp_path, layout, "gpt2", "adamw", **keys)
