import sys
from collections import OrderedDict

import pytest

from ppfleetx.config import construct, load_named
from ppfleetx.errors import ConfigError


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_built_ins_and_installed_modules():
    assert load_named("Sum", {"Sum": sum}, "key") is sum
    assert load_named("collections:OrderedDict", {}, "key") is OrderedDict


def test_a_file_runs_once_and_finds_the_files_beside_it(write):
    write("SIZE = 3", "my code/naming_neighbour.py")
    write("from naming_neighbour import SIZE\nclass Thing:\n    size = SIZE", "my code/naming_things.py")
    thing = load_named("my code/naming_things.py:Thing", {}, "key")
    assert thing.size == 3
    assert (
        thing is load_named("./my code/naming_things.py:Thing", {}, "key") is load_named("naming_things:Thing", {}, "")
    )


def test_files_of_one_name_stay_apart_and_hide_no_package(write):
    for folder in ("a", "b"):
        write(f"def where():\n    return {folder!r}", f"{folder}/json.py")
    assert [load_named(f"{folder}/json.py:where", {}, "key")() for folder in ("a", "b")] == ["a", "b"]
    assert hasattr(sys.modules["json"], "loads")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Summ", "Did you mean Sum?"),
        ("missing.py:A", "there is no file"),
        ("no_such_package.inner:A", "there is no module"),
        ("naming_shapes.py:Circel", "Did you mean Circle?"),
        ("a/b:C", "neither a module nor a .py file"),
        (3, "must be a name"),
    ],
)
def test_a_wrong_name_is_explained(write, name, message):
    write("class Circle: ...", "naming_shapes.py")
    with pytest.raises(ConfigError, match=f"^Model.module.*{message}"):
        load_named(name, {"Sum": sum}, "Model.module")


def test_a_failure_inside_the_users_module_keeps_its_traceback(write):
    write("import no_such_dependency", "naming_broken.py")
    for name in ("naming_broken:A", "naming_broken.py:A"):
        with pytest.raises(ModuleNotFoundError, match="no_such_dependency"):
            load_named(name, {}, "key")


def test_arguments_are_checked_by_name():
    def area(width, height=2):
        return width * height

    assert construct(area, {"width": 3}, "Box") == 6
    with pytest.raises(ConfigError, match=r"Box.hieght is not an argument of area. Did you mean height\?"):
        construct(area, {"width": 3, "hieght": 1}, "Box")
    with pytest.raises(ConfigError, match=r"area needs Box\.width"):
        construct(area, {}, "Box")
