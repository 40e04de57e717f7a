"""Tokenize text, or a field of rows in JSON, CSV, Parquet or Arrow, into a corpus for GPTDataset."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ppfleetx import device, log
from ppfleetx.config.schema import limits
from ppfleetx.errors import UserError

_TRAIN = "bpe"
_DEFAULT_VOCAB_SIZE = 8192
_SMALLEST_VOCAB_SIZE = 257


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders, globs or hub datasets")
    parser.add_argument(
        "--output", required=True, metavar="PREFIX", help="writes PREFIX_ids.npy, PREFIX_idx.npz and PREFIX_tokenizer/"
    )
    parser.add_argument(
        "--tokenizer", required=True, help=f"a tokenizer.json, a folder, a hub name, or {_TRAIN} to train a new one"
    )
    parser.add_argument("--vocab-size", type=int, help=f"of a new tokenizer (default: {_DEFAULT_VOCAB_SIZE})")
    parser.add_argument(
        "--format", choices=("auto", "text", "jsonl"), default="auto", help="default: by a file's name and first line"
    )
    parser.add_argument("--json-key", default="text", metavar="KEY", help="the column with the text (default: text)")
    parser.add_argument("--subset", help="which of a hub dataset's or a folder's subsets")
    parser.add_argument("--split", help="which of its splits (default: a hub dataset's train, and all of a folder)")
    parser.add_argument(
        "--document",
        choices=("file", "paragraph", "line"),
        default="file",
        help="what counts as one document in a text file (default: file)",
    )
    parser.add_argument("--workers", type=int, metavar="N", help="threads that tokenize (default: every core)")


def run(args: argparse.Namespace) -> None:
    _check(args)
    if args.workers:
        os.environ["RAYON_NUM_THREADS"] = str(args.workers)  # Read when the tokenizer first runs.

    from ppfleetx.data.text.preprocess import Documents, check_output, find_files, train_tokenizer, write_corpus
    from ppfleetx.data.text.tokenizer import Tokenizer

    prefix = Path(args.output).expanduser()
    files = find_files(args.inputs, prefix, args.subset, args.split)
    documents = Documents(files, args.format, args.json_key, args.document)
    tokenizer = None if args.tokenizer == _TRAIN else Tokenizer.load(args.tokenizer)
    check_output(prefix)
    if tokenizer is None:
        with _progress("Training the tokenizer", documents.files) as advance:
            tokenizer = train_tokenizer(documents, args.vocab_size or _DEFAULT_VOCAB_SIZE, advance)
    with _progress("Tokenizing", documents.files) as advance:
        counts = write_corpus(documents, tokenizer, prefix, args.workers or device.allowed_cores(), advance)
    log.report(
        f"{prefix}_ids.npy: {counts.tokens:,} tokens in {counts.documents:,} documents, "
        f"with a vocabulary of {tokenizer.vocab_size:,}"
    )


def _check(args: argparse.Namespace) -> None:
    if args.vocab_size is not None and args.tokenizer != _TRAIN:
        raise UserError(f"--vocab-size applies only to a new tokenizer. Leave it out, or use --tokenizer {_TRAIN}.")
    if args.vocab_size is not None and not _SMALLEST_VOCAB_SIZE <= args.vocab_size <= 2**24:
        raise UserError(f"--vocab-size must be from {_SMALLEST_VOCAB_SIZE} (each byte and an end token) to {2**24}.")
    if args.workers is not None and not 1 <= args.workers <= limits.WORKERS:
        raise UserError(f"--workers must be at least 1, and at most {limits.WORKERS}.")
    if os.path.basename(args.output) in ("", ".", "..", "~"):
        raise UserError(f"--output is the start of the files' names, such as {os.path.join(args.output, 'corpus')}.")


@contextlib.contextmanager
def _progress(title: str, files: Sequence[Path]) -> Iterator[Callable[[int], None] | None]:
    if not sys.stderr.isatty():
        log.logger.info("%s...", title)
        yield None
        return

    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    columns = (title, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=Console(stderr=True, markup=False), transient=True) as progress:
        task = progress.add_task(title, total=sum(path.stat().st_size for path in files) or None)
        yield lambda count: progress.advance(task, count)
