"""Write a starter project: a module, a dataset and a config that trains in seconds."""

from __future__ import annotations

import argparse
import shlex
import shutil
from pathlib import Path

from ppfleetx import log
from ppfleetx.config.loading import shipped_folder
from ppfleetx.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="where to write it; no file there is replaced")


def run(args: argparse.Namespace) -> None:
    folder = Path(args.folder).expanduser()
    starter = shipped_folder("starter", in_checkout="projects/custom_module")
    files = sorted(path for path in starter.iterdir() if path.suffix in (".py", ".yaml", ".md"))
    if taken := [path.name for path in files if (folder / path.name).exists()]:
        raise UserError(f"{folder} already has {', '.join(taken)}. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in files:
            shutil.copyfile(path, folder / path.name)
    except OSError as error:
        raise UserError(f"{folder} cannot be written as a folder: {error.strerror}. Choose another.") from None
    log.report(f"Wrote {', '.join(path.name for path in files)}. Next:\n")
    log.report(f"  cd {shlex.quote(str(folder))}\n  ppfleetx train -c config.yaml")
