"""`--nnodes`: this machine's place in a job of several.

The launchers do not talk to each other. Their ranks meet at the master's port, where `Distributed.timeout` counts.
"""

from __future__ import annotations

import argparse
import ipaddress
import socket
import time
from dataclasses import dataclass

from ppfleetx.cli.arguments import at_least
from ppfleetx.config.schema import limits
from ppfleetx.errors import RunError, UserError
from ppfleetx.log import notice

_DEFAULT_PORT = 6070


def add_node_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nnodes", type=at_least(1, limits.WORKERS), default=1, metavar="N", help="the number of machines in the job"
    )
    parser.add_argument("--node-rank", type=at_least(0), metavar="K", help="this machine's number, from 0")
    parser.add_argument(
        "--master", metavar="HOST[:PORT]", help=f"the name or address of machine 0; the port is {_DEFAULT_PORT}"
    )


@dataclass(frozen=True)
class Node:
    rank: int
    count: int
    master: str
    port: int

    @staticmethod
    def of(args: argparse.Namespace) -> Node | None:
        """None for a job on one machine."""
        count, rank, master = (getattr(args, name, None) for name in ("nnodes", "node_rank", "master"))
        if (rank or 0) >= (count or 1):
            raise UserError(f"--node-rank is {rank}, but --nnodes is {count}. Number the machines from 0.")
        if count in (None, 1):
            if master is not None:
                notice("--master has no effect on one machine. For several, set --nnodes.")
            return None
        if rank is None or master is None:
            raise UserError("--nnodes needs --node-rank, this machine's number, and --master, the first one's address.")
        host, colon, port = master.partition(":")
        if not host or (colon and not (port.isdecimal() and 0 < int(port) < 2**16)):
            raise UserError(f"--master is {master!r}. Write a host name or an IPv4 address, and optionally :PORT.")
        return Node(rank, count, host, int(port or _DEFAULT_PORT))

    def variables(self, nproc: int, timeout: float) -> list[dict[str, str]]:
        """What each rank here has in place of the variables of a job on one machine."""
        own = self._own_address(timeout)
        # Fleet counts the endpoints, and connects to none. Ranks learn each other's addresses from the master.
        hosts = [own if node == self.rank else f"node-{node}.invalid" for node in range(self.count)]
        endpoints = [f"{host}:{self.port + local}" for host in hosts for local in range(nproc)]
        return [
            {
                **dict.fromkeys(("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE"), str(len(endpoints))),
                **dict.fromkeys(("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK"), str(number)),
                "PADDLE_NNODES": str(self.count),
                "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
                "PADDLE_CURRENT_ENDPOINT": endpoints[number],
            }
            for number in range(self.rank * nproc, (self.rank + 1) * nproc)
        ]

    def _own_address(self, timeout: float) -> str:
        """On the route to the master, whose name may not exist until its machine has started."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                with socket.socket(type=socket.SOCK_DGRAM) as probe:
                    probe.connect((self.master, self.port))  # This sends nothing.
                    own, master = probe.getsockname()[0], probe.getpeername()[0]
                break
            except OSError as error:
                if time.monotonic() > deadline:
                    raise RunError(
                        f"--master {self.master} was not found within {timeout:g} s ({error.strerror}). "
                        "Check the name, or raise Distributed.timeout."
                    ) from None
                notice(f"Waiting for --master {self.master}: {error.strerror}.")
                time.sleep(0.5)
            except UnicodeError:
                raise UserError(f"--master is {self.master!r}, which is no host name.") from None
        if master != self.master and ipaddress.ip_address(master).is_loopback:
            notice(f"--master {self.master} is {master} here. If other machines cannot join, pass its network address.")
        return str(own)
