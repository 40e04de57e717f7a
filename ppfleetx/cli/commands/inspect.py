"""Show a few samples as the model will see them, and count lengths, cut rows and rows without a target.

Tokens that carry loss stand between ⟦ and ⟧. The model's weights are not loaded.
"""

from __future__ import annotations

import argparse
import io
import sys

from ppfleetx import device, log
from ppfleetx.backend import require_paddle
from ppfleetx.cli.arguments import add_config_arguments, at_least
from ppfleetx.config import get_config
from ppfleetx.config.schema.data import MODES
from ppfleetx.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--mode", choices=MODES, help="one section of Data (default: each that the config has)")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--samples", type=at_least(0), default=3, metavar="N", help="show the first N (default: 3)")
    which.add_argument("--index", type=at_least(0), action="append", metavar="I", help="show this one; repeatable")
    parser.add_argument("--tokens", action="store_true", help="list each token with its id")


def run(args: argparse.Namespace) -> None:
    config = get_config(args.config, args.override, world_size=1, one_process=True)
    sections = [(mode, None) for mode in MODES if config.Data.get(mode)]
    sections += [("Eval", name) for name in config.Data.get("EvalSets") or ()]
    if not (sections := [(mode, name) for mode, name in sections if args.mode in (None, mode)]):
        raise ConfigError(f"The config has no Data.{args.mode or 'Train'}, so there is nothing to inspect.")
    device.prepare_process()
    require_paddle()

    from ppfleetx.data import Tokenizer, build_dataloader
    from ppfleetx.data.inspection import describe_dataset

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may lack a character.
    for mode, name in sections:
        title = f"Data.{mode}" if name is None else f"Data.EvalSets.{name}"
        loader = build_dataloader(config.Data, mode, name)
        assert loader is not None
        tokenizer = getattr(loader.dataset, "tokenizer", None)
        if not isinstance(tokenizer, Tokenizer):
            source = config.Model.get("tokenizer")
            tokenizer = Tokenizer.load_if_present(source) if source else None
        for line in describe_dataset(title, loader.dataset, tokenizer, args.index or args.samples, args.tokens):
            log.report(line)
