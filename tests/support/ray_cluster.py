"""Real Ray nodes in a network namespace that has only loopback.

Ray contacts cloud metadata addresses when it starts, even with its reporting off. So nothing may start Ray or join it
but through `Cluster.start`.
"""

import contextlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

ADDRESS = "127.0.0.1:6379"
PORTS = ("dashboard_agent_listen", "metrics_agent", "runtime_env_agent", "metrics_export")
KEEPER = """
import json, pathlib, sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for answer, options in map(json.loads, sys.stdin):
    kinds = cluster.add_node(**options).all_processes
    pids = [one.process.pid for kind in kinds if kind != "reaper" for one in kinds[kind]]
    pathlib.Path(answer).write_text(json.dumps(pids))
"""


def await_true(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.2)
    return result


class Cluster:
    def __init__(self, holder, home):
        self._holder, self.home, self._added = holder, home, 0
        self.nodes, self._keeper = {}, None
        self._namespace = os.readlink(f"/proc/{holder}/ns/net")
        links = Path(f"/proc/{holder}/net/dev").read_text().splitlines()[2:]
        assert self._namespace != os.readlink("/proc/self/ns/net")
        if (names := [line.split(":")[0].strip() for line in links]) != ["lo"]:
            pytest.skip(f"needs a network namespace with nothing but loopback, and a new one has {names}")
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        (home / "ray").mkdir()
        self._environment = {
            **{name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")},
            **{"HOME": str(home), "RAY_TMPDIR": str(home), "RAY_ADDRESS": "", "RAY_USAGE_STATS_ENABLED": "0"},
            **{"RAY_USAGE_STATS_REPORT_URL": "disabled:", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"},
            # Its workers would starve beside other tests.
            **{"RAY_worker_niceness": "0", "RAY_prestart_worker_first_driver": "0", "RAY_enable_worker_prestart": "0"},
        }

    def start(self, *arguments, log, cwd=None, variables=None, stdin=subprocess.DEVNULL):
        """Python, inside the namespace."""
        command = ["nsenter", f"--net=/proc/{self._holder}/ns/net", sys.executable, *map(str, arguments)]
        with open(log, "w") as output:
            environment = {**self._environment, **(variables or {})}
            return subprocess.Popen(command, cwd=cwd, env=environment, stdin=stdin, stdout=output, stderr=output)

    def add_node(self, name):
        """The first is the head. Each has an address of its own, and claims two GPUs, one `slot` and its name."""
        log = self.home / "nodes.log"
        if self._keeper is None:
            self._keeper = self.start("-c", KEEPER, log=log, cwd=self.home, stdin=subprocess.PIPE)
        self._added += 1
        answer = self.home / f"node-{self._added}"
        # On a busy machine the raylet gives up waiting to be told its agents' ports.
        options = {f"{port}_port": 20000 + 10 * self._added + index for index, port in enumerate(PORTS)}
        options |= {"node_ip_address": f"127.0.0.{self._added}", "num_cpus": 2, "num_gpus": 2}
        options |= {"resources": {"slot": 1, name: 2}, "include_dashboard": False}
        options |= {} if self.nodes else {"gcs_server_port": int(ADDRESS.partition(":")[2])}
        self._keeper.stdin.write(json.dumps([str(answer), options]).encode() + b"\n")
        self._keeper.stdin.flush()
        await_true(lambda: (answer.exists() and answer.read_text()) or self._keeper.poll() is not None)
        assert self._keeper.poll() is None, log.read_text()
        self.nodes[name] = [psutil.Process(pid) for pid in json.loads(answer.read_text())]

    def kill_node(self, name):
        _kill([one for process in self.nodes.pop(name) for one in (process, *process.children(recursive=True))])

    def processes(self):
        """All that was started here, orphans included."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                found += [process] * (os.readlink(f"/proc/{process.pid}/ns/net") == self._namespace)
        return found

    def job_processes(self):
        """The command lines of ranks, relays, guards and servers."""
        lines = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                lines.append(" ".join(process.cmdline()))
        return [line for line in lines if any(word in line for word in ("-m ppfleetx", "guard.py", "--served-model"))]


def _kill(processes):
    for action in (psutil.Process.suspend, psutil.Process.kill):  # None may see another go, as in a power cut.
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                action(process)


@contextlib.contextmanager
def isolated():
    """A `Cluster` without nodes."""
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs Ray")
    if missing := [name for name in ("unshare", "nsenter", "ip") if not shutil.which(name)]:
        pytest.skip(f"needs {missing[0]}, to keep Ray in a network namespace")
    command = ["unshare", "-n", "sh", "-c", "ip link set lo up && echo ready && exec cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # Ray's sockets need a short path.
    with subprocess.Popen(command, text=True, **pipes) as holder, tempfile.TemporaryDirectory(dir="/tmp") as home:
        if (answer := holder.stdout.readline().strip()) != "ready":
            pytest.skip(f"cannot make the network namespace that Ray must be kept in: {answer}")
        cluster = Cluster(holder.pid, Path(home))
        try:
            yield cluster
        finally:
            await_true(lambda: _kill(left := cluster.processes()) or not left)
