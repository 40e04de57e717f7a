"""Launching: real processes, signals and failures."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import paddle
import pytest

from ppfleetx.cli.launch import launcher
from ppfleetx.cli.launch.launcher import reserved_port
from ppfleetx.cli.launch.rank import stopping_on_sigterm
from ppfleetx.cli.main import main
from tests.support import devices
from tests.support.ranks import listening_addresses
from tests.support.runs import FIXTURES, read_metrics, tiny_settings, write_config

EXPECTED = json.loads((FIXTURES / "gpt2" / "expected.json").read_text())["sgd"]["loss"]
TRAIN_SCRIPT = Path(__file__).parents[2] / "tools" / "train.py"

SABOTEUR = """
import os, signal, time
from pathlib import Path
from ppfleetx.core import Callback
from ppfleetx.errors import DataError

class Saboteur(Callback):
    '''After each step, does what `plan` says for this rank, once.'''

    def __init__(self, plan):
        self.plan, self.rank = plan, os.environ.get("PADDLE_TRAINER_ID", "0")

    def on_start(self, engine, task):
        Path(f"pid{self.rank}").write_text(str(os.getpid()))

    def on_step_end(self, engine, step):
        key = f"rank{self.rank}step{step.step}"
        if key not in self.plan or Path(key).exists():
            return
        Path(key).touch()
        if self.plan[key] == "raise":
            raise ZeroDivisionError("the saboteur struck")
        if self.plan[key] == "bad input":
            raise DataError("row 7 is wrong")
        if self.plan[key] == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.plan[key] == "await signal":
            while not engine.requests._received:
                time.sleep(0.02)
        if self.plan[key] == "move the folder":
            engine.store.path.rename("moved")
        if self.plan[key] == "hang":
            time.sleep(1000)
"""


def write_job(folder, plan=None, **overrides):
    (folder / "saboteur.py").write_text(SABOTEUR)
    settings = tiny_settings(
        folder / "run",
        Global__micro_batch_size=4,
        Engine__callbacks=[{"name": "saboteur.py:Saboteur", "plan": plan or {}}],
        **overrides,
    )
    return write_config(folder / "job.yaml", settings)


@contextlib.contextmanager
def started(folder, *command, name="job", **variables):
    """A process whose two outputs go to one file, as they would to a terminal."""
    with open(folder / f"{name}.log", "w") as log:
        arguments = [sys.executable, *map(str, command)]
        environment = {**os.environ, **variables}
        process = subprocess.Popen(arguments, cwd=folder, stdout=log, stderr=subprocess.STDOUT, env=environment)
    process.lines = lambda: (folder / f"{name}.log").read_text().strip().splitlines()
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def nproc(folder, *flags):
    return started(folder, "-m", "ppfleetx", "train", "-c", "job.yaml", *flags)


def wait_for(condition, process=None):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None, process.lines()
        time.sleep(0.05)


def rank_pids(folder):
    return [int(path.read_text()) for path in sorted(folder.glob("pid*"))]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def losses(folder):
    return [record["loss"] for record in read_metrics(folder / "run")]


def test_signals_save_and_stop_and_the_same_command_goes_on(tmp_path):
    write_job(tmp_path, {"rank1step2": "await signal", "rank1step4": "await signal"})
    with nproc(tmp_path, "--nproc", 2) as job:
        wait_for((tmp_path / "rank1step2").exists, job)
        for pid in (job.pid, *rank_pids(tmp_path)):
            assert set(listening_addresses(pid) or ()) <= {"127.0.0.1"}
        job.send_signal(signal.SIGINT)
        assert job.wait(240) == 130, job.lines()
    assert list((tmp_path / "run").glob("*_step_2"))
    with nproc(tmp_path, "--nproc", 2) as job:
        wait_for((tmp_path / "rank1step4").exists, job)
        os.kill(rank_pids(tmp_path)[1], signal.SIGTERM)
        assert job.wait(240) == 143, job.lines()
    assert list((tmp_path / "run").glob("*_step_4"))
    assert losses(tmp_path) == pytest.approx(EXPECTED[:4], abs=1e-4)
    assert not any(word in line for line in job.lines() for word in ("LAUNCH", "FLAGS", "Traceback", "error", "INFO"))
    assert not (tmp_path / "log").exists()


def test_a_run_is_saved_when_its_reader_has_gone_as_tee_does_at_ctrl_c(tmp_path):
    write_job(tmp_path, {"rank0step2": "await signal"})
    command = [sys.executable, "-m", "ppfleetx", "train", "-c", "job.yaml"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
        job.lines = job.stdout.read
        try:
            wait_for((tmp_path / "rank0step2").exists, job)
            job.stdout.close()
            job.send_signal(signal.SIGINT)
            assert job.wait(240) == 130
        finally:
            job.kill()
    assert list((tmp_path / "run").glob("*_step_2"))


def test_a_restart_does_not_renew_the_time_limit(monkeypatch):
    clock, start = [0], launcher._Job._start
    scripts = iter(["exit 1", "exec sleep 100"])

    def start_an_hour_later(job, environment):
        clock[0] += 3600
        job._command = ["sh", "-c", next(scripts)]
        return start(job, environment)

    monkeypatch.setattr(launcher._Job, "_start", start_an_hour_later)
    monkeypatch.setattr(launcher, "time", SimpleNamespace(monotonic=lambda: clock[0], sleep=time.sleep))
    assert launcher.launch([], 1, "cpu", max_restarts=5, time_limit=5400) == 143


@pytest.mark.skipif(paddle.is_compiled_with_cuda(), reason="this process has counted its GPUs already")
@pytest.mark.parametrize("visible", ["", "-1", "0"])
def test_a_variable_that_names_no_real_gpu_leaves_cpu_ranks(visible, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [variables["PADDLE_DISTRI_BACKEND"] for variables in launcher._rank_variables(2, "auto")] == ["gloo"] * 2


@pytest.mark.exhaustive
def test_restarts_follow_a_death_but_not_bad_input(tmp_path):
    plan = {"rank1step3": "die", "rank1step5": "bad input"}
    write_job(tmp_path, plan, Engine__save_load__save_steps=1, Engine__save_load__async_save=False)
    with nproc(tmp_path, "--nproc", 2, "--max-restarts", 5) as job:
        assert job.wait(240) == 2, job.lines()
    errors = [line for line in job.lines() if line.startswith(("error", "warning: Starting"))]
    assert errors[0].startswith("error: rank 1: was killed by signal 9")
    assert errors[1:] == ["warning: Starting the job again (restart 1 of 5).", "error: rank 1: row 7 is wrong"]
    assert job.lines()[-1] == errors[-1]
    assert not any("Traceback" in line for line in job.lines())
    assert losses(tmp_path)[:4] == pytest.approx(EXPECTED[:4], abs=1e-4)


@pytest.mark.exhaustive
def test_a_failure_ends_a_busy_rank_too_and_is_the_last_thing_shown(tmp_path):
    write_job(tmp_path, {"rank0step1": "hang", "rank1step1": "raise"})
    with nproc(tmp_path, "--nproc", 2) as job:
        assert job.wait(240) == 1
    assert job.lines()[-1] == "error: rank 1: ZeroDivisionError: the saboteur struck"
    assert sum("Traceback" in line for line in job.lines()) == 1
    assert not any(map(is_running, rank_pids(tmp_path)))


def test_ranks_do_not_outlive_a_killed_launcher(tmp_path):
    write_job(tmp_path, {"rank0step1": "hang"})
    with nproc(tmp_path, "--max-restarts", 1) as job:
        wait_for((tmp_path / "rank0step1").exists, job)
        job.kill()
    wait_for(lambda: not any(map(is_running, rank_pids(tmp_path))))


@pytest.mark.exhaustive
def test_ctrl_c_again_gives_up_on_a_stuck_rank(tmp_path):
    write_job(tmp_path, {"rank0step1": "hang"})
    with nproc(tmp_path, "--max-restarts", 1) as job:
        wait_for((tmp_path / "rank0step1").exists, job)
        for _ in range(20):
            job.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(5)
    assert job.returncode == 130
    assert not any(map(is_running, rank_pids(tmp_path)))


@pytest.mark.exhaustive
def test_two_nodes_under_paddles_launcher_and_the_first_hears_why_the_second_failed(tmp_path):
    write_job(tmp_path, {"rank1step6": "bad input"}, Distributed__sharding={"sharding_degree": 2, "sharding_stage": 3})
    with reserved_port() as port, contextlib.ExitStack() as stack:
        nodes = []
        for node in range(2):
            flags = ["--master", f"127.0.0.1:{port}", "--nnodes", 2, "--rank", node, "--log_dir", f"log{node}"]
            command = ["-m", "paddle.distributed.launch", *flags, "--nproc_per_node", 1, TRAIN_SCRIPT, "-c", "job.yaml"]
            nodes.append(stack.enter_context(started(tmp_path, *command, name=f"node{node}", POD_IP="127.0.0.1")))
        statuses = [node.wait(240) for node in nodes]
    assert statuses == [2, 2], [node.lines() for node in nodes]
    for node in range(2):
        log = (tmp_path / f"log{node}" / "workerlog.0").read_text()
        assert log.strip().splitlines()[-1] == "error: rank 1: row 7 is wrong"
    assert losses(tmp_path)[:5] == pytest.approx(EXPECTED[:5], abs=1e-4)


@pytest.mark.exhaustive
def test_ranks_that_have_lost_their_folder_are_not_restarted(tmp_path):
    write_job(tmp_path, {"rank1step3": "move the folder"}, Engine__save_load__save_steps=1)
    with nproc(tmp_path, "--nproc", 2, "--max-restarts", 2) as job:
        assert job.wait(300) == 2
    assert "This job has lost" in job.lines()[-1]
    assert not any("again" in line for line in job.lines())


def test_a_signal_that_breaks_an_import_is_not_taken_for_bad_input():
    with pytest.raises(SystemExit) as stopped, stopping_on_sigterm():
        try:
            signal.raise_signal(signal.SIGTERM)
        except SystemExit:
            raise ImportError("initialization failed") from None  # As Paddle's extension does.
    assert stopped.value.code == 143


def on_node(folder, number, port, *flags):
    flags = ["--nnodes", 2, "--node-rank", number, "--master", f"127.0.0.1:{port}", *flags]
    return started(folder, "-m", "ppfleetx", "train", "-c", "job.yaml", *flags, name=f"node{number}")


@pytest.mark.exhaustive
def test_two_nodes_of_two_ranks_train_and_both_name_the_rank_that_died(tmp_path):
    write_job(tmp_path, {"rank3step6": "die"}, Distributed__mp_degree=2)
    with reserved_port() as port, contextlib.ExitStack() as stack:
        nodes = [stack.enter_context(on_node(tmp_path, number, port, "--nproc", 2)) for number in (1, 0)]
        assert [node.wait(300) for node in nodes] == [1, 1], [node.lines() for node in nodes]
    assert all(node.lines()[-1].startswith("error: rank 3: ") for node in nodes), [node.lines() for node in nodes]
    assert losses(tmp_path)[:5] == pytest.approx(EXPECTED[:5], abs=1e-4)


@pytest.mark.parametrize("number", [0, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_a_node_that_never_starts_is_named_at_the_timeout(tmp_path, number):
    write_job(tmp_path, Distributed__timeout=1)
    with reserved_port() as port, on_node(tmp_path, number, port) as node:
        assert node.wait(120) == 1
    assert node.lines()[-1].startswith(f"error: rank {1 - number}: ") and "Distributed.timeout" in node.lines()[-1]


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--nnodes 2 --master 127.0.0.1", "--nnodes needs --node-rank"),
        ("--node-rank 1", "--node-rank is 1, but --nnodes is 1"),
        ("--nnodes 2 --node-rank 0 --master 127.0.0.1:99999", "optionally :PORT"),
        ("--nnodes 2 --node-rank 0 --master 127.0.0.1 --max-restarts 1", "cannot restart other machines"),
        ("--nnodes 3 --node-rank 0 --master 127.0.0.1", "among 3 data ranks"),
    ],
)
def test_a_nodes_flags_are_checked_before_any_rank_starts(tmp_path, capsys, flags, message):
    assert main(["train", "-c", write_job(tmp_path), *flags.split()]) == 2
    assert message in capsys.readouterr().err


OWN_SCRIPT = """
import sys
from paddle.distributed import fleet
from ppfleetx.config import get_config
from ppfleetx.core import EagerEngine
from ppfleetx.distributed.apis import env
from ppfleetx.models import build_module

if "fleet first" in sys.argv:
    fleet.init(is_collective=True)
config, impatient = get_config("job.yaml"), get_config("job.yaml", ["Distributed.timeout=10"])
config = impatient if "alone" in sys.argv else config
engine = EagerEngine(config, build_module(config))
env.init_dist_env(impatient)  # Only now, as nodes may start far apart on a busy machine.
engine.fit()
"""


def run_nodes(folder, device, numbers, *arguments):
    """Each node's exit status and last line. With --ips, Paddle's launcher starts a node's ranks without waiting."""
    (folder / "script.py").write_text(OWN_SCRIPT)
    hosts, variables = ["127.0.0.2", "127.0.0.3"], {**devices.environment(device), "STANDIN_HANG": "1"}
    with reserved_port() as port, contextlib.ExitStack() as stack:
        nodes = []
        for node in numbers:
            flags = ["--ips", ",".join(hosts), "--host", hosts[node], "--start_port", port, "--log_dir", f"log{node}"]
            flags += ["--nproc_per_node", 1, *([] if device == "cpu" else ["--devices", node])]
            command = ["-m", "paddle.distributed.launch", *flags, "script.py", *arguments]
            nodes.append(stack.enter_context(started(folder, *command, name=f"node{node}", **variables)))
        statuses = [node.wait(240) for node in nodes]
    logs = [(folder / f"log{node}" / "workerlog.0").read_text() for node in numbers]
    return statuses, [log.strip().rpartition("\n")[2] for log in logs]


two_addresses = pytest.mark.skipif(sys.platform != "linux", reason="needs further loopback addresses")


@two_addresses
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("device", "culprit", "fault", "arguments", "message"),
    [
        devices.param("cpu", 1, "hang", [], "kept rank 0 waiting for 10 s"),
        devices.param("standin", 1, "hang", [], "kept rank 0 waiting for 10 s"),
        devices.param("standin", 0, "hang", ["fleet first"], "kept rank 1 waiting for 10 s"),
        devices.param("standin", 0, "die", [], "was killed, crashed or lost its connection"),
        devices.param("standin", 1, "raise", [], "ZeroDivisionError: the saboteur struck"),
    ],
)
def test_a_users_script_ends_on_both_nodes_of_a_pipeline(device, culprit, fault, arguments, message, tmp_path):
    layout = {"Global__device": devices.paddle_name(device), "Distributed__pp_degree": 2}
    write_job(tmp_path, {f"rank{culprit}step2": fault}, **layout)
    statuses, lines = run_nodes(tmp_path, device, [0, 1], *arguments)
    assert all(statuses)
    assert f"rank {culprit}: {message}" in lines[1 - culprit]
    assert not any(map(is_running, rank_pids(tmp_path)))


@two_addresses
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("device", "node", "message"),
    [
        devices.param("cpu", 1, "rank 0: did not answer at 127.0.0.2"),
        devices.param("standin", 0, "rank 1: kept rank 0 waiting for 10 s. It never joined the job."),
    ],
)
def test_a_node_whose_peer_never_starts_ends_at_the_timeout(device, node, message, tmp_path):
    write_job(tmp_path, Global__device=devices.paddle_name(device))
    (status,), (line,) = run_nodes(tmp_path, device, [node], "alone")
    assert status == 1
    assert message in line


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        (["--nproc", "0"], {}, "'0' is not an integer of at least 1"),
        (["--max-restarts", "many"], {}, "'many' is not an integer of at least 0"),
        (["--nproc", "3", "-o", "Distributed.mp_degree=2"], {}, "mp_degree"),
        (["--max-restarts", "1", "-o", "Engine.save_load.resume=never"], {}, "resume: never forbids"),
        (["--nproc", "2"], {"PADDLE_TRAINERS_NUM": "2"}, "a launcher has started 2 already"),
    ],
)
def test_bad_flags_are_refused_before_any_process_starts(flags, variables, message, tmp_path, monkeypatch, capsys):
    config = write_job(tmp_path)
    monkeypatch.chdir(tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["train", "-c", config, *flags]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
