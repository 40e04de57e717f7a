"""A rank is dead, stuck or never comes: every other rank ends and names it. A healthy job is left alone."""

import atexit
import ctypes
import functools
import os
import re
import signal
import subprocess
import sys
import threading
import time

import paddle
import paddle.distributed as dist
import pytest

from ppfleetx.config import resolve
from ppfleetx.distributed import failure, startup
from tests.support import devices
from tests.support.nodes import run_jobs
from tests.support.ranks import run_ranks

SIZE, TIMEOUT = 3, 3
KEPT = rf"kept rank \d waiting for {TIMEOUT} s\."
DEVICES = [devices.param("cpu"), devices.param("standin")]
HANGING = {"STANDIN_HANG": "1"}  # As NCCL does, a collective then waits for a peer that has gone.


def start(timeout):
    kind = paddle.get_device().partition(":")[0]
    failure.GRACE_SECONDS = 0.5
    startup.start(resolve({"Global": {"device": kind}, "Distributed": {"timeout": timeout}}))


def join():
    """The short timeout begins only when all are ready, however busy the machine."""
    start(600)
    all_reduce(0)
    start(TIMEOUT)


# How the others wait


def all_reduce(culprit):
    tensor = paddle.ones([2])
    dist.all_reduce(tensor)
    assert tensor.numpy().tolist() == [SIZE, SIZE]


def chain(culprit):
    """Each waits for its neighbour, over a new communicator. The furthest from the culprit is the first to."""
    rank, tensor = dist.get_rank(), paddle.ones([2])
    if abs(rank - culprit) == 1:
        time.sleep(TIMEOUT / 2)
    dist.recv(tensor, rank + (1 if culprit > rank else -1))
    tensor.numpy()


def holding_the_gil(culprit):
    time.sleep(TIMEOUT / 3 if dist.get_rank() == 1 else 0)  # Ranks never begin to wait together.
    tensor = paddle.ones([2])
    dist.all_reduce(tensor)
    tensor.item(0)


def in_the_background(culprit):
    tensor = paddle.ones([1 << 20])
    dist.stream.all_reduce(tensor, sync_op=False).wait()
    tensor.numpy()


def barrier(culprit):
    dist.barrier()


# What the culprit does


def sleeps():
    threading.Event().wait()


def spins():
    while True:
        time.sleep(0.001)


def holds_the_gil():
    ctypes.PyDLL(None).pause()


def is_suspended():
    os.kill(os.getpid(), signal.SIGSTOP)


def is_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def node_is_killed():
    os.killpg(0, signal.SIGKILL)


def node_freezes():
    """It is killed long after the verdict, since nothing on a frozen node can end it."""
    subprocess.Popen(["sh", "-c", f"sleep {TIMEOUT * 3}; kill -KILL -{os.getpid()}"], start_new_session=True)
    os.killpg(0, signal.SIGSTOP)


def raises():
    raise ZeroDivisionError("boom")


def ends_early():
    pass


def never_starts():
    pass


MESSAGES = {
    sleeps: KEPT + " If",
    spins: KEPT + " If",
    holds_the_gil: KEPT,
    is_suspended: KEPT + " It is suspended",
    is_killed: "(was killed, crashed|ended) or lost its connection",
    node_is_killed: "(was killed, crashed|ended) or lost its connection",
    node_freezes: f"({KEPT} Its node does not answer|has not answered for {TIMEOUT} s)",
    raises: "ZeroDivisionError: boom",
    ends_early: f"({KEPT} It has ended|ended or lost its connection)",
    never_starts: f"({KEPT} It never joined|did not answer at 127.0.0.1)",
}


def faulty(fault, culprit, wait, rank):
    if fault is not never_starts:
        join()
    elif rank != culprit:
        start(TIMEOUT)
    fault() if rank == culprit else wait(culprit)


def run_faulty(cases, device):
    named = {case: functools.partial(faulty, globals()[case[0]], case[1], globals()[case[2]]) for case in cases}
    return run_jobs(named, SIZE, device)


def check_faults(device, cases):
    cases = [(fault.__name__, culprit, wait.__name__) for fault, culprit, wait in cases]
    (jobs,) = run_ranks(run_faulty, 1, cases, device, device=device, variables=HANGING)
    for (fault, culprit, wait), ends in jobs.items():
        story = f"rank {culprit} {fault}, {wait}: {ends}"
        assert ends[culprit].status is not None, story
        if (device, fault, wait) == ("standin", "holds_the_gil", "holding_the_gil"):  # Then all look alike.
            assert all("any of them may be the cause" in end.last_line for end in ends), story
            continue
        for end in ends[:culprit] + ends[culprit + 1 :]:
            assert end.status in (1, -signal.SIGKILL), story
            assert re.search(f"rank {culprit}: {MESSAGES[globals()[fault]]}", end.last_line), story
        if fault == "sleeps":
            assert "in sleeps" in ends[culprit].output, story


@pytest.mark.parametrize("device", DEVICES)
def test_every_rank_ends_and_names_the_one_at_fault(device):
    cases = [
        (sleeps, 2, chain),
        (is_suspended, 0, in_the_background),
        (node_is_killed, 0, holding_the_gil),
        (never_starts, 1, barrier),
    ]
    check_faults(device, cases)


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", MESSAGES, ids=lambda fault: fault.__name__)
@pytest.mark.parametrize("device", DEVICES)
def test_each_fault_of_the_first_and_the_last_rank_under_each_wait(device, fault):
    waits = [all_reduce] if fault is never_starts else [all_reduce, chain, holding_the_gil, in_the_background, barrier]
    check_faults(device, [(fault, culprit, wait) for culprit in (0, SIZE - 1) for wait in waits])


def all_wait_in_a_ring(rank):
    join()
    tensor = paddle.ones([2])
    dist.recv(tensor, (rank + 1) % SIZE)
    tensor.numpy()


def run_ring(device):
    return run_jobs({"ring": all_wait_in_a_ring}, SIZE, device)["ring"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("device", DEVICES)
def test_a_deadlock_ends_without_a_scapegoat(device):
    for end in run_ranks(run_ring, 1, device, device=device, variables=HANGING)[0]:
        assert end.status == 1
        assert f"waited for {TIMEOUT} s, and its peers wait too" in end.last_line


def all_take_long(rank):
    join()
    time.sleep(1.4 * TIMEOUT)
    all_reduce(0)


def all_are_in_one_long_native_call(rank):
    join()
    ctypes.CDLL(None).usleep(int(1.4e6 * TIMEOUT))
    all_reduce(0)


def one_is_late_again_and_again(rank):
    """The others are nearly always at the same line."""
    join()
    tensor = paddle.zeros([1])
    for _ in range(6):
        time.sleep(TIMEOUT / 4 if rank == 1 else 0)
        dist.all_reduce(tensor)
        tensor.numpy()


def one_is_late_for_what_nobody_waits_for_yet(rank):
    """On an accelerator, a host that sleeps while its device waits cannot be told from one that waits."""
    join()
    pause = 1.4 * TIMEOUT if paddle.get_device() == "cpu" else 0
    time.sleep(pause if rank == 1 else 0)
    task = dist.stream.all_reduce(paddle.ones([2]), sync_op=False)
    time.sleep(0 if rank == 1 else pause)
    task.wait()


def others_end_first(rank):
    join()
    all_reduce(0)
    if rank == 2:
        time.sleep(1.4 * TIMEOUT)


def one_leaves_without_a_word_when_its_work_is_done(rank):
    join()
    all_reduce(0)
    if rank == 1:
        os._exit(0)
    time.sleep(1.4 * TIMEOUT)


def a_fork_of_a_rank_exits(rank):
    """A data worker is one."""
    join()
    if not (pid := os.fork()):
        sys.last_value = ValueError("only the fork has failed")
        atexit._run_exitfuncs()
        os._exit(1)
    os.waitpid(pid, 0)
    time.sleep(TIMEOUT / 3)
    all_reduce(0)


def the_whole_job_is_suspended_in_a_wait(rank):
    join()
    subprocess.Popen(
        ["sh", "-c", f"sleep 0.5; kill -STOP -{os.getpid()}; sleep {1.4 * TIMEOUT}; kill -CONT -{os.getpid()}"],
        start_new_session=True,
    )
    for _ in range(10 if rank == 0 else 0):
        time.sleep(0.1)
    all_reduce(0)


HEALTHY = [
    all_take_long,
    all_are_in_one_long_native_call,
    one_is_late_again_and_again,
    one_is_late_for_what_nobody_waits_for_yet,
    others_end_first,
    one_leaves_without_a_word_when_its_work_is_done,
    a_fork_of_a_rank_exits,
    the_whole_job_is_suspended_in_a_wait,
]


def run_healthy(device):
    return run_jobs({script.__name__: script for script in HEALTHY}, SIZE, device)


@pytest.mark.parametrize("device", [devices.param("cpu"), devices.param("standin")])
@pytest.mark.exhaustive
def test_a_healthy_job_is_left_alone(device):
    (jobs,) = run_ranks(run_healthy, 1, device, device=device, variables=HANGING)
    assert {name: [end.status for end in ends] for name, ends in jobs.items()} == {name: [0] * SIZE for name in jobs}, (
        jobs
    )
