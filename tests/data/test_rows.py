"""The common reader: the same rows from every format and source."""

import csv
import gzip
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet
import pytest

from ppfleetx import fileio
from ppfleetx.config import resolve
from ppfleetx.data import build_dataloader
from ppfleetx.data.formats.rows import Rows
from ppfleetx.errors import ConfigError, DataError
from tests.models.helpers import engine_for, recipe
from tests.support.hub import COMMIT, serving

FORMS = [("messages",), ("prompt", "response"), ("text",)]
ROWS = [
    {"prompt": "007", "response": "NA"},
    {"prompt": 'say "a, b; c"', "response": " two\n\nlines\t世界 "},
    {"prompt": "1e3", "response": ""},
    {"prompt": "[1, 2]", "response": "null"},
]


def read(path, **options):
    return [row.fields for row in Rows(path, FORMS, ("tools",), **options)]


def table(rows=ROWS, header=("prompt", "response"), **dialect):
    writer = csv.writer(text := io.StringIO(), **dialect)
    writer.writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def arrow(rows, opener):
    rows = pa.Table.from_pylist(rows)
    with opener(sink := io.BytesIO(), rows.schema) as writer:
        writer.write_table(rows)
    return sink.getvalue()


SAVED = {
    "lines.json": "\n".join(map(json.dumps, ROWS)),
    "lines.csv": "\n".join(map(json.dumps, ROWS)),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False).encode("utf-16"),
    "objects.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "capitals.jsonl": "\n".join(json.dumps({key.title(): value for key, value in row.items()}) for row in ROWS),
    "plain.csv": table(),
    "typed.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "excel.CSV": table(header=(" Prompt ", "RESPONSE"), delimiter=";").encode("utf-8-sig") + b";\r\n\r\n",
    "stated.csv": "sep=|\r\n" + table(delimiter="|", quoting=csv.QUOTE_ALL),
    "title.csv": "\nOur export,\n,\n" + table(),
    "unicode text.tsv": table(delimiter="\t").encode("utf-16"),
    "packed.csv.gz": gzip.compress(table().encode()),
    "rows.parquet": arrow(ROWS, pyarrow.parquet.ParquetWriter),
    "stream.arrow": arrow(ROWS, pa.ipc.new_stream),
    "file.arrow": arrow(ROWS, pa.ipc.new_file),
}


@pytest.fixture
def save(tmp_path):
    def write(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize("name", SAVED)
def test_every_format_gives_the_same_rows(save, name, monkeypatch):
    path = save(name, SAVED[name])
    assert read(path) == ROWS
    monkeypatch.setattr(fileio, "_BLOCK_CHARACTERS", 13)
    assert read(path) == ROWS


def test_rows_come_from_python_too():
    assert read(ROWS) == read(iter(ROWS)) == read(pa.Table.from_pylist(ROWS)) == ROWS
    with pytest.raises(DataError, match="one split"):
        read({"train": ROWS})


@pytest.mark.exhaustive
def test_rows_come_from_the_datasets_library(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_list(ROWS)
    assert read(rows) == read(rows.to_iterable_dataset()) == read(rows.to_pandas()) == ROWS
    assert read(rows.select([2, 0])) == [ROWS[2], ROWS[0]]
    datasets.DatasetDict(train=rows, test=rows.select([1])).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved") == ROWS and read(tmp_path / "saved", mode="Eval") == [ROWS[1]]
    chat = {"messages": [{"role": "user", "content": "a", "extra": {"b": None}}]}
    as_json = datasets.Features(messages=datasets.List(datasets.Json()))
    assert read(datasets.Dataset.from_list([chat], features=as_json)) == [chat]


def test_arrows_filler_nulls_are_absent_and_a_cell_may_hold_json(save):
    calls = [{"messages": [{"role": "assistant", "arguments": arguments}]} for arguments in ({"a": 1}, {"b": "c"})]
    assert read(save("calls.parquet", arrow(calls, pyarrow.parquet.ParquetWriter))) == calls
    cells = [{"messages": json.dumps(row["messages"]), "text": ""} for row in calls] + [{"messages": "", "text": "a"}]
    assert read(save("calls.csv", table(cells, ("messages", "text")))) == [*calls, {"text": "a"}]


@pytest.mark.parametrize(
    "texts", [['He said "no', '"Yes," she said', 'a"'], ['"opens', "nothing", 'closes"'], ['"never closed', "b"]]
)
def test_a_quote_is_an_ordinary_character_in_a_tsv_that_is_not_quoted(save, texts):
    lines = "".join(f"{text}\t{number}\n" for number, text in enumerate(texts))
    rows = [{"text": text, "label": str(number)} for number, text in enumerate(texts)]
    assert read(save("named.tsv", "text\tlabel\n" + lines)) == rows
    assert read(save("bare.tsv", lines), header=["text", "label"]) == rows


def test_one_column_is_not_split_and_quoting_can_be_stated(save):
    assert read(save("one.csv", 'Text\na, b; c\n"d\ne"\n')) == [{"text": "a, b; c"}, {"text": "d\ne"}]
    assert read(save("one.tsv", 'text\n"a"\n'), quoted=False) == [{"text": '"a"'}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'prompt,response\n"a\nb",c\nd,e,f\n', "line 4: the row has 3 cells"),
        ("a.csv", 'prompt,response\na,b\n"c,d\ne,f\n', "line 3: a quoted cell does not end"),
        ("a.csv", "prompt,response\na\n", 'line 2: the row has the fields "prompt", but'),
        ("a.csv", "text,text\na,b\n", 'line 1: the column "text" is there twice'),
        ("a.csv", "prompt,response\n", "is empty"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2: the array has no closing bracket"),
        ("a.json", '[{"text": "a"},\n{"text":\n b}]', "line 3: not valid JSON"),
        ("a.json", '[{"text": "a"},\n"b"]', "line 2: a row must be an object"),
        ("a.json", "[]", "is empty"),
        ("a.parquet", "version https://git-lfs", "cannot be read as Parquet"),
        ("a.arrow", "", "cannot be read as Arrow"),
        ("a.xlsx", "", "Save its sheet as CSV"),
    ],
)
def test_a_broken_file_is_named_with_its_line(save, name, content, message):
    with pytest.raises(DataError, match=f"{name},? {re.escape(message)}|{name}.*{message}"):
        read(save(name, content))


def test_columns_name_any_other_form_and_the_message_gives_the_line_to_write(save):
    path = save("a.csv", "ID,Question,The answer\n1,a,b\n")
    line = 'columns: {prompt: Question, response: "The answer"}'
    with pytest.raises(DataError, match=f'line 2: .* fields "ID", "Question", "The answer".*{line}'):
        read(path)
    (row,) = read(path, columns={"prompt": "question", "response": "The answer"})
    assert (row["prompt"], row["response"], row["ID"]) == ("a", "b", "1")
    (row,) = Rows([{"messages": [], "prompt": "a", "response": "b", "body": "c"}], FORMS, columns={"text": "body"})
    assert row.form == ("text",) and row.fields["text"] == "c"
    swapped = {"prompt": "response", "response": "prompt"}
    assert read(ROWS[:1], columns=swapped) == [{"prompt": "NA", "response": "007"}]
    with pytest.raises(DataError, match=r'"tols", which no row .* Did you mean tools'):
        read([{"text": "a", "tools": []}], columns={"tools": "tols"})
    with pytest.raises(ConfigError, match="question is none of ours"):
        read(path, columns={"question": "prompt"})


def test_a_folder_or_a_glob_gives_its_data_files_in_order(save, tmp_path, notices):
    save("data/b/2.csv", table(ROWS[2:]))
    save("data/a.json", json.dumps(ROWS[:2]))
    for other in ("README.md", "dataset_info.json", ".hidden.json", "notes.txt"):
        save(f"data/{other}", "{}")
    assert read(tmp_path / "data") == ROWS
    assert len(notices) == 1 and "notes.txt" in notices[0]
    assert read(f"{tmp_path}/data/**/*.*s*") == ROWS
    with pytest.raises(DataError, match="No file matches"):
        read(f"{tmp_path}/*.parquet")


def test_a_folders_test_split_is_not_trained_on(save, tmp_path):
    save("train.json", json.dumps(ROWS[:3]))
    save("test.json", json.dumps(ROWS[3:]))
    assert read(tmp_path) == ROWS[:3]
    assert read(tmp_path, mode="Eval") == read(tmp_path, split="test") == ROWS[3:]
    with pytest.raises(DataError, match="has no split dev"):
        read(tmp_path, split="dev")


@pytest.mark.parametrize("share", [0.05, 0.3, 0.75])
def test_the_held_out_share_is_what_training_leaves(share):
    rows = [{"text": number} for number in range(1000)]

    def numbers(rows, mode):
        return [row["text"] for row in read(rows, held_out=share, mode=mode)]

    held = numbers(rows, "Eval")
    assert len(held) == 1000 * share and sorted(held + numbers(rows, "Train")) == list(range(1000))
    assert 0.3 < sum(number % 2 for number in held) / len(held) < 0.7
    assert numbers(rows[:500], "Test") == [number for number in held if number < 500]


CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: data/train-*}
  - {split: test, path: data/test-*}
- config_name: more
  data_files: more/*.csv
---
"""
HUB = {
    "carded": {
        "README.md": CARD.encode(),
        "data/train-00000.parquet": arrow(ROWS[:3], pyarrow.parquet.ParquetWriter),
        "data/test-00000.parquet": arrow(ROWS[3:], pyarrow.parquet.ParquetWriter),
        "more/all.csv": table().encode(),
    },
    "bare": {"rows.json": json.dumps(ROWS).encode(), "load.py": b"raise SystemExit"},
}


def test_a_hub_dataset_is_read_by_name(tmp_path, monkeypatch):
    with serving(HUB, tmp_path, monkeypatch) as hub:
        assert read("us/carded") == ROWS[:3]
        assert hub.downloaded == ["README.md", "data/train-00000.parquet"]
        assert read("us/carded", mode="Eval") == read(f"us/carded@{COMMIT}", split="test") == ROWS[3:]
        assert read("us/carded", subset="more") == read("us/bare") == ROWS
        with pytest.raises(DataError, match=r"no split for Data\.Eval, only train.*held_out"):
            read("us/bare", mode="Eval")
        with pytest.raises(DataError, match="us/none is not a file or folder here, and the hub does not have it"):
            read("us/none")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("ppfleetx.data.download._commits", {})
    assert read("us/carded") == ROWS[:3]


def test_every_format_gives_the_same_loss(save, tmp_path):
    engine, losses = engine_for(recipe(tmp_path / "run", "llama"), "eval"), set()
    for name, content in SAVED.items():
        config = recipe(tmp_path / "run", "llama")
        config["Data"]["Train"]["dataset"]["path"] = str(save(name, content))
        losses.add(engine.evaluate(valid_data_loader=build_dataloader(resolve(config).Data, "Train"))["loss"])
    assert len(losses) == 1
