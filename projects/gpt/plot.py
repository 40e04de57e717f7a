"""Draw a run's training and held-out loss. Matplotlib comes with VisualDL."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--resumed-at", type=int, nargs="+", default=[], metavar="STEP", help="steps to mark")
    args = parser.parse_args()
    records = [json.loads(line) for line in (args.run / "metrics.jsonl").read_text(encoding="utf-8").splitlines()]
    figure = Figure(figsize=(7, 3.6), layout="tight")
    axes = figure.subplots()
    for kind, label, style in (("train", "training", "-"), ("eval", "held out", "o-")):
        points = [(record["step"], record["loss"]) for record in records if record["kind"] == kind]
        axes.plot(*zip(*points, strict=True), style, label=label, linewidth=1, markersize=3)
    for number, step in enumerate(args.resumed_at):
        axes.axvline(step, color="grey", linestyle=":", label=None if number else "resumed")
    axes.set(xlabel="step", ylabel="loss, nats a token")
    axes.legend()
    figure.savefig(args.picture, dpi=100)


if __name__ == "__main__":
    main()
