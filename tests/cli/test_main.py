import subprocess
import sys
import types
from pathlib import Path

import pytest

from ppfleetx import __version__, backend
from ppfleetx.cli.main import COMMANDS, main
from ppfleetx.errors import InstallError

ROOT = Path(__file__).resolve().parents[2]

WITHOUT_PADDLE = """
import contextlib, sys
from ppfleetx.cli.main import COMMANDS, main

for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
for command in ("train", "eval", "predict", "export", "inference"):
    assert main([command, "-c", "bad.yaml"]) == 2
assert "paddle" not in sys.modules

class NoPaddle:
    def find_spec(name, *_):
        if name == "paddle":
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, NoPaddle)
assert main(["train", "-c", "gpt_124m"]) == 2
"""


def test_help_and_config_errors_need_no_paddle(tmp_path):
    (tmp_path / "bad.yaml").write_text("Engine:\n  max_step: 1\n")
    done = subprocess.run([sys.executable, "-c", WITHOUT_PADDLE], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [command for command in COMMANDS if f"usage: ppfleetx {command}" not in done.stdout] == []
    *config_errors, install_error = done.stderr.splitlines()
    assert config_errors == ["error: bad.yaml, line 2: Engine.max_step is not a known key. Did you mean max_steps?"] * 5
    assert install_error.startswith("error: PaddlePaddle is not installed. Install it with `pip install")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.yaml"]


@pytest.mark.parametrize(
    ("argv", "status", "text"),
    [
        (["--help"], 0, "usage: ppfleetx COMMAND"),
        ([], 2, "usage: ppfleetx COMMAND"),
        (["--version"], 0, __version__),
        (["trian"], 2, "Did you mean train?"),
        (["-c", "a.yaml", "train"], 2, "The command comes first"),
        (["train"], 2, "required: -c/--config. See `ppfleetx train --help`."),
    ],
)
def test_usage(capsys, argv, status, text):
    assert main(argv) == status
    output = capsys.readouterr()
    assert text in (output.err if status else output.out)


@pytest.mark.parametrize("command", ["train", "eval", "export", "inference"])
def test_a_tool_runs_its_command_without_being_installed(command, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    arguments = [sys.executable, ROOT / f"tools/{command}.py", "--help"]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(f"usage: ppfleetx {command} ")


@pytest.mark.parametrize(
    ("version", "is_usable"), [("2.6.2", False), ("3.1.1", False), ("3.10.0rc1", True), ("0.0.0", True)]
)
def test_an_old_paddle_is_refused(monkeypatch, version, is_usable):
    monkeypatch.setitem(sys.modules, "paddle", types.SimpleNamespace(__version__=version))
    if is_usable:
        assert backend.require_paddle() is None
    else:
        with pytest.raises(InstallError, match=f"{version} is too old.*pip install"):
            backend.require_paddle()


def test_a_protobuf_that_breaks_fleet_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "google.protobuf", types.SimpleNamespace(__version__="7.34.0"))
    monkeypatch.setitem(sys.modules, "paddle", types.SimpleNamespace(__version__="3.3.1"))
    backend.require_paddle()
    monkeypatch.setitem(sys.modules, "paddle", types.SimpleNamespace(__version__="3.2.2"))
    with pytest.raises(InstallError, match='pip install "protobuf<7"'):
        backend.require_paddle()
