"""Write a model, with its tokenizer, as a folder that transformers loads, or its adapter for PEFT."""

from __future__ import annotations

import argparse

from ppfleetx.backend import require_paddle
from ppfleetx.log import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a run folder, checkpoint, Hugging Face folder or hub name")
    parser.add_argument("destination", metavar="DEST", help="a new or empty folder")
    parser.add_argument("--to", choices=["hf", "peft"], default="hf", help="the format to write")
    parser.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16"],
        default="auto",
        help="auto keeps every bit: the type that the model was published in if the weights fit it, else float32",
    )


def run(args: argparse.Namespace) -> None:
    require_paddle()
    from ppfleetx.models.hf.convert import convert_to_hf, convert_to_peft

    dtype = (convert_to_peft if args.to == "peft" else convert_to_hf)(args.source, args.destination, args.dtype)
    report(f"Wrote {args.destination} in {dtype}.")
