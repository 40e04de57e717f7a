"""Distillation from a teacher in the job, through the engine."""

import numpy as np
import pytest

from ppfleetx.core import Callback, EagerEngine
from ppfleetx.data import DistillDataset
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.models import build_module
from tests.support.distilling import (
    STUDENT,
    TEACHER,
    distill_config,
    divergences,
    model_in,
    response_logits,
    write_rows,
)
from tests.support.ranks import run_ranks
from tests.support.runs import train

ON_POLICY = {
    "Model__sampled_share": 0.5,
    "Model__divergence": "reverse_kl",
    "Model__rollout": {"max_new_tokens": 3, "scheduler": "follow_ups", "max_turns": 2, "plot_every": 1},
}


def id_rows():
    """Rows 3 and 4, a whole micro-batch, have no response. Lengths are odd, and the last batch is short."""
    random, rows = np.random.default_rng(0), []
    for length, answer in [(13, 5), (6, 2), (5, 0), (1, 0), (9, 8), (4, 1), (7, 0), (11, 4), (15, 6), (2, 1), (3, 1)]:
        ids, hint = (random.integers(0, 256, size).tolist() for size in (length, length % 4))
        labels = [-100] * (length - answer) + ids[length - answer :]
        theirs = {"teacher_input_ids": hint + ids, "teacher_labels": [-100] * len(hint) + labels}
        rows.append({"input_ids": ids, "labels": labels, **theirs})
    return rows


def datasets(folder):
    ids = write_rows(folder / "ids.jsonl", id_rows())
    texts = [
        {
            "prompt": f"{n}+{n}=",
            "teacher_prompt": f"{'!' * n} {n}+{n}=",
            "response": str(2 * n),
            "follow_ups": ["Sure?"],
        }
        for n in range(11)
    ]
    return {
        "plain": {"name": "JsonlDataset", "path": ids},
        "packed": {"name": "JsonlDataset", "path": ids, "packing": True, "max_seq_len": 21},
        "privileged": {"name": "DistillDataset", "path": ids},
        "privileged packed": {"name": "DistillDataset", "path": ids, "packing": True},
        "text": {"name": "DistillDataset", "path": write_rows(folder / "text.jsonl", texts), "packing": True},
    }


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return datasets(tmp_path_factory.mktemp("data"))


def expected_rows(teacher, prefix, *case, **options):
    found = []
    for row in id_rows():
        ours, theirs = (
            response_logits(model, row[f"{side}input_ids"], np.array(row[f"{side}labels"]) >= 0)
            for model, side in ((STUDENT, ""), (teacher, prefix))
        )
        found.append(divergences(ours, theirs, *case, **options))
    return found


def assert_same(found, expected, **tolerance):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], err_msg=name, **tolerance)


@pytest.mark.parametrize(
    ("names", "teacher", "prefix"),
    [(("plain", "packed"), TEACHER, ""), (("privileged", "privileged packed"), STUDENT, "teacher_")],
    ids=["another teacher", "itself with a longer prompt"],
)
def test_each_row_meets_its_own_teacher_row_packed_or_not(tmp_path, data, names, teacher, prefix):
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


def test_a_top_k_of_all_tokens_is_the_whole_teacher(tmp_path, data):
    options = {"Model__divergence": "reverse_kl", "Model__temperature": 2}
    whole, top, few = (
        train(distill_config(tmp_path / str(k), data["packed"], Model__teacher_top_k=k, **options))
        for k in (None, 257, 5)
    )
    assert top.column("loss") == pytest.approx(whole.column("loss"), rel=1e-5)
    assert_same(top.weights, whole.weights, atol=1e-6)
    expected = np.concatenate(expected_rows(TEACHER, "", "reverse_kl", 0.5, 2, top_k=5)[:8]).mean()
    assert few.records[0]["loss"] == pytest.approx(expected, rel=1e-4)


def test_a_share_is_sampled_and_only_the_students_own_tokens_count(tmp_path, data):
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


def test_prompts_alone_are_continued_as_far_as_the_teacher_can_read(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "teacher_prompt": "b" * 62}])
    options = {"Model__sampled_share": 1, "Model__rollout": {"max_new_tokens": 5}}
    config = distill_config(tmp_path / "run", {"name": "DistillDataset", "path": path}, **options)
    assert EagerEngine(config, build_module(config), mode="eval").predict()[0]["tokens"] == 2


# Layouts

SHARDED = [{"sharding": {"sharding_degree": 2, "sharding_stage": stage}} for stage in (1, 2, 3)]
SAMPLING = [{}, *SHARDED, {"mp_degree": 2}]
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
        [SHARDED[2], SEQUENCE, PIPELINE],
    ),
    "sampled": ("text", ON_POLICY, [*SAMPLING, SEQUENCE]),
}


def in_layouts(folder, data):
    return {
        kind: [
            train(distill_config(folder / f"{kind}{number}", data[name], Distributed=layout, **options))
            for number, layout in enumerate(layouts)
        ]
        for kind, (name, options, layouts) in KINDS.items()
    }


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory, data):
    return run_ranks(in_layouts, 2, tmp_path_factory.mktemp("ranks"), data, timeout=400)[0]


@pytest.mark.parametrize("kind", KINDS)
def test_every_layout_agrees_with_one_process(tmp_path, data, on_two_ranks, kind):
    name, options, layouts = KINDS[kind]
    alone = train(distill_config(tmp_path, data[name], **options))
    for layout, run in zip(layouts, on_two_ranks[kind], strict=True):
        for column in ("loss", "grad_norm"):
            assert run.column(column) == pytest.approx(alone.column(column), rel=1e-4), layout
        assert_same(run.weights, alone.weights, atol=1e-5)


@pytest.mark.parametrize(("name", "options"), [("privileged", {"Model__teacher": None}), ("text", ON_POLICY)])
def test_resuming_is_exact(tmp_path, data, name, options):
    def run(folder, steps):
        return train(
            distill_config(tmp_path / folder, data[name], optimizer="adamw", Engine__max_steps=steps, **options)
        )

    unbroken, first, second = run("unbroken", 3), run("resumed", 1), run("resumed", 3)
    assert first.column("loss") + second.column("loss") == unbroken.column("loss")
    assert_same(second.weights, unbroken.weights, rtol=0)


# Rows and settings


def test_chats_give_the_teacher_another_last_question(tmp_path):
    tokenizer = model_in(STUDENT)[1]
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "ABCD", strict=True)]
    rows = [{"messages": turns, "teacher_prompt": "hint"}, {"prompt": "C", "response": "D", "teacher_prompt": "hint"}]
    dataset = DistillDataset(write_rows(tmp_path / "rows.jsonl", rows), chat=True, tokenizer=tokenizer)
    for example, before in zip(dataset.examples, (turns[:2], []), strict=True):
        for side, question in zip(example, ("C", "hint"), strict=True):
            asked = [*before, {"role": "user", "content": question}]
            assert tokenizer.decode(side.prompt.token_ids, True) == tokenizer.render_chat(asked, True)
            assert tokenizer.decode(side.token_ids, True) == tokenizer.render_chat([*asked, turns[3]], False)
            assert "".join(tokenizer.decode(side.token_ids[side.response]).split()) == ("BD" if before else "D")


IDS = {"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "teacher_input_ids": [9, 1, 2, 3]}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({**IDS, "teacher_labels": [-100, -100, -100, 3]}, "2 tokens for the student and 1 for the teacher"),
        (IDS, "2 tokens for the student and 0 for the teacher"),
        ({**IDS, "teacher_labels": [-100, 1, 2, -100]}, "token 1 of the response is 2 for the student and 1 for"),
        ({**IDS, "teacher_labels": [3]}, 'on the teacher\'s side, "labels" has 1 entries'),
        ({"prompt": "a", "response": "b", "teacher_promt": "c"}, 'Did you mean "teacher_prompt"'),
        ({"prompt": "a", "response": "b", "teacher_prompt": "c" * 70}, "72 positions, but the teacher has 64"),
        ({"prompt": "a"}, "no response"),
        ({"text": "a"}, "a row needs one of"),
    ],
)
def test_a_wrong_row_is_named(tmp_path, row, words):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "response": "b"}, row])
    with pytest.raises(DataError, match=f"rows.jsonl, line 2: .*{words}"):
        train(distill_config(tmp_path / "run", {"name": "DistillDataset", "path": path}))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"Model__sampled_share": 0.5}, "sampled_share needs prompts.*DistillDataset"),
        ({**ON_POLICY, "Model__rollout": {"scheduler": "follow_up", "max_turns": 2}}, "no built-in follow_up"),
        ({"Model__teacher_top_k": 258}, "teacher_top_k is 258, but the teacher has 257"),
        ({"Model__vocab_size": 300}, "Model.teacher knows 257 tokens"),
        ({"Model": {"module": "DistillModule", "vocab_size": 257, "hidden_size": 12, "num_layers": 1}}, "no teacher"),
        ({"Model__teacher_server": {"url": "http://127.0.0.1"}}, "both teacher and teacher_server"),
        ({"Model__teacher": None, "Model__teacher_server": {"url": "http://127.0.0.1"}}, "needs teacher_top_k"),
        ({"Model__teacher_server": {"url": "localhost:8000"}}, "teacher_server.url.* must be an address"),
    ],
)
def test_wrong_settings_are_refused_by_name(tmp_path, data, options, words):
    with pytest.raises(ConfigError, match=words):
        train(distill_config(tmp_path, data["plain"], **options))


def test_sampling_in_a_pipeline_is_refused(tmp_path, data, monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "2")
    with pytest.raises(ConfigError, match=r"sampled_share cannot be combined with Distributed\.pp_degree=2"):
        distill_config(tmp_path, data["text"], Distributed=PIPELINE, **ON_POLICY)
