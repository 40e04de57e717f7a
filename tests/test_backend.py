import re
import sys
import types
from pathlib import Path

import pytest

from ppfleetx import backend
from ppfleetx.errors import InstallError


@pytest.mark.parametrize(("version", "warnings"), [("3.3.9", 0), ("0.0.0", 0), ("3.4.0rc1", 1), ("4.0.0", 1)])
def test_an_untested_paddle_gets_one_warning(version, warnings, monkeypatch, notices):
    monkeypatch.setitem(sys.modules, "paddle", types.SimpleNamespace(__version__=version))
    backend.require_paddle()
    backend.require_paddle()
    assert [f"{version} is newer" in message for message in notices] == [True] * warnings


def test_the_install_hints_are_the_pins(monkeypatch):
    pins = re.findall(r'"paddlepaddle[^"]*"', (Path(__file__).parents[1] / "pyproject.toml").read_text())
    monkeypatch.setitem(sys.modules, "paddle", None)
    with pytest.raises(InstallError, match="not installed") as raised:
        backend.require_paddle()
    assert len(pins) == 2
    assert re.findall(r'"paddlepaddle[^"]*"', str(raised.value)) == pins
