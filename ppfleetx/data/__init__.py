"""Datasets, their order, and the feed that deals their batches to ranks."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppfleetx.data.build import build_dataloader as build_dataloader
    from ppfleetx.data.collate import gpt_collate_fn as gpt_collate_fn
    from ppfleetx.data.distill_dataset import DistillDataset as DistillDataset
    from ppfleetx.data.gpt_dataset import GPTDataset as GPTDataset
    from ppfleetx.data.images import GeneralClsDataset as GeneralClsDataset
    from ppfleetx.data.images import ImageFolder as ImageFolder
    from ppfleetx.data.jsonl_dataset import JsonlDataset as JsonlDataset
    from ppfleetx.data.loader import Loader as Loader
    from ppfleetx.data.prompt_dataset import PromptDataset as PromptDataset
    from ppfleetx.data.sampler import GPTBatchSampler as GPTBatchSampler
    from ppfleetx.data.tokenizer import Tokenizer as Tokenizer

# Imported on first use: tokenizing needs no Paddle, and text needs no Pillow.
_HOMES = {
    "DistillDataset": "distill_dataset",
    "GPTBatchSampler": "sampler",
    "GPTDataset": "gpt_dataset",
    "GeneralClsDataset": "images",
    "ImageFolder": "images",
    "JsonlDataset": "jsonl_dataset",
    "Loader": "loader",
    "PromptDataset": "prompt_dataset",
    "Tokenizer": "tokenizer",
    "build_dataloader": "build",
    "gpt_collate_fn": "collate",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
