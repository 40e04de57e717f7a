"""Messages between two members of a group, and the bytes of the CPU tensors that they carry."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import os
import socket
import struct
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import paddle
from paddle.base import core

from ppfleetx.distributed.cpu_backend.peers import Peers
from ppfleetx.distributed.timers import span
from ppfleetx.errors import RunError


def elements(tensor: paddle.Tensor) -> np.ndarray:
    """A view with one opaque item per element. It keeps the memory, even if the tensor lets go of it."""
    width = tensor.element_size()
    item = np.dtype(f"u{width}" if width <= 8 else f"V{width}")
    if 0 in tensor.shape:
        return np.empty(tensor.shape, item)
    if not tensor._is_initialized():
        raise ValueError(f"The tensor {tensor.name} has no memory, so it cannot be sent or received.")
    strides = tensor.strides
    span = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, strides, strict=True))
    buffer = (ctypes.c_char * (span * width)).from_address(tensor.data_ptr())
    buffer.owner = core.DenseTensor()  # type: ignore[attr-defined]
    buffer.owner._share_data_with(tensor.get_tensor())  # type: ignore[attr-defined]
    return np.ndarray(tensor.shape, item, buffer, strides=[stride * width for stride in strides])


def as_bytes(array: np.ndarray) -> memoryview:
    """A view of a contiguous array."""
    return array.reshape(-1).view(np.uint8).data


_LENGTH = struct.Struct("!Q")


class Task:
    """An exchange that needs no waiting."""

    def wait(self, timeout: object = None) -> bool:
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self.wait()


class Channel:
    """Stands in for gloo's `send` and `recv`.

    Those block until both ranks have arrived, which deadlocks an interleaved pipeline, and number their messages by
    group, which goes wrong with more than two members. Here a send returns at once, and messages arrive in order.
    """

    def __init__(self, peers: Peers, purpose: str, peer: int) -> None:
        self._peers, self._purpose, self._peer = peers, purpose, peer
        self._link: socket.socket | None = None
        # Python joins this thread at exit, so a rank's last messages are delivered.
        self._writer = ThreadPoolExecutor(1, "ppfleetx-send")
        self._writing: Future[None] | None = None
        self._expected: collections.deque[Receipt] = collections.deque()

    def send(self, values: np.ndarray) -> Task:
        self._write(_LENGTH.pack(values.nbytes) + values.tobytes())
        return Task()

    def _write(self, data: bytes) -> None:
        """If this fails, the receiver is gone or stuck, and this rank's next wait says so."""
        if self._link is None:
            self._link = self._peers.open_link(self._purpose, self._peer)
        rest = memoryview(data)
        if self._writing is None or self._writing.done():
            with contextlib.suppress(OSError):
                rest = rest[os.write(self._link.fileno(), data) :]  # As much as fits without waiting.
        if rest:
            self._writing = self._writer.submit(self._link.sendall, rest)

    def _read_into(self, buffer: memoryview) -> None:
        self._peers.receive_into(self._purpose, self._peer, buffer)

    def expect(self, tensor: paddle.Tensor, part: slice | None = None) -> Receipt:
        """Have the next message fill `tensor`, or a part of it when flattened, by the time the task is waited for."""
        self._expected.append(Receipt(self, tensor, part))
        return self._expected[-1]

    @span("communication")
    def receive_until(self, receipt: Receipt) -> None:
        while not receipt.received:
            oldest = self._expected.popleft()
            target = elements(oldest.tensor)
            if target.flags.c_contiguous:
                self._receive(target.reshape(-1)[oldest.part])
            else:
                flat = target.flatten()
                self._receive(flat[oldest.part])
                target[...] = flat.reshape(target.shape)
            oldest.received = True

    def _receive(self, target: np.ndarray) -> None:
        header = bytearray(_LENGTH.size)
        self._read_into(memoryview(header))
        (length,) = _LENGTH.unpack(header)
        if length != target.nbytes:
            raise RunError(
                f"Rank {self._peer} sent {length} bytes where rank {self._peers.rank} expected {target.nbytes}. "
                "Both must give the same shape and dtype."
            )
        self._read_into(as_bytes(target))


class Receipt(Task):
    def __init__(self, channel: Channel, tensor: paddle.Tensor, part: slice | None) -> None:
        self._channel, self.tensor, self.part = channel, tensor, part or slice(None)
        self.received = False

    def wait(self, timeout: object = None) -> bool:
        self._channel.receive_until(self)
        return True
