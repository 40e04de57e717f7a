"""Distillation, against its loss in float64 and across layouts."""

import numpy as np
import pytest

from ppfleetx.core import Callback, EagerEngine
from ppfleetx.models import build_module
from tests.support.distilling import (
    ON_POLICY,
    STUDENT,
    TEACHER,
    assert_same,
    datasets,
    distill_config,
    divergences,
    expected_rows,
    model_in,
    response_logits,
)
from tests.support.on_device import every_device, grid, on_device, params, run_on
from tests.support.runs import train


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return datasets(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize(
    ("names", "teacher", "prefix"),
    [(("plain", "packed"), TEACHER, ""), (("privileged", "privileged packed"), STUDENT, "teacher_")],
    ids=["another teacher", "itself with a longer prompt"],
)
@every_device("cpu")
@on_device
def test_each_row_meets_its_own_teacher_row_packed_or_not(device, tmp_path, data, names, teacher, prefix):
    options = {"Model__divergence": "jsd", "Model__jsd_beta": 0.3, "Model__temperature": 2, "Model__loss_chunk_size": 4}
    options |= {"Model__teacher": None} if teacher == STUDENT else {}
    rows, weights = expected_rows(teacher, prefix, "jsd", 0.3, 2), []
    for name in names:
        config = distill_config(tmp_path / name, data[name], **options)
        engine = EagerEngine(config, build_module(config), mode="eval")
        record, predictions = engine.evaluate(), engine.predict()
        assert record["loss"] == pytest.approx(np.concatenate(rows).mean(), rel=1e-4)
        assert record["kl"] == pytest.approx(np.concatenate(expected_rows(teacher, prefix)).mean(), rel=1e-4)
        assert [row["tokens"] for row in predictions] == [len(row) for row in rows]
        means = [pytest.approx(row.mean(), rel=1e-4, abs=1e-6) if len(row) else None for row in rows]
        assert [row["loss"] for row in predictions] == means
        run = train(config)
        assert run.records[0]["loss"] == pytest.approx(np.concatenate(rows[:8]).mean(), rel=1e-4)
        weights.append(run.weights)
    assert_same(*weights, atol=1e-6)


@every_device("cpu", "standin-cuda")
@on_device
def test_a_share_is_sampled_and_only_the_students_own_tokens_count(device, tmp_path, data):
    class Keep(Callback):
        def on_step_end(self, engine, step):
            self.rollouts = {rollout.row["prompt"]: rollout for rollout in engine.module._plots.rollouts}

    run = train(distill_config(tmp_path, data["text"], Engine__max_steps=1, **ON_POLICY), [keep := Keep()])
    assert [rollout.replies for rollout in keep.rollouts.values()] == [["Sure?"]] * 4
    tokenizer, found = model_in(STUDENT)[1], []
    for n in range(8):
        prompts = [tokenizer.encode(text) for text in (f"{n}+{n}=", f"{'!' * n} {n}+{n}=")]
        rest = [*tokenizer.encode(str(2 * n)), tokenizer.eos_id]
        own = [True] * len(rest)
        if rollout := keep.rollouts.get(f"{n}+{n}="):
            rest, own = rollout.token_ids[4:], rollout.own[4:]
        pairs = zip((STUDENT, TEACHER), prompts, strict=True)
        logits = [response_logits(model, ids + rest, [False] * len(ids) + own) for model, ids in pairs]
        found += divergences(*logits, "reverse_kl").tolist()
    assert run.records[0]["loss"] == pytest.approx(np.mean(found), rel=1e-4)
    assert (run.records[0]["sampled"], run.records[0]["turns"]) == (0.5, 2)


SHARDED = [{"sharding": {"sharding_degree": 2, "sharding_stage": stage}} for stage in (1, 2, 3)]
SAMPLING = [{}, *SHARDED, {"mp_degree": 2}, {"cp_degree": 2}]
SEQUENCE, PIPELINE = {"mp_degree": 2, "sequence_parallel": True}, {"pp_degree": 2}
KINDS = {
    "whole": (
        "packed",
        {"Model__loss_chunk_size": 4, "Model__teacher__vocab_size": 262},
        [*SAMPLING, SEQUENCE, PIPELINE],
    ),
    "top": (
        "privileged packed",
        {"Model__teacher_top_k": 5, "Model__divergence": "jsd"},
        [SHARDED[2], SEQUENCE, PIPELINE, {"cp_degree": 2}],
    ),
    "sampled": ("text", ON_POLICY, [*SAMPLING, SEQUENCE, PIPELINE]),
}


def in_layouts(folder, data):
    return {
        kind: [
            train(distill_config(folder / f"{kind}{number}", data[name], Distributed=layout, **options))
            for number, layout in enumerate(layouts)
        ]
        for kind, (name, options, layouts) in KINDS.items()
    }


@pytest.fixture(scope="module", params=params([]))
def on_two_ranks(request, tmp_path_factory, data):
    return run_on(request.param, in_layouts, 2, tmp_path_factory.mktemp("ranks"), data, timeout=400)[0]


@pytest.mark.parametrize("kind", KINDS)
def test_every_layout_agrees_with_one_process(tmp_path, data, on_two_ranks, kind):
    name, options, layouts = KINDS[kind]
    alone = train(distill_config(tmp_path, data[name], **options))
    for layout, run in zip(layouts, on_two_ranks[kind], strict=True):
        for column in ("loss", "grad_norm"):
            assert run.column(column) == pytest.approx(alone.column(column), rel=1e-4), layout
        assert_same(run.weights, alone.weights, atol=1e-5)


def in_both_precisions(folder, data, layout):
    name, options, _ = next(iter(KINDS.values()))
    precisions = [{"enable": enable, "dtype": "bfloat16"} for enable in (False, True)]
    return [
        train(
            distill_config(folder / str(index), data[name], Distributed=layout, Engine__mix_precision=each, **options)
        )
        for index, each in enumerate(precisions)
    ]


@grid("layout", [{"dp_degree": 2}, {"mp_degree": 2}, *SHARDED[1:]], {})
def test_half_precision_weights_get_the_gradients_of_float32(device, tmp_path, data, layout):
    full, half = run_on(device, in_both_precisions, 2, tmp_path, data, layout)[0]
    for column in ("loss", "grad_norm"):
        assert half.column(column)[0] == pytest.approx(full.column(column)[0], rel=0.03)
        assert half.column(column) != full.column(column)
