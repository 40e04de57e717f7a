import textwrap

import pytest


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Write a file in an empty working directory, and return its name."""
    monkeypatch.chdir(tmp_path)

    def write(text, name="c.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return name

    return write
