"""Write a model as a folder that transformers loads, its adapter for PEFT, or its state dict for Paddle."""

from __future__ import annotations

import argparse

from ppfleetx.backend import require_paddle
from ppfleetx.log import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a run folder, checkpoint, Hugging Face folder or hub name")
    parser.add_argument("destination", metavar="DEST", help="a new or empty folder, or for pdparams a new file")
    parser.add_argument("--to", choices=["hf", "peft", "pdparams"], default="hf", help="the format to write")
    parser.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16", "float16"],
        default="auto",
        help="auto keeps every bit: the type that the model was published in if the weights fit it, else float32",
    )


def run(args: argparse.Namespace) -> None:
    require_paddle()
    from ppfleetx.models.hf.convert import convert_to_hf, convert_to_pdparams, convert_to_peft

    convert = {"hf": convert_to_hf, "peft": convert_to_peft, "pdparams": convert_to_pdparams}[args.to]
    dtype = convert(args.source, args.destination, args.dtype)
    report(f"Wrote {args.destination} in {dtype}.")
