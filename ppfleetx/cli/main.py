"""Choosing the command, and turning its errors into one message and an exit status."""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from ppfleetx import __version__
from ppfleetx.backend import require_paddle
from ppfleetx.errors import FleetXError, UserError, suggestion
from ppfleetx.fileio import require_path
from ppfleetx.log import logger

# Only the chosen command's file is imported, which keeps the answer to `--help` quick.
COMMANDS = {
    "init": "write a starter project",
    "preprocess": "tokenize text into a dataset",
    "inspect": "show samples as the model will see them",
    "plan": "rank the layouts that fit some devices",
    "train": "train a model, or continue its run",
    "eval": "evaluate a model",
    "predict": "write down a model's predictions",
    "verify": "compare a layout with one process",
    "board": "show curves and profiles in VisualDL",
    "generate": "continue a prompt",
    "convert": "write a model for Hugging Face or plain Paddle",
    "export": "write an inference model",
    "inference": "run an exported model",
    "serve": "serve OpenAI-compatible completions",
    "doctor": "check this machine",
}
# The arguments of any command that take only a local path, and their names in `--help`.
_READ_PATHS = {"model": "MODEL", "source": "SOURCE", "inputs": "INPUT", "runs": "RUN", "tokenizer": "--tokenizer"}
_READ_PATHS |= {"prompt_file": "--prompt-file", "messages": "--messages"}
_WRITTEN_PATHS = {"destination": "DEST", "folder": "DIR", "output": "--output", "save": "--save"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run `ppfleetx ARGV` and return its exit status."""
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except FleetXError as error:
        logger.error("%s", error, exc_info=bool(os.environ.get("PPFLEETX_TRACEBACK")))
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _run(argv: list[str]) -> int:
    name = argv[0] if argv else "--help"
    if name in ("-h", "--help"):
        print(_overview(), file=sys.stdout if argv else sys.stderr)
        return 0 if argv else UserError.exit_status
    if name == "--version":
        print(f"ppfleetx {__version__}")
        return 0
    if name.startswith("-"):
        raise UserError("The command comes first, as in `ppfleetx train -c CONFIG`. See `ppfleetx --help`.")
    if name not in COMMANDS:
        raise UserError(f"There is no command {name!r}. {suggestion(name, COMMANDS)}")

    command = importlib.import_module(f"ppfleetx.cli.commands.{name}")
    parser = _Parser(
        prog=f"ppfleetx {name}", description=command.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.allow_abbrev = False  # An abbreviation would stop working when a flag is added.
    command.add_arguments(parser)
    args = parser.parse_args(argv[1:])
    args.argv = argv
    for key, shown in (_READ_PATHS | _WRITTEN_PATHS).items():
        require_path(getattr(args, key, None), shown, writing=key in _WRITTEN_PATHS)
    try:
        return command.run(args) or 0
    except ModuleNotFoundError as error:
        if error.name == "paddle":
            require_paddle()
        raise


def _overview() -> str:
    commands = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: ppfleetx COMMAND [OPTIONS]\n\nA training engine for PaddlePaddle.\n\n"
        f"commands:\n{commands}\n\n`ppfleetx COMMAND --help` lists a command's options; `--version` prints the version."
    )
