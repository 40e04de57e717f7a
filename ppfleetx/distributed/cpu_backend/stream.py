"""Stands in for a group's communication stream: it runs the group's collectives in order."""

from __future__ import annotations

import collections
import contextlib
import queue
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ppfleetx.distributed.cpu_backend import outbox
from ppfleetx.distributed.cpu_backend.channel import Task, as_bytes
from ppfleetx.distributed.cpu_backend.peers import GLANCE_SECONDS, Peers
from ppfleetx.distributed.timers import span
from ppfleetx.errors import RunError

# The collective; where in the sender's outbox its data is; and whether the sender can read the receiver's outbox.
_GREETING = struct.Struct("!64sq?")
_ON_THE_LINK = -1
# What a member sends in a round, to all others together. It stays in the cache, and bounds the memory needed.
_ROUND_BYTES = 1 << 22
_LEAST_PIECE_BYTES = 1 << 18
# Less than this goes with the greeting, even within a machine.
SHARED_BYTES = 1 << 14


class Stream:
    """A collective that is not waited for at once runs on the group's thread, so a late member holds nobody up.

    It is made of rounds. In each, every member greets every other with the collective's name, so all see that they do
    the same thing. A greeting also shows that its sender has read the round before: an outbox has room for two
    rounds, and needs no lock.
    """

    def __init__(self, peers: Peers, group_id: int, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.others = [member for member in range(size) if member != rank]
        self.piece_bytes = max(_LEAST_PIECE_BYTES, _ROUND_BYTES >> max(0, size - 2).bit_length())
        self._peers, self._purpose = peers, f"collectives/{group_id}"
        self._links: dict[int, socket.socket] = {}
        self._unsent: dict[int, collections.deque[memoryview]] = {}
        self._what, self._rounds = "", 0

        self._outbox, address = outbox.create(2 * size * self.piece_bytes)
        self.members, addresses = zip(*peers.members(group_id, rank, size, address), strict=True)
        near = [member for member in self.others if peers.shares_host(self.members[member])]
        self._inboxes = {member: box for member in near if (box := outbox.attach(addresses[member])) is not None}
        self._readers: set[int] = set()

        self._queue: queue.SimpleQueue[Pending] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._last: Pending | None = None
        self._error: BaseException | None = None
        # The rank that the thread waits for. A list, so that each wait has an identity.
        self._awaited: list[int | None] = [None]

    def start(self, what: str, collective: Callable[[], object], sync_op: bool) -> Task:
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

    def exchange(self, sent: Mapping[int, np.ndarray], wanted: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        """One round, with at most `piece_bytes` for each member.

        What a member has sent comes back in its array of `wanted`, or as a view that is valid until the next round.
        """
        self._post(sent)
        received = {}
        for member in self.others:
            place = self._read_greeting(member)
            if (target := wanted.get(member)) is None:
                continue
            if place == _ON_THE_LINK:
                self._read(member, as_bytes(target))
                received[member] = target
            else:
                received[member] = self._inboxes[member][place : place + target.nbytes].view(target.dtype)
        while self._unsent:
            with self._waiting_for(member := next(iter(self._unsent))):
                while member in self._unsent:
                    self._pause()
        return received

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

    def _run(self, what: str, collective: Callable[[], object]) -> None:
        self._what = what
        collective()

    def _post(self, sent: Mapping[int, np.ndarray]) -> None:
        self._rounds += 1
        free, places = self._rounds % 2 * self.size * self.piece_bytes, {}
        for member in self.others:
            data, place = memoryview(b""), _ON_THE_LINK
            if (values := sent.get(member)) is not None:
                if self._outbox is not None and member in self._readers and values.nbytes >= SHARED_BYTES:
                    if (key := (values.ctypes.data, values.nbytes)) not in places:  # A gather sends all the same.
                        self._outbox[free : free + values.nbytes] = values.view(np.uint8)
                        places[key], free = free, free + self.piece_bytes
                    place = places[key]
                else:
                    data = as_bytes(values)
            greeting = _GREETING.pack(self._what.encode(), place, member in self._inboxes)
            self._unsent[member] = collections.deque([memoryview(greeting), data])
        self._send()

    def _read_greeting(self, member: int) -> int:
        self._read(member, memoryview(greeting := bytearray(_GREETING.size)))
        what, place, is_reader = _GREETING.unpack(greeting)
        if (other := what.rstrip(b"\0").decode(errors="replace")) != self._what:
            raise RunError(
                f"The ranks are out of step: rank {self._peers.rank} called {self._what}, and rank "
                f"{self.members[member]} called {other}. All must call the same collectives in the same order."
            )
        if is_reader:
            self._readers.add(member)
        return int(place)

    def _read(self, member: int, buffer: memoryview) -> None:
        if not buffer:
            return
        peer = self.members[member]
        with self._waiting_for(member), self._peers.blaming(peer):
            link = self._peers.link_from(self._purpose, peer)
            while buffer:
                try:
                    count = link.recv_into(buffer)
                except BlockingIOError:
                    self._pause(link)
                    continue
                if not count:
                    raise ConnectionResetError
                buffer = buffer[count:]

    def _send(self) -> None:
        """As much as the connections take without waiting."""
        for member, buffers in list(self._unsent.items()):
            if member not in self._links:
                self._links[member] = self._peers.open_link(self._purpose, self.members[member])
                self._links[member].setblocking(False)
            with self._peers.blaming(self.members[member]), contextlib.suppress(BlockingIOError):
                count = self._links[member].sendmsg(buffers)
                while buffers and count >= len(buffers[0]):
                    count -= len(buffers.popleft())
                if buffers:
                    buffers[0] = buffers[0][count:]
                else:
                    del self._unsent[member]

    def _pause(self, incoming: socket.socket | None = None) -> None:
        self._peers.await_any([incoming] if incoming else [], [self._links[member] for member in self._unsent])
        self._send()

    @contextlib.contextmanager
    def _waiting_for(self, member: int) -> Iterator[None]:
        self._awaited = [peer := self.members[member]]
        with contextlib.nullcontext() if threading.current_thread() is self._thread else self._peers.waiting_for(peer):
            yield


class Pending(Task):
    def __init__(self, stream: Stream, what: str, collective: Callable[[], object]) -> None:
        self._stream, self.what, self.collective = stream, what, collective
        self.done = threading.Event()

    def wait(self, timeout: object = None) -> bool:
        self._stream.wait_for(self.done)
        return True

    def is_completed(self) -> bool:
        return self.done.is_set() and self.wait()
