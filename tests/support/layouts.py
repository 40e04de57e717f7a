"""Every layout, against the figures that transformers gives. For another reference folder, by hand:

python -m tests.support.layouts FOLDER [--device standin] [--delay MICROSECONDS] [--quick] [--only NAME ...]
"""

import argparse
import contextlib
import importlib
import itertools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.support import devices
from tests.support.on_device import run_on
from tests.support.runs import OPTIMIZERS, tiny_config, train

TOLERANCE = 1e-4

_SETTINGS = {
    "dp2": {"dp_degree": 2},
    "dp3": {"dp_degree": 3},
    "dp4": {"dp_degree": 4},
    "ep2": {"ep_degree": 2},
    "ep3": {"ep_degree": 3},
    "ep4": {"ep_degree": 4},
    "shards4": {"sharding.sharding_degree": 4},
    "mp2": {"mp_degree": 2},
    "mp4": {"mp_degree": 4},
    "cp2": {"cp_degree": 2},
    "cp4": {"cp_degree": 4},
    "pp2": {"pp_degree": 2},
    "pp3": {"pp_degree": 3},
    "pp4": {"pp_degree": 4},
    "stage1": {"sharding.sharding_degree": 2, "sharding.sharding_stage": 1},
    "stage2": {"sharding.sharding_degree": 2, "sharding.sharding_stage": 2},
    "stage3": {"sharding.sharding_degree": 2, "sharding.sharding_stage": 3},
    "sequence": {"sequence_parallel": True},
    "interleaved": {"virtual_pp_degree": 2},
    "offload": {"sharding.sharding_offload": True},
    "fusion": {"tensor_fusion": True},
}


def layout_keys(layout):
    """The overrides for a name such as `mp2+pp2+stage1`. `one`, or the empty name, is one process."""
    parts = layout.split("+") if layout not in ("", "one") else []
    return {f"Distributed.{key}": value for part in parts for key, value in _SETTINGS[part].items()}


def ranks_of(layout):
    ranks = 1
    for key, value in layout_keys(layout).items():
        ranks *= value if key.endswith("_degree") and not key.endswith(("virtual_pp_degree", ".ep_degree")) else 1
    return ranks


def combinations():
    """Each way to combine the kinds of parallelism, at degree 2."""
    choices = (
        ["", "dp2"],
        ["", "mp2", "mp2+sequence"],
        ["", "pp2", "pp2+interleaved"],
        ["", "stage1", "stage2", "stage3"],
    )
    return [name for parts in itertools.product(*choices) if (name := "+".join(filter(None, parts)))]


REFUSED = [name for name in combinations() if "pp2" in name and ("stage2" in name or "stage3" in name)]
KINDS = ["one", "dp2", "mp2+sequence", "pp2+interleaved", "stage1", "stage2", "stage3"]
PRINCIPAL = [
    *("dp2", "mp2", "mp2+sequence", "pp2", "pp2+interleaved", "pp4"),
    *("stage1", "stage2", "stage3", "stage2+offload", "stage3+offload"),
    *("dp2+stage2", "dp2+stage3", "mp2+stage2", "mp2+pp2+stage1", "dp2+mp2+pp2"),
]
OTHERS = [
    *(name for name in combinations() if name not in REFUSED + PRINCIPAL),
    *("pp3", "stage1+offload", "dp2+fusion", "stage1+fusion", "stage2+fusion", "stage3+fusion"),
    "mp2+sequence+pp2+stage1+offload+fusion",
]


def by_ranks(layouts):
    groups = {}
    for layout in sorted(layouts, key=ranks_of):
        groups.setdefault(ranks_of(layout), []).append(layout)
    return groups


def difference(records, reference, optimizer):
    """The largest relative difference in loss or gradient norm, over as many steps as there are records."""
    expected = json.loads((Path(reference) / "expected.json").read_text())[optimizer]
    found, wanted = (
        np.array([[record[column] for record in records] for column in ("loss", "grad_norm")]),
        np.array([expected[column][: len(records)] for column in ("loss", "grad_norm")]),
    )
    return float(np.nan_to_num(np.abs(found / wanted - 1), nan=np.inf).max())


def few_micro_batches(layout):
    """Two for each rank, or four for a plain pipeline. A run of so small a model costs about as much as it has."""
    keys = layout_keys(layout)
    local = 8 // keys.get("Distributed.dp_degree", 1) // keys.get("Distributed.sharding.sharding_degree", 1)
    return {"Global.micro_batch_size": max(1, local // (4 if "pp" in layout and "mp" not in layout else 2))}


def differences(folder, reference, cases, quick=False, steps=6):
    """On each rank: train in each (layout, optimizer), and return their differences."""
    found = {}
    for layout, optimizer in cases:
        output = Path(folder, Path(reference).name, layout, optimizer)
        keys = layout_keys(layout) | (few_micro_batches(layout) if quick else {})
        config = tiny_config(output, reference, optimizer, Engine__max_steps=steps, **keys)
        records = train(config).records
        assert len(records) == steps
        found[layout, optimizer] = difference(records, reference, optimizer)
    return found


def delayed(microseconds):
    """The stand-in starts each collective late, so a result that is read before its `wait()` is stale."""
    return {"STANDIN_DELAY_US": str(microseconds)} if microseconds else {}


def with_both_optimizers(layouts):
    return list(itertools.product(layouts, OPTIMIZERS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path, help="a folder with model/, rows.jsonl and expected.json")
    parser.add_argument("--only", nargs="+", default=["one", *PRINCIPAL, *OTHERS], metavar="NAME")
    parser.add_argument("--quick", action="store_true", help="use a few micro-batches, not one for each row")
    parser.add_argument("--device", choices=devices.NAMES, default="cpu")
    parser.add_argument("--delay", type=int, default=0, help="the stand-in's wait before each collective, in µs")
    args = parser.parse_args()
    if args.delay and not args.device.startswith("standin"):
        parser.error("--delay needs --device standin")
    if reason := devices.absence(args.device, max(map(ranks_of, args.only))):
        parser.error(reason)
    worst = 0.0
    print(f"{'layout':<44}{'ranks':>6}" + "".join(f"{name:>10}" for name in OPTIMIZERS))
    for ranks, layouts in by_ranks(args.only).items():
        with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
            cases = with_both_optimizers(layouts)
            with contextlib.redirect_stdout(log):
                arguments = folder, args.reference.resolve(), cases, args.quick
                results = run_on(
                    args.device, differences, ranks, *arguments, timeout=1800, variables=delayed(args.delay)
                )
        for layout in layouts:
            row = [max(result[layout, name] for result in results) for name in OPTIMIZERS]
            print(f"{layout:<44}{ranks:>6}" + "".join(f"{error:>10.1e}" for error in row), flush=True)
            worst = max(worst, *row)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    # The ranks find `differences` by its module's name.
    sys.exit(importlib.import_module("tests.support.layouts").main())
