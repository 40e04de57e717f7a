import gzip
import json
import os
import re

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from ppfleetx import log
from ppfleetx.config import resolve
from ppfleetx.data import JsonlDataset, build_dataloader, gpt_collate_fn
from ppfleetx.data.datasets.collate import next_token_sample, pack
from ppfleetx.data.formats import row_cache
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import DataError

END = "<|endoftext|>"
CHAT = [
    {"role": "system", "content": "The fox"},
    {"role": "user", "content": "assistant"},
    {"role": "assistant", "content": "assistant"},
    {"role": "user", "content": "over the 世界"},
    {"role": "assistant", "content": "你好 The fox"},
    {"role": "user", "content": "dog"},
]
TURNS = "{% for m in messages %}{{ m.role + '\\n' + CONTENT + eos_token + '\\n' }}{% endfor %}"
PROMPT = "{% if add_generation_prompt %}{{ 'assistant\\n' }}{% endif %}"
TEMPLATES = {
    "plain": TURNS.replace("CONTENT", "m.content") + PROMPT,
    "no prompt": TURNS.replace("CONTENT", "m.content"),
    "closed at the end": TURNS.replace("CONTENT", "m.content") + PROMPT.replace("{% endif", "{% else %}bye{% endif"),
    "last turn differs": TURNS.replace(
        "CONTENT", "('<think>' if loop.last and m.role == 'assistant' else '') + m.content"
    )
    + PROMPT,
}


def learned(dataset, index, tokenizer):
    _, _, labels, mask = dataset[index]
    return tokenizer.decode(labels[mask == 1], special_tokens=True)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("rows") / "rows.jsonl"


def test_rows_of_ids_are_shifted_masked_and_padded(write_rows):
    rows = [
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 9]},
        {"input_ids": [0, 3.0, "4"], "attention_mask": [0, 1, 1]},
    ]
    tokens, positions, labels, mask = gpt_collate_fn(list(JsonlDataset(write_rows(rows))))
    assert tokens.tolist() == [[5, 6, 7, 8], [3, 4, 0, 0]]
    assert positions.tolist() == [[0, 1, 2, 3]] * 2
    assert labels.tolist() == [[0, 7, 9, 0], [4, 0, 0, 0]]
    assert mask.tolist() == [[0, 1, 1, 0], [1, 0, 0, 0]]
    assert [field.dtype for field in (tokens, positions, labels, mask)] == ["int64"] * 3 + ["float32"]


def test_text_is_learned_whole_and_a_response_without_its_prompt(write_rows, tokenizer):
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.add_special_tokens(["<s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    rows = [{"text": "The fox", "id": 1}, {"prompt": "The quick", "response": " 世界"}, {"text": f"dog{END}"}]
    dataset = JsonlDataset(write_rows(rows), tokenizer=(opened := Tokenizer(backend)))
    assert [learned(dataset, index, opened) for index in range(3)] == [f"The fox{END}", f" 世界{END}", f"dog{END}"]
    assert opened.decode(dataset[1][0], special_tokens=True) == f"<s>The quick 世界{END}"


@pytest.mark.parametrize("template", TEMPLATES)
def test_only_the_assistants_turns_are_learned(write_rows, tokenizer, template):
    chatting = Tokenizer(tokenizer.backend, {"chat_template": TEMPLATES[template]})
    dataset = JsonlDataset(write_rows([{"messages": CHAT}]), tokenizer=chatting)
    assert learned(dataset, 0, chatting) == f"assistant{END}你好 The fox{END}"
    assert dataset[0][0].tolist() == chatting.encode(chatting.render_chat(CHAT))


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12))
def test_packing_keeps_every_row_whole(lengths):
    rows = [next_token_sample(*np.full((3, length), [[n], [n + 50], [1]])) for n, length in enumerate(lengths, 1)]
    tokens, positions, labels, mask = pack(rows, 9)
    assert tokens.shape[1] <= 9 and mask.sum() == sum(lengths)
    assert (mask.sum(1) <= 4).sum() <= 1  # Two such sequences would fit into one.
    for number, length in enumerate(lengths, 1):
        sequence, columns = np.nonzero(tokens == number)
        assert len(set(sequence)) == 1 and (np.diff(columns) == 1).all()
        assert positions[sequence, columns].tolist() == list(range(length))
        assert (labels[sequence, columns] == number + 50).all()


def test_the_config_packs_for_training_and_not_for_prediction(write_rows):
    dataset = {"name": "JsonlDataset", "path": [str(write_rows([{"input_ids": [1, 2]}]))] * 2, "packing": True}
    section = {"dataset": dataset, "loader": {"collate_fn": "gpt_collate_fn"}}
    config = resolve({"Global": {"global_batch_size": 2}, "Data": {"Train": section, "Test": section}})
    assert next(iter(build_dataloader(config.Data, "Train")))[1].tolist() == [[0, 1, 0, 1]]
    assert next(iter(build_dataloader(config.Data, "Test")))[1].tolist() == [[0, 1], [0, 1]]
    assert build_dataloader(config.Data, "Eval") is None


def test_cut_rows_and_rows_without_a_target_are_counted(write_rows, notices):
    rows = [{"input_ids": [1, 2]}, {"input_ids": [1] * 6}, {"input_ids": [1] * 5, "labels": [-100] * 4 + [1]}]
    dataset = JsonlDataset(write_rows(rows), max_seq_len=4)
    assert [len(sample[0]) for sample in dataset] == [2, 4, 4]
    assert re.search(r"2 of 3 rows are cut .* losing 3 tokens.* line 2", notices[0])
    assert re.search(r"1 of 3 rows have no token to learn.* line 3", notices[1])


def test_a_row_that_does_not_fit_the_model_is_named(write_rows):
    dataset = JsonlDataset(write_rows([{"input_ids": [1, 2, 3]}, {"input_ids": [1, 2], "labels": [1, 99]}]))
    dataset.check_fits(100, 3)
    with pytest.raises(DataError, match="line 2: token 99 is beyond"):
        dataset.check_fits(99, 3)
    with pytest.raises(DataError, match="line 1: the row has 3 tokens"):
        dataset.check_fits(100, 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"input_ids": [1, 2]', "not valid JSON"),
        ('{"text": "a\tb"}', "control character"),
        ('{"text": "a", "text": "b"}', '"text" is written twice'),
        ('{"txt": "a"}', "columns: {text: txt}"),
        ('{"prompt": "a"}', "but needs"),
        ('{"text": null}', 'an empty "text"'),
        ('{"text": 7}', "must be a string"),
        ('{"text": "\\ud83d"}', "half of a character"),
        ('{"text": "a"}', "needs a tokenizer"),
        ('{"input_ids": []}', "not empty"),
        ('{"input_ids": [1, true]}', "only integers"),
        ('{"input_ids": [1, -1]}', "cannot be negative"),
        ('{"input_ids": [1, 99999999999]}', "no token id"),
        ('{"input_ids": [1, 2], "labels": [1]}', "as long"),
        ('{"input_ids": [1, 2], "labels": [1, -1]}', "-100 to leave it out"),
        ('{"input_ids": [1, 2], "lables": [1, 2]}', 'has "lables"'),
        ('{"messages": [{"from": "gpt", "text": "a"}]}', 'needs "role" and "content"'),
        ('{"messages": [{"role": "Assistant", "content": "a"}]}', "has the role"),
        ("{", "several lines"),
        ('"text"', "must be an object"),
        pytest.param('{"a":' * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_broken_row_is_named_by_file_and_line(scratch, line, message):
    scratch.write_text(f'{{"input_ids": [1, 2]}}\n\n{line}\n')
    with pytest.raises(DataError, match=rf"rows\.jsonl, line 3: .*{re.escape(message)}"):
        JsonlDataset(scratch)


@pytest.mark.parametrize(("content", "message"), [("\n \n", "is empty"), ("[]", "is empty")])
def test_a_file_without_rows_is_refused(scratch, content, message):
    scratch.write_text(content)
    with pytest.raises(DataError, match=message):
        JsonlDataset(scratch)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.just("assistant"),
    lambda inner: st.lists(inner, max_size=3) | st.fixed_dictionaries({"role": inner, "content": inner}),
    max_leaves=5,
)
FIELDS = st.sampled_from(["text", "prompt", "response", "messages", "input_ids", "labels", "attention_mask"])


@given(st.dictionaries(FIELDS, VALUES, max_size=3))
def test_any_row_gives_a_sample_or_our_error(scratch, tokenizer, row):
    scratch.write_text(json.dumps(row))
    try:
        dataset = JsonlDataset(scratch, tokenizer=Tokenizer(tokenizer.backend, {"chat_template": TEMPLATES["plain"]}))
    except DataError as error:
        assert "line 1" in str(error)
    else:
        assert len({len(field) for field in dataset[0]}) == 1 and dataset[0][0].min() >= 0


def test_a_windows_file_gives_the_same_samples(write_rows, tokenizer, tmp_path):
    clean = write_rows([{"text": "你好\u2028fox"}, {"prompt": "a", "response": "b"}])
    saved = tmp_path / "my rows.jsonl.gz"
    saved.write_bytes(gzip.compress(clean.read_text("utf-8").replace("\n", " \r\n\r\n").encode("utf-16")))
    np.testing.assert_equal(*(list(JsonlDataset(path, tokenizer=tokenizer)) for path in (clean, saved)))


def test_a_large_file_is_tokenized_once_until_it_or_the_settings_change(write_rows, tokenizer, monkeypatch):
    monkeypatch.setattr(row_cache, "CACHED_FROM_BYTES", 0)
    path = write_rows([{"text": "The fox"}])

    def tokens(max_seq_len=64, used=tokenizer):
        return JsonlDataset(path, max_seq_len, tokenizer=used)[0][0].tolist()

    first = tokens()
    (stored,) = row_cache.cache_folder().glob("*.rows")
    written = stored.stat().st_ino
    assert tokens() == first and stored.stat().st_ino == written
    stored.write_bytes(stored.read_bytes()[:-20])
    assert tokens() == first
    assert tokens(2) == first[:2] and tokens(used=Tokenizer.train(["a"], 257)) != first
    write_rows([{"text": "The lazy dog"}])
    assert tokenizer.decode(tokens()) == "The lazy dog"


def test_the_cache_drops_what_was_opened_longest_ago(write_rows, monkeypatch):
    monkeypatch.setattr(row_cache, "CACHED_FROM_BYTES", 0)
    monkeypatch.setenv("PPFLEETX_CACHE_GB", "1e-5")  # Two entries.
    paths = [write_rows([{"input_ids": [number] * 1000}], f"{number}.jsonl") for number in range(3)]
    folder, entries, datasets = row_cache.cache_folder(), [], []
    for number, path in enumerate(paths[:2]):
        datasets.append(JsonlDataset(path))
        entries += set(folder.glob("*.rows")) - set(entries)
        os.utime(entries[-1], (number, number))
    JsonlDataset(paths[0])
    (left_by_a_kill := folder / ".other.rows.draft").mkdir()
    JsonlDataset(paths[2])
    assert [path.exists() for path in (*entries, left_by_a_kill)] == [True, False, False]
    assert datasets[1][0][0].tolist() == [1] * 1000


def test_each_side_of_a_held_out_split_has_its_own_rows_also_from_the_cache(write_rows, monkeypatch, notices):
    monkeypatch.setattr(row_cache, "CACHED_FROM_BYTES", 0)
    path = write_rows([{"ids": [number, 1], "assistant_masks": [0, 1]} for number in range(10)])
    dataset = {"name": "JsonlDataset", "path": str(path), "columns": {"input_ids": "ids"}, "held_out": 0.2}

    def resolved(**others):
        sections = {mode: {"dataset": one} for mode, one in {"Train": dataset, **others}.items()}
        return resolve({"Global": {"global_batch_size": 2}, "Data": sections})

    for _ in range(2):
        log._noticed.clear()
        data = resolved(Eval=dataset).Data
        train, held = ([row[0][0] for row in build_dataloader(data, mode).dataset] for mode in ("Train", "Eval"))
        assert len(held) == 2 and sorted(train + held) == list(range(10))
    assert len(notices) == 4 and all('"assistant_masks" is not read' in notice for notice in notices)
    resolved(), resolved(Eval=dataset | {"held_out": 0.1})
    assert "no section evaluates" in notices[-2] and "they are not held out" in notices[-1]


def test_a_held_out_share_of_one_among_the_training_files_is_noticed(notices):
    def section(path):
        return {"dataset": {"name": "JsonlDataset", "path": path, "held_out": 0.2}}

    both = section(["web.jsonl", "code.jsonl"])
    resolve({"Data": {"Train": both, "Eval": both, "EvalSets": {"all": both, "code": section("code.jsonl")}}})
    assert len(notices) == 1 and notices[0].startswith("Data.EvalSets.code reads only its held_out share")


def test_a_cache_that_cannot_be_written_costs_only_time(write_rows, monkeypatch, notices):
    path = write_rows([{"input_ids": [1, 2]}])
    monkeypatch.setattr(row_cache, "CACHED_FROM_BYTES", 0)
    monkeypatch.setenv("PPFLEETX_CACHE", str(path))
    assert JsonlDataset(path)[0][0].tolist() == [1, 2]
    assert "tokenized at every start" in notices[0]
