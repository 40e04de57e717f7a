"""Distillation from a teacher in the job, through the engine."""

import numpy as np
import pytest

from ppfleetx.core import EagerEngine
from ppfleetx.data import DistillDataset
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.models import build_module
from tests.support.distilling import (
    ON_POLICY,
    STUDENT,
    TEACHER,
    assert_same,
    datasets,
    distill_config,
    expected_rows,
    model_in,
    write_rows,
)
from tests.support.runs import train


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return datasets(tmp_path_factory.mktemp("data"))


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


def test_prompts_alone_are_continued_as_far_as_the_teacher_can_read(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "teacher_prompt": "b" * 62}])
    options = {"Model__sampled_share": 1, "Model__rollout": {"max_new_tokens": 5}}
    config = distill_config(tmp_path / "run", {"name": "DistillDataset", "path": path}, **options)
    assert EagerEngine(config, build_module(config), mode="eval").predict()[0]["tokens"] == 2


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
        ({"text": "a"}, "but needs"),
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
