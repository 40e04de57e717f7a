"""Serve a language model over HTTP, with OpenAI's API for completions and chat."""

from __future__ import annotations

import argparse
import importlib.util
import ipaddress
import os
import signal
import socket

from ppfleetx.cli.arguments import add_model_arguments, at_least, load_model
from ppfleetx.errors import InstallError, UserError
from ppfleetx.log import logger, report

KEY_VARIABLE = "PPFLEETX_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default 127.0.0.1, which only this machine can reach")
    parser.add_argument("--port", type=at_least(0), default=8000, help="default 8000; 0 takes a free one")
    parser.add_argument("--name", help="the model's name in requests; default MODEL")
    parser.add_argument("--api-key", metavar="KEY", help=f"require this key; {KEY_VARIABLE} keeps it out of `ps`")
    for flag, minimum, default, meaning in (
        ("--max-batch-size", 1, 16, "completions decoded together"),
        ("--max-queue", 0, 256, "completions that may wait; more are answered with 429"),
        ("--max-logprobs", 0, 20, "alternatives listed for a token"),
        ("--max-request-bytes", 1, 1 << 20, "the size of a request"),
    ):
        help_text = f"{meaning} (default {default})"
        parser.add_argument(flag, type=at_least(minimum), default=default, metavar="N", help=help_text)
    parser.add_argument(
        "--prefix-cache-gb",
        type=_size,
        default=1.0,
        metavar="GB",
        help="memory for earlier turns (default 1; 0 is off)",
    )


def _size(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return float(text)


def run(args: argparse.Namespace) -> int:
    if missing := [name for name in ("fastapi", "uvicorn") if importlib.util.find_spec(name) is None]:
        raise InstallError(f"Serving needs {' and '.join(missing)}: pip install 'ppfleetx[serve]'.")
    key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    if key is not None and not key.strip():
        raise UserError(f"The API key is empty. Give one, or leave out both --api-key and {KEY_VARIABLE}.")

    with _listen(args.host, args.port) as listener:  # First, so that a busy port is reported before a slow load.
        generator = load_model(args, args.max_batch_size, args.prefix_cache_gb)
        from ppfleetx.serving.server import Server, Settings

        name = args.name or args.model
        server = Server(generator, Settings(name, key, args.max_logprobs, args.max_request_bytes), args.max_queue)
        received: list[int] = []

        def stop(number: int, _frame: object) -> None:
            received.append(number)
            server.stop()

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        host, port = listener.getsockname()[:2]
        if key is None and not ipaddress.ip_address(host).is_loopback:
            logger.warning("Anyone who can reach %s may use the model. Set %s to require a key.", host, KEY_VARIABLE)
        if generator.tokenizer is None:
            logger.warning("%s has no tokenizer, so prompts and answers are token ids. See --tokenizer.", args.model)
        report(f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1")
        server.run(listener)
    return 128 + received[0]


def _listen(host: str, port: int) -> socket.socket:
    if not host:  # An unset shell variable must not open the server to the network.
        raise UserError("--host is empty. Give 127.0.0.1 for this machine only, or 0.0.0.0 for every interface.")
    if port > 65535:
        raise UserError(f"--port must be at most 65535, not {port}.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "the host is unknown"
        raise UserError(f"Cannot listen on {host}, port {port}: {reason}. Choose another --host or --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it. Tokens are tiny packets.
    return listener
