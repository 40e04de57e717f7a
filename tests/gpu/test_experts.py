"""Mixtures of experts in every layout, against the figures of transformers and against one process."""

import re
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn

from ppfleetx.core import BasicModule, EagerEngine, Learner, Plan
from ppfleetx.models import build_module
from ppfleetx.ops.layers import Experts
from tests import standin
from tests.models.helpers import WITH_EXPERTS, expected
from tests.support import devices, regression
from tests.support.distilling import distill_config
from tests.support.layouts import TOLERANCE, delayed, layout_keys, ranks_of
from tests.support.on_device import EXHAUSTIVE, every_device, grid, on_device, run_on
from tests.support.rewards import rl_config
from tests.support.runs import FIXTURES, run_cli, tiny_config, tiny_settings, train, write_config

BALANCED = {"Model.router_aux_loss_coef": 0.1, "Model.router_bias_update_rate": 0.01}
PACKED = {"Data.Train.dataset.packing": True}
RECOMPUTED = {"Model.use_recompute": True}
ONE = ["one"]
TWO = ["dp2+ep2", "stage1+ep2", "stage2+ep2", "stage3+ep2", "mp2", "mp2+sequence", "pp2", "stage3"]
FOUR = [
    *("dp4+ep2", "dp4+ep4", "dp2+mp2+ep2", "dp2+mp2+sequence+ep2", "dp2+pp2+ep2", "dp2+pp2+interleaved+ep2"),
    *("stage1+shards4+ep2", "stage2+shards4+ep2", "stage3+shards4+ep2", "dp2+stage3+ep4", "dp2+stage1+ep2"),
    *("stage3+mp2+sequence+ep2", "stage1+pp2+ep2"),
]
GROUPS = {"1": ONE, "2": TWO, "3": ["dp3+ep3"], "4": FOUR, "8": ["stage1+mp2+sequence+pp2+ep2"]}
GROUPS["6"] = ["dp3+stage3+ep3", "dp3+stage2+ep2"]


def config_of(folder, name, layout, optimizer="sgd", **changes):
    keys = layout_keys(layout)
    data = keys.get("Distributed.dp_degree", 1) * keys.get("Distributed.sharding.sharding_degree", 1)
    # Where the ranks do not divide the 8 rows, the batch is larger, and some get fillers.
    sizes = {"Global.global_batch_size": 8 + -8 % data} if 8 % data else {"Global.micro_batch_size": 4 // data}
    return tiny_config(folder, FIXTURES / name, optimizer, **keys | sizes | changes)


def difference(records, figures):
    gaps = [
        abs((record[key] - value) / (value or 1))
        for key, values in figures.items()
        for record, value in zip(records, values, strict=False)
    ]
    return float(np.nan_to_num(gaps, nan=np.inf).max())


def differences(folder, cases):
    found = {}
    for number, (layout, name, kind, changes) in enumerate(cases):
        optimizer, keys = ("sgd", BALANCED) if kind == "balanced" else (kind, {})
        records = train(config_of(folder / str(number), name, layout, optimizer, **keys, **changes)).records
        assert len(records) == 6
        found[(layout, name, kind, *changes)] = difference(records, expected(name)[kind])
    return found


def assert_match(device, folder, cases, **options):
    results = run_on(device, differences, ranks_of(cases[0][0]), folder, cases, timeout=900, **options)
    worst = {case: max(result[case] for result in results) for case in results[0]}
    print(f"largest difference on {device}: {max(worst.values()):.1e} in {len(worst)} runs")
    assert not {case: gap for case, gap in worst.items() if gap > TOLERANCE}


@every_device("cpu")
def test_balancing_under_expert_parallelism_is_that_of_the_reference(device, tmp_path):
    cases = [("stage3+ep2", "ernie4_5_moe", "balanced", RECOMPUTED), ("mp2+sequence", "ernie4_5_moe", "balanced", {})]
    assert_match(device, tmp_path, cases)


@grid("ranks", list(GROUPS), {})
def test_every_layout_is_balanced_alike(device, tmp_path, ranks):
    cases = [
        (layout, "ernie4_5_moe", "balanced", [{}, PACKED | RECOMPUTED][index % 2])
        for index, layout in enumerate(GROUPS[ranks])
    ]
    assert_match(device, tmp_path, cases, variables=delayed(500 * (device == "standin")))


@grid("ranks", ["1", "2", "3", "4"], {})
def test_every_family_matches_transformers(device, tmp_path, ranks):
    layouts = {
        "2": ["dp2+ep2", "stage1+ep2", "stage3+ep2"],
        "4": ["dp2+mp2+ep2", "dp2+pp2+ep2"],
    }.get(ranks, GROUPS[ranks])
    cases = [(layout, name, "adamw", {}) for layout in layouts for name in WITH_EXPERTS]
    dense = {"1": ONE, "2": ["mp2+sequence", "pp2", "stage3"]}.get(ranks, [])
    assert_match(
        device, tmp_path, cases + [(one, name, "adamw", {}) for one in dense for name in ("ernie4_5", "gemma3")]
    )


def leg(folder, layout, last):
    keys = BALANCED | {"Engine.max_steps": last, "Optimizer.name": "Momentum", "Optimizer.momentum": 0.5}
    run = train(config_of(folder, "ernie4_5_moe", layout, **keys))
    return run.column("loss"), run.weights


@every_device()
def test_a_run_moves_from_ep2_to_one_process_to_ep4(device, tmp_path):
    straight, weights = run_on(device, leg, 1, tmp_path / "straight", "one", 6)[0]
    losses = []
    for layout, last in (("stage3+ep2", 2), ("one", 4), ("dp4+ep4", 6)):
        part, moved = run_on(device, leg, ranks_of(layout), tmp_path / "moved", layout, last)[0]
        losses += part
    print(f"largest difference on {device}: {np.abs(np.array(losses) / straight - 1).max():.1e}")
    np.testing.assert_allclose(losses, straight, rtol=1e-5)
    for name, values in weights.items():
        np.testing.assert_allclose(moved[name], values, atol=1e-5, err_msg=name)


GPT = {
    **{"module": "CausalLMModule", "vocab_size": 257, "hidden_size": 16, "num_layers": 2, "num_attention_heads": 2},
    **{"num_experts": 4, "num_shared_experts": 1, "router_bias_update_rate": 0.01, "initializer_range": 0.3},
    **{"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
}


def gpt_runs(folder, layouts, changes):
    runs = [
        config_of(folder / one, "gpt2", one, "adamw", Model={**GPT}, Engine__max_steps=3, **changes) for one in layouts
    ]
    return [train(config).records for config in runs]


@grid("dtype, tolerance", [("float32", TOLERANCE), ("bfloat16", 2e-2), ("float16", 5e-3)], {})
def test_a_gpt_whose_experts_have_biases_trains_as_in_one_process(device, tmp_path, dtype, tolerance):
    half = {"enable": True, "dtype": dtype, **({"scale_loss": 128} if dtype == "float16" else {})}
    # Rounding changes close choices, and with them a gradient. So in half precision every token takes every expert.
    choices = {} if dtype == "float32" else {"Model.num_experts_per_tok": 4}
    changes = choices and choices | {"Engine.mix_precision": half}
    exact, alone = (
        run_on(device, gpt_runs, 1, tmp_path / str(at), ONE, one)[0][0] for at, one in enumerate([choices, changes])
    )
    assert difference(alone, {"loss": [record["loss"] for record in exact]}) < tolerance
    figures = {key: [record[key] for record in alone] for key in ("loss", "grad_norm", "balance_loss")}
    layouts = ["dp2+ep2", "stage3+ep2", "stage3", "mp2", "mp2+sequence", "pp2"]
    for layout, records in zip(layouts, run_on(device, gpt_runs, 2, tmp_path, layouts, changes)[0], strict=True):
        assert difference(records, figures) < tolerance, layout


@every_device()
@on_device
@pytest.mark.parametrize("name", ["gemma3", "ernie4_5", "qwen3_moe"])
def test_bfloat16_follows_float32(device, tmp_path, name):
    """One step: at the second, transformers' own bfloat16 is 5% from its float32 for this Gemma."""
    half = {"Engine.mix_precision": {"enable": True, "dtype": "bfloat16"}, "Engine.max_steps": 1}
    assert difference(train(config_of(tmp_path, name, "one", **half)).records, expected(name)["sgd"]) < 2e-2


def post_training(folder, layout):
    keys = {"Model.pretrained": str(FIXTURES / "ernie4_5_moe/model"), "Model.tokenizer": str(FIXTURES / "gpt2/model")}
    keys |= BALANCED | layout_keys(layout)
    dataset = {"name": "JsonlDataset", "path": str(FIXTURES / "gpt2/rows.jsonl"), "max_seq_len": 64}
    configs = [
        rl_config(folder / f"{layout}-grpo", Model__kl_coef=0.1, **keys),
        rl_config(folder / f"{layout}-ppo", "PPOModule", **keys),
        distill_config(
            folder / layout, dataset, Model__teacher={"pretrained": str(FIXTURES / "mixtral/model")}, **keys
        ),
    ]
    return [train(config).records for config in configs]


@every_device()
def test_references_critics_and_teachers_share_their_experts_too(device, tmp_path):
    alone = run_on(device, post_training, 1, tmp_path, "one")[0]
    for records, wanted in zip(run_on(device, post_training, 2, tmp_path, "stage3+ep2")[0], alone, strict=True):
        figures = {key: [record[key] for record in wanted] for key in ("loss", "grad_norm", "balance_loss")}
        assert difference(records, figures) < TOLERANCE


@every_device()
def test_verify_and_the_profiler_know_the_axis(device, tmp_path):
    keys = {"Model": GPT | {"num_layers": 4, "dense_layers": [0, 1], "moe_ffn_hidden_size": 64}}
    devices.require(device, 2)
    keys |= {"Global.device": devices.paddle_name(device), "Distributed.ep_degree": 2}
    keys |= {"Profiler": {"enable": True, "profiler_log": str(tmp_path / "trace")}}
    config = write_config(tmp_path / "config.yaml", tiny_settings(tmp_path / "run", **keys))
    variables = devices.environment(device, 2)
    for command, words in ((["verify", "--shrink"], r"ep 2;.*matches one process"), (["train"], r"dispatch \d+%")):
        done = run_cli(*command, "-c", config, "--nproc", 2, timeout=500, variables=variables)
        assert done.returncode == 0 and re.search(words, done.stderr + done.stdout, re.DOTALL), (
            done.stdout + done.stderr
        )


class Mixture(nn.Layer):
    def __init__(self, choices):
        super().__init__()
        self.choices = choices
        self.embed, self.router, self.out = nn.Linear(3, 4), nn.Linear(4, 2), nn.Linear(4, 1)
        self.experts = Experts(4, 4, 6, "gelu", gated=False, bias=True)

    def forward(self, x):
        hidden = self.embed(x)
        chosen = paddle.to_tensor([self.choices] * len(x))
        return self.out(self.experts(hidden, chosen, paddle.nn.functional.softmax(self.router(hidden))))


class Own(BasicModule):
    def get_model(self):
        paddle.seed(1)
        return Mixture(self.configs["choices"])

    def get_loss_fn(self):
        return nn.MSELoss()

    def parallel_plan(self):
        return Plan(experts=["experts"])


def own_runs(folder, layouts):
    found = []
    for layout in layouts:
        for choices in ([0, 1], [3, 0]):
            config = regression.settings(folder / layout / str(choices[0]), rate=0.1, max_steps=3)
            config["Distributed"] = tiny_settings(folder, **layout_keys(layout)).get("Distributed", {})
            engine, record = regression.fit(config, regression.loader(regression.Points(12)), Own({"choices": choices}))
            found.append(([(step.loss, step.grad_norm) for step in record.steps], engine.learner.whole_weights()))
    return found


@every_device()
def test_a_users_plan_names_its_experts_and_a_rank_may_get_no_token(device, tmp_path):
    layouts = ["dp2+ep2", "stage3+ep2", "mp2"]
    alone = run_on(device, own_runs, 1, tmp_path, ONE)[0]
    for rank in run_on(device, own_runs, 2, tmp_path, layouts):
        for (steps, weights), (wanted_steps, wanted) in zip(rank, alone * len(layouts), strict=True):
            np.testing.assert_allclose(steps, wanted_steps, rtol=1e-5)
            for name, values in wanted.items():
                np.testing.assert_allclose(weights[name], values, atol=1e-6, err_msg=name)


def counted(folder, layouts):
    found = []
    for layout in layouts:
        marks = []

        def update(learner, batch, marks=marks, update=Learner.update):
            marks.append(standin.counts())
            return update(learner, batch)

        config = config_of(folder / layout, "ernie4_5_moe", layout, Engine__max_steps=3, **BALANCED | RECOMPUTED)
        with mock.patch.object(Learner, "update", update):
            EagerEngine(config, build_module(config)).fit()
        found.append([marks[-1][kind].calls - marks[-2][kind].calls for kind in ("d2h", "all_to_all")])
    return found


@pytest.mark.parametrize(
    "layouts", [["dp2+ep2"], *(pytest.param(one, marks=EXHAUSTIVE) for one in (ONE, ["stage3+ep2", "mp2+sequence"]))]
)
def test_routing_adds_one_download_for_each_sparse_layer_and_micro_batch(tmp_path, layouts):
    passes = 3 * 2
    for rank in run_on("standin", counted, ranks_of(layouts[0]), tmp_path, layouts):
        # There and back: in the forward pass, in its recomputation, and in the backward pass.
        assert rank == [[1 + passes, 6 * passes * ("ep2" in layout)] for layout in layouts]
