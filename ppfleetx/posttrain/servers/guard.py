"""A small process that tidies up after the job, however that ends. It runs as a script, on the standard library alone.

Its orders are one line of JSON on standard input. It waits until a second line comes or its parent is gone. Then it
ends the server that it has started by `command`. Or it removes the folder `remove`, and sends the requests `wake`,
which leave a running server awake.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import urllib.request
from typing import Any

_GRACE_SECONDS, _WAKE_SECONDS, _POLL_SECONDS = 15.0, 120.0, 0.1
_signals: list[int] = []


def is_over(parent: int) -> bool:
    """The pipe alone does not tell, as the parent's forks keep it open."""
    return bool(select.select([0], [], [], _POLL_SECONDS)[0] or os.getppid() != parent)


def run_server(command: list[str], parent: int) -> int:
    try:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"{command[0]} cannot be run: {error.strerror}")
        return 1
    while server.poll() is None and not (is_over(parent) or _signals):
        pass
    server.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(_GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError):  # Its workers may outlive it.
        os.killpg(server.pid, signal.SIGKILL)
    return abs(server.wait())


def tidy_up(folder: str | None, urls: list[str], headers: dict[str, str], parent: int) -> int:
    """A scheduler signals all of a job's processes. The job then finishes its step, and needs the folder for that."""
    while not is_over(parent):
        pass
    if folder is not None:
        shutil.rmtree(folder, ignore_errors=True)
    opener = urllib.request.OpenerDirector()  # It follows no proxy or redirect.
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler())
    for url in urls:
        request = urllib.request.Request(url, b"{}", headers | {"Content-Type": "application/json"})
        with contextlib.suppress(OSError):
            opener.open(request, timeout=_WAKE_SECONDS)
    return 0


def main(orders: dict[str, Any]) -> int:
    for stop in (signal.SIGTERM, signal.SIGINT):
        signal.signal(stop, lambda number, _: _signals.append(number))
    if "command" in orders:
        return run_server(orders["command"], orders["parent"])
    return tidy_up(orders.get("remove"), orders["wake"], orders["headers"], orders["parent"])


if __name__ == "__main__":
    with open(0, "rb", buffering=0) as pipe:
        sys.exit(main(json.loads(pipe.readline())))
