"""Models from a hub that changes, fails and refuses."""

import json
import socket

import huggingface_hub
import numpy as np
import pytest
from safetensors import numpy as safetensors

from ppfleetx.data import download
from ppfleetx.errors import UserError
from ppfleetx.models.hf.base_model import identify, open_revision
from ppfleetx.models.hf.pretrained import Pretrained
from tests.support.hub import COMMIT, serving
from tests.support.runs import FIXTURES
from tests.support.snapshots import read_all

FOLDER = FIXTURES / "gpt2/model"
FILES = {path.name: path.read_bytes() for path in FOLDER.iterdir()}
TENSORS = safetensors.load(FILES["model.safetensors"])
LATER = "0ddba110" * 5


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving({"gpt": dict(FILES)}, tmp_path, monkeypatch) as server:
        yield server


def assert_weights(model, factor=1):
    found, expected = read_all(model.weights()), read_all(Pretrained(FOLDER).weights())
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], factor * values)


def test_all_files_come_from_one_commit_which_can_be_pinned(hub):
    opened = Pretrained("us/gpt")
    doubled = safetensors.save({name: 2 * values for name, values in TENSORS.items()})
    hub.commits[LATER] = {"gpt": FILES | {"model.safetensors": doubled}}
    assert_weights(opened)
    download._commits.clear()  # The next command.
    assert_weights(Pretrained("us/gpt"), 2)
    assert_weights(pinned := Pretrained(f"us/gpt@{COMMIT}"))
    assert identify(pinned) == {"source": "us/gpt", "revision": COMMIT}
    assert_weights(open_revision(**identify(pinned)))
    with pytest.raises(UserError, match="no such revision"):
        Pretrained("us/gpt@v9")


def test_shards_are_those_that_the_index_names(hub):
    files = hub.commits[COMMIT]["gpt"]
    files["model-unlisted.safetensors"] = files.pop("model.safetensors")
    shards = {name: f"part[{index % 2}].safetensors" for index, name in enumerate(TENSORS)}
    files["model.safetensors.index.json"] = json.dumps({"weight_map": shards}).encode()
    for shard in shards.values():
        files[shard] = safetensors.save({name: TENSORS[name] for name in shards if shards[name] == shard})
    assert_weights(Pretrained("us/gpt"))
    assert "model-unlisted.safetensors" not in hub.downloaded


def test_a_busy_hub_is_asked_again_and_then_ends_the_job_so_that_it_is_restarted(hub, monkeypatch):
    pauses = []
    monkeypatch.setattr(download.time, "sleep", pauses.append)
    hub.failures = [(503, {})] * 6
    with pytest.raises(UserError, match=r"the hub failed 6 times \(HTTP 503") as failure:
        Pretrained("us/gpt")
    assert (failure.value.exit_status, pauses) == (1, [1, 2, 4, 8, 16])
    hub.failures = [(503, {}), (429, {"Retry-After": "7"})]
    assert_weights(Pretrained("us/gpt"))
    assert pauses[5:] == [1, 7]


@pytest.fixture
def unplug(hub):
    """Our hub's port then refuses connections, and nobody else can take it."""
    with socket.socket() as holder:

        def close():
            hub.shutdown()
            hub.server_close()
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(hub.server_address)

        yield close


def test_a_hub_out_of_reach_ends_the_job_so_that_it_is_restarted(unplug, monkeypatch):
    monkeypatch.setattr(download.time, "sleep", lambda _: None)
    opened = Pretrained("us/gpt")
    unplug()
    for fetch in (
        lambda: Pretrained("us/other"),
        lambda: download.dataset_fetcher("us/rows", "")(["*"]),
        opened.weights,
    ):
        with pytest.raises(UserError, match="the hub cannot be reached") as failure:
            fetch()
        assert failure.value.exit_status == 1


@pytest.mark.parametrize(("name", "offline"), [("gtp", False), ("models/gtp", False), ("us/gpt", True)])
def test_without_the_hub_a_misspelt_folder_is_still_bad_input(unplug, tmp_path, monkeypatch, name, offline):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
    unplug()
    with pytest.raises(UserError, match="is not a folder here") as failure:
        Pretrained(name)
    assert failure.value.exit_status == 2


def test_a_gated_model_gets_the_hubs_own_words(hub):
    hub.gated.add("gpt")
    with pytest.raises(UserError, match=r"gated on the hub \(HTTP 403: Your request is awaiting a review") as failure:
        Pretrained("us/gpt")
    assert failure.value.exit_status == 2
