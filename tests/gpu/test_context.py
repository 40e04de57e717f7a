"""Context parallelism, against the figures of transformers and against one process."""

import numpy as np
import paddle
import pytest

from ppfleetx.core import EagerEngine
from ppfleetx.errors import ConfigError, ModuleError
from ppfleetx.models import build_module
from tests.models.helpers import expected
from tests.support import regression
from tests.support.layouts import TOLERANCE, delayed, layout_keys, ranks_of
from tests.support.on_device import every_device, grid, run_on
from tests.support.runs import FIXTURES, tiny_config, train

PACKED, RECOMPUTED = {"Data.Train.dataset.packing": True}, {"Model.use_recompute": True}
BALANCED = {"Model.router_aux_loss_coef": 0.1, "Model.router_bias_update_rate": 0.01}
GROUPS = {
    "2": ["cp2"],
    "4": ["cp2+dp2", "cp2+stage1", "cp2+stage2", "cp2+stage3", "cp2+mp2", "cp2+mp2+sequence", "cp2+pp2", "cp4"],
    "8": ["cp2+mp2+sequence+pp2", "cp2+pp2+interleaved+stage1", "cp2+mp2+stage3"],
}


def differences(folder, cases):
    found = {}
    for number, (layout, name, kind, changes) in enumerate(cases):
        optimizer, keys = ("sgd", BALANCED) if kind == "balanced" else (kind, {})
        keys = {"Global.micro_batch_size": 2, **keys, **layout_keys(layout), **changes}
        records = train(tiny_config(folder / str(number), FIXTURES / name, optimizer, **keys)).records
        pairs = [
            (record[key], value)
            for key, row in expected(name)[kind].items()
            for record, value in zip(records, row, strict=True)
        ]
        found[(layout, name, *changes)] = np.max([abs(ours - theirs) / (theirs or 1) for ours, theirs in pairs])
    return found


def assert_match(device, folder, cases):
    variables = delayed(500 * (device == "standin"))
    for result in run_on(device, differences, ranks_of(cases[0][0]), folder, cases, timeout=900, variables=variables):
        print(f"largest difference on {device}: {max(result.values()):.1e} in {len(result)} runs")
        assert not {case: gap for case, gap in result.items() if not gap <= TOLERANCE}


@every_device("cpu", "standin")
def test_two_ranks_share_packed_rows(device, tmp_path):
    cases = [("cp2", "llama", "adamw", PACKED), ("cp2", "ernie4_5_moe", "balanced", RECOMPUTED)]
    assert_match(device, tmp_path, cases[: 2 if device == "cpu" else 1])


@grid("ranks", list(GROUPS), {})
def test_every_layout_matches_transformers(device, tmp_path, ranks):
    changes = [PACKED | RECOMPUTED, {}]
    cases = [(layout, "llama", "adamw", changes[index % 2]) for index, layout in enumerate(GROUPS[ranks])]
    if ranks == "2":
        cases += [("cp2", name, "adamw", one) for name in FAMILIES for one in changes]
    if ranks == "4":
        layouts = ("cp2+stage3+ep2", "cp2+pp2")
        cases += [(layout, "ernie4_5_moe", "balanced", PACKED) for layout in layouts]
        cases += [(layout, "gemma3", "adamw", PACKED) for layout in ("cp2+stage3", "cp2+pp2")]
    assert_match(device, tmp_path, cases)


FAMILIES = ["gpt2", "gemma3", "ernie4_5", "mixtral", "qwen3_moe"]
ODD = {"module": "CausalLMModule", "name": "Llama", "vocab_size": 257, "num_layers": 2, "hidden_size": 48}
ODD |= {"num_attention_heads": 6, "num_key_value_heads": 3, "initializer_range": 0.2}


def odd_runs(folder, layout):
    """Three key-value heads on two ranks; rows that are shorter than the ranks are many; half precision."""
    runs = []
    for length, dtype in ((64, None), (1, None), (64, "bfloat16"), (64, "float16")):
        keys = {"Model": ODD, "Engine.max_steps": 2, **layout_keys(layout), "Global.micro_batch_size": 3}
        keys |= {"Global.global_batch_size": 6}
        keys |= {"Engine.mix_precision": {"enable": True, "dtype": dtype, "scale_loss": 64}} if dtype else {}
        corpus = {"name": "GPTDataset", "input_dir": str(folder.parent / "ids"), "split": [1], "max_seq_len": 1}
        keys |= {"Data.Train": {"dataset": corpus}} if length == 1 else {}
        config = tiny_config(folder / f"{length}{dtype}", **keys)
        records = train(config).records
        engine = EagerEngine(config, build_module(config), mode="eval")
        engine.load()
        figures = [record[key] for record in records for key in ("loss", "grad_norm")]
        runs.append((dtype, [*figures, engine.evaluate()["loss"], *(row["loss"] or 0 for row in engine.predict())]))
    return runs


@every_device()
def test_awkward_shapes_and_half_precision_equal_one_process(device, tmp_path):
    np.savez(tmp_path / "ids_ids.npz", ids=np.arange(100), lens=np.array([100]))
    shared, alone = (run_on(device, odd_runs, ranks_of(one), tmp_path / one, one)[0] for one in ("cp2", "one"))
    for (dtype, found), (_, wanted) in zip(shared, alone, strict=True):
        np.testing.assert_allclose(found, wanted, {None: TOLERANCE, "float16": 5e-3, "bfloat16": 2e-2}[dtype])


def windowed_experts(folder, layout):
    model = {**ODD, "name": "Mixtral", "num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 5}
    keys = {
        "Model": model | {"num_experts": 4, "router_aux_loss_coef": 0.1},
        "Engine.max_steps": 2,
        "Global.micro_batch_size": 4,
    }
    records = train(tiny_config(folder, **keys, **PACKED, **layout_keys(layout))).records
    return [record[key] for record in records for key in ("loss", "grad_norm", "balance_loss")]


@every_device()
def test_balancing_and_windows_hold_where_two_axes_split_the_positions(device, tmp_path):
    layouts = "cp2+mp2+sequence", "one"
    runs = [run_on(device, windowed_experts, ranks_of(one), tmp_path / one, one)[0] for one in layouts]
    np.testing.assert_allclose(*runs, TOLERANCE)


def dropout_and_refusals(folder):
    def engine(**model):
        config = tiny_config(folder, Model={**ODD, **model}, Distributed__cp_degree=2, Engine__max_steps=1)
        return EagerEngine(config, build_module(config))

    with pytest.raises(ConfigError, match="must divide the 3 attention heads"):
        engine(num_attention_heads=3)
    with pytest.raises(ModuleError, match="only the built-in decoders"):
        regression.fit(
            {**regression.settings(folder), "Distributed": {"cp_degree": 2}}, regression.loader(regression.Points(16))
        )
    trainer, masks = engine(hidden_dropout_prob=0.5), []
    hook = trainer.module.model.layers[0].dropout.register_forward_post_hook
    hook(lambda _, __, output: masks.append((output == 0).numpy()))
    trainer.fit()
    return masks[0], paddle.distributed.get_rank()


@every_device()
def test_each_part_has_its_own_dropout_and_what_cannot_be_split_is_refused(device, tmp_path):
    (first, _), (second, _) = run_on(device, dropout_and_refusals, 2, tmp_path)
    assert 0.3 < (first != second).mean() < 0.7
