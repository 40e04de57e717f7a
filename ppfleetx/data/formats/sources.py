"""From a dataset's `path` to its files: a file, a folder, a glob, or a split of a dataset on the Hugging Face hub."""

from __future__ import annotations

import fnmatch
import glob
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath
from typing import Any

import yaml

from ppfleetx import log
from ppfleetx.data.download import dataset_fetcher
from ppfleetx.data.formats.jsonl import files_under
from ppfleetx.errors import ConfigError, DataError, suggestion
from ppfleetx.fileio import read_text

DELIMITED = (".csv", ".tsv")
ARROW = (".parquet", ".arrow", ".feather")
SUFFIXES = (".jsonl", ".json", ".ndjson", *DELIMITED, *ARROW)
_ABOUT_THE_DATA = re.compile(
    r"(?i:(readme|licen[sc]e|notice|citation)(\.(md|txt|rst|cff))?)|(.*/)?dataset_(infos?|dict)\.json"
)
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w./-]+))?")
_SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SPLITS_OF_MODE = {"Train": ("train",), "Eval": ("validation", "test"), "Test": ("test", "validation")}

Fetch = Callable[[Sequence[str]], Path]
"""Gives a dataset's folder, which then holds the files that match these patterns."""


def data_suffix(file: str) -> str:
    return PurePath(file.lower().removesuffix(".gz")).suffix


def find_data_files(paths: Sequence[str], subset: str | None, split: str | None, mode: str) -> list[str]:
    """In order. Without `split`, a folder or hub dataset that has several gives the one that suits `mode`."""
    files = []
    for name in paths:
        path = Path(name).expanduser()
        if path.is_dir():
            files += _of_dataset(name, lambda _, path=path: path, subset, split, mode)  # type: ignore[misc]
        elif is_hub_name(name):
            files += _of_dataset(name, dataset_fetcher(*_HUB_NAME.findall(name)[0]), subset, split, mode)
        elif subset or split:
            raise ConfigError(f"split and subset choose among the files of a folder or hub dataset, not of {name}.")
        elif not path.exists() and glob.has_magic(name):
            files += matching_files(name)
        elif data_suffix(name) in (".xlsx", ".xls", ".ods"):
            raise DataError(f"{name} is a workbook. Save its sheet as CSV UTF-8.")
        else:
            files.append(name)
    return files


def is_hub_name(name: str) -> bool:
    """A mistyped path is not sent to the hub, if its ending or its first folder shows that it is one."""
    is_local = Path(name.partition("/")[0]).exists() or data_suffix(name) in (*SUFFIXES, ".txt")
    return bool(_HUB_NAME.fullmatch(name)) and not is_local


def matching_files(pattern: str) -> list[str]:
    found = [name for name in glob.glob(str(Path(pattern).expanduser()), recursive=True) if Path(name).is_file()]
    if not (found := [name for name in found if not is_about_the_data(PurePath(name).name, Path(name).parent)]):
        raise DataError(f"No file matches {pattern}. The working directory is {Path.cwd()}.")
    return sorted(found)


def is_about_the_data(name: str, folder: Path) -> bool:
    """Whether a file, named from `folder`, is its README or licence, or the bookkeeping of the `datasets` library."""
    file = folder / name
    if file.name == "state.json" or fnmatch.fnmatch(file.name, "cache-*.arrow"):
        return file.with_name("dataset_info.json").exists()
    return bool(_ABOUT_THE_DATA.fullmatch(name))


def _of_dataset(name: str, fetch: Fetch, subset: str | None, split: str | None, mode: str) -> list[str]:
    def files(patterns: Sequence[str]) -> list[str]:
        folder = fetch(patterns)
        names = files_under(folder) if folder.is_dir() else ()
        return [file for file in names if _matches(file, patterns) and not is_about_the_data(file, folder)]

    card = fetch(["README.md"]) / "README.md"
    is_local = Path(name).expanduser().is_dir()
    within, declared = _read_card(name, card, subset)
    if declared:
        found = files(declared[_choose_split(name, list(declared), split, mode, is_local)])
    else:
        endings = [""] if is_local else [ending + packed for ending in SUFFIXES for packed in ("", ".gz")]
        found = files([str(PurePath(within, f"*{ending}")) for ending in endings])
    if others := [file for file in found if data_suffix(file) not in SUFFIXES]:
        log.notice(f"{name}: left out {len(others)} files that are not JSON, CSV, Parquet or Arrow, as {others[0]}.")
    if not (found := [file for file in found if data_suffix(file) in SUFFIXES]):
        raise DataError(f"{name} has no data files. Their names end in {', '.join(SUFFIXES)}.")
    return [str(card.parent / file) for file in (found if declared else _by_name(name, found, split, mode, is_local))]


def _matches(file: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(file, pattern) for pattern in patterns)


def _read_card(name: str, card: Path, subset: str | None) -> tuple[str, dict[str, list[str]]]:
    """The subset's folder, and the patterns of each split that the `configs` at the top of a dataset card declare."""
    front = re.match(r"\s*---\n(.*?)\n---", read_text(card), re.DOTALL) if card.is_file() else None
    splits: dict[str, list[str]] = {}
    try:
        metadata = yaml.safe_load(front[1]) if front else None
        listed = metadata.get("configs") if isinstance(metadata, dict) else None
        configs = {str(config["config_name"]): config for config in listed or () if isinstance(config, dict)}
        if not configs:
            return subset or "", splits
        defaults = [key for key, config in configs.items() if config.get("default") or key == "default"]
        subset = subset or next(iter(defaults or (configs if len(configs) == 1 else ())), "")
        if subset not in configs:
            problem = f"has no subset {subset}" if subset else "has several subsets: set the dataset's `subset`"
            raise DataError(f"{name} {problem}. The choices are {', '.join(configs)}.")
        within = configs[subset].get("data_dir") or ""
        for entry in _listed(configs[subset].get("data_files") or []):
            split, patterns = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
            paths = (PurePath(within, pattern) for pattern in _listed(patterns))
            splits.setdefault(str(split), []).extend(str(path).replace("**/", "*") for path in paths)
    except (yaml.YAMLError, LookupError, TypeError) as error:
        raise DataError(f"The `configs` in {card} cannot be read ({error!r}). Name the data files instead.") from None
    return within, splits


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _by_name(name: str, files: list[str], split: str | None, mode: str, is_local: bool) -> list[str]:
    """Splits that no card declares are known by a word in their files' paths, as in `data/train-00000.parquet`."""
    words = _SPLIT_WORDS | ({split: (re.escape(split),)} if split and split not in _SPLIT_WORDS else {})
    splits = {
        key: named
        for key, spellings in words.items()
        if (named := [file for file in files if re.search(rf"(?i)(?<![a-z])({'|'.join(spellings)})(?![a-z])", file)])
    }
    if is_local and not split and not ("train" in splits and len(splits) > 1):
        return files
    splits = splits or {"train": files}
    chosen = splits[_choose_split(name, list(splits), split, mode, is_local)]
    if unsorted := [file for file in files if not any(file in named for named in splits.values())]:
        log.notice(f"{name}: left out {len(unsorted)} files that are named for no split, such as {unsorted[0]}.")
    return chosen


def _choose_split(name: str, splits: list[str], split: str | None, mode: str, is_local: bool) -> str:
    if split is not None:
        if split not in splits:
            raise DataError(f"{name} has no split {split}. {suggestion(split, splits)}")
        return split
    if len(splits) == 1 and (is_local or mode == "Train"):
        return splits[0]
    for usual in (word for key in _SPLITS_OF_MODE[mode] for word in _SPLIT_WORDS[key]):
        if usual in splits:
            log.logger.info("%s has the splits %s. Reading %s.", name, ", ".join(splits), usual)
            return usual
    raise DataError(
        f"{name} has no split for Data.{mode}, only {', '.join(splits)}. Set the dataset's `split`"
        + ("." if mode == "Train" else ", or `held_out` in both sections.")
    )
