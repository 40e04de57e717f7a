"""The mirror against moto's S3 server on loopback. test_faults.py kills jobs that use one."""

import shutil

import numpy as np
import pytest

from benchmarks.s3_server import BUCKET, s3_server
from ppfleetx.checkpoint import LearnerState, Snapshot, Store
from ppfleetx.errors import CheckpointError, RunError
from tests.support.snapshots import read_all, whole

pytestmark = pytest.mark.exhaustive


def start(run, url):
    settings = {"output_dir": str(run), "mirror": url, "ckpt_dir": None, "resume": "auto", "keep_last": 1}
    store = Store(settings)
    store.download({"Engine": {"save_load": settings}}, training=True)
    return store


def test_a_large_checkpoint_a_missing_bucket_and_a_dead_server(tmp_path, monkeypatch, notices):
    s3fs = pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    monkeypatch.setattr("ppfleetx.checkpoint.download.START_PAUSES", ())
    run, url = tmp_path / "run", f"s3://{BUCKET}/runs/a [1]"
    weight = np.random.default_rng(0).random((30, 2**20), np.float32)  # Enough for an upload in several parts.
    with s3_server() as server:
        client = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        for step, array in enumerate([weight[:1], weight]):
            store = start(run, url)
            store.save(Snapshot(step, 0, {"main": LearnerState({"w": whole(array)}, {})}))
            store.close()
        assert {name.split("/")[3] for name in client.find(BUCKET)} == {"epoch_0_step_1", "mirror.json"}
        shutil.rmtree(run)
        np.testing.assert_array_equal(read_all(start(run, url).latest().weights())["w"], weight)
        assert not notices

        shutil.rmtree(run)
        for misspelt in ("s3://misspelt", "s3://misspelt/run"):
            with pytest.raises(CheckpointError, match="bucket or parent folder must exist"):
                start(run, misspelt)
        assert client.ls("") == [BUCKET]

        server.kill()
        server.wait()
        with pytest.raises(RunError, match="Could not connect"):
            start(run, url)
