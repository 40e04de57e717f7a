"""docs/api.md freezes the public API: the code must have each name and signature that it states."""

import ast
import importlib
import inspect
import re
import textwrap
from pathlib import Path

import pytest

from ppfleetx.core import BasicModule, Callback

PAGE = (Path(__file__).parents[1] / "docs/api.md").read_text(encoding="utf-8")
STATED = {
    module: {node.name: node for node in ast.parse(stub).body}
    for module, stub in re.findall(r"^## `([\w.]+)`$.*?^```pyi\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
}


def source_of(thing):
    return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(thing)))).body[0]


def signature(function):
    return ast.unparse(function.args), ast.unparse(function.returns)


def members(kind):
    """Methods, and annotated fields, of the class and of those of its parents that are ours."""
    parents = [parent for parent in reversed(kind.__mro__) if parent.__module__.startswith("ppfleetx")]
    return {name_of(node): node for parent in parents for node in source_of(parent).body if name_of(node)}


def name_of(node):
    return node.target.id if isinstance(node, ast.AnnAssign) else getattr(node, "name", None)


@pytest.mark.parametrize("module", STATED)
def test_the_page_lists_exactly_what_a_package_exports(module):
    assert sorted(STATED[module]) == sorted(importlib.import_module(module).__all__)


@pytest.mark.parametrize("module", STATED)
def test_the_code_has_the_signatures_of_the_page(module):
    for name, stated in STATED[module].items():
        thing = getattr(importlib.import_module(module), name)
        if isinstance(stated, ast.FunctionDef):
            assert signature(source_of(thing)) == signature(stated), name
            continue
        assert {base.id for base in stated.bases} <= {parent.__name__ for parent in thing.__mro__}, name
        found = members(thing)
        for member in filter(name_of, stated.body):
            key = name_of(member)
            if isinstance(member, ast.FunctionDef):
                assert signature(found[key]) == signature(member), f"{name}.{key}"
            elif key in found:
                assert ast.unparse(found[key].annotation) == ast.unparse(member.annotation), f"{name}.{key}"
            else:
                assigned = ast.walk(found["__init__"])
                assert key in {node.attr for node in assigned if isinstance(node, ast.Attribute)}, f"{name}.{key}"


@pytest.mark.parametrize("kind", [BasicModule, Callback])
def test_every_hook_is_stated(kind):
    hooks = {name for name in members(kind) if not name.startswith("_")}
    assert len(hooks) > 10
    assert hooks <= set(map(name_of, STATED["ppfleetx.core"][kind.__name__].body))
