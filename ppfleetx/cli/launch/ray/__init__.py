"""`--ray`: Ray reserves the devices and finds the nodes. The ranks are the processes that `--nproc` would start."""

from __future__ import annotations

import importlib.util
import os
import socket
from collections.abc import Sequence

from ppfleetx.cli.launch import launcher, rank
from ppfleetx.cli.launch.ray import placement
from ppfleetx.config import Config
from ppfleetx.errors import InstallError, UserError

_NO_REPORTING = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled:"}
_CONNECT_SECONDS = 10.0


def launch(argv: Sequence[str], address: str, config: Config, max_restarts: int) -> int:
    """Run `ppfleetx ARGV` on the cluster at `address`, or on Ray's default one, and return the job's exit status."""
    placement.groups(config, config.Global.device == "gpu")  # What is wrong with it needs no cluster to tell.
    variables = placement.passed_variables(config, os.environ) | {"PYTHONPATH": launcher.python_path()}
    if importlib.util.find_spec("ray") is None:
        raise InstallError("--ray needs Ray. Install it with `pip install 'ppfleetx[ray]'`.")
    with rank.stopping_on_sigterm():
        address = address or os.environ.get("RAY_ADDRESS", "")
        check_address(address)
        os.environ.update(_NO_REPORTING)
        from ppfleetx.cli.launch.ray import driver

        with driver.connected(address):
            job = driver.RayJob(argv, config, variables | _NO_REPORTING)
            return job.supervise(max_restarts, job.deadline)


def check_address(address: str) -> None:
    """Ray would try a wrong one for many minutes."""
    if address in ("", "auto", "local"):
        return
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise UserError(
            f"Ray's address must be its head's HOST:PORT, auto or local, not {address!r}. Run the command on a node "
            "of the cluster, for instance through `ray job submit`."
        )
    try:
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise UserError(f"No Ray answers at {address} ({error}). Give the address that `ray start` printed.") from None
