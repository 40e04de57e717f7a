import codecs
import gzip
import lzma
import re
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppfleetx import fileio
from ppfleetx.errors import DataError
from ppfleetx.fileio import read_lines, read_text

LINES = st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\n\ufeff\x00"), max_size=12), max_size=8)
MARKED = {
    "utf-8": codecs.BOM_UTF8,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
    "utf-32-le": codecs.BOM_UTF32_LE,
}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("text") / "my 文件.txt"


@given(LINES, st.sampled_from([*MARKED, None]), st.sampled_from(["\n", "\r\n", "\r"]), st.booleans(), st.integers(4, 9))
def test_any_encoding_line_ending_and_block_size_give_the_same_lines(file, lines, encoding, ending, packed, block):
    content = MARKED.get(encoding, b"") + "".join(line + ending for line in lines).encode(encoding or "utf-8")
    file.write_bytes(gzip.compress(content) if packed else content)
    with mock.patch.object(fileio, "_BLOCK_CHARACTERS", block):
        assert list(read_lines(file)) == list(enumerate(lines, 1))
        assert read_text(file) == "".join(line + "\n" for line in lines)


@given(LINES, st.sampled_from(["\n", "\r\n", "\r"]), st.integers(4, 40))
def test_an_undecodable_byte_is_reported_with_its_line(file, lines, ending, block):
    file.write_bytes("".join(line + ending for line in lines).encode() + b"\xe9 caf\n")
    expected = re.escape(f"{file}, line {len(lines) + 1}: byte 0xe9")
    with mock.patch.object(fileio, "_BLOCK_CHARACTERS", block), pytest.raises(DataError, match=expected):
        read_text(file)


@given(st.sampled_from([b"", b"\x1f\x8b", b"\x1f\x8b\x08", *MARKED.values()]), st.binary(max_size=40))
def test_any_bytes_give_text_or_our_error(file, start, rest):
    file.write_bytes(start + rest)
    try:
        assert "\r" not in read_text(file)
    except DataError as error:
        assert str(file) in str(error)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_needs_no_mark(file, encoding):
    file.write_bytes('{"text": "一个例子"}'.encode(encoding))
    assert list(read_lines(file)) == [(1, '{"text": "一个例子"}')]


def test_joined_files_lose_their_marks_and_the_home_folder_is_found(file, monkeypatch):
    monkeypatch.setenv("HOME", str(file.parent))
    file.write_bytes("a\n".encode("utf-8-sig") + "b\n".encode("utf-8-sig"))
    assert list(read_lines(f"~/{file.name}")) == [(1, "a"), (2, "b")]


def test_what_cannot_be_read_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(fileio, "MAX_LINE_CHARACTERS", 2**18)
    for content, message in [
        (gzip.compress(b"text" * 100)[:-9], "damaged or incomplete gzip"),
        (lzma.compress(b"text"), "compressed with xz"),
        ("你好, and more".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        (b"short\n" + b"x" * 2**19, "line 2: the line is longer than the limit"),
    ]:
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(DataError, match=message):
            list(read_lines(tmp_path / "file"))
    for path, message in [
        (tmp_path / "none", "does not exist"),
        (tmp_path, "is a folder"),
        (tmp_path / "file", "limit"),
    ]:
        with pytest.raises(DataError, match=message):
            read_text(path, limit=10)
