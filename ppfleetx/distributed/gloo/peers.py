"""One rank's connections to the others: finding them, waiting for them, and hearing that one has failed."""

from __future__ import annotations

import contextlib
import ipaddress
import json
import os
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from paddle.base import core

from ppfleetx.distributed.failure import Failure, PeerError
from ppfleetx.distributed.gloo import rendezvous
from ppfleetx.errors import RunError, UserError

_GREETING = struct.Struct("!32si")
# How long a wait goes without looking for news of a failure.
_GLANCE_SECONDS = 0.2
# How long a rank that sees a connection close waits to hear the reason.
_REASON_SECONDS = 1.0


class Peers:
    """Stands in for NCCL's timeout. Gloo gives up after a fixed 30 s, so all waiting is done here instead.

    A link is a one-way connection for one purpose. The sender opens it when it first needs it.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.rank, self.size = int(os.environ["PADDLE_TRAINER_ID"]), int(os.environ["PADDLE_TRAINERS_NUM"])
        self.failure: Failure | None = None
        self.failed = threading.Event()
        self._master = _master_address()
        self._incoming: dict[tuple[str, int], socket.socket] = {}
        self._linked = threading.Condition()

        if self.rank == 0:
            rendezvous.Server(_listen(*self._master))
        self._client = self._reach_master()
        threading.Thread(target=self._await_failure, args=(self._reach_master(),), daemon=True).start()

        host = self._client.connection.getsockname()[0]
        if ipaddress.ip_address(host).is_loopback:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        listener = _listen(host, 0)
        rendezvous.serve(listener, self._file_link)
        self._client.set(f"address/{self.rank}", json.dumps(listener.getsockname()[:2]).encode())
        self._addresses = [tuple(json.loads(self._get(f"address/{rank}", rank))) for rank in range(self.size)]

    def store(self, namespace: str) -> Any:
        """Paddle's client of the rendezvous, with keys of its own."""
        with _standard_error_hidden():
            store = core.TCPStore(*self._master, False, self.size, max(1, round(self.timeout)))
        store.set(rendezvous.NAMESPACE, namespace)
        return store

    def members(self, group_id: int, rank: int, size: int) -> list[int]:
        """Wait for a new group's members, and return their ranks in the job."""
        self._client.set(f"member/{group_id}/{rank}", str(self.rank).encode())
        return [int(self._get(f"member/{group_id}/{member}", None)) for member in range(size)]

    def open_link(self, purpose: str, peer: int) -> socket.socket:
        with self.blaming(peer):
            link = socket.create_connection(self._addresses[peer], self.timeout)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link.sendall(_GREETING.pack(purpose.encode(), self.rank))
        return link

    def receive_into(self, purpose: str, peer: int, buffer: memoryview) -> None:
        """Fill `buffer` from a link that `peer` opens."""
        deadline = time.monotonic() + self.timeout
        link = self._incoming.get((purpose, peer)) or self._await_link(purpose, peer, deadline)
        with self.blaming(peer):
            while buffer:
                try:
                    count = link.recv_into(buffer)
                except TimeoutError:
                    self._check(peer, deadline)
                    continue
                if not count:
                    raise ConnectionResetError
                buffer = buffer[count:]

    def announce(self, failure: Failure) -> Failure:
        """Tell every rank of a failure. Return the job's first, which may be another."""
        if self.failure is None:
            with contextlib.suppress(OSError):
                client = rendezvous.Client(socket.create_connection(self._master, _REASON_SECONDS))
                with client.connection:
                    client.set(rendezvous.FAILURE, failure.encode())
                self.failed.wait(_REASON_SECONDS)
                if self.rank == 0:
                    time.sleep(_GLANCE_SECONDS)  # This process serves the news, and is about to exit.
        return self.failure or failure

    @contextlib.contextmanager
    def blaming(self, peer: int) -> Iterator[None]:
        """Turn a broken connection into the failure that broke it."""
        try:
            yield
        except OSError:
            raise self._gone(peer) from None

    def raise_if_any_is_gone(self, ranks: list[int]) -> None:
        if self.failed.wait(_REASON_SECONDS) and self.failure:
            raise PeerError(self.failure)
        for peer in ranks:
            if not self._is_alive(peer):
                raise self._gone(peer)

    def _is_alive(self, peer: int) -> bool:
        try:
            socket.create_connection(self._addresses[peer], _REASON_SECONDS).close()
        except TimeoutError:
            pass  # A slow network is for `timeout` to judge.
        except OSError:
            return False
        return True

    def _gone(self, peer: int) -> PeerError:
        self.failed.wait(_REASON_SECONDS)
        message = f"ended or lost its connection while rank {self.rank} was waiting for it."
        return PeerError(self.announce(Failure(peer, message, witnessed=True)))

    def _check(self, peer: int | None, deadline: float) -> None:
        if self.failure is not None:
            raise PeerError(self.failure)
        if time.monotonic() > deadline:
            mend = f"{self.timeout:g} s. If so long a wait is expected, raise Distributed.timeout."
            if peer is None:
                raise RunError(f"The other ranks did not join a new group within {mend}")
            raise PeerError(self.announce(Failure(peer, f"kept rank {self.rank} waiting for {mend}", witnessed=True)))

    def _await_link(self, purpose: str, peer: int, deadline: float) -> socket.socket:
        while True:
            with self._linked:
                if self._linked.wait_for(lambda: (purpose, peer) in self._incoming, _GLANCE_SECONDS):
                    return self._incoming[purpose, peer]
            self._check(peer, deadline)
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
        link.settimeout(_GLANCE_SECONDS)
        with self._linked:
            self._incoming.setdefault((purpose.rstrip(b"\0").decode("latin-1"), peer), link)
            self._linked.notify_all()

    def _get(self, key: str, peer: int | None) -> bytes:
        """Wait for `peer` to set a key."""
        deadline = time.monotonic() + self.timeout
        with self.blaming(0):
            self._client.ask(key)
            while not self._client.has_answer(_GLANCE_SECONDS):
                self._check(peer, deadline)
            return self._client.answer()

    def _reach_master(self) -> rendezvous.Client:
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                connection = socket.create_connection(self._master, self.timeout)
                connection.settimeout(None)
                return rendezvous.Client(connection)
            except OSError as error:
                if time.monotonic() > deadline:
                    host, port = self._master
                    raise RunError(
                        f"Rank 0 did not answer at {host}:{port} within {self.timeout:g} s ({error}). "
                        "Check that it has started and that this node can reach it, or raise Distributed.timeout."
                    ) from None
                time.sleep(0.05)

    def _await_failure(self, client: rendezvous.Client) -> None:
        with contextlib.suppress(OSError):
            client.ask(rendezvous.FAILURE)
            self.failure = Failure.decode(client.answer())
            self.failed.set()


def _master_address() -> tuple[str, int]:
    """Where rank 0 listens, by the variables that Paddle reads. A job of one node stays on loopback."""
    environment = os.environ
    if environment.get("MASTER_ADDR") and environment.get("MASTER_PORT") and "PADDLE_MASTER" not in environment:
        address = f"{environment['MASTER_ADDR']}:{environment['MASTER_PORT']}"
    else:
        address = environment.get("PADDLE_MASTER") or environment.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")[0]
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit():
        raise UserError(
            f"PADDLE_TRAINERS_NUM asks for several ranks, but PADDLE_MASTER is {address!r}, not HOST:PORT. "
            "Start the job with --nproc or `python -m paddle.distributed.launch`."
        )
    return "127.0.0.1" if environment.get("PADDLE_NNODES") == "1" else host, int(port)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise RunError(
            f"Cannot listen at {host}:{port} ({error.strerror}). "
            "Give the launcher an address of this node with --host, and see that no other job has the port."
        ) from None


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
