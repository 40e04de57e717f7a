import pytest

from ppfleetx import device
from ppfleetx.ops.native.library import kernels

device.prepare_process()


@pytest.fixture(scope="session")
def native():
    if kernels() is None:
        pytest.skip("the CPU kernels cannot be built here")


@pytest.fixture(scope="module", params=["native", "plain"])
def backend(request):
    """Runs a test on the kernels, and again on the ops that stand in for them."""
    if request.param == "native":
        request.getfixturevalue("native")
    return request.param


@pytest.fixture(autouse=True)
def _switch_kernels(request, monkeypatch):
    plain = "backend" in request.fixturenames and request.getfixturevalue("backend") == "plain"
    if plain:
        monkeypatch.setenv("PPFLEETX_KERNELS", "off")
        kernels.cache_clear()
    yield
    if plain:
        kernels.cache_clear()
