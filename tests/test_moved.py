"""Every module of the first release imports under the path that it had."""

import importlib
import pickle
import subprocess
import sys

from ppfleetx import _moved
from tests.support.runs import FIXTURES

RELEASED = (FIXTURES / "released_modules.txt").read_text().split()


def test_each_released_module_imports_in_a_new_process():
    program = "import importlib, sys; [importlib.import_module(name) for name in sys.argv[1:]]"
    subprocess.run([sys.executable, "-c", program, *reversed(RELEASED)], check=True, timeout=120)


def test_an_old_path_gives_the_module_itself_and_hides_no_other():
    assert set(_moved.MOVED) <= set(RELEASED)
    for old, new in _moved.MOVED.items():
        module = importlib.import_module(old)
        assert module is importlib.import_module(new) and module.__spec__.name == new


def test_a_class_is_found_under_the_path_that_a_pickle_names():
    from ppfleetx.core import Loss

    assert pickle.loads(b"cppfleetx.core.loss\nLoss\n.") is Loss
