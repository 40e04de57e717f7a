"""Every accepted layout gives the losses and gradient norms of transformers."""

import itertools

import pytest

from tests.support import devices
from tests.support.layouts import (
    KINDS,
    OTHERS,
    PRINCIPAL,
    TOLERANCE,
    delayed,
    difference,
    differences,
    layout_keys,
    ranks_of,
)
from tests.support.on_device import EXHAUSTIVE, every_device, grid, run_on
from tests.support.runs import FIXTURES, OPTIMIZERS, read_metrics, run_cli, tiny_settings, write_config

CASES = list(itertools.product(["one", *PRINCIPAL], ["gpt2", "llama"], OPTIMIZERS))
# SGD shows a wrongly scaled gradient, and AdamW wrongly kept moments.
SHORT = {
    "cpu": [
        *((layout, "gpt2", "sgd") for layout in PRINCIPAL if ranks_of(layout) == 2 and "offload" not in layout),
        ("mp2+stage2", "gpt2", "adamw"),
    ],
    "standin": [(layout, "gpt2", "sgd") for layout in KINDS],
    "standin-cuda": [("one", "gpt2", "adamw"), ("one", "llama", "sgd")],
}
SHORT_DELAYED = [(layout, "llama", "adamw") for layout in KINDS]


def largest_difference(device, folder, layout, model, optimizer, steps=6, **options):
    arguments = folder, FIXTURES / model, [(layout, optimizer)], True, steps
    results = run_on(device, differences, ranks_of(layout), *arguments, timeout=400, **options)
    return max(result[layout, optimizer] for result in results)


@grid("layout, model, optimizer", CASES, SHORT)
def test_losses_and_norms_are_those_of_transformers(device, tmp_path, layout, model, optimizer):
    assert largest_difference(device, tmp_path, layout, model, optimizer) < TOLERANCE


@grid("layout", OTHERS, {})
def test_every_other_accepted_combination_matches(device, tmp_path, layout):
    assert largest_difference(device, tmp_path, layout, "gpt2", "adamw", steps=2) < TOLERANCE


@pytest.mark.parametrize(
    ("device", "layout", "model", "optimizer"),
    [
        devices.param("standin", *case, marks=[] if case in SHORT_DELAYED else [EXHAUSTIVE])
        for case in CASES
        if case[2] == "adamw"
    ],
)
def test_delayed_collectives_change_nothing(device, tmp_path, layout, model, optimizer):
    assert largest_difference(device, tmp_path, layout, model, optimizer, variables=delayed(2000)) < TOLERANCE


def launch(device, command, folder, layout, optimizer, **overrides):
    devices.require(device, ranks_of(layout))
    keys = {"Global.device": devices.paddle_name(device), **layout_keys(layout), **overrides}
    config = write_config(folder / "config.yaml", tiny_settings(folder / "run", optimizer=optimizer, **keys))
    variables = devices.environment(device, ranks_of(layout))
    done = run_cli(command, "-c", config, "--nproc", ranks_of(layout), timeout=500, variables=variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@grid("layout", [*KINDS, "mp2+pp2+stage1"], {})
def test_the_command_line_and_its_launcher_give_the_same(device, tmp_path, layout):
    output = launch(device, "train", tmp_path, layout, "adamw", Global__micro_batch_size=2)
    records = read_metrics(tmp_path / "run")
    assert devices.paddle_name(device) in output and len(records) == 6
    assert difference(records, FIXTURES / "gpt2", "adamw") < TOLERANCE


@every_device()
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("layout", ["mp2+sequence", "pp2+interleaved", "stage2", "stage3"])
def test_verify_finds_that_half_precision_with_recomputation_follows_one_process(device, tmp_path, layout, dtype):
    keys = {"Engine.mix_precision": {"enable": True, "dtype": dtype}, "Model.use_recompute": True}
    launch(device, "verify", tmp_path, layout, "adamw", **keys)
