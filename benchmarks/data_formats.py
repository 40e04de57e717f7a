"""The time and memory of reading rows, in each format.

    python benchmarks/data_formats.py [--megabytes 100 1000] [--folder SCRATCH]

The rows are 2 KB of Python's own source. Parquet has one row group and Arrow one batch, which is the worst case.
Each file is read in a new process, whose peak memory includes its imports.
"""

from __future__ import annotations

import argparse
import csv
import itertools
import json
import os
import tempfile
from pathlib import Path

from data_scale import ROW_CHARACTERS, Work, in_new_process

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "arrow")


def write(path: Path, count: int) -> None:
    source = "".join(file.read_text("utf-8") for file in sorted(Path(os.__file__).parent.glob("*.py")))
    pieces = [source[at : at + ROW_CHARACTERS] for at in range(0, len(source), ROW_CHARACTERS)]
    texts = itertools.islice(itertools.cycle(pieces), count)
    if path.suffix in (".parquet", ".arrow"):
        import pyarrow.parquet

        table = pyarrow.table({"text": pyarrow.array(texts, pyarrow.large_string(), size=count)})
        if path.suffix == ".parquet":
            pyarrow.parquet.write_table(table, path, count, compression="none", use_dictionary=False)
        else:
            with pyarrow.ipc.new_stream(str(path), table.schema) as writer:
                writer.write_table(table)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
        elif path.suffix == ".json":
            file.writelines(("," if at else "[") + json.dumps({"text": text}) for at, text in enumerate(texts))
            file.write("]")
        else:
            writer = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t")
            writer.writerows(itertools.chain([("id", "text")], enumerate(texts)))


def read(path: Path, count: int) -> Work:
    from ppfleetx.data.formats.rows import Rows

    def work() -> None:
        if sum(1 for _ in Rows(path, [("text",)])) != count:
            raise RuntimeError(f"{path} gave another number of rows")

    return work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000])
    parser.add_argument("--folder", help="where to put the files, one at a time")
    args = parser.parse_args()
    for ending, megabytes in itertools.product(FORMATS, args.megabytes):
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            path, count = Path(folder, f"rows.{ending}"), int(megabytes * 10**6 / ROW_CHARACTERS)
            write(path, count)
            _, cpu, peak = in_new_process(read, path, count)
            print(f"{ending:<8}{megabytes:>6g} MB{cpu:>8.1f} CPU s{peak:>6.0f} MB", flush=True)


if __name__ == "__main__":
    main()
