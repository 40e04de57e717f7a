"""A server on another node, as a local process of the rank that starts it.

That rank runs this file with the cluster's address, the job's namespace and a `Worker`'s name. The worker runs it again
without arguments, and there it is the server's parent. So a server is started, watched and restarted as a local one is.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import time

from ppfleetx.posttrain.servers.process import Guard
from ppfleetx.posttrain.servers.remote import ORDER_VARIABLE

MODULE = "ppfleetx.cli.launch.ray.relay"
_signals: list[int] = []


def relay(address: str, namespace: str, name: str) -> int:
    import ray

    ray.init(address, namespace=namespace, logging_level="ERROR", log_to_driver=False)
    _note_sigterm()
    worker, status = ray.get_actor(name), None
    ray.get(worker.start.remote(["-m", MODULE], {0: {ORDER_VARIABLE: os.environ[ORDER_VARIABLE]}}))
    while status is None and not _signals:
        news = ray.get(worker.poll.remote())
        news.relay_output()
        status = news.codes.get(0)
    ray.get(worker.stop.remote(gently=True))
    return abs(status or 0)


def serve() -> int:
    """Ray kills an actor's children outright. That ends this process, and leaves the guard to end the server."""
    _note_sigterm()
    command, variables = json.loads(os.environ.pop(ORDER_VARIABLE))
    guard = Guard({"command": command}, sys.stdout.buffer, variables)
    while guard.status is None and not _signals:
        time.sleep(0.1)
    guard.stop()
    return abs(guard.status or 0)


def _note_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: _signals.append(number))


if __name__ == "__main__":
    sys.exit(relay(*sys.argv[1:]) if sys.argv[1:] else serve())
