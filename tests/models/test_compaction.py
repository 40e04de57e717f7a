"""Leaving out padding and repeated prompts, against a subclass, which computes every position."""

import json

import numpy as np
import paddle
import pytest

from ppfleetx import ops
from ppfleetx.data.datasets.collate import gpt_collate_fn, pack, shifted_sample
from ppfleetx.models import CausalLMModule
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


def step(tmp_path, fixture, batch, dtype="float32", **keys):
    """The loss, the gradients, and how many tokens a block has computed."""
    module, seen = engine_for(recipe(tmp_path, fixture, **keys), "eval").module, []
    module.train()
    module.model.layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(np.prod(inputs[0].shape[:2])))
    with ops.autocast(dtype):
        loss = module.training_step(batch).sum
    loss.backward()
    gradients = [weight.grad.numpy().ravel() for weight in module.parameters() if weight.grad is not None]
    return loss.item(), np.concatenate(gradients), seen[0]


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


def figures(folder, layout, **keys):
    """Micro-batches of one shape, whose rows share 12, 6, 0 and 9 tokens."""
    (folder := folder / f"{layout}{len(keys)}").mkdir(parents=True, exist_ok=True)
    keys |= {"Data__Train__dataset__path": str(folder.parent / "rows.jsonl"), "Data__Train__sampler__shuffle": False}
    keys |= {"Engine__max_steps": 2, "Global__micro_batch_size": 2, **layout_keys(layout)}
    run = train(tiny_config(folder, FIXTURES / "llama", **keys))
    return run.column("loss") + run.column("grad_norm")


def in_layouts(folder, layouts):
    return [figures(folder, layout) for layout in layouts]


@pytest.mark.parametrize(
    "layouts",
    [
        ["pp2", "cp2", "mp2+sequence", "stage3"],
        pytest.param(["dp2", "mp2", "stage1", "stage2"], marks=pytest.mark.exhaustive),
    ],
)
def test_every_layout_agrees(tmp_path, layouts):
    rows = [(PROMPT[:shared] + list(range(first, first + 15)))[:15] for shared in (12, 6, 0, 9) for first in (50, 70)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    expected = figures(tmp_path, "one", Model__module=WHOLE)
    np.testing.assert_allclose(run_ranks(in_layouts, 2, tmp_path, layouts)[0], [expected] * 4, rtol=1e-4)
