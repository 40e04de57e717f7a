import logging
import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from ppfleetx import log
from tests.support.device_coverage import measuring

ROOT = Path(__file__).resolve().parents[1]

# Processes that tests start run this checkout, from whichever directory.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
# Tests run side by side, and their models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell's background job starts with Ctrl-C ignored, and its children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips", action="store_true", help="fail an exhaustive test that skips, but for want of a GPU"
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    marks = {mark.name for mark in item.iter_markers()}
    if (
        report.skipped
        and item.config.getoption("no_skips")
        and marks & {"exhaustive", "download"}
        and "gpu" not in marks
    ):
        report.outcome, report.longrepr = "failed", f"It may not be skipped. {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True, scope="session")
def _coverage():
    with measuring("cpu"):
        yield


@pytest.fixture(autouse=True)
def _forget_notices():
    """A notice is given once per process, so a test would depend on those before it."""
    log._noticed.clear()


@pytest.fixture
def notices():
    """The warnings that the package logs during the test, as a growing list of texts."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    log.logger.addHandler(handler)
    yield messages
    log.logger.removeHandler(handler)
