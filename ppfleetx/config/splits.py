"""Checking that what is held out of a corpus stays out of training."""

from __future__ import annotations

import os

from ppfleetx import log
from ppfleetx.config.attrdict import AttrDict
from ppfleetx.config.data_keys import MODES
from ppfleetx.config.derived import value_at


def notice_shared_documents(data: AttrDict) -> None:
    """Each section has its own `split`, and one that is changed alone lets the evaluation see training text."""
    datasets = {mode: data[mode].dataset for mode in MODES if value_at(data, f"{mode}.dataset.name") == "GPTDataset"}
    training = datasets.pop("Train", None)
    if training is None:
        return
    start, stop = _part_of_corpus(training)
    for mode, dataset in datasets.items():
        first, last = _part_of_corpus(dataset)
        if _corpora(training) & _corpora(dataset) and min(stop, last) - max(start, first) > 1e-9:
            log.notice(
                f"Data.{mode} reads documents that Data.Train reads too, so they are not held out. "
                "Give both the same split, and each its own mode."
            )


def _corpora(dataset: AttrDict) -> set[str]:
    names = [dataset.input_dir] if isinstance(dataset.input_dir, str) else dataset.input_dir
    return {os.path.normpath(os.path.expanduser(name)) for name in names}


def _part_of_corpus(dataset: AttrDict) -> tuple[float, float]:
    which, whole = MODES.index(dataset.mode), sum(dataset.split)
    return sum(dataset.split[:which]) / whole, sum(dataset.split[: which + 1]) / whole
