"""Servers that a job starts, restarts and ends, with a mock in place of both engines."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ppfleetx.checkpoint import open_checkpoint
from ppfleetx.errors import RunError
from ppfleetx.posttrain.servers.process import Guard
from tests.support import mock_engine
from tests.support.ranks import run_ranks
from tests.support.rewards import LLAMA, AfterStep, assert_same_run
from tests.support.runs import train
from tests.support.servers import LORA, assert_ended, config_for, wait_until

pytestmark = pytest.mark.usefixtures("short_pauses")


def test_the_jobs_own_replicas_are_restarted_when_one_dies_and_end_with_it(tmp_path, local, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    own = {"engine": "vllm", "python": mock_engine.as_python(tmp_path), "replicas": 2, "tensor_parallel_size": 2}
    own |= {"devices": [2, 3, 0, 1], "memory_fraction": 0.3, "args": ["--max-model-len", 64]}
    kill = AfterStep(lambda: os.kill(mock_engine.starts(tmp_path)[1]["pids"][0], signal.SIGKILL))
    assert_same_run(train(config_for(tmp_path / "run", rollout=own), [kill]), local, "reward")
    starts = mock_engine.starts(tmp_path)
    assert sorted(start["devices"] for start in starts) == ["4,5", "4,5", "6,7", "6,7"]
    options = " ".join(starts[0]["options"])
    assert "--tensor-parallel-size 2 --gpu-memory-utilization 0.3" in options and options.endswith("-model-len 64")
    assert_ended(tmp_path)


def test_a_signal_saves_the_run_without_waiting_for_a_server_to_start_again(tmp_path):
    python = mock_engine.as_python(tmp_path)

    def crash():
        Path(python).write_text(f"#!/bin/sh\nkill -TERM {os.getpid()}\nexec sleep 600\n")
        os.kill(mock_engine.starts(tmp_path)[0]["pids"][0], signal.SIGKILL)

    own = {"engine": "vllm", "python": python, "start_timeout": 30}
    with pytest.raises(RunError, match=r"still starting\) while the job was being stopped") as failure:
        train(config_for(tmp_path / "run", rollout=own), [AfterStep(crash)])
    assert failure.value.exit_status == 143 and open_checkpoint(tmp_path / "run").step == 1


def test_a_server_that_cannot_start_is_quoted(tmp_path):
    own = {"engine": "sglang", "python": mock_engine.as_python(tmp_path), "args": ["--unknown"]}
    with pytest.raises(RunError, match=r"sglang ended while it was starting .*unrecognized arguments: --unknown"):
        train(config_for(tmp_path / "run", rollout=own))
    with pytest.raises(RunError, match=r"absent cannot be run: No such file.*check Model\.rollout\.python"):
        train(config_for(tmp_path / "run", rollout={"engine": "vllm", "python": str(tmp_path / "absent")}))


KILLED_JOB = """
import pathlib, sys, time
from ppfleetx.posttrain.servers.process import Guard, ServerProcess
python, model, url, log, weights = sys.argv[1:]
server = ServerProcess([python, "-m", "vllm", "serve", model, "--port", "0"], {}, pathlib.Path(log))
waker = Guard({"wake": [url + "/wake_up"], "headers": {}, "remove": weights})
time.sleep(600)
"""


def test_a_killed_job_leaves_no_server_running_or_asleep(tmp_path, engine):
    engine.asleep = {"weights"}
    arguments = [mock_engine.as_python(tmp_path), LLAMA, engine.url, tmp_path / "log", tmp_path / "weights"]
    (tmp_path / "weights").mkdir()
    with subprocess.Popen([sys.executable, "-c", KILLED_JOB, *arguments], start_new_session=True) as job:
        try:
            wait_until(lambda: (tmp_path / "starts").exists() and mock_engine.starts(tmp_path))
            assert engine.asleep
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    wait_until(lambda: not engine.asleep)
    assert not (tmp_path / "weights").exists()
    assert_ended(tmp_path)


def test_a_signal_to_all_of_a_jobs_processes_leaves_its_weights_and_the_waking_until_it_ends(tmp_path, engine):
    guard = Guard({"wake": [engine.url + "/wake_up"], "headers": {}, "remove": str(tmp_path)})
    status = Path(f"/proc/{guard._process.pid}/status")
    wait_until(lambda: int(re.search(r"SigCgt:\s*(\w+)", status.read_text())[1], 16) >> (signal.SIGTERM - 1) & 1)
    guard._process.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        guard._process.wait(0.3)
    engine.asleep = {"weights"}  # In the step that the job finishes.
    guard.stop()
    assert not engine.asleep and not tmp_path.exists()


@pytest.mark.exhaustive
def test_two_ranks_share_the_jobs_own_server_which_starts_on_the_frozen_weights(tmp_path):
    own = {"engine": "vllm", "python": mock_engine.as_python(tmp_path)}
    alone = train(config_for(tmp_path / "alone", **LORA))
    assert_same_run(run_ranks(in_a_pipeline, 2, tmp_path / "run", own)[0], alone, "reward")
    assert ["--enable-lora" in start["options"] for start in mock_engine.starts(tmp_path)] == [True, True]
    assert_ended(tmp_path)


def in_a_pipeline(folder, rollout):
    def kill():
        if os.environ["PADDLE_TRAINER_ID"] == "0":
            os.kill(mock_engine.starts(folder.parent)[0]["pids"][0], signal.SIGKILL)

    return train(config_for(folder, rollout=rollout, Distributed={"pp_degree": 2}, **LORA), [AfterStep(kill)])
