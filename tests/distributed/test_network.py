"""Training on two nodes whose link is cut. Each is a network namespace that can reach only the other."""

import contextlib
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ppfleetx.checkpoint import open_checkpoint
from ppfleetx.distributed.failure import GRACE_SECONDS
from tests.support.resuming import TWO_RANKS, assert_same_run
from tests.support.runs import tiny_settings, write_config

pytestmark = pytest.mark.exhaustive

TRAIN_SCRIPT = Path(__file__).parents[2] / "tools" / "train.py"
HOSTS, LINK, TIMEOUT = ["10.213.77.1", "10.213.77.2"], "cable", 8
CUT_OFF = (
    rf"(has not answered for {TIMEOUT} s\. Its node is down, suspended or cut off"
    rf"|kept rank . waiting for {TIMEOUT} s\. Its node does not answer)"
)

CUTTER = f"""
import os, subprocess, sys, time
from pathlib import Path
from ppfleetx.core import Callback
from ppfleetx.distributed.watchdog import client

class Cutter(Callback):
    '''The second node takes its end of the link down, at the moment that CUT names.'''

    def on_start(self, engine, task):
        self.moment = os.environ["CUT"] if os.environ["PADDLE_TRAINER_ID"] == "1" else ""
        if os.environ["CUT"]:
            client.start({TIMEOUT})  # Only now, as nodes may start far apart on a busy machine.
        self.step, save = engine.progress.step, engine.store.save

        def saving(*args, **kwargs):
            self.cut("as a save begins", 4)
            return save(*args, **kwargs)

        def opening(event, arguments):
            if event == "open" and "step_4.partial" in str(arguments[0]):
                self.cut("while a save is written", 4, 5)

        engine.store.save = saving
        sys.addaudithook(opening)
        for layer in engine.module.sublayers():
            if type(layer).__name__ == "Block":
                layer.register_forward_post_hook(lambda *_: self.cut("in a step", 3))

    def on_step_end(self, engine, step):
        self.step = step.step
        while step.step == 5 and self.moment:  # The writer's thread must not be outrun.
            time.sleep(0.05)

    def cut(self, moment, *steps):
        if moment == self.moment and self.step in steps:
            subprocess.run(["ip", "-n", os.environ["NODE"], "link", "set", "{LINK}", "down"], check=True)
            Path("cut").touch()
            self.moment = ""
"""


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True, timeout=60).stdout


@pytest.fixture
def nodes():
    """The link is made inside the namespaces, so the machine's own network is never touched."""
    if not shutil.which("ip"):
        pytest.skip("needs Linux with iproute2")
    names = [f"ppfleetx-{secrets.token_hex(4)}-{node}" for node in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            try:
                ip("netns", "add", name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"needs the right to make network namespaces: {error.stderr}")
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", names[1])
        for name, host in zip(names, HOSTS, strict=True):
            ip("-n", name, "address", "add", f"{host}/30", "dev", LINK)
            ip("-n", name, "link", "set", "lo", "up")
        yield names


def bytes_sent(name):
    return int(ip("netns", "exec", name, "cat", f"/sys/class/net/{LINK}/statistics/tx_bytes"))


def run(nodes, folder, cut=""):
    """The command of docs/cluster.md on both nodes. Return each one's exit status and its rank's output."""
    for name in nodes:
        ip("-n", name, "link", "set", LINK, "up")
        assert [route.split()[0] for route in ip("-n", name, "route").splitlines()] == ["10.213.77.0/30"]
    with contextlib.ExitStack() as stack:
        launchers = []
        for name, host in zip(nodes, HOSTS, strict=True):
            shutil.rmtree(folder / host, ignore_errors=True)
            flags = ["--ips", ",".join(HOSTS), "--host", host, "--nproc_per_node", "1", "--log_dir", host]
            command = [sys.executable, "-m", "paddle.distributed.launch", *flags, TRAIN_SCRIPT, "-c", "job.yaml"]
            environment = os.environ | {"CUT": cut, "NODE": name}
            launcher = subprocess.Popen(["ip", "netns", "exec", name, *command], cwd=folder, env=environment)
            launchers.append(stack.enter_context(launcher))
            stack.callback(end_all_in, name)
        statuses = [launcher.wait(240) for launcher in launchers]
        deadline = time.monotonic() + 10
        while left := [pid for name in nodes for pid in ip("netns", "pids", name).split()]:
            assert time.monotonic() < deadline, f"{left} outlived their job"
            time.sleep(0.1)
    return statuses, [(folder / host / "workerlog.0").read_text().strip() for host in HOSTS]


def end_all_in(name):
    """Only this test has started anything there."""
    for pid in ip("netns", "pids", name).split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


def write_job(folder, layout):
    folder.mkdir()
    (folder / "cutter.py").write_text(CUTTER)
    settings = {
        "Global.micro_batch_size": 2,
        "Distributed": TWO_RANKS[layout],
        "Engine.callbacks": [{"name": "cutter.py:Cutter"}],
        "Engine.save_load.save_steps": 2,
        "Model.hidden_dropout_prob": 0.1,
    }
    write_config(folder / "job.yaml", tiny_settings(folder / "run", optimizer="adamw", **settings))
    return folder


@pytest.mark.parametrize("layout", ["stage 3", "pp2"])
def test_both_nodes_end_at_each_cut_and_a_restart_gives_the_unbroken_run(nodes, layout, tmp_path):
    unbroken, broken = (write_job(tmp_path / name, layout) for name in ("unbroken", "broken"))
    statuses, logs = run(nodes, unbroken)
    assert statuses == [0, 0], logs
    assert min(map(bytes_sent, nodes)) > 100_000

    # The folder is not cut off, so a save that both nodes have begun to write is committed.
    for cut, newest in {"in a step": 2, "as a save begins": 2, "while a save is written": 4}.items():
        statuses, logs = run(nodes, broken, cut)
        assert statuses == [1, 1], logs
        for node, (host, log) in enumerate(zip(HOSTS, logs, strict=True)):
            assert re.match(rf"error: rank {1 - node}: {CUT_OFF}", log.rpartition("\n")[2]), log
            seconds = (broken / host / "workerlog.0").stat().st_mtime - (broken / "cut").stat().st_mtime
            assert seconds < TIMEOUT + 2 * GRACE_SECONDS
        checkpoint = open_checkpoint(broken / "run")
        checkpoint.verify()
        assert checkpoint.step == newest
        (broken / "cut").unlink()

    statuses, logs = run(nodes, broken)
    assert statuses == [0, 0], logs
    assert "step_4, at step 4" in logs[0]
    assert not list((broken / "run").glob(".*partial*"))
    assert_same_run(broken / "run", unbroken / "run")
