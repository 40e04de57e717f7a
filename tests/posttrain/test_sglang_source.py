"""SGLang is not run. What we send it is compared with its source."""

import ast
import re
import subprocess
import sys
import zipfile

import pytest

from ppfleetx.config.schema.posttrain import RolloutKeys
from ppfleetx.posttrain.servers import client
from ppfleetx.posttrain.servers.api import Sglang
from ppfleetx.posttrain.servers.command import Purpose, server_command
from tests.support import mock_engine
from tests.support.rewards import LLAMA
from tests.support.runs import train
from tests.support.servers import LORA, config_for

pytestmark = pytest.mark.usefixtures("short_pauses")


def fields_of(source, name):
    (found,) = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ClassDef) and node.name == name)
    return {one.target.id: ast.unparse(one.annotation) for one in found.body if isinstance(one, ast.AnnAssign)}


def assert_fits(body, fields):
    kinds = {bool: "bool", int: "int|float", float: "float", str: "str", list: "List|Set", dict: "Dict"}
    for name, value in body.items():
        assert re.search(kinds.get(type(value), "Optional"), fields[name]), name


@pytest.mark.download
def test_our_requests_and_arguments_are_those_in_sglangs_wheel(tmp_path):
    command = ["download", "--quiet", "--no-deps", "--only-binary", ":all:", "--dest", tmp_path, "sglang==1.0.1"]
    subprocess.run([sys.executable, "-m", "pip", *command], check=True, timeout=500)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "sglang/launch_server.py" in wheel.namelist()
        wanted = r"sglang/srt/((?:managers/|entrypoints/|sampling/|arg_groups/fields/)?\w+)\.py"
        source = {
            found[1]: wheel.read(name).decode() for name in wheel.namelist() if (found := re.fullmatch(wanted, name))
        }

    with mock_engine.running(LLAMA, "sglang") as engine:
        for name, options in (("adapter", LORA), ("whole", {})):
            train(config_for(tmp_path / name, engine, **options))
        api = Sglang(client.Client(RolloutKeys(engine="sglang", url=engine.url)))
        api.likeliest([1, 2, 3], 2)
        engine.before = lambda *_: (200, {"embedding": [0.5]})
        api.classify([1, 2, 3])

    request_types = {}
    for node in ast.parse(source["entrypoints/http_server"]).body:
        for decorator in getattr(node, "decorator_list", ()):
            if route := re.match(r"app\.\w+\('(.*?)'", ast.unparse(decorator)):
                request_types[route[1]] = re.findall(r"obj: (?:Annotated\[)?(\w+)", ast.unparse(node.args))
    assert len(set(engine.routes())) == 9
    for route, body in engine.requests:
        kinds = request_types[route]
        assert_fits(body, fields_of(source["managers/io_struct"], *kinds) if kinds else {})
        assert_fits(body.get("sampling_params", {}), fields_of(source["sampling/sampling_params"], "SamplingParams"))
        assert all(f'= "{tag}"' in source["constants"] for tag in body.get("tags", ()))
    for key in ("output_token_logprobs", "input_token_logprobs", "input_top_logprobs", "finish_reason", "embedding"):
        assert f'"{key}"' in source["managers/tokenizer_manager"]

    arguments = "".join(text for name, text in source.items() if name.startswith("arg_groups"))
    for purpose in (Purpose("rollout", "sglang", True, "bfloat16", True, 8), Purpose("reward", "sglang", True)):
        words, variables = server_command(purpose, RolloutKeys(memory_fraction=0.5), "model", "127.0.0.1", 1)
        assert all(f"\n    {word[2:].replace('-', '_')}: A[" in arguments for word in words if word.startswith("--"))
        assert all(name in source["environ"] for name in variables if name.startswith("SGLANG"))
