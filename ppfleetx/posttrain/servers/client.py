"""Requests to one server."""

from __future__ import annotations

import contextlib
import json
import os
import ssl
import threading
from typing import Any

import urllib3

from ppfleetx.config.schema.posttrain import ServerKeys
from ppfleetx.errors import ConfigError, RunError
from ppfleetx.log import logger

_TRANSIENT = {408, 429, 500, 502, 503, 504}
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0


class Refused(RunError):
    """The server answered, and asking again would not change its answer."""


class Lost(RunError):
    """The server did not answer, or failed in a way that may pass."""


def pause_after(attempt: int) -> float:
    return min(_FIRST_PAUSE * 2 ** min(attempt - 1, 30), _LONGEST_PAUSE)


def gave_up(name: str, attempts: int, fault: object, key: str) -> RunError:
    return RunError(
        f"{name} gave no answer in {attempts} attempt{'s' * (attempts > 1)} ({fault}). Bring it back and run "
        f"the same command again, or raise {key}.retries or timeout."
    )


class Client:
    """`key` is where the config has the settings. Without `retries`, the first passing fault is `Lost`."""

    def __init__(
        self,
        settings: ServerKeys,
        url: str | None = None,
        *,
        role: str = "teacher",
        key: str = "Model.teacher_server",
        retries: bool = True,
    ) -> None:
        url = url or settings.urls[0]
        self.name, self.key = f"The {role} at {url}", key
        self.url = url.partition("#")[0].rstrip("/").removesuffix("/v1")
        self.give_up = threading.Event()
        """Set it to end the attempts of requests in other threads."""
        self._settings, self._retries = settings, retries
        self.headers = {"Connection": "close"}  # The server might close a kept one just as it is used again.
        if settings.api_key_env is not None:
            secret = os.environ.get(settings.api_key_env, "").strip()
            if not (secret and secret.isascii() and secret.isprintable()):
                raise ConfigError(
                    f"{key}.api_key_env must name an environment variable that holds the key, "
                    "and that one is not set, or holds more than one line of ASCII."
                )
            self.headers["Authorization"] = f"Bearer {secret}"
        # The attempts are ours: urllib3's cannot be called off, and say nothing of a busy server.
        self._pool = urllib3.PoolManager(
            headers=self.headers, retries=False, timeout=settings.timeout, maxsize=settings.concurrency
        )

    def ask(self, route: str, body: Any = None) -> Any:
        """The answer's JSON. A route that does not start with a slash lies under /v1."""
        content = self.send(route, body)
        try:
            return json.loads(content)
        except ValueError:
            raise Refused(f"{self.name} answered {_path(route)} with no JSON: {_message(content)}") from None

    def send(self, route: str, body: Any = None) -> bytes:
        if not self._retries:
            return self.send_once(route, body)
        for attempt in range(1, self._settings.retries + 2):
            try:
                return self.send_once(route, body)
            except Lost as error:
                fault = str(error)
            if attempt > self._settings.retries or self.give_up.is_set():
                break
            logger.warning("%s failed (%s). Asking again in %g s.", self.name, fault, pause_after(attempt))
            if self.give_up.wait(pause_after(attempt)):
                break
        raise gave_up(self.name, attempt, fault, self.key)

    def send_once(self, route: str, body: Any = None) -> bytes:
        method, path = "GET" if body is None else "POST", _path(route)
        try:
            response = self._pool.request(method, self.url + path, json=body, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in error.args):
                raise Refused(f"{self.name} has a certificate that is not trusted: {error}") from None
            raise Lost(f"{type(error).__name__}: {error}") from None
        if (status := response.status) == 200:
            return response.data
        fault = f"status {status}: {_message(response.data)}"
        if status in _TRANSIENT:
            raise Lost(fault)
        fix = f" Name the key's variable as {self.key}.api_key_env." if status == 401 else ""
        raise Refused(f"{self.name} answered {path} with {fault}{fix}")


def _path(route: str) -> str:
    return route if route.startswith("/") else f"/v1/{route}"


def _message(content: bytes) -> str:
    text = content.decode(errors="replace")
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        body = json.loads(text)
        text = str(body.get("error", body)["message"])
    return " ".join(text.split())[:300]
