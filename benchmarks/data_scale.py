"""How the time and memory of the data path grow with the data.

    python benchmarks/data_scale.py [--megabytes 100 1000] [--ids] [--folder SCRATCH]

The data is Python's own source, repeated as JSON Lines rows of about 2 KB. Each stage runs in a new process.
With --ids the rows hold token ids, which leaves out the tokenizer, where most of the time goes.
Memory is that process's peak, imports included. Only `preprocess` has its imports in its time.
"""

from __future__ import annotations

import argparse
import itertools
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ppfleetx.data.formats.corpus import CorpusWriter
from ppfleetx.data.text.tokenizer import Tokenizer

ROW_CHARACTERS = 2000
VOCAB_SIZE = 8192
Work = Callable[[], object]


def write_rows(folder: Path, megabytes: float, tokenizer: str | None = None) -> None:
    """Rows of text; or, with a tokenizer, rows of ids and the corpus that has the same tokens."""
    sources = sorted(Path(os.__file__).parent.glob("*.py"))
    text = "".join(source.read_text("utf-8") for source in sources)
    texts = [text[at : at + ROW_CHARACTERS] for at in range(0, len(text), ROW_CHARACTERS)]
    values = list(map(Tokenizer.load(tokenizer).encode, texts)) if tokenizer else texts
    rows = [(json.dumps({"input_ids" if tokenizer else "text": value}) + "\n", value) for value in values]
    with open(folder / "rows.jsonl", "w") as file, CorpusWriter(folder / "corpus", VOCAB_SIZE) as corpus:
        written = 0
        for row, value in itertools.cycle(rows):
            written += file.write(row)
            if isinstance(value, list):
                corpus.write(value)
                corpus.end_document()
            if written >= megabytes * 10**6:
                return


def preprocess(folder: Path, tokenizer: str) -> Work:
    from ppfleetx.cli.main import main

    def work() -> None:
        if main(["preprocess", f"{folder}/rows.jsonl", "--output", f"{folder}/corpus", "--tokenizer", tokenizer]):
            raise RuntimeError("preprocess failed")

    return work


def read(dataset: dict[str, object], batch: int, first_step: int, steps: int) -> Work:
    """Start as the engine does, and read batches."""
    from ppfleetx.config import resolve
    from ppfleetx.data import build_dataloader
    from ppfleetx.data.loading.feed import Feed

    sizes = {"global_batch_size": batch, "micro_batch_size": 8}
    config = resolve({"Global": sizes, "Engine": {"max_steps": 500_000}, "Data": {"Train": {"dataset": dataset}}})

    def work() -> None:
        loader = build_dataloader(config.Data, "Train")
        assert loader is not None
        loader.dataset.check_fits(VOCAB_SIZE, 1024)
        batches = Feed(loader, config, training=True).batches({"samples": first_step * batch}, epochs=None)
        for _ in range(steps):
            next(batches)

    return work


def measure(prepare: Callable[..., Work], *arguments: object) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak megabytes."""
    work = prepare(*arguments)
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    # ru_maxrss would include the parent's peak.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 10**6
    return time.perf_counter() - wall, time.process_time() - cpu, peak


def in_new_process(prepare: Callable[..., Work], *arguments: object) -> tuple[float, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _silence) as pool:
        return pool.submit(measure, prepare, *arguments).result()


def _silence() -> None:
    from ppfleetx import log

    log.logger.setLevel("ERROR")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def run(folder: Path, megabytes: float, tokenizer: str, ids: bool) -> None:
    write_rows(folder, megabytes, tokenizer if ids else None)
    corpus = {"name": "GPTDataset", "input_dir": str(folder), "max_seq_len": 1024}
    rows = {"name": "JsonlDataset", "path": str(folder / "rows.jsonl"), "max_seq_len": 1024, "tokenizer": tokenizer}
    stages: dict[str, tuple] = {
        "preprocess": (preprocess, folder, tokenizer),
        "GPTDataset, start and step 10 (batch 1,536)": (read, corpus, 1536, 10, 1),
        "GPTDataset, start and step 1,000,000": (read, corpus, 1536, 10**6, 1),
        "GPTDataset, 500 steps (batch 8)": (read, corpus, 8, 0, 500),
        "GPTDataset, 5,000 steps": (read, corpus, 8, 0, 5000),
        "JsonlDataset, first start": (read, rows, 8, 0, 1),
        "JsonlDataset, later start and step 1,000,000": (read, rows, 8, 10**6, 1),
        "JsonlDataset, 5,000 steps": (read, rows, 8, 0, 5000),
    }
    if ids:
        del stages["preprocess"]
    for name, stage in stages.items():
        wall, cpu, peak = in_new_process(*stage)
        print(f"{megabytes:>6g} MB  {name:<46}{wall:>8.2f} s{cpu:>8.2f} CPU s{peak:>6.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--ids", action="store_true", help="rows of token ids in place of text")
    parser.add_argument("--folder", help="where to put the files, which take three times the data's size")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        os.environ["PPFLEETX_CACHE"] = scratch
        write_rows(Path(scratch), 5)
        in_new_process(preprocess, Path(scratch), "bpe")
        for megabytes in args.megabytes:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                run(Path(folder), megabytes, f"{scratch}/corpus_tokenizer", args.ids)


if __name__ == "__main__":
    main()
