"""Runs whose rollouts come from a server, and waiting for that server's processes."""

import contextlib
import time

import psutil

from tests.support import mock_engine
from tests.support.rewards import LLAMA, TWO_TURNS, rl_config

ROLLOUT = {**TWO_TURNS, "max_new_tokens": 2}
LORA = {"Model__lora": {"rank": 2, "alpha": 8, "targets": ["all-linear"]}}


def config_for(folder, server=None, module="GRPOModule", rollout=(), **options):
    rollout = {**ROLLOUT, **({} if server is None else {"engine": server.kind, "url": server.url}), **dict(rollout)}
    usual = {
        "Model__pretrained": str(LLAMA),
        "Model__rollout": rollout,
        "Model__kl_coef": 0,
        "Global__micro_batch_size": 2,
    }
    return rl_config(folder, module, **(usual | options))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_ended(folder):
    def lives(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return False

    wait_until(lambda: not any(lives(pid) for start in mock_engine.starts(folder) for pid in start["pids"]))
