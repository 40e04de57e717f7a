"""Messages between a rank and its monitor, and between monitors: one JSON object a line."""

from __future__ import annotations

import contextlib
import json
import socket
import threading
from typing import Any

_LONGEST_LINE = 1 << 22


class Link:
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
