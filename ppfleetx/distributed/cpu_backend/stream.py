"""Stands in for a group's communication stream: it runs the group's collectives in order, over sockets."""

from __future__ import annotations

import collections
import contextlib
import queue
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ppfleetx.distributed.cpu_backend.channel import Task, as_bytes
from ppfleetx.distributed.cpu_backend.peers import GLANCE_SECONDS, Peers
from ppfleetx.distributed.timers import span
from ppfleetx.errors import RunError

_GREETING = struct.Struct("!64s")


class Stream:
    """A collective that is not waited for at once runs on the group's thread, so a late member holds nobody up.

    Each begins with a greeting that names it, by which members see that all are doing the same thing.
    """

    def __init__(self, peers: Peers, purpose: str, members: Sequence[int], rank: int) -> None:
        self.rank, self.size = rank, len(members)
        self.others = [member for member in range(self.size) if member != rank]
        self._peers, self._purpose, self._members = peers, purpose, members
        self._links: dict[int, socket.socket] = {}
        self._unsent: dict[int, collections.deque[memoryview]] = {}
        self._what, self._ungreeted = "", set[int]()

        self._queue: queue.SimpleQueue[Pending] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._last: Pending | None = None
        self._error: BaseException | None = None
        # The rank that the thread waits for. A list, so that each wait has an identity.
        self._awaited: list[int | None] = [None]

    def start(self, what: str, collective: Callable[[], None], sync_op: bool) -> Task:
        if sync_op:
            self.synchronize()
            with span("communication"):
                self._run(what, collective)
            return Task()
        if self._thread is None:
            # A daemon, or a rank that has failed would wait at exit for members that wait to hear of its failure.
            self._thread = threading.Thread(target=self._work, name="ppfleetx-collectives", daemon=True)
            self._thread.start()
        self._last = Pending(self, what, collective)
        self._queue.put(self._last)
        return self._last

    def synchronize(self) -> None:
        if self._last is not None:
            self._last.wait()

    def wait_for(self, done: threading.Event) -> None:
        """Only now does the watchdog count the thread's wait as this rank's."""
        if not done.is_set():
            with span("communication"):
                while not done.is_set():
                    awaited = self._awaited
                    with self._peers.waiting_for(awaited[0]):
                        while not done.wait(GLANCE_SECONDS) and self._awaited is awaited:
                            self._peers.check()
        if self._error is not None:
            raise self._error

    # What a collective is made of

    def post(self, member: int, values: np.ndarray) -> None:
        """Send `values`, without a copy. They must not change until the member has them."""
        if values.size:
            self._unsent.setdefault(member, collections.deque()).append(as_bytes(values))

    def receive(self, member: int, target: np.ndarray) -> None:
        """Fill `target`, and meanwhile send what has been posted."""
        self._check_greeting(member)
        self._read(member, as_bytes(target))

    # Parts

    def _work(self) -> None:
        while True:
            task = self._queue.get()
            try:
                if self._error is None:  # After an error the connections are in the middle of a message.
                    self._run(task.what, task.collective)
            except BaseException as error:
                self._error = error
            del task.collective  # It holds the tensors' memory.
            task.done.set()

    def _run(self, what: str, collective: Callable[[], None]) -> None:
        self._what, self._ungreeted = what, set(self.others)
        for member in self.others:
            self._unsent.setdefault(member, collections.deque()).append(memoryview(_GREETING.pack(what.encode())))
        collective()
        for member in self.others:
            self._check_greeting(member)
        self._send()
        while self._unsent:
            with self._waiting_for(member := next(iter(self._unsent))):
                while member in self._unsent:
                    self._pause()
                    self._send()

    def _check_greeting(self, member: int) -> None:
        if member in self._ungreeted:
            self._ungreeted.remove(member)
            self._read(member, memoryview(theirs := bytearray(_GREETING.size)))
            if theirs != _GREETING.pack(self._what.encode()):
                other = theirs.rstrip(b"\0").decode(errors="replace")
                raise RunError(
                    f"The ranks are out of step: rank {self._peers.rank} called {self._what}, and rank "
                    f"{self._members[member]} called {other}. All must make the same exchanges in the same order."
                )

    def _read(self, member: int, buffer: memoryview) -> None:
        self._send()
        peer = self._members[member]
        with self._waiting_for(member), self._peers.blaming(peer):
            link = self._peers.link_from(self._purpose, peer)
            while buffer:
                try:
                    count = link.recv_into(buffer)
                except BlockingIOError:
                    self._pause(link)
                    self._send()
                    continue
                if not count:
                    raise ConnectionResetError
                buffer = buffer[count:]

    def _send(self) -> None:
        """As much as the connections take without waiting."""
        for member, buffers in list(self._unsent.items()):
            if member not in self._links:
                self._links[member] = self._peers.open_link(self._purpose, self._members[member])
                self._links[member].setblocking(False)
            with self._peers.blaming(self._members[member]), contextlib.suppress(BlockingIOError):
                count = self._links[member].sendmsg(buffers)
                while buffers and count >= len(buffers[0]):
                    count -= len(buffers.popleft())
                if buffers:
                    buffers[0] = buffers[0][count:]
                else:
                    del self._unsent[member]

    def _pause(self, incoming: socket.socket | None = None) -> None:
        self._peers.await_any([incoming] if incoming else [], [self._links[member] for member in self._unsent])

    @contextlib.contextmanager
    def _waiting_for(self, member: int) -> Iterator[None]:
        self._awaited = [peer := self._members[member]]
        with contextlib.nullcontext() if threading.current_thread() is self._thread else self._peers.waiting_for(peer):
            yield


class Pending(Task):
    def __init__(self, stream: Stream, what: str, collective: Callable[[], None]) -> None:
        self._stream, self.what, self.collective = stream, what, collective
        self.done = threading.Event()

    def wait(self, timeout: object = None) -> bool:
        self._stream.wait_for(self.done)
        return True

    def is_completed(self) -> bool:
        return self.done.is_set() and self.wait()
