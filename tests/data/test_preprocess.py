import gzip
import os
import subprocess
import sys
import tarfile
from unittest import mock

import numpy as np
import pyarrow.parquet
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from ppfleetx.cli.main import main
from ppfleetx.data import GPTDataset, Tokenizer
from ppfleetx.data.text import preprocess as documents
from ppfleetx.data.text.preprocess import write_corpus


def load(prefix):
    """Each document's ids, read by NumPy alone."""
    ids, index = np.load(f"{prefix}_ids.npy"), np.load(f"{prefix}_idx.npz")
    assert index["lens"].dtype == np.int32 and index["docs"].tolist() == list(range(len(index["lens"]) + 1))
    assert index["lens"].sum() == len(ids)
    return [part.tolist() for part in np.split(ids, index["lens"].cumsum()[:-1])]


@pytest.fixture
def preprocess(tmp_path, tokenizer_folder):
    def run(*arguments, tokenizer=tokenizer_folder):
        words = ["preprocess", "--output", tmp_path / "out/corpus", "--tokenizer", tokenizer, *arguments]
        return main(list(map(str, words))) or 0

    return run


@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("file", ["The fox\njumps\n \n\n你好\n"]),
        ("paragraph", ["The fox\njumps", "你好"]),
        ("line", ["The fox", "jumps", "你好"]),
    ],
)
def test_text_and_json_lines_become_documents(preprocess, write_rows, tmp_path, tokenizer, notices, unit, expected):
    (tmp_path / "my texts").mkdir()
    (tmp_path / "my texts/a.txt.gz").write_bytes(
        gzip.compress("The fox\r\njumps\r\n \r\n\r\n你好\r\n".encode("utf-16"))
    )
    (tmp_path / "my texts/.DS_Store").write_bytes(b"\xff\x00\xff")
    rows = write_rows([{"body": "lazy\ndog"}, {"body": " "}], "rows")
    assert preprocess(tmp_path / "my texts", rows, "--document", unit, "--json-key", "body") == 0
    texts = [*expected, "lazy\ndog"]
    assert load(tmp_path / "out/corpus") == [[*tokenizer.encode(text), tokenizer.eos_id] for text in texts]
    assert np.load(tmp_path / "out/corpus_ids.npy").dtype == np.uint16
    assert f"Left out 1 of {len(texts) + 1} documents" in notices[0]


def test_a_folder_includes_linked_folders_and_names_a_link_that_leads_nowhere(preprocess, tmp_path, tokenizer, capsys):
    for name, text in {"texts/a": "The", "elsewhere/b": "fox", "texts/c": "dog", "texts/desktop.ini": "[x]"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "texts/b").symlink_to(tmp_path / "elsewhere")
    assert preprocess(tmp_path / "texts") == 0
    assert [tokenizer.decode(ids) for ids in load(tmp_path / "out/corpus")] == ["The", "fox", "dog"]
    for target, message in [("texts", "links to a folder that holds it"), ("unmounted", "a link to nothing")]:
        (tmp_path / "elsewhere/link").symlink_to(tmp_path / target)
        assert preprocess(tmp_path / "texts") == 2
        assert message in capsys.readouterr().err
        (tmp_path / "elsewhere/link").unlink()


def test_a_pipe_needs_its_format_named(preprocess, tmp_path, tokenizer, capsys):
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        pipe.write('{"text": "The fox"}\n')
    with open(reading):
        assert preprocess(f"/dev/fd/{reading}") == 2
        assert "--format jsonl" in capsys.readouterr().err
        assert preprocess(f"/dev/fd/{reading}", "--format", "jsonl") == 0
    assert [tokenizer.decode(ids) for ids in load(tmp_path / "out/corpus")] == ["The fox"]


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_archive_is_not_taken_for_text(preprocess, tmp_path, capsys, form):
    with tarfile.open(tmp_path / "texts.tar.gz", "w:gz", format=form) as archive:
        archive.add(__file__, "a.txt")
    assert preprocess(tmp_path / "texts.tar.gz") == 2
    assert "is a tar archive" in capsys.readouterr().err


def sentencepiece_like():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=70, special_tokens=["</s>"], show_progress=False)
    backend.train_from_iterator(["".join(WORDS)], trainer)
    # Llama 2's puts a space before every text, even one that begins with a space.
    backend.pre_tokenizer = None
    steps = tokenizers.normalizers
    backend.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    return Tokenizer(backend)


WORDS = ["The fox ", "jumps.\n\n", "over  the", " lazy dog's ", "你好世界。 a", "\n  brown dog", "-" * 31 + " a"]


@settings(max_examples=20)
@given(st.lists(st.sampled_from(WORDS), min_size=80, max_size=200), st.booleans())
def test_a_long_document_has_the_tokens_that_it_would_have_whole(tmp_path_factory, tokenizer, words, byte_level):
    folder, used = tmp_path_factory.mktemp("long"), tokenizer if byte_level else sentencepiece_like()
    (folder / "text").write_text("".join(words), "utf-8")
    with mock.patch.object(documents, "PIECE_CHARACTERS", 160):
        write_corpus(documents.Documents([folder / "text"]), used, folder / "corpus")
    assert load(folder / "corpus") == [[*used.encode("".join(words)), used.eos_id]]


def test_a_document_is_not_cut_inside_a_long_run(tmp_path):
    text = "a " * (documents.PIECE_CHARACTERS // 2 - 150) + "-" * 700 + " b" * documents.PIECE_CHARACTERS
    (tmp_path / "text").write_text(text)
    (first, _), *_ = documents.Documents([tmp_path / "text"]).pieces()
    assert first.endswith("-" * 700)


def test_a_large_vocabulary_is_stored_as_int32(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(70_000)}, "0"))
    (tmp_path / "text").write_text("69999")
    write_corpus(documents.Documents([tmp_path / "text"]), Tokenizer(backend), tmp_path / "corpus")
    assert load(tmp_path / "corpus") == [[69999]]


def test_a_new_tokenizer_is_trained_without_paddle_and_alike_for_any_workers(tmp_path):
    text = "".join(f"{number} squared is {number**2}.\n" for number in range(3000))
    (tmp_path / "squares.txt").write_text(text)
    script = (
        "import sys; from ppfleetx.cli.main import main; assert not main(sys.argv[1:]) and 'paddle' not in sys.modules"
    )
    for workers in "12":
        arguments = ["squares.txt", "--output", workers, "--tokenizer", "bpe", "--vocab-size", "300"]
        command = [sys.executable, "-c", script, "preprocess", *arguments, "--workers", workers]
        subprocess.run(command, cwd=tmp_path, check=True, timeout=60)
    assert load(tmp_path / "1") == load(tmp_path / "2")
    dataset = GPTDataset(tmp_path / "1", [0, 0, 1], 8, mode="Test")
    assert dataset.tokenizer.vocab_size == 300 and dataset.tokenizer.decode(load(tmp_path / "1")[0]) == text


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "a.jsonl, line 2: not valid JSON"),
        ("a.jsonl", b'{"content": "a"}\n', "Name one with --json-key"),
        ("a.json", b'[{"text": "a"}', "no closing bracket"),
        ("part-0", b'[\n  {\n    "text": "a"}', "no closing bracket"),
        ("part-0", b'{"text": "a\n{"text": "b"}\n', "part-0, line 1: not valid JSON"),
        ("a.txt", b"fine\ncaf\xe9\n", "a.txt, line 2: byte 0xe9"),
        ("a.txt", b" \n", "a.txt is empty"),
    ],
)
def test_bad_input_overwrites_nothing(preprocess, write_rows, tmp_path, capsys, name, content, message, trained):
    def written():
        return {path: path.is_file() and path.read_bytes() for path in (tmp_path / "out").rglob("*")}

    assert preprocess(write_rows([{"text": "The fox"}])) == 0
    before = written()
    (tmp_path / name).write_bytes(content)
    assert preprocess(tmp_path / name, **({"tokenizer": "bpe"} if trained else {})) == 2
    assert message in capsys.readouterr().err
    assert written() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["none.txt"], "none.txt does not exist"),
        ([__file__, "--vocab-size", "300"], "only to a new tokenizer"),
        ([__file__, "--workers", "0"], "at least 1"),
        (["none.txt", "--workers", "1000000000"], "at most 4096"),
        ([__file__, "--output", "data/"], "such as data/corpus"),
        ([__file__, "--output", f"{__file__}/corpus"], "cannot be written"),
    ],
)
def test_wrong_arguments_are_one_message(preprocess, capsys, arguments, message):
    assert preprocess(*arguments) == 2
    assert message in capsys.readouterr().err


def test_a_data_folder_gives_its_rows_in_any_format_and_not_its_readme(preprocess, tokenizer, tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "README.md").write_text("About the data")
    (folder / "a.csv").write_text("id;Text\n1;007\n2;\n", "utf-8-sig")
    (folder / "b.json").write_text('[{"text": "fox"}]')
    pyarrow.parquet.write_table(pyarrow.table({"text": ["dog", None]}), folder / "c.parquet")
    for source in (folder, f"{folder}/*"):
        assert preprocess(source) == 0
        assert [tokenizer.decode(ids) for ids in load(tmp_path / "out/corpus")] == ["007", "fox", "dog"]
