"""A URL where only a path will do is refused, and its credentials are never shown."""

import pytest

from ppfleetx.checkpoint import Store, open_checkpoint
from ppfleetx.cli.main import main
from ppfleetx.config import resolve
from ppfleetx.errors import ConfigError
from ppfleetx.log import without_credentials
from tests.support.runs import FIXTURES, tiny_settings, write_config

URL = "s3://id:hun/ter2@bucket/run"
MODEL = str(FIXTURES / "gpt2/model")


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_config("run.yaml", tiny_settings("output"))

    def run(*arguments):
        assert main(arguments) == 2
        assert [path.name for path in tmp_path.iterdir()] == ["run.yaml"]
        output = "".join(capsys.readouterr())
        assert "ter2" not in output
        return output

    return run


@pytest.mark.parametrize(
    ("command", "key", "fix"),
    [
        ("train", "Engine.save_load.output_dir", "set Engine.save_load.mirror"),
        ("eval", "Engine.save_load.ckpt_dir", "set Engine.save_load.mirror"),
        ("train", "Model.pretrained", "Download it first"),
        ("train", "Model.adapter", "Download it first"),
        ("train", "Data.Train.dataset.path", "Download it first"),
        ("train", "Data.Train.dataset.tokenizer", "Download it first"),
        ("train", "Profiler.profiler_log", "upload the result"),
        ("export", "Export.output_dir", "upload the result"),
    ],
)
def test_in_a_config(refusal, command, key, fix):
    message = refusal(command, "-c", "run.yaml", "-o", f"{key}={URL}")
    assert f"{key} takes a local path, and s3://***@bucket/run is a URL" in message and fix in message


@pytest.mark.parametrize(
    "arguments",
    [
        ["generate", URL, "--prompt", "a"],
        ["serve", URL],
        ["convert", URL, "out"],
        ["convert", MODEL, URL],
        ["preprocess", "run.yaml", URL, "--output", "out", "--tokenizer", MODEL],
        ["preprocess", "run.yaml", "--output", URL, "--tokenizer", MODEL],
        ["inference", "-c", "run.yaml", "--save", URL],
        ["init", URL],
        ["board", URL],
        ["train", "-c", URL],
        ["train", "-c", "run.yaml", "-o", f"Data.Train.dataset.path=[a.jsonl, '{URL}']"],
        ["train", "-c", "run.yaml", "-o", "Engine.save_load.output_dir=s3:/bucket/run"],
    ],
)
def test_on_the_command_line(refusal, arguments):
    assert "takes a local path" in refusal(*arguments)


def test_in_a_script():
    for call in (lambda: Store({"output_dir": URL}), lambda: open_checkpoint(URL)):
        with pytest.raises(ConfigError, match=r"s3://\*\*\*@bucket/run is a URL"):
            call()


def test_a_key_of_the_users_own_may_hold_a_url():
    settings = tiny_settings("output", Data__Train__dataset={"name": "mine.py:Rows", "path": "s3://bucket/rows"})
    assert resolve(settings).Data.Train.dataset.path == "s3://bucket/rows"


@pytest.mark.parametrize(
    "url",
    [
        URL,
        "s3://id:12/hunter2@bucket",
        "https://hunter2@host/run",
        "az://box/run?sig=hunter2",
        f"s3://id:hunter2{'x' * 200}@bucket",
    ],
)
def test_a_mirror_with_credentials_is_refused_without_showing_them(refusal, url):
    assert "holds credentials" in refusal("train", "-c", "run.yaml", "-o", f"Engine.save_load.mirror={url}")
    refusal("train", "-c", "run.yaml", "-o", f"Engine.max_steps={url}")
    refusal("train", "-c", "run.yaml", url)
    with pytest.raises(ConfigError) as caught:
        resolve(tiny_settings("output", Engine__save_load__mirror=url))
    assert "ter2" not in str(caught.value)


@pytest.mark.parametrize("url", ["s3:/bucket/run", "s3://", "simplecache::s3://bucket"])
def test_a_malformed_mirror_is_refused(refusal, url):
    assert "must be a URL such as" in refusal("train", "-c", "run.yaml", "-o", f"Engine.save_load.mirror={url}")


def test_what_is_no_secret_is_kept():
    for url in ("s3://bucket/run@2", "http://127.0.0.1:8000/a@b", "file:///mnt/a:b@c", "/mnt/runs/a"):
        assert without_credentials(url) == url
    for url in ("abfs://box@account.dfs.core.windows.net/run", "sftp://me@host:22/run"):
        assert resolve(tiny_settings("output", Engine__save_load__mirror=url)).Engine.save_load.mirror == url
