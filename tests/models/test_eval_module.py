import json
import math

import numpy as np
import pytest

from ppfleetx.core import EagerEngine
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.models import build_module
from ppfleetx.models.tasks.offline_eval import Windows
from tests.support.decoding import FIXTURES, fixture_model, log_probabilities

TEXT = "The quick brown fox jumps over the lazy dog, and the café closes.\n"


def evaluate(folder, content, model="gpt2", **keys):
    (folder / "data").write_text(content, encoding="utf-8")
    config = {
        "Engine": {"eval_iters": 1, "save_load": {"output_dir": str(folder / "run")}},
        "Model": {"module": "GPTEvalModule", "pretrained": str(FIXTURES / model / "model")},
        "Offline_Eval": {"eval_path": str(folder / "data"), "max_seq_len": 16, "overlapping_eval": 4, **keys},
    }
    return EagerEngine(config, build_module(config), mode="eval").evaluate()


@pytest.mark.parametrize(("text", "stride"), [(TEXT, 5), (TEXT, None), (TEXT[:21], 1), (TEXT[:17], 4), ("a b", 4)])
def test_each_token_is_scored_once_with_its_windows_context(tmp_path, text, stride):
    model, tokenizer = fixture_model("gpt2")
    ids, step, losses = tokenizer.encode(text), stride or 16, []
    for target in range(1, len(ids)):
        start = max(0, math.ceil((target - 16) / step)) * step
        losses.append(-log_probabilities(model, ids[start:target])[-1, ids[target]])

    record = evaluate(tmp_path, text, overlapping_eval=stride, batch_size=3)
    assert record["loss"] == pytest.approx(np.mean(losses), abs=1e-4)
    assert record["perplexity"] == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)
    assert math.log(record["adjusted_perplexity"]) == pytest.approx(sum(losses) / (len(text.split()) - 1), rel=1e-4)


def test_a_row_is_right_only_if_every_token_of_its_last_word_is(tmp_path, monkeypatch):
    model, tokenizer = fixture_model("gpt2")
    # The fixture's tokens are bytes, and it seldom predicts a space. Here a word is the tokens after a "|".
    monkeypatch.setattr("ppfleetx.models.tasks.offline_eval._split_passage", lambda row, _: row["text"].split("|"))
    rows, losses = [], []
    for context in (TEXT[start : start + 3 + start % 9] for start in range(40)):
        ids = tokenizer.encode(context)
        for _ in range(2):
            ids.append(int(log_probabilities(model, ids)[-1].argmax()))
        word = tokenizer.decode(ids[-2:])
        if word.isascii() and len(word) == 2 and not set(word) & set("|~"):
            rows += [f"{context}|{answer}" for answer in (word, word[0] + "~", "~" + word[1])]
    for row in rows:
        ids = tokenizer.encode(row.replace("|", ""))
        losses += list(-log_probabilities(model, ids[:-1])[[-2, -1], ids[-2:]])

    record = evaluate(
        tmp_path, "".join(json.dumps({"text": row}) + "\n" for row in rows), cloze_eval=True, batch_size=4
    )
    assert len(rows) > 4
    assert (record["samples"], record["accuracy"]) == (len(rows), pytest.approx(1 / 3))
    assert record["loss"] == pytest.approx(np.mean(losses), abs=1e-4)


def test_the_last_word_is_scored_with_its_space_and_a_long_row_loses_its_start(tmp_path, notices):
    model, tokenizer = fixture_model("gpt2")
    ids = tokenizer.encode(TEXT.strip())[-17:]
    expected = -log_probabilities(model, ids[:-1])[np.arange(16), ids[1:]][-len(" closes.") :].mean()
    assert evaluate(tmp_path, json.dumps({"text": TEXT}), cloze_eval=True)["loss"] == pytest.approx(expected, abs=1e-4)
    assert any("1 of 1 rows exceed" in notice for notice in notices)


def test_wikitext_is_rejoined_unless_that_is_turned_off(tmp_path):
    tokenizer, path = fixture_model("gpt2")[1], tmp_path / "wiki"
    path.write_text('= = A = = \n It \'s well @-@ known ( in " B " ) , at 1 @.@ 5 m . \n')
    texts = [tokenizer.decode(Windows(path, tokenizer, 99, 9, choice)[0][2]) for choice in (None, False)]
    assert texts == ['= A ==\nIt\'s well-known (in "B"), at 1.5 m.\n', path.read_text()[1:]]


@pytest.mark.parametrize(
    ("content", "keys", "kind", "message"),
    [
        (" \n", {}, DataError, "too little text"),
        ("", {"cloze_eval": True}, DataError, "no rows"),
        ('{"text": "a b"}\n\n{"text": "one"}', {"cloze_eval": True}, DataError, "line 3: .*two words"),
        ('[{"text": "a b"}', {"cloze_eval": True}, DataError, "line 1: the array has no closing"),
        ('{"text": "a b", "text": "c d"}', {"cloze_eval": True}, DataError, "line 1: .*written twice"),
        ("a b", {"cloze_eval": True}, DataError, "line 1: not valid JSON"),
        (TEXT, {"max_seq_len": 65}, ConfigError, "64 positions"),
        (TEXT, {"overlapping_eval": 17}, ConfigError, "overlapping_eval"),
        (TEXT, {"model": "qwen2"}, ConfigError, "Model.tokenizer"),
    ],
)
def test_bad_input_is_named(tmp_path, content, keys, kind, message):
    with pytest.raises(kind, match=message):
        evaluate(tmp_path, content, **keys)
