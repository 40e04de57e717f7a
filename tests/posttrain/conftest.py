import pytest

from ppfleetx.posttrain.servers import client
from tests.support import mock_engine
from tests.support.rewards import LLAMA
from tests.support.runs import train
from tests.support.servers import config_for


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE", 0.001)


@pytest.fixture
def engine():
    with mock_engine.running(LLAMA) as one:
        yield one


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """The run of `config_for` without a server."""
    return train(config_for(tmp_path_factory.mktemp("local") / "run"))
