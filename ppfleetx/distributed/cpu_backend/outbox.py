"""Memory that one rank writes and the others of its machine read. It takes half the time of a loopback socket.

It has no name in any file system, so it is gone with the last process that maps it, however that ends.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import secrets
import sys

import numpy as np


def create(size: int) -> tuple[np.ndarray | None, str]:
    """The memory, whose pages cost nothing until they are used, and what `attach` needs. Only Linux has it."""
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        name = f"ppfleetx-{secrets.token_hex(8)}"
        with contextlib.suppress(OSError):
            descriptor = os.memfd_create(name)
            os.ftruncate(descriptor, size)
            return np.frombuffer(mmap.mmap(descriptor, size), np.uint8), f"/proc/{os.getpid()}/fd/{descriptor} {name}"
    return None, ""


def attach(address: str) -> np.ndarray | None:
    """None if the owner is out of reach, as in another container. There its process id may be a stranger's."""
    path, _, name = address.partition(" ")
    with contextlib.suppress(OSError):
        if os.readlink(path) == f"/memfd:{name} (deleted)":
            with open(path, "rb") as file:
                return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    return None
