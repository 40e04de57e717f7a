"""Servers that a launcher has given room on other nodes. This file does not import Paddle."""

from __future__ import annotations

import json
import os
from typing import NamedTuple

REMOTES_VARIABLE = "PPFLEETX_REMOTE_SERVERS"
"""JSON: for each role that is placed apart, a `Remote` for each replica."""
ORDER_VARIABLE = "PPFLEETX_SERVER_ORDER"
"""JSON: a server's command and variables. They may hold a key, which a command line would show."""


class Remote(NamedTuple):
    host: str
    port: int
    relay: list[str]
    """A local command that stands for the server, as `ssh` would: it has its output, and each ends with the other."""

    def relayed(self, command: list[str], variables: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        order = json.dumps([command, variables])
        return self.relay, {ORDER_VARIABLE: order, "PYTHONPATH": os.environ.get("PYTHONPATH", "")}


def remotes(role: str) -> list[Remote]:
    return [Remote(*one) for one in json.loads(os.environ.get(REMOTES_VARIABLE, "{}")).get(role, ())]
