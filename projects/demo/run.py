"""Train a small GPT on the text that ships with Python, evaluate it, and let it write."""

from __future__ import annotations

import argparse
import json
import os
import random
import shlex
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
VOCABULARY = 4096
PROMPTS = ["def read(self, path):\n", 'The "for" statement']


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output/demo"), help="default: output/demo")
    parser.add_argument("--documents", type=int, metavar="N", help="use only N documents of the text")
    parser.add_argument("-o", dest="overrides", action="append", default=[], metavar="KEY=VALUE", help="as for train")
    args = parser.parse_args()
    folder = args.output.expanduser()
    text, corpus, run_folder = folder / "text.jsonl", folder / "corpus", folder / "run"
    ids = folder / "corpus_ids.npy"

    if not ids.exists():
        write_text(text, args.documents)
        run("-m", "ppfleetx", "preprocess", text, "--output", corpus, "--tokenizer", "bpe", "--vocab-size", VOCABULARY)

    overrides = args.overrides
    if folder != parser.get_default("output"):
        places = {f"Data.{mode}.dataset.input_dir": corpus for mode in ("Train", "Eval")}
        places["Engine.save_load.output_dir"] = run_folder
        overrides = [f"{key}={json.dumps(str(path), ensure_ascii=False)}" for key, path in places.items()] + overrides
    flags = ["-c", in_checkout("projects/demo/gpt.yaml"), *(part for each in overrides for part in ("-o", each))]
    run(in_checkout("tools/train.py"), *flags)
    run(in_checkout("tools/eval.py"), *flags, "-o", "Engine.eval_iters=0")

    for prompt in PROMPTS:
        sampling = ["--max-new-tokens", 80, "--temperature", 0.8, "--top-k", 40, "--seed", 1]
        run("-m", "ppfleetx", "generate", run_folder, "--prompt", prompt, *sampling, before_output=prompt)

    print(f"\nHeld-out loss:   {held_out_loss(run_folder):.2f} nats a token")
    print(f"Unigram entropy: {unigram_entropy(ids):.2f} nats a token, the best that ignores all context")
    print(f"The checkpoints and metrics.jsonl are in {run_folder}. Remove {folder} to start again.")


def write_text(path: Path, limit: int | None) -> None:
    # Shuffled, because the last documents are held out.
    documents = sorted(set(python_documents()))
    random.Random(0).shuffle(documents)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents[:limit]), encoding="utf-8")


def python_documents() -> Iterator[str]:
    """The language reference that `help` shows, and the standard library's top-level modules."""
    yield from topics.values()
    for source in Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"):
        yield source.read_text(encoding="utf-8", errors="replace")


def in_checkout(path: str) -> str:
    return os.path.relpath(ROOT / path)


def run(*arguments: object, before_output: str = "") -> None:
    words = [str(argument) for argument in arguments]
    print(f"\n$ python {shlex.join(words)}\n{before_output}", end="", flush=True)
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    received: list[int] = []
    with subprocess.Popen([sys.executable, *words], env={**os.environ, "PYTHONPATH": search_path}) as process:
        # The command saves before it ends, and holds the run's folder until then.
        signal.signal(signal.SIGTERM, lambda number, _: (received.append(number), process.terminate()))
        try:
            status = process.wait()
        except KeyboardInterrupt:  # The command got Ctrl-C too, and is saving.
            status = process.wait() or 130
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if status or received:
        sys.exit(128 + received[0] if received else status)


def held_out_loss(run_folder: Path) -> float:
    records = map(json.loads, (run_folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    return [record["loss"] for record in records if record["kind"] == "eval"][-1]


def unigram_entropy(ids: Path) -> float:
    counts = np.bincount(np.load(ids))
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


if __name__ == "__main__":
    main()
