"""The HTTP server: its routes, and running it beside the model."""

from __future__ import annotations

import asyncio
import json
import secrets
import socket
import threading
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import fastapi
import uvicorn
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ppfleetx.errors import FleetXError, RunError, UserError
from ppfleetx.generation import Generator
from ppfleetx.serving.protocol import ApiError, ChatRequest, Request, TextRequest, parse
from ppfleetx.serving.replies import ChatReply, Reply, TextReply, Vocabulary
from ppfleetx.serving.scheduler import Job, Progress, Scheduler

GRACE_SECONDS = 10
_SECONDS_TO_REFUSE = 3
_CLIENT_LEFT = 499


@dataclass(frozen=True)
class Settings:
    name: str
    api_key: str | None
    max_logprobs: int
    max_request_bytes: int


def create_app(scheduler: Scheduler, settings: Settings) -> fastapi.FastAPI:
    service = _Service(scheduler, settings)
    # The interactive pages would load scripts from the internet.
    app = fastapi.FastAPI(openapi_url=None)
    guarded = [fastapi.Depends(service.authorise)]
    app.get("/health")(service.health)
    app.get("/v1/models", dependencies=guarded)(service.models)
    app.get("/v1/models/{name:path}", dependencies=guarded)(service.model)
    app.post("/v1/completions", dependencies=guarded)(service.completions)
    app.post("/v1/chat/completions", dependencies=guarded)(service.chat)
    for kind in (ApiError, UserError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


class _Service:
    def __init__(self, scheduler: Scheduler, settings: Settings) -> None:
        self._scheduler = scheduler
        self._generator = scheduler.generator
        self._settings = settings
        self._vocabulary = Vocabulary(self._generator.tokenizer)
        self._started = int(time.time())
        self._watchers: set[asyncio.Task[None]] = set()

    async def authorise(self, http: fastapi.Request) -> None:
        if (key := self._settings.api_key) is not None:
            scheme, _, given = http.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode("latin-1"), key.encode()):
                message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
                raise ApiError(401, message, code="invalid_api_key")

    async def health(self) -> Response:
        return JSONResponse({"status": "ok", "in_flight": len(self._scheduler)})

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._card()]})

    async def model(self, name: str) -> Response:
        self._require_model(name)
        return JSONResponse(self._card())

    async def completions(self, http: fastapi.Request) -> Response:
        return await self._answer(http, TextRequest, TextReply)

    async def chat(self, http: fastapi.Request) -> Response:
        return await self._answer(http, ChatRequest, ChatReply)

    def _card(self) -> dict[str, Any]:
        return {
            "id": self._settings.name,
            "object": "model",
            "created": self._started,
            "owned_by": "ppfleetx",
            "max_model_len": self._generator.max_positions,
            "vocab_size": self._generator.vocab_size,
            "max_logprobs": self._settings.max_logprobs,
        }

    def _require_model(self, name: str | None) -> None:
        served = self._settings.name
        if name not in (None, "", served, PurePath(served).name):
            message = f"The model {name!r} is not served here. Ask for {served!r}."
            raise ApiError(404, message, param="model", code="model_not_found")

    async def _answer(self, http: fastapi.Request, kind: type[Request], reply_kind: type[Reply]) -> Response:
        # Tokenizing and writing long answers are slow enough to hold up other clients' streams.
        reply = await run_in_threadpool(self._prepare, await self._read(http), kind, reply_kind)
        progress = self._submit(http, reply)
        if reply.request.stream:
            return StreamingResponse(
                _events(reply, progress), media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
            )
        async for _ in progress:
            pass
        return await run_in_threadpool(lambda: JSONResponse(reply.whole()))

    async def _read(self, http: fastapi.Request) -> bytes:
        body, limit = bytearray(), self._settings.max_request_bytes
        try:
            async for part in http.stream():
                body += part
                if len(body) > limit:
                    raise ApiError(413, f"The request is larger than the server's --max-request-bytes, {limit}.")
        except asyncio.CancelledError:  # The server has stopped waiting for a client that is still sending.
            raise _shutting_down() from None
        return bytes(body)

    def _prepare(self, body: bytes, kind: type[Request], reply_kind: type[Reply]) -> Reply:
        request = parse(kind, body)
        self._require_model(request.model)
        sampling = request.sampling(self._settings.max_logprobs)
        if (count := request.completion_count()) > self._scheduler.capacity:
            raise ApiError(
                400,
                f"The request asks for {count} completions, but the server holds {self._scheduler.capacity}. "
                "Split it, or start the server with a larger --max-queue.",
            )
        prompts = request.prompts(self._generator)
        if isinstance(request, ChatRequest):
            sampling = self._generator.for_chat(sampling)
        completions = [self._generator.prepare(ids, sampling, stream) for ids in prompts for stream in range(request.n)]
        return reply_kind(request, completions, self._settings.name, self._vocabulary)

    def _submit(self, http: fastapi.Request, reply: Reply) -> AsyncIterator[Progress]:
        loop = asyncio.get_running_loop()
        news: asyncio.Queue[Progress | Exception] = asyncio.Queue()

        def tell(item: Progress | Exception) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(news.put_nowait, item)

        job = Job(reply.completions, tell, every_token=reply.request.stream)
        if not self._scheduler.submit(job):
            raise ApiError(429, "The server's queue is full. Try again shortly.", code="queue_full")

        async def watch() -> None:
            """The connection reports a disconnect when the client leaves, and also once it has been answered."""
            while (await http.receive())["type"] != "http.disconnect":
                pass
            self._scheduler.cancel(job)
            news.put_nowait(ClientDisconnect())

        watcher = asyncio.create_task(watch())
        self._watchers.add(watcher)  # The loop keeps only weak references.
        watcher.add_done_callback(self._watchers.discard)
        return _until_finished(news, len(reply.completions))


async def _until_finished(news: asyncio.Queue[Progress | Exception], unfinished: int) -> AsyncIterator[Progress]:
    while unfinished:
        item = await news.get()
        if isinstance(item, Exception):
            raise _as_api_error(item)
        unfinished -= item.finish_reason is not None
        yield item


async def _events(reply: Reply, progress: AsyncIterator[Progress]) -> AsyncIterator[str]:
    try:
        async for step in progress:
            yield _event(reply.chunk(step))
        if reply.request.stream_options.include_usage:
            yield _event(reply.usage_chunk())
    except ApiError as error:  # The status has been sent already.
        yield _event(error.body)
    yield "data: [DONE]\n\n"


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content, separators=(',', ':'))}\n\n"


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Send the request again.", code="server_shutting_down")


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}. The routes are under /v1, as in POST /v1/completions.")
    if isinstance(error, ClientDisconnect):
        return ApiError(_CLIENT_LEFT, "The client closed the connection.")
    if isinstance(error, FleetXError):
        return ApiError(400 if isinstance(error, UserError) else 500, str(error))
    return ApiError(500, "The server failed. Its log has the cause.")


async def _error_response(_: fastapi.Request, error: Exception) -> Response:
    api_error = _as_api_error(error)
    headers = {"Retry-After": "1"} if api_error.status in (429, 503) else None
    # Escaped to ASCII, since the message may quote text that is not valid Unicode.
    return Response(json.dumps(api_error.body), api_error.status, headers, media_type="application/json")


class Server:
    def __init__(self, generator: Generator, settings: Settings, max_queue: int) -> None:
        self._scheduler = Scheduler(generator, max_queue)
        config = uvicorn.Config(
            create_app(self._scheduler, settings),
            log_level="warning",
            lifespan="off",
            timeout_graceful_shutdown=GRACE_SECONDS + _SECONDS_TO_REFUSE,
        )
        self._http = uvicorn.Server(config)

    def run(self, listener: socket.socket) -> None:
        """Serve until `stop`. The model stays on this thread, which Paddle's device and thread settings belong to."""
        thread = threading.Thread(target=self._run_http, args=(listener,), name="http", daemon=True)
        thread.start()
        self._scheduler.run()
        thread.join()
        if not self._http.should_exit:
            raise RunError("The HTTP server stopped unexpectedly. The cause is above.")

    def stop(self) -> None:
        """Take no more requests, and fail those that do not finish in time. Called again, fail them at once."""
        # On another thread, as a signal's handler may interrupt the scheduler while that holds its lock.
        timer = threading.Timer(
            0 if self._http.should_exit else GRACE_SECONDS, self._scheduler.refuse_all, [_shutting_down()]
        )
        timer.daemon = True
        timer.start()
        self._http.should_exit = True

    def _run_http(self, listener: socket.socket) -> None:
        try:
            self._http.run([listener])
        finally:
            self._scheduler.stop()
