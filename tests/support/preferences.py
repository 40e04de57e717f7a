"""Runs on the pairs in tests/fixtures/preference, and how far they are from TRL's."""

import json

import numpy as np

from ppfleetx.fileio import atomic_write
from tests.support.runs import FIXTURES, tiny_config

CASES = json.loads((FIXTURES / "preference/expected.json").read_text())["cases"]


def pair_config(folder, case, rows=None, **overrides):
    """The recipe behind a case's figures, with the run in `folder/run`."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / ("pairs.jsonl" if rows is None else "other_pairs.jsonl")
    with atomic_write(path) as file:
        file.writelines(json.dumps(row).encode() + b"\n" for row in rows or CASES[case]["rows"])
    keys = {
        f"Model__{key}": str(FIXTURES / value) if key == "adapter" else value
        for key, value in CASES[case]["keys"].items()
    }
    dataset = {"name": "PreferenceDataset", "path": str(path), "max_seq_len": 64}
    keys |= {f"Data__{mode}__dataset": dict(dataset) for mode in ("Train", "Eval", "Test")}
    keys |= {"Engine__max_steps": 3, "Global__micro_batch_size": 4, "Optimizer__lr__learning_rate": 0.1}
    return tiny_config(folder / "run", FIXTURES / CASES[case]["model"], **keys | overrides)


def worst_difference(run, case):
    """Over the loss, the gradient norm and every metric of three steps. It is relative for values above 1."""
    logged = CASES[case]["logged"]
    found, expected = np.array([run.column(name) for name in logged]), np.array(list(logged.values()))
    return float((np.abs(found - expected) / np.maximum(np.abs(expected), 1)).max())
