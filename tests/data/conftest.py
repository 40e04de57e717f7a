import json

import pytest

from ppfleetx.data.text.tokenizer import Tokenizer

TEXT = "The quick brown fox jumps over the lazy dog. user assistant system 你好世界。\n"


@pytest.fixture(scope="session")
def tokenizer():
    return Tokenizer.train([TEXT] * 4, 300)


@pytest.fixture
def tokenizer_folder(tmp_path, tokenizer):
    folder = tmp_path / "tokenizer"
    folder.mkdir()
    for name, content in tokenizer.files().items():
        (folder / name).write_bytes(content)
    return folder


@pytest.fixture
def write_rows(tmp_path):
    def write(rows, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
        return tmp_path / name

    return write


@pytest.fixture(autouse=True)
def _private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PPFLEETX_CACHE", str(tmp_path / "cache"))
