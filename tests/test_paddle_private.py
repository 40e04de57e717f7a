"""Paddle's private names are checked at start-up, and used through one module."""

import ast
import importlib.util
import inspect
from pathlib import Path

import paddle
import pytest

from ppfleetx import paddle_private
from ppfleetx.errors import InstallError

PACKAGE = Path(paddle_private.__file__).parent


def import_anew():
    specification = importlib.util.spec_from_file_location("anew", paddle_private.__file__)
    specification.loader.exec_module(importlib.util.module_from_spec(specification))


@pytest.mark.parametrize(
    ("owner", "dropped"),
    [
        (paddle.framework, "_current_expected_place"),
        (paddle.optimizer.Optimizer, "_apply_optimize"),
        (paddle.nn.Embedding, "_padding_idx"),
    ],
)
def test_a_name_that_paddle_has_dropped_is_an_error_that_names_the_version(monkeypatch, owner, dropped):
    import_anew()
    # With the methods that mention it, as a release that renamed it would have.
    for key, value in list(vars(owner).items()):
        if key == dropped or dropped in getattr(getattr(inspect.unwrap(value), "__code__", None), "co_names", ()):
            monkeypatch.delattr(owner, key)
    with pytest.raises(InstallError, match=rf"PaddlePaddle {paddle.__version__} has no paddle\.\S*{dropped}, "):
        import_anew()


def test_no_other_file_names_them():
    listed = {value.name for value in vars(paddle_private).values() if isinstance(value, paddle_private.Attribute)}
    assert len(listed) > 40
    found = []
    for path in PACKAGE.rglob("*.py"):
        if path.name == "paddle_private.py" or "cpu_backend" in path.parts:
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("paddle.base"):
                found.append(f"{path.name}: {node.module}")
            elif isinstance(node, ast.Attribute) and (node.attr in listed or ast.unparse(node) == "paddle.base"):
                found += [] if ast.unparse(node.value) in ("self", "super()") else [f"{path.name}: {node.attr}"]
    assert not found
