"""The manual's Slurm recipe, on a cluster of two nodes in namespaces that have nothing but loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.runs import FIXTURES, read_metrics, tiny_settings, write_config

pytestmark = pytest.mark.exhaustive

PAGE = Path(__file__).parents[2] / "docs" / "schedulers.md"
EXPECTED = json.loads((FIXTURES / "gpt2" / "expected.json").read_text())["sgd"]["loss"]
# When the first process of these namespaces ends, the kernel ends all the others.
UNSHARE = ["unshare", "--net", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child"]

SLURM_CONF = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthInfo=cred_expire=5
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool-%n
SlurmdPidFile=/run/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
KillWait=120
MessageTimeout=60
SchedulerParameters=sched_interval=1
NodeName=first Port=7001 CPUs=1
NodeName=second Port=7002 CPUs=1
PartitionName=all Nodes=first,second Default=YES
"""
START = r"""
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # With 127.0.0.1 alone, Slurm resolves no name.
hostname head
printf '127.0.0.1 localhost head\n127.0.0.2 first\n127.0.0.3 second\n' > hosts
mount --bind hosts /etc/hosts
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/munge /run/state
mungekey --create --keyfile /run/munge/key
munged --force --key-file /run/munge/key --log-file /run/munge/log --seed-file /run/munge/seed
slurmctld -D &
slurmd -D -N first &
slurmd -D -N second &
until [ "$(sinfo --noheader --format '%D %T')" = "2 idle" ]; do sleep 0.2; done
touch ready
read
"""
INTERRUPTER = """
import os, signal, time
from pathlib import Path
from ppfleetx.core import Callback

class Interrupter(Callback):
    '''The second node ends each attempt in its own way.'''

    def __init__(self, plan):
        self.moment, self.action = plan[int(os.environ.get("SLURM_RESTART_COUNT", 0))]

    def on_step_end(self, engine, step):
        if step.step != self.moment or os.environ["SLURM_NODEID"] != "1":
            return
        if self.action == "reach the time limit":
            engine.requests._deadline -= 230 * 60
        elif self.action == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        else:
            Path("waiting").touch()
            while not engine.requests._received:
                time.sleep(0.05)
"""


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Runs a command in the cluster's namespaces."""
    if missing := [name for name in ("slurmctld", "slurmd", "sbatch", "munged", "ip") if not shutil.which(name)]:
        pytest.skip(f"{', '.join(missing)} not found: install slurmctld, slurmd, slurm-client, munge and iproute2")
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("namespaces need root")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(SLURM_CONF)
    (folder / "ppfleetx").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m ppfleetx "$@"\n')
    (folder / "ppfleetx").chmod(0o755)
    variables = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf"), "PATH": f"{folder}:{os.environ['PATH']}"}
    with subprocess.Popen(
        [*UNSHARE, "bash", "-ec", START], cwd=folder, env=variables, stdin=subprocess.PIPE
    ) as cluster:

        def run(*command):
            inside = ["nsenter", f"--target={cluster.pid}", "--net", "--uts", "--mount"]
            inside.append(f"--pid=/proc/{cluster.pid}/ns/pid_for_children")
            return subprocess.check_output([*inside, *command], env=variables, text=True, timeout=120).strip()

        try:
            wait_for(lambda: (folder / "ready").exists() or cluster.poll() is not None, 120)
            assert cluster.poll() is None
            yield run
        finally:
            cluster.kill()


class Job:
    def __init__(self, slurm, folder, plan, **overrides):
        self._slurm, self._log = slurm, folder / "log"
        script = re.search(r"```bash\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
        (folder / "train.sbatch").write_text(script.replace(" --gpus-per-node=8", "").replace("--nproc 8", "--nproc 1"))
        (folder / "interrupter.py").write_text(INTERRUPTER)
        callbacks = [{"name": "interrupter.py:Interrupter", "plan": plan}]
        write_config(folder / "run.yaml", tiny_settings(folder / "run", Engine__callbacks=callbacks, **overrides))
        self.id = slurm("sbatch", "--parsable", f"--chdir={folder}", "--output=log", folder / "train.sbatch")

    def end(self):
        """Its state, exit status and number of restarts."""

        def fields():
            found = dict(re.findall(r"(\w+)=(\S+)", self._slurm("scontrol", "show", "job", self.id)))
            return found["JobState"], found["ExitCode"], int(found["Restarts"])

        wait_for(lambda: fields()[0] in ("COMPLETED", "FAILED", "CANCELLED"))
        print(self.log())
        return fields()

    def log(self):
        return self._log.read_text()


def test_a_time_limit_a_crash_and_a_preemption_lose_nothing(slurm, tmp_path):
    job = Job(slurm, tmp_path, [[2, "reach the time limit"], [3, "die"], [4, "wait for a signal"], [0, None]])
    wait_for((tmp_path / "waiting").exists)
    slurm("scontrol", "requeue", job.id)
    assert job.end() == ("COMPLETED", "0:0", 3)
    assert re.findall(r"Resumed from .* at step (\d)", job.log()) == ["2", "2", "4"]
    assert [line["loss"] for line in read_metrics(tmp_path / "run")] == pytest.approx(EXPECTED, abs=1e-4)


@pytest.mark.parametrize(
    "fault, message",
    [({"Engine__max_stepz": 6}, "Did you mean max_steps?"), ({"Data__Train__dataset__path": "/none.jsonl"}, "/none")],
)
def test_bad_input_is_not_queued_again(slurm, tmp_path, fault, message):
    job = Job(slurm, tmp_path, [[0, None]], **fault)
    assert job.end() == ("FAILED", "2:0", 0)
    assert message in job.log()


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, tmp_path):
    job = Job(slurm, tmp_path, [[2, "wait for a signal"]])
    wait_for((tmp_path / "waiting").exists)
    slurm("scancel", job.id)
    assert job.end()[::2] == ("CANCELLED", 0)
    assert (tmp_path / "run/epoch_1_step_2/manifest.json").is_file()
