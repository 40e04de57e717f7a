"""Flags and argument types that several commands share."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING

from ppfleetx import device
from ppfleetx.backend import require_paddle
from ppfleetx.errors import ConfigError

if TYPE_CHECKING:
    from ppfleetx.generation import Generator


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-c", "--config", required=True, help="a YAML file, or the name of a shipped recipe")
    parser.add_argument(
        "-o", "--override", action="append", default=[], metavar="KEY=VALUE", help="change a key; may be repeated"
    )


def at_least(least: int, most: int | None = None) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer of at least {least}")
        if most is not None and int(text) > most:
            raise argparse.ArgumentTypeError(f"{text} is above the limit of {most}")
        return int(text)

    return parse


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a run folder, a checkpoint, an export, a Hugging Face folder or a hub name"
    )
    parser.add_argument("--tokenizer", metavar="T", help="a tokenizer's file, folder or hub name, if MODEL has none")
    parser.add_argument("--device", default="auto", help="auto (the default), cpu, gpu or another Paddle device")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="precision")
    parser.add_argument("--quantize", choices=["int8"], help="on CPU, keep the weights in 8 bits")


def load_model(args: argparse.Namespace, max_batch_size: int = 1, prefix_cache_gb: float = 0.0) -> Generator:
    device.prepare_process()
    require_paddle()
    from ppfleetx.serving import load_generator

    try:
        device.select(args.device)
    except ConfigError as error:
        raise ConfigError(str(error).replace("Global.device", "--device")) from error
    return load_generator(
        args.model,
        tokenizer=args.tokenizer,
        device=args.device,
        dtype=args.dtype,
        max_batch_size=max_batch_size,
        quantize=args.quantize,
        prefix_cache_gb=prefix_cache_gb,
    )
