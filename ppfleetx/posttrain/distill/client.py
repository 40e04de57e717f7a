"""Requests to the teacher's server, with a bounded number of further attempts."""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import ssl
import threading
from typing import Any
from urllib.parse import quote, urlsplit

from ppfleetx.config.distill_keys import TeacherServerKeys
from ppfleetx.errors import ConfigError, RunError
from ppfleetx.log import logger

_PASSING = {408, 429, 500, 502, 503, 504}
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0


class Refused(RunError):
    """The server answered, and asking again would not change its answer."""


class Client:
    def __init__(self, settings: TeacherServerKeys) -> None:
        self.name = f"The teacher at {settings.url}"
        self.give_up = threading.Event()
        """Set it to end the attempts of requests in other threads."""
        self._settings, self._url = settings, urlsplit(settings.url)
        self._headers = {"Content-Type": "application/json"}
        if settings.api_key_env is not None:
            key = os.environ.get(settings.api_key_env, "").strip()
            if not (key and key.isascii() and key.isprintable()):
                raise ConfigError(
                    "Model.teacher_server.api_key_env must name an environment variable that holds the key, "
                    "and that one is not set, or holds more than one line of ASCII."
                )
            self._headers["Authorization"] = f"Bearer {key}"

    def ask(self, route: str, body: Any = None) -> Any:
        attempts, pause = self._settings.retries + 1, _FIRST_PAUSE
        for attempt in range(1, attempts + 1):
            try:
                status, content = self._send(route, body)
            except ssl.SSLCertVerificationError as error:
                raise Refused(f"{self.name} has a certificate that is not trusted: {error}") from None
            except (OSError, http.client.HTTPException) as error:
                fault = f"{type(error).__name__}: {error}"
            else:
                if status == 200:
                    with contextlib.suppress(ValueError):
                        return json.loads(content)
                fault = f"status {status}: {_message(content)}"
                if status not in _PASSING:
                    mend = " Name the key's variable as Model.teacher_server.api_key_env." if status == 401 else ""
                    raise Refused(f"{self.name} answered /v1/{route} with {fault}{mend}")
            if attempt == attempts or self.give_up.is_set():
                break
            logger.warning("%s failed (%s). Asking again in %g s.", self.name, fault, pause)
            if self.give_up.wait(pause):
                break
            pause = min(2 * pause, _LONGEST_PAUSE)
        raise RunError(
            f"{self.name} gave no answer in {attempt} attempt{'s' * (attempt > 1)} ({fault}). Bring it back and run "
            "the same command again, or raise Model.teacher_server.retries or timeout."
        )

    def _send(self, route: str, body: Any) -> tuple[int, bytes]:
        url = self._url
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        path = f"{quote(url.path.rstrip('/').removesuffix('/v1'), safe='/%')}/v1/{route}"
        with contextlib.closing(kind(url.netloc, timeout=self._settings.timeout)) as connection:
            content = None if body is None else json.dumps(body).encode()
            connection.request("GET" if body is None else "POST", path, content, self._headers)
            response = connection.getresponse()
            return response.status, response.read()


def _message(content: bytes) -> str:
    text = content.decode(errors="replace")
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        body = json.loads(text)
        text = str(body.get("error", body)["message"])
    return " ".join(text.split())[:300]
