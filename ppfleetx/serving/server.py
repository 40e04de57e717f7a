"""Running the HTTP server beside the model."""

from __future__ import annotations

import socket
import threading

import uvicorn

from ppfleetx.errors import RunError
from ppfleetx.generation import Generator
from ppfleetx.serving.app import Settings, create_app
from ppfleetx.serving.scheduler import Scheduler

GRACE_SECONDS = 10


class Server:
    def __init__(self, generator: Generator, settings: Settings, max_queue: int) -> None:
        self._scheduler = Scheduler(generator, max_queue)
        config = uvicorn.Config(
            create_app(self._scheduler, settings),
            log_level="warning",
            lifespan="off",
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        self._http = uvicorn.Server(config)

    def run(self, listener: socket.socket) -> None:
        """Serve until `stop`. The model stays on this thread, which Paddle's device and thread settings belong to."""
        thread = threading.Thread(target=self._run_http, args=(listener,), name="http", daemon=True)
        thread.start()
        self._scheduler.run()
        thread.join()
        if not self._http.should_exit:
            raise RunError("The HTTP server ended by itself. The cause is above.")

    def stop(self) -> None:
        """Take no more requests, and give those in flight some time to finish. Called again, do not wait."""
        self._http.force_exit = self._http.should_exit
        self._http.should_exit = True

    def _run_http(self, listener: socket.socket) -> None:
        try:
            self._http.run([listener])
        finally:
            self._scheduler.stop()
