"""Faults that users have reported against other trainers' parallelism, on our built-in models."""

import json

import numpy as np
import pytest

from ppfleetx.checkpoint import open_checkpoint
from tests.support.runs import FIXTURES, tiny_settings
from tests.support.trials import assert_same_training, run_cases

TWO_STEPS = {"Engine.max_steps": 2, "Global.micro_batch_size": 2, "Global.global_batch_size": 4}
SMALL = {"Model.num_layers": 2, "Global.global_batch_size": 2}
TIED = {"Model.num_layers": 2, "Global.global_batch_size": 4, "Engine.max_steps": 10, "optimizer": "adamw"}
DROPOUT = {"Model.hidden_dropout_prob": 0.2, "Model.attention_probs_dropout_prob": 0.2}
RECOMPUTE = {"Model.use_recompute": True}

UNEVEN = ["", "dp2", "pp2"]
MASKED = ["dp2", "stage2", "stage3", "pp2", "mp2"]
CLIPPED = ["mp2", "pp2", "stage1", "stage2", "stage3"]
DROPPED = ["mp2", "mp2+sequence"]
COUNTED = ["", "dp2", "dp3", "mp2", "pp3", "pp2+interleaved", "stage3"]
HALVED = ["mp2", "mp2+sequence", "pp2", "pp2+interleaved", "mp2+sequence+pp2"]
QWEN = ["mp2", "mp2+sequence"]


def write_rows(path, targets):
    """Rows of 61 tokens, of which only the last `targets` count."""
    generator = np.random.default_rng(0)
    with open(path, "w") as file:
        for count in targets:
            ids = generator.integers(0, 257, 61).tolist()
            print(json.dumps({"input_ids": ids, "labels": [-100] * (61 - count) + ids[61 - count :]}), file=file)
    return str(path)


def half(dtype):
    return {"Engine.mix_precision": {"enable": True, "dtype": dtype, "scale_loss": 256}, **TWO_STEPS}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def results(folder):
    cases = {}

    def add(group, layouts, overrides):
        cases.update({f"{group} {layout}": (layout, overrides) for layout in layouts})

    def rows(name, targets, *modes):
        return {f"Data.{mode}.dataset.path": write_rows(folder / f"{name}.jsonl", targets) for mode in modes}

    uneven = {**SMALL, **rows("uneven", [3, 60], "Train"), "Engine.max_steps": 1}
    add("one batch", [""], uneven | {"Global.micro_batch_size": 2})
    add("uneven", UNEVEN, uneven)

    in_order = {**SMALL, "Engine.max_steps": 2, "Data.Train.sampler.shuffle": False}
    add("masked", MASKED, in_order | rows("masked", [0, 9, 0, 0, 5, 0], "Train"))
    add("unmasked", [""], in_order | rows("masked", [0, 9, 0, 0, 5, 0], "Train") | {"Global.micro_batch_size": 2})

    add("clipped", ["", *CLIPPED], TWO_STEPS | {"Optimizer.grad_clip.clip_norm": 0.05})

    add("tied", ["", "pp2+stage1"], TIED)
    add("interrupted", ["pp2+stage1"], TIED | {"Engine.max_steps": 5, "output": "resumed"})
    add("resumed", ["pp2+stage1"], TIED | {"output": "resumed"})

    dropping = SMALL | DROPOUT | {"Engine.max_steps": 20, "Global.global_batch_size": 1, "optimizer": "adamw"}
    add("dropout", DROPPED, dropping)
    add("kept", ["mp2+sequence+pp2"], TWO_STEPS | DROPOUT)
    add("recomputed", ["mp2+sequence+pp2"], TWO_STEPS | DROPOUT | RECOMPUTE)

    for count in (7, 1):
        evaluated = {"Engine.max_steps": 1, "Optimizer.lr.learning_rate": 0.0, "Global.global_batch_size": 6}
        add(f"{count} rows", COUNTED, evaluated | rows(count, range(1, count + 1), "Eval", "Test") | {"check": True})

    for dtype in ("bfloat16", "float16"):
        add(dtype, ["", *HALVED], half(dtype) | RECOMPUTE)
    add("float32", [""], TWO_STEPS)

    add("qwen3", ["", *QWEN], TWO_STEPS | {"reference": FIXTURES / "qwen3"})
    return run_cases(folder, tiny_settings, cases)


@pytest.mark.parametrize("layout", UNEVEN)
def test_rows_of_3_and_60_targets_give_the_update_of_one_batch(results, layout):
    assert_same_training(results[f"uneven {layout}"], results["one batch "][0])


@pytest.mark.parametrize("layout", MASKED)
def test_a_rank_or_a_whole_step_without_targets_does_no_harm(results, layout):
    assert_same_training(results[f"masked {layout}"], results["unmasked "][0])
    assert all(np.isfinite(weight).all() for weight in results[f"masked {layout}"][0].weights.values())


@pytest.mark.parametrize("layout", CLIPPED)
def test_clipping_covers_the_whole_model_once(results, layout):
    assert min(results["clipped "][0].grad_norm) > 10 * 0.05
    assert_same_training(results[f"clipped {layout}"], results["clipped "][0])


@pytest.mark.parametrize("run", ["tied", "resumed"])
def test_both_copies_of_a_tied_weight_are_equal_bit_for_bit(results, run):
    expected = results["tied pp2+stage1"][0].weights["embeddings.tokens.weight"]
    for result in results[f"{run} pp2+stage1"]:
        np.testing.assert_array_equal(result.held["embeddings.tokens.weight"], expected)
    assert_same_training(results["tied pp2+stage1"], results["tied "][0], 1e-4)


def test_a_vocabulary_of_257_is_padded_on_the_ranks_and_not_in_the_checkpoint(results, folder):
    assert [result.held["embeddings.tokens.weight"].shape[0] for result in results["clipped mp2"]] == [129, 129]
    assert open_checkpoint(folder / "clipped mp2").weights().shapes()["embeddings.tokens.weight"][0] == 257


@pytest.mark.parametrize("layout", DROPPED)
def test_replicated_weights_stay_equal_bit_for_bit_under_dropout(results, layout):
    first, second = results[f"dropout {layout}"]
    replicated = first.held.keys() - first.split
    assert len(first.loss) == 20 and {"layers.0.mlp_norm.weight", "layers.1.mlp.down.bias"} <= replicated
    for name in replicated:
        np.testing.assert_array_equal(first.held[name], second.held[name], err_msg=name)


def test_recomputation_draws_the_same_dropout(results):
    kept = results["kept mp2+sequence+pp2"][0]
    assert kept.loss[0] != pytest.approx(results["float32 "][0].loss[0], rel=1e-4)
    assert_same_training(results["recomputed mp2+sequence+pp2"], kept)


@pytest.mark.parametrize("count", [7, 1])
@pytest.mark.parametrize("layout", COUNTED[1:])
def test_each_sample_is_evaluated_once(results, layout, count):
    (alone,) = results[f"{count} rows "]
    for result in results[f"{count} rows {layout}"]:
        assert result.evaluation["samples"] == count
        assert result.evaluation["loss"] == pytest.approx(alone.evaluation["loss"], rel=1e-5)
        assert [(row["index"], row["tokens"]) for row in result.predictions] == [(i, i + 1) for i in range(count)]
        assert [row["loss"] for row in result.predictions] == pytest.approx(
            [row["loss"] for row in alone.predictions], rel=1e-5
        )


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 2e-2), ("float16", 2e-3)])
@pytest.mark.parametrize("layout", HALVED)
def test_half_precision_with_recomputation_follows_one_process(results, layout, dtype, tolerance):
    assert results[f"{dtype} {layout}"][0].loss != results["float32 "][0].loss
    assert_same_training(results[f"{dtype} {layout}"], results[f"{dtype} "][0], tolerance)


@pytest.mark.parametrize("layout", QWEN)
def test_norms_of_each_head_get_the_gradient_of_all_heads(results, layout):
    assert_same_training(results[f"qwen3 {layout}"], results["qwen3 "][0])
