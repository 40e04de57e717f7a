"""One rank's connections to the others: finding them, and waiting for them."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import select
import socket
import struct
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from paddle.base import core

from ppfleetx.distributed.cpu_backend import rendezvous
from ppfleetx.distributed.failure import Failure, PeerError
from ppfleetx.distributed.watchdog.client import Watchdog, listen

_GREETING = struct.Struct("!32si")
# How long a wait goes without looking for news of a failure.
GLANCE_SECONDS = 0.2
# How long a rank that sees a connection close waits to hear the reason.
_REASON_SECONDS = 1.0


class Peers:
    """All waiting is done here, in the watchdog's sight.

    A link is a one-way connection for one purpose. The sender opens it when it first needs it.
    """

    def __init__(self, watchdog: Watchdog) -> None:
        self.rank, self.size = watchdog.rank, watchdog.size
        self.waiting_for, self.check = watchdog.sampler.waiting_for, watchdog.check
        self._watchdog = watchdog
        self._incoming: dict[tuple[str, int], socket.socket] = {}
        self._linked = threading.Condition()

        if self.rank == 0:
            rendezvous.Server(listen(*watchdog.master))
        self._client = rendezvous.Client(watchdog.reach_store())

        host = self._client.connection.getsockname()[0]
        if ipaddress.ip_address(host).is_loopback:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        listener = listen(host, 0)
        rendezvous.serve(listener, self._file_link)
        self._client.set(f"address/{self.rank}", json.dumps(listener.getsockname()[:2]).encode())
        self._addresses = [tuple(json.loads(self._get(f"address/{rank}", rank))) for rank in range(self.size)]

    def store(self, namespace: str) -> Any:
        """Paddle's client of the rendezvous, with keys of its own."""
        with self.waiting_for(0), _standard_error_hidden():
            store = core.TCPStore(*self._watchdog.master, False, self.size, max(1, round(self._watchdog.timeout)))
        store.set(rendezvous.NAMESPACE, namespace)
        return store

    def members(self, group_id: int, rank: int, size: int, note: str) -> list[tuple[int, str]]:
        """Wait for a new group's members, and return each one's rank in the job and its note."""
        self._client.set(f"member/{group_id}/{rank}", json.dumps([self.rank, note]).encode())
        return [tuple(json.loads(self._get(f"member/{group_id}/{member}", None))) for member in range(size)]

    def shares_host(self, peer: int) -> bool:
        return bool(self._addresses[peer][0] == self._addresses[self.rank][0])

    def open_link(self, purpose: str, peer: int) -> socket.socket:
        with self.blaming(peer):
            link = socket.create_connection(self._addresses[peer], self._watchdog.timeout)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.sendall(_GREETING.pack(purpose.encode(), self.rank))
        return link

    def receive_into(self, purpose: str, peer: int, buffer: memoryview) -> None:
        """Fill `buffer` from a link that `peer` opens."""
        with self.waiting_for(peer), self.blaming(peer):
            link = self.link_from(purpose, peer)
            while buffer:
                try:
                    count = link.recv_into(buffer)
                except BlockingIOError:
                    self.await_any([link], [])
                    continue
                if not count:
                    raise ConnectionResetError
                buffer = buffer[count:]

    def link_from(self, purpose: str, peer: int) -> socket.socket:
        """It never blocks."""
        return self._incoming.get((purpose, peer)) or self._await_link(purpose, peer)

    def await_any(self, readable: Sequence[socket.socket], writable: Sequence[socket.socket]) -> None:
        poller = select.poll()
        for links, event in ((readable, select.POLLIN), (writable, select.POLLOUT)):
            for link in links:
                poller.register(link, event)
        while not poller.poll(1000 * GLANCE_SECONDS):
            self.check()

    @contextlib.contextmanager
    def blaming(self, peer: int) -> Iterator[None]:
        """Turn a broken connection into the failure that broke it."""
        try:
            yield
        except OSError:
            raise self._gone(peer) from None

    def _is_alive(self, peer: int) -> bool:
        try:
            socket.create_connection(self._addresses[peer], _REASON_SECONDS).close()
        except TimeoutError:
            pass  # A slow network is for the watchdog to judge.
        except OSError:
            return False
        return True

    def _gone(self, peer: int) -> PeerError:
        self._watchdog.failed.wait(_REASON_SECONDS)
        message = f"ended or lost its connection while rank {self.rank} was waiting for it."
        return PeerError(self._watchdog.announce(Failure(peer, message, witnessed=True)))

    def _await_link(self, purpose: str, peer: int) -> socket.socket:
        while True:
            with self._linked:
                if self._linked.wait_for(lambda: (purpose, peer) in self._incoming, GLANCE_SECONDS):
                    return self._incoming[purpose, peer]
            self._watchdog.check()
            if not self._is_alive(peer):
                # It may have opened the link and sent its data just before.
                with self._linked:
                    opened = self._linked.wait_for(lambda: (purpose, peer) in self._incoming, _REASON_SECONDS)
                if not opened:
                    raise self._gone(peer)

    def _file_link(self, link: socket.socket) -> None:
        try:
            purpose, peer = _GREETING.unpack(rendezvous.receive(link, _GREETING.size))
        except OSError:
            link.close()
            return
        link.setblocking(False)
        with self._linked:
            self._incoming.setdefault((purpose.rstrip(b"\0").decode("latin-1"), peer), link)
            self._linked.notify_all()

    def _get(self, key: str, peer: int | None) -> bytes:
        """Wait for `peer` to set a key."""
        with self.waiting_for(peer), self.blaming(0):
            self._client.ask(key)
            while not self._client.has_answer(GLANCE_SECONDS):
                self._watchdog.check()
            return self._client.answer()


@contextlib.contextmanager
def _standard_error_hidden() -> Iterator[None]:
    """Paddle's C++ logs a line for every connection."""
    kept = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
