"""Leaving out padding and repeated prompts, against a subclass, which computes every position."""

import functools
import json
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn

from ppfleetx import ops
from ppfleetx.core import Callback
from ppfleetx.data.datasets.collate import gpt_collate_fn, pack, shifted_sample
from ppfleetx.distributed import topology
from ppfleetx.models import CausalLMModule
from ppfleetx.models.common.blocks import MLP
from ppfleetx.models.common.compaction import Compaction
from tests.models.helpers import LANGUAGE_MODELS, engine_for, recipe
from tests.support.layouts import layout_keys
from tests.support.ranks import run_ranks
from tests.support.runs import FIXTURES, tiny_config, train

WHOLE = f"{__file__}:Whole"
PROMPT = list(range(10, 22))
# Rows that part at several places, a row that is another's start, two equal rows, and one without loss.
ROWS = [
    (PROMPT, [1, 2, 3, 4, 5, 6, 7, 8]),
    (PROMPT, [1, 2, 9]),
    ([30, *PROMPT[1:]], [1, 2]),
    (PROMPT[:5], [40, 41]),
    (PROMPT, [1, 2]),
    (PROMPT, [1, 2, 9]),
    (PROMPT, []),
]


class Whole(CausalLMModule):
    pass


def batch_of(packed=False):
    samples = [shifted_sample(np.array(p + a), np.array([-100] * len(p) + a)) for p, a in ROWS]
    return pack(samples, 40) if packed else gpt_collate_fn(samples)


def step(tmp_path, fixture, batch, dtype="float32", change=None, **keys):
    """The loss, the gradients, and how many tokens a block has computed. `change` alters a model that has run."""
    module = engine_for(recipe(tmp_path, fixture, **keys), "eval").module
    module.train()
    if change:
        module.training_step(batch)
        change(module.model)
    with ops.autocast(dtype):
        loss = module.training_step(batch).sum
    loss.backward()
    gradients = [weight.grad.numpy().ravel() for weight in module.parameters() if weight.grad is not None]
    return loss.item(), np.concatenate(gradients), module._inputs(batch)[0].size


def assert_same(found, expected, tolerance=1e-5):
    assert found[0] == pytest.approx(expected[0], rel=tolerance)
    assert np.linalg.norm(found[1] - expected[1]) < tolerance * np.linalg.norm(expected[1])


@pytest.mark.parametrize(
    "fixture",
    [
        pytest.param(name, marks=[] if name in ("gpt2", "gemma3", "qwen3_moe") else pytest.mark.exhaustive)
        for name in LANGUAGE_MODELS
    ],
)
def test_the_loss_and_gradients_are_those_of_the_whole_batch(tmp_path, fixture):
    expected = step(tmp_path, fixture, batch_of(), module=WHOLE)
    found = step(tmp_path, fixture, batch_of())
    prefixes = {tuple((p + a)[: end + 1]) for p, a in ROWS[:-1] for end in range(len(p + a))}
    unpadded = sum(len(p + a) for p, a in ROWS[:-1]) + 1
    assert (expected[2], found[2]) == (7 * 20, unpadded if "moe" in fixture or fixture == "mixtral" else len(prefixes))
    assert_same(found, expected)
    assert_same(step(tmp_path, fixture, batch_of(packed=True), use_recompute=True), expected)


def test_bfloat16_agrees_and_repeats_bit_for_bit(tmp_path):
    first, second = (step(tmp_path, "llama", batch_of(), "bfloat16") for _ in range(2))
    assert first[0] == second[0] and np.array_equal(first[1], second[1])
    assert_same(first, step(tmp_path, "llama", batch_of(), "bfloat16", module=WHOLE), 2e-2)


@pytest.mark.parametrize("window", [None, 90])
def test_a_tree_of_long_rows_trains_as_its_rows_do(tmp_path, window):
    """Branches that begin and end inside the attention kernel's tiles, and some that it skips whole."""
    random = np.random.default_rng(0)
    rows = [random.integers(0, 256, 330).tolist() for _ in range(2)]
    for shared, own in [(200, 64), (200, 1), (257, 140), (64, 300), (3, 70), (128, 128)]:
        rows.append(rows[random.integers(len(rows))][:shared] + random.integers(0, 256, own).tolist())
    batch = gpt_collate_fn([shifted_sample(np.array(row), np.array(row)) for row in rows])
    keys = {"pretrained": None, "name": "Mistral", "vocab_size": 256, "hidden_size": 32, "num_layers": 2}
    keys |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    keys |= {"sliding_window": window, "initializer_range": 0.3}
    found, expected = (step(tmp_path, "llama", batch, module=name, **keys) for name in ("CausalLMModule", WHOLE))
    assert found[2] < 0.7 * sum(map(len, rows))
    assert_same(found, expected)


def test_with_dropout_each_row_keeps_its_own_prompt(tmp_path):
    paddle.seed(0)
    assert step(tmp_path, "gpt2", batch_of(), hidden_dropout_prob=0.1)[2] == 86
    assert step(tmp_path, "gpt2", batch_of(), change=lambda model: setattr(model.embeddings.dropout, "p", 0.1))[2] == 86


def less_its_mean(hidden):
    return hidden - hidden.mean(axis=1, keepdim=True)


@pytest.mark.parametrize("kind", ["post hook", "pre hook", "method", "class", "layer of Paddle's"])
def test_code_that_reads_across_positions_sees_the_rows(tmp_path, monkeypatch, kind):
    forward = MLP.forward
    patched = functools.wraps(forward)(lambda mlp, hidden: less_its_mean(forward(mlp, hidden)))

    def change(model):
        mlp = model.layers[0].mlp
        if kind == "post hook":
            mlp.register_forward_post_hook(lambda _, __, output: less_its_mean(output))
        elif kind == "pre hook":
            mlp.register_forward_pre_hook(lambda _, inputs: less_its_mean(inputs[0]))
        elif kind == "method":
            mlp.forward = functools.partial(patched, mlp)
        elif kind == "class":
            monkeypatch.setattr(MLP, "forward", patched)
        else:
            model.layers[0].mlp = nn.Sequential(mlp, nn.Softmax(axis=1))

    found = step(tmp_path, "llama", batch_of(), change=change)
    assert_same(found, step(tmp_path, "llama", batch_of(), change=change, module=WHOLE))


class Watch(Callback):
    """A hook on the first rank alone."""

    def on_start(self, engine, task):
        if topology.current().world.rank == 0:
            engine.module.model.layers[0].register_forward_post_hook(lambda *_: None)


def figures(folder, layout, fixture="llama", watched=False, **keys):
    """The losses and gradient norms, and whether any batch was compacted."""
    (folder := folder / f"{layout}{watched}{len(keys)}").mkdir(parents=True, exist_ok=True)
    keys |= {"Data__Train__dataset__path": str(folder.parent / "rows.jsonl"), "Data__Train__sampler__shuffle": False}
    keys |= {"Engine__max_steps": 2, "Global__micro_batch_size": 2, **layout_keys(layout)}
    with mock.patch.object(Compaction, "mask", autospec=True, side_effect=Compaction.mask) as mask:
        run = train(tiny_config(folder, FIXTURES / fixture, **keys), [Watch()] * watched)
    return run.column("loss") + run.column("grad_norm"), mask.called


def in_layouts(folder, layouts, fixture, keys):
    return [figures(folder, name.removesuffix(" watched"), fixture, "watched" in name, **keys) for name in layouts]


def check_layouts(folder, rows, layouts, fixture="llama", ranks=2, **keys):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    expected, _ = figures(folder, "one", fixture, Model__module=WHOLE, **keys)
    found = run_ranks(in_layouts, ranks, folder, layouts, fixture, keys)
    np.testing.assert_allclose([values for values, _ in found[0]], [expected] * len(layouts), rtol=1e-4)
    assert [[compacted for _, compacted in rank] for rank in found] == [["watched" not in n for n in layouts]] * ranks


@pytest.mark.parametrize(
    "layouts",
    [
        ["pp2", "cp2", "mp2+sequence", "stage3", "mp2 watched"],
        pytest.param(["dp2", "mp2", "stage1", "stage2", "pp2 watched", "cp2 watched"], marks=pytest.mark.exhaustive),
    ],
)
def test_every_layout_agrees(tmp_path, layouts):
    """Micro-batches of one shape, whose rows share 12, 6, 0 and 9 tokens."""
    rows = [(PROMPT[:shared] + list(range(first, first + 15)))[:15] for shared in (12, 6, 0, 9) for first in (50, 70)]
    check_layouts(tmp_path, [{"input_ids": row} for row in rows], layouts)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fixture", "keys"),
    [
        ("qwen3_moe", {"Model__router_aux_loss_coef": 1.0, "Model__use_recompute": True}),
        ("gemma3", {"Model__lora": {"rank": 3}, "Data__Train__dataset__packing": True}),
    ],
)
def test_every_layout_agrees_on_uneven_rows(tmp_path, fixture, keys):
    """Some rows compact to two tokens, and the second step has fillers."""
    rows = [{"input_ids": [*p, *a, 7], "labels": [-100] * len(p) + [*a, -100]} for p, a in ROWS[:-1]]
    rows += [{"input_ids": PROMPT[:length], "labels": [-100, 11] + [-100] * (length - 2)} for length in (5, 9, 2, 3, 8)]
    keys = keys | {"Data__Train__sampler__drop_last": False}
    check_layouts(tmp_path, rows, ["pp2", "cp2", "mp2+sequence", "stage3"], fixture, **keys)
