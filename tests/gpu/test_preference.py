"""DPO and reward modelling in every layout, and in half precision."""

import numpy as np
import pytest

from tests.support.layouts import layout_keys, ranks_of
from tests.support.on_device import every_device, grid, on_device, run_on
from tests.support.preferences import CASES, pair_config, worst_difference
from tests.support.runs import FIXTURES, train

# The tokens are all the second tensor-parallel rank's, and one is its first row.
LORA = {
    "Model__lora": {"rank": 2, "targets": ["k", "gate", "o"], "trainable_tokens": [129, 220]},
    "Model__use_recompute": True,
}
LAYOUTS = {
    "few": ["pp2"],
    "two ranks": ["dp2", "mp2", "mp2+sequence", "pp2", "pp2+interleaved", "stage1", "stage2", "stage3", "cp2"],
    "three ranks": ["dp3"],
    "four ranks": ["mp2+sequence+pp2", "pp2+stage1", "mp2+stage3"],
}


def in_layouts(folder, layouts, cases):
    found = {}
    for layout in layouts:
        # Three ranks share nine pairs at most, so the last has a filler.
        sizes = (
            {"Global__global_batch_size": 9, "Global__micro_batch_size": 1}
            if layout == "dp3"
            else {"Global__micro_batch_size": 2}
        )
        if layout == "dp3":
            sizes |= {"Engine__run_mode": "epoch", "Engine__num_train_epochs": 3}
        keys = layout_keys(layout) | sizes
        for case in cases:
            found[layout, case] = train(pair_config(folder / layout / case, case, **keys))
        found[layout, "lora"] = train(pair_config(folder / layout / "lora", "sigmoid", **keys | LORA))
    return found


@grid("layouts", list(LAYOUTS), {"cpu": ["few"]})
def test_every_layout_matches_trl(device, tmp_path, layouts):
    cases = list(CASES) if layouts == "two ranks" else ["sigmoid", "reward"]
    adapted = train(pair_config(tmp_path / "one", "sigmoid", **LORA))
    runs = run_on(device, in_layouts, ranks_of(LAYOUTS[layouts][0]), tmp_path, LAYOUTS[layouts], cases, timeout=500)[0]
    for (layout, case), run in runs.items():
        if case == "lora":
            for name in ("loss", "grad_norm", "margin"):
                assert run.column(name) == pytest.approx(adapted.column(name), abs=1e-5), layout
        else:
            assert worst_difference(run, case) < 1e-4, (layout, case)


def with_experts(folder, layout):
    keys = {"Model__pretrained": str(FIXTURES / "qwen3_moe/model"), **layout_keys(layout)}
    variants = [
        ("simpo", {"Model__loss_type": "sigmoid", "Model__beta": 0.1}),
        ("simpo", {"Model__lora": {"rank": 2}, "Model__loss_type": "ipo"}),
        ("reward", {}),
    ]
    rows = CASES["simpo"]["rows"]
    return [
        train(pair_config(folder / str(n), case, rows, **keys | own)).column("loss")
        for n, (case, own) in enumerate(variants)
    ]


@every_device()
def test_experts_may_be_spread_over_ranks(device, tmp_path):
    spread = run_on(device, with_experts, 2, tmp_path / "spread", "dp2+ep2")[0]
    np.testing.assert_allclose(spread, with_experts(tmp_path / "one", "one"), rtol=1e-4)


@every_device()
@on_device
def test_half_precision_starts_at_a_margin_of_zero_and_follows_trl(device, tmp_path):
    for dtype in ("bfloat16", "float16"):
        precision = {"enable": True, "dtype": dtype, "scale_loss": 1024}
        for case in ("sigmoid", "reward"):
            run = train(pair_config(tmp_path / dtype / case, case, Engine__mix_precision=precision))
            assert run.column("margin")[0] == pytest.approx(0, abs=1e-3)
            assert run.column("loss") == pytest.approx(CASES[case]["logged"]["loss"], rel=2e-2)
        keys = {"Model__lora": {"rank": 2}, "Engine__mix_precision": precision, "Engine__max_steps": 1}
        assert train(pair_config(tmp_path / dtype / "lora", "sigmoid", **keys)).column("margin") == [0]
