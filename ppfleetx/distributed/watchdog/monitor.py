"""The process beside a rank. It reports the rank's status to rank 0's monitor, and ends the rank if the job fails."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import signal
import socket
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ppfleetx.distributed import failure as failures
from ppfleetx.distributed.failure import Failure
from ppfleetx.distributed.watchdog.verdict import PATIENCE_SECONDS, Status, judge

_LONGEST_LINE = 1 << 22
# How long after its grace a rank is killed. One that can has ended itself by then, with the right exit status.
_KILL_SECONDS = 2.0


class Link:
    """Messages between a rank and its monitor, and between monitors: one JSON object a line."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._sending = threading.Lock()
        self._rest = b""

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, kind: str, **fields: Any) -> None:
        """If the other end is gone, `receive` says so."""
        with self._sending, contextlib.suppress(OSError):
            self.connection.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def receive(self) -> list[dict[str, Any]] | None:
        """Wait for data, and return the messages that it completes. None if the other end is gone, or a stranger."""
        try:
            data = self.connection.recv(1 << 16)
            *lines, self._rest = (self._rest + data).split(b"\n")
            messages = [json.loads(line) for line in lines]
        except (OSError, ValueError):
            return None
        is_ours = all(isinstance(message, dict) and "kind" in message for message in messages)
        return messages if data and is_ours and len(self._rest) < _LONGEST_LINE else None


class Monitor:
    """`job` is rank 0's listening socket, or another rank's connection to it."""

    def __init__(self, own: socket.socket, job: socket.socket, pid: int, rank: int, size: int, timeout: float) -> None:
        self._own, self._pid, self._rank, self._size, self._timeout = Link(own), pid, rank, size, timeout
        self._failure: Failure | None = None
        # Counted in ticks, so that a job that is suspended as a whole goes on afterwards.
        self._now = 0.0

        self._is_alive, self._has_ended, self._is_asked, self._alerted = True, False, False, False
        self._answered = self._moved = 0.0
        self._sample: dict[str, Any] = {"waiting": False, "peer": None}
        self._on_accelerator = False

        self._links: dict[Link, int | None] = {}
        self._heard: dict[int, tuple[Status, float]] = {}
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._own, selectors.EVENT_READ, self._hear_own_rank)
        self._listener = job if rank == 0 else None
        if rank == 0:
            self._selector.register(job, selectors.EVENT_READ, self._accept)
        else:
            self._heard[0] = Status("working"), 0.0
            self._add(Link(job), 0)
            self._report()

    @property
    def _tick_seconds(self) -> float:
        return min(0.5, self._timeout / 20)

    def run(self, grace: float) -> None:
        ticked = time.monotonic()
        # Rank 0's monitor outlives its rank, to judge the others.
        while self._failure is None and (self._is_alive or (self._rank == 0 and any(self._links.values()))):
            for key, _ in self._selector.select(ticked + self._tick_seconds - time.monotonic()):
                key.data(key.fileobj)
            if (elapsed := time.monotonic() - ticked) >= self._tick_seconds:
                ticked += elapsed
                self._tick(min(elapsed, 4 * self._tick_seconds))
        if self._failure is not None:
            for link in (*self._links, self._own):
                link.send("failure", failure=asdict(self._failure))
            self._end_own_rank(self._failure, grace + _KILL_SECONDS)

    def _tick(self, seconds: float) -> None:
        self._now += seconds
        if self._is_alive and os.getppid() != self._pid:  # A fork of the rank may keep its socket open.
            self._lose_own_rank()
        if _is_suspended(self._pid):
            self._answered = self._moved = self._now
        ranks = self._statuses()
        # Another rank's monitor knows too little, and judges only when rank 0's cannot.
        if self._rank == 0 or not self._links or ranks[0].seconds > self._timeout:
            self._failure = self._failure or judge(ranks, self._timeout)
        long = self._timeout / 4
        if self._rank == 0 or not self._links:
            self._alerted = any(status.state == "lost" or status.seconds > long for status in ranks.values())
        self._report()
        if not self._is_asked:
            # A healthy run never has its device questioned.
            self._own.send("question", ask_device=self._alerted or self._now - self._moved > long)
            self._is_asked = True

    def _own_status(self) -> Status:
        silence = self._now - self._answered
        if self._has_ended:
            return Status("ended")
        if not self._is_alive:
            return Status("lost", silence)
        if _is_suspended(self._pid):
            return Status("suspended")
        if silence > PATIENCE_SECONDS:
            return Status("blocked", silence) if self._on_accelerator else Status("working")
        if self._sample["waiting"]:
            return Status("waiting", self._answered - self._moved, self._sample["peer"])
        return Status("working")

    def _statuses(self) -> dict[int, Status]:
        ranks = {self._rank: self._own_status()}
        for rank, (status, when) in self._heard.items():
            if status.state == "lost":
                status = Status("lost", status.seconds + self._now - when)
            elif status.state != "ended" and self._now - when > PATIENCE_SECONDS:
                status = Status("silent", self._now - when)
            ranks[rank] = status
        if self._rank != 0 and self._links and ranks[0].state != "silent":
            ranks[0] = Status("working")
        return dict.fromkeys(range(self._size) if self._rank == 0 else (), Status("absent")) | ranks

    def _report(self) -> None:
        status = self._own_status()
        for link, rank in self._links.items():
            # Reports that nobody reads would in the end fill the connection, and block this process.
            if rank is not None and (self._now - self._heard[rank][1] < 100 * self._tick_seconds or self._has_ended):
                link.send("status", rank=self._rank, status=status, alerted=self._alerted)

    def _hear_own_rank(self, link: Link) -> None:
        if (messages := link.receive()) is None:
            self._lose_own_rank()
        for message in messages or ():
            if message["kind"] == "sample":
                self._sample, self._answered, self._is_asked = message, self._now, False
                if message["moved"]:
                    self._moved = self._now
            elif message["kind"] == "settings":
                self._timeout, self._on_accelerator = message["timeout"], message["on_accelerator"]
            elif message["kind"] == "end":
                self._has_ended = True
                self._report()
                link.send("end")
            elif self._rank == 0 or not self._links:
                self._failure = self._failure or Failure(**message["failure"])
            else:
                next(iter(self._links)).send(**message)  # Rank 0's monitor decides which failure was the first.

    def _lose_own_rank(self) -> None:
        self._is_alive, self._answered = False, self._now
        self._selector.unregister(self._own)
        os.dup2(1, 2)  # Whoever reads the rank's output need not wait for this process.

    def _hear_monitor(self, link: Link) -> None:
        messages = link.receive()
        try:
            for message in messages or ():
                if message["kind"] == "status":
                    self._hear_status(link, message)
                elif self._links[link] is None:
                    messages = None
                elif message["kind"] == "failure":
                    self._failure = self._failure or Failure(**message["failure"])
                elif message["kind"] == "joined":
                    self._own.send("joined")
        except (KeyError, TypeError, ValueError):  # Whatever has connected is not a monitor of this job.
            messages = None
        if messages is None:
            self._selector.unregister(link)
            link.connection.close()
            if (rank := self._links.pop(link)) is not None and self._heard[rank][0].state != "ended":
                self._heard[rank] = Status("lost"), self._now

    def _hear_status(self, link: Link, message: dict[str, Any]) -> None:
        rank, status = message["rank"], Status(*message["status"])
        if self._links[link] is None:
            if rank not in range(1, self._size) or rank in self._heard:
                advice = "Give each node its own --rank and the same --nnodes, and each job its own port."
                refusal = Failure(rank, f"is not expected by the job at this address. {advice}", 2)
                link.send("failure", failure=asdict(refusal))
                raise ValueError
            self._links[link] = rank
        self._heard[rank] = status, self._now
        if self._rank != 0:
            self._alerted = message["alerted"]
        elif self._listener is not None and len(self._heard) == self._size - 1:
            # From here on the port is that of Paddle's store. The connections stay.
            self._selector.unregister(self._listener)
            self._listener.close()
            self._listener = None
            for member in (*self._links, self._own):
                member.send("joined")

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            self._add(Link(listener.accept()[0]), None)

    def _add(self, link: Link, rank: int | None) -> None:
        link.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._links[link] = rank
        self._selector.register(link, selectors.EVENT_READ, self._hear_monitor)

    def _end_own_rank(self, failure: Failure, after: float) -> None:
        if self._listener is not None:
            self._listener.close()
        deadline = time.monotonic() + after
        while os.getppid() == self._pid:
            if time.monotonic() > deadline:
                try:
                    failures.report(failure)
                finally:
                    os.kill(self._pid, signal.SIGKILL)
                return
            time.sleep(0.05)


def _is_suspended(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in b"Tt"
    except (OSError, IndexError):
        return False


def main() -> None:
    # These reach the rank's whole process group, and the rank still has to save.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    own, job, pid, rank, size = map(int, sys.argv[1:6])
    timeout, grace = map(float, sys.argv[6:])
    Monitor(socket.socket(fileno=own), socket.socket(fileno=job), pid, rank, size, timeout).run(grace)
