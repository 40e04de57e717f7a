"""A key-value server that speaks the protocol of Paddle's `TCPStore`, and a client for it.

It stands in for Paddle's own server, which listens on every interface and has one space of keys, in which any two
gloo groups collide. The protocol is that of paddle/phi/core/distributed/store/tcp_store.h.
"""

from __future__ import annotations

import contextlib
import selectors
import socket
import struct
import threading
from collections.abc import Callable

_ADD, _GET, _CHECK, _SET, _WAIT = range(5)
_STOP_WAIT, _READY, _NOT_READY = 1, 2, 3
_ENUM, _SIZE, _NUMBER = struct.Struct("i"), struct.Struct("N"), struct.Struct("q")
_LONGEST_VALUE = 1 << 26

NAMESPACE = "ppfleetx/namespace"
"""Setting this key puts its value before all later keys of that connection."""


def serve(listener: socket.socket, handle: Callable[[socket.socket], None]) -> None:
    """Give each connection to `handle`, on a thread of its own, for as long as the process lives."""

    def accept() -> None:
        while True:
            connection, _ = listener.accept()
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=handle, args=(connection,), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def receive(connection: socket.socket, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        if not (part := connection.recv(count - len(data))):
            raise ConnectionResetError("the connection was closed")
        data += part
    return bytes(data)


class Server:
    def __init__(self, listener: socket.socket) -> None:
        self._values: dict[bytes, bytes] = {}
        self._changed = threading.Condition()
        serve(listener, self._answer)

    def _answer(self, connection: socket.socket) -> None:
        prefix = b""
        with connection, contextlib.suppress(OSError):
            while (command := _receive_number(connection, _ENUM)) in range(5):
                name = _receive_value(connection)
                if command == _SET and name.endswith(NAMESPACE.encode()):  # Paddle prefixes its keys.
                    prefix = _receive_value(connection) + b"/"
                else:
                    connection.sendall(self._reply(connection, command, prefix + name))

    def _reply(self, connection: socket.socket, command: int, key: bytes) -> bytes:
        if command == _SET:
            value = _receive_value(connection)
            with self._changed:
                self._values[key] = value
                self._changed.notify_all()
            return b""
        if command == _ADD:
            total = _receive_number(connection, _NUMBER)
            with self._changed:
                total += int(self._values.get(key, b"0"))
                self._values[key] = str(total).encode()
                self._changed.notify_all()
            return _NUMBER.pack(total)
        if command == _CHECK:
            return _ENUM.pack(_READY if key in self._values else _NOT_READY)
        with self._changed:
            self._changed.wait_for(lambda: key in self._values)
        return _ENUM.pack(_STOP_WAIT) if command == _WAIT else _pack(self._values[key])


class Client:
    """Unlike Paddle's client, it can wait for a key for a chosen time, and lets signal handlers run meanwhile."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection

    def set(self, key: str, value: bytes) -> None:
        self.connection.sendall(_ENUM.pack(_SET) + _pack(key.encode()) + _pack(value))

    def ask(self, key: str) -> None:
        """Ask for a key's value. The answer comes once it has one."""
        self.connection.sendall(_ENUM.pack(_GET) + _pack(key.encode()))

    def has_answer(self, within: float) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self.connection, selectors.EVENT_READ)
            return bool(selector.select(within))

    def answer(self) -> bytes:
        return _receive_value(self.connection)


def _pack(value: bytes) -> bytes:
    return _SIZE.pack(len(value)) + value


def _receive_number(connection: socket.socket, form: struct.Struct) -> int:
    return int(form.unpack(receive(connection, form.size))[0])


def _receive_value(connection: socket.socket) -> bytes:
    size = _receive_number(connection, _SIZE)
    if size > _LONGEST_VALUE:
        raise ConnectionAbortedError("this is not a rank")
    return receive(connection, size)
