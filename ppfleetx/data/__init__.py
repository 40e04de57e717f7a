"""Datasets, their order, and the feed that deals their batches to ranks."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ppfleetx import _fleetx_paths

if TYPE_CHECKING:
    from ppfleetx.data.build import build_dataloader as build_dataloader
    from ppfleetx.data.datasets.cifar import CIFAR10 as CIFAR10
    from ppfleetx.data.datasets.classification import GlueDataset as GlueDataset
    from ppfleetx.data.datasets.classification import TextClassificationDataset as TextClassificationDataset
    from ppfleetx.data.datasets.collate import gpt_collate_fn as gpt_collate_fn
    from ppfleetx.data.datasets.distill import DistillDataset as DistillDataset
    from ppfleetx.data.datasets.gpt import GPTDataset as GPTDataset
    from ppfleetx.data.datasets.images import GeneralClsDataset as GeneralClsDataset
    from ppfleetx.data.datasets.images import ImageFolder as ImageFolder
    from ppfleetx.data.datasets.jsonl import JsonlDataset as JsonlDataset
    from ppfleetx.data.datasets.masked import ErnieDataset as ErnieDataset
    from ppfleetx.data.datasets.masked import MaskedLMDataset as MaskedLMDataset
    from ppfleetx.data.datasets.preference import PreferenceDataset as PreferenceDataset
    from ppfleetx.data.datasets.prompts import PromptDataset as PromptDataset
    from ppfleetx.data.loading.language_batch import LanguageBatch as LanguageBatch
    from ppfleetx.data.loading.loader import Loader as Loader
    from ppfleetx.data.loading.sampler import GPTBatchSampler as GPTBatchSampler
    from ppfleetx.data.text.tokenizer import Tokenizer as Tokenizer

# Imported on first use: tokenizing needs no Paddle, and text needs no Pillow.
_HOMES = {
    "DistillDataset": "datasets.distill",
    "GPTBatchSampler": "loading.sampler",
    "GPTDataset": "datasets.gpt",
    "GeneralClsDataset": "datasets.images",
    "ImageFolder": "datasets.images",
    "JsonlDataset": "datasets.jsonl",
    "LanguageBatch": "loading.language_batch",
    "CIFAR10": "datasets.cifar",
    "GlueDataset": "datasets.classification",
    "TextClassificationDataset": "datasets.classification",
    "ErnieDataset": "datasets.masked",
    "MaskedLMDataset": "datasets.masked",
    "Loader": "loading.loader",
    "PreferenceDataset": "datasets.preference",
    "PromptDataset": "datasets.prompts",
    "Tokenizer": "text.tokenizer",
    "build_dataloader": "build",
    "gpt_collate_fn": "datasets.collate",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        return _fleetx_paths.names_of(__name__)(name)
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
