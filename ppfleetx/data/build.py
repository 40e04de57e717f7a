"""Building a loader from the config's `Data` section."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from paddle.io.dataloader.collate import default_collate_fn

from ppfleetx import data, log
from ppfleetx.config.naming import construct, load_named
from ppfleetx.config.schema.data import DATASETS, MODES
from ppfleetx.data.datasets.collate import gpt_collate_fn
from ppfleetx.data.loading.fetcher import PrivateGenerators, blame
from ppfleetx.data.loading.loader import Loader, is_endless, is_stream
from ppfleetx.data.loading.sampler import Sampler
from ppfleetx.data.loading.workers import Prefetch
from ppfleetx.errors import ConfigError, FleetXError

_COLLATORS = {"gpt_collate_fn": gpt_collate_fn, "default_collate_fn": default_collate_fn}


def build_dataloader(config: Mapping[str, Any] | None, mode: str, name: str | None = None) -> Loader | None:
    """The loader for `Train`, `Eval` or `Test`, or None if `config`, which is `Data`, has no such section.

    With a `name`, the section is that one of `EvalSets`.
    """
    if mode not in MODES:
        raise ConfigError(f"A loader's mode is one of {', '.join(MODES)}, not {mode!r}.")
    section = (config or {}).get(mode) if name is None else ((config or {}).get("EvalSets") or {}).get(name)
    if not section:
        return None
    key = f"Data.{mode}" if name is None else f"Data.EvalSets.{name}"
    sampling = section.get("sampler") or {}
    # A dataset that draws random numbers as it is built must be the same on every rank, and after a resume.
    with PrivateGenerators("dataset", sampling.get("seed") or 0, mode).active():
        dataset = _build_dataset(_with_training_classes(section["dataset"], config or {}), f"{key}.dataset")
    loading = section.get("loader") or {}
    for setting in ("timeout", "prefetch_factor"):
        if loading.get(setting) and not loading.get("num_workers"):
            log.notice(f"{key}.loader.{setting} has no effect while num_workers is 0.")
    return Loader(
        dataset,
        _build_sampler(sampling, dataset, mode),
        _build_collator(loading.get("collate_fn"), dataset, f"{key}.loader.collate_fn"),
        Prefetch(**_written(loading, "num_workers", "prefetch_factor", "timeout")),
    )


def _with_training_classes(section: Mapping[str, Any], config: Mapping[str, Any]) -> Mapping[str, Any]:
    """An evaluation folder that lacks a class must not shift the labels of the others."""
    training = (config.get("Train") or {}).get("dataset") or {}
    if section["name"] != "ImageFolder" or training.get("name") != "ImageFolder" or section.get("classes"):
        return section
    if training.get("classes") or not Path(training["root"]).expanduser().is_dir():
        return {**section, "classes": training.get("classes")}
    return {**section, "classes": data.ImageFolder.find_classes(training["root"])}


def _build_dataset(section: Mapping[str, Any], key: str) -> Any:
    arguments = dict(section)
    name = arguments.pop("name")
    # `data` imports a class only when asked for it.
    factory = getattr(data, name) if name in DATASETS else load_named(name, DATASETS, f"{key}.name")
    try:
        dataset = construct(factory, arguments, key)
    except FleetXError:
        raise
    except Exception as error:
        raise blame(f"{key}: {name} could not be built", error) from error
    if is_stream(dataset) and not hasattr(dataset, "__iter__"):
        raise ConfigError(f"{key}: {name} is no dataset. It needs __getitem__ and __len__, or __iter__.")
    return dataset


def _build_sampler(section: Mapping[str, Any], dataset: Any, mode: str) -> Sampler:
    written = _written(section, "batch_size", "shuffle", "drop_last", "consumed_samples", "seed")
    name, key = type(dataset).__name__, f"Data.{mode}.sampler"
    if is_stream(dataset):
        for setting in ("shuffle", "consumed_samples"):
            if written.get(setting):
                log.notice(f"{key}.{setting} has no effect: {name} is a stream, and is read in its own order.")
    elif is_endless(dataset):
        if written.get("shuffle") is False:
            log.notice_unused(f"{key}.shuffle", f"{key}.shuffle has no effect: {name} shuffles every pass itself.")
        written["shuffle"] = False
    return Sampler(**{"shuffle": mode == "Train", **written})


def _build_collator(setting: str | Mapping[str, Any] | None, dataset: Any, key: str) -> Callable[[list[Any]], Any]:
    own = getattr(dataset, "collate_fn", None)
    if setting is None:
        return own or default_collate_fn
    arguments = {"name": setting} if isinstance(setting, str) else dict(setting)
    if "name" not in arguments:
        raise ConfigError(f"{key} needs a name.")
    collator = load_named(arguments.pop("name"), _COLLATORS, key)
    if isinstance(collator, type) or arguments:
        return construct(collator, arguments, key)
    # Recipes name gpt_collate_fn for every language dataset, and that must not turn packing off.
    return own if own and collator is gpt_collate_fn else collator


def _written(section: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: section[key] for key in keys if section.get(key) is not None}
