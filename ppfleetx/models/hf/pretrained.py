"""A trained model on disk or on the hub, as a Hugging Face folder or one of our checkpoints, and finding a run's."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import glob
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ppfleetx.checkpoint import Checkpoint, is_checkpoint, open_checkpoint
from ppfleetx.checkpoint.folder import find_checkpoints, looks_like_checkpoint
from ppfleetx.checkpoint.tensorfile import TensorFile
from ppfleetx.config.fleetx import is_weights_file
from ppfleetx.config.modules import FAMILIES_VARIABLE
from ppfleetx.config.naming import is_users_own
from ppfleetx.data.download import locate
from ppfleetx.data.formats.jsonl import read_object
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.data.text.tokenizer_files import FILES as _TOKENIZER_FILES
from ppfleetx.distributed import topology
from ppfleetx.distributed.slices import Box, TensorSource
from ppfleetx.errors import CheckpointError, ConfigError, RunError, UserError
from ppfleetx.fileio import read_text
from ppfleetx.log import notice
from ppfleetx.models.common.blocks import written
from ppfleetx.models.common.classifier import ClassifierSpec, classifier_name
from ppfleetx.models.common.lora import merged
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.gpt.fleetx import is_fleetx_checkpoint
from ppfleetx.models.hf.config_json import PublishedConfig, token_ids
from ppfleetx.models.hf.weight_names import WeightMap, Weights, assemble, check_shapes, linear, our_shapes, their_shapes
from ppfleetx.models.registry import Family, families, family_named

_SIDE_FILES = ("generation_config.json", "preprocessor_config.json", "processor_config.json")
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_HEAD = "lm_head.weight"


def config_file(spec: Family, **changes: Any) -> bytes:
    """The model's config.json, from which both `Pretrained` and transformers get it back."""
    names = {"model_type": spec.model_type, "architectures": [spec.architectures[0]]}
    config = spec.carried | names | spec.write_config() | changes
    if isinstance(spec, LanguageSpec):
        # Where these are missing, transformers takes ids from the vocabulary of the architecture's first model.
        ends = list(spec.eos_ids)
        config = {"bos_token_id": None, "eos_token_id": ends[0] if len(ends) == 1 else ends or None} | config
    return json.dumps(config, indent=2, sort_keys=True).encode() + b"\n"


class Pretrained:
    """Opening reads only small files. The weights are fetched when they are asked for."""

    def __init__(self, source: str | os.PathLike[str], scoring: bool = False) -> None:
        """With `scoring` it is a reward model, which has a layer `score` with one output in place of its head."""
        self._scoring = scoring
        self.source = os.fspath(source)
        self.folder = locate(self.source, ["config.json", *_SIDE_FILES, *_TOKENIZER_FILES])
        self._checkpoint = open_checkpoint(self.folder) if is_checkpoint(self.folder) else None
        if self._checkpoint is not None:
            self.folder = self._checkpoint.path
        if not (self.folder / "config.json").is_file():
            raise CheckpointError(self._why_no_config())
        config = PublishedConfig(self.folder / "config.json")
        self.side_files = {
            name: read_text(path).encode() for name in _SIDE_FILES if (path := self.folder / name).is_file()
        }
        self.spec: Family = _read_spec(config, scoring)
        if "generation_config.json" in self.side_files and isinstance(self.spec, LanguageSpec):
            ends = token_ids(read_object(self.folder / "generation_config.json", CheckpointError).get("eos_token_id"))
            self.spec = dataclasses.replace(self.spec, eos_ids=tuple(dict.fromkeys(self.spec.eos_ids + ends)))
        if scoring and isinstance(self.spec, LanguageSpec):  # A tied head has no weight of its own.
            self.spec = dataclasses.replace(self.spec, tie_word_embeddings=True)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.find(self.folder)

    def weights(self) -> TensorSource:
        """Under our names, and checked against the config."""
        table = self.spec.weight_map()
        if self._scoring and isinstance(self.spec, LanguageSpec):
            table |= linear("score", {"score": 1}, self.spec.hidden_size, bias=False)
        if self._checkpoint is not None:
            from ppfleetx.models.hf.base_model import whole_weights  # It opens another `Pretrained`.

            saved = merged(self._checkpoint, whole_weights(self._checkpoint, self._checkpoint.weights(), self.spec))
            weights = Weights()
            for name in saved.shapes():
                if ":" not in name:  # The others belong to the module, and not to its model.
                    weights.take(name, saved)
            check_shapes(weights.shapes(), our_shapes(table), str(self.folder), "its config.json")
            return weights
        stored = self._stored_tensors(table)
        table |= self.spec.as_stored(stored.shapes()).weight_map()
        check_shapes(stored.shapes(), their_shapes(table), self.source, "its config.json")
        return assemble(table, stored)

    def _stored_tensors(self, table: WeightMap) -> Weights:
        files = _weight_files(self.source)
        whole = self.spec.as_stored([name for file in files for name in file.shapes()])
        wanted = their_shapes(table | whole.weight_map())
        places = {}
        for file in files:
            for name in file.shapes():
                if re.fullmatch(self.spec.buffers, name):
                    continue
                if (dtype := file.tensors[name].dtype) not in ("F64", "F32", "F16", "BF16"):
                    raise CheckpointError(f"{file.path}: {name} is stored as {dtype}. Use unquantised weights.")
                known, prefix = self.spec.current_name(name), self.spec.base_prefix
                places[prefix + known if prefix + known in wanted else known] = file, name
        if isinstance(self.spec, LanguageSpec) and self.spec.tie_word_embeddings and _HEAD in places:
            head = places.pop(_HEAD)
            embedding = places.setdefault(table["embeddings.tokens.weight"][0].name, head)
            if head is not embedding and not _alike(head, embedding):
                raise CheckpointError(
                    f"{self.source}: tie_word_embeddings is true, but {_HEAD} differs from the embedding. "
                    "Set it to false in config.json."
                )
        for name in [name for name in places if "pooler." in name and name not in wanted]:
            notice(f"{self.source}: its pooler is left out, as a classifier does not use it.")
            del places[name]
        stored = Weights()
        for name, (file, stored_name) in places.items():
            stored.take(name, file, stored_name)
        return stored

    def _why_no_config(self) -> str:
        if self._checkpoint is not None:
            return (
                f"{self.folder} was not written by a built-in module, so it does not describe its model. "
                "Load it with that module's config and Engine.save_load.ckpt_dir."
            )
        if (self.folder / "adapter_config.json").is_file():
            return f"{self.source} is an adapter. Name it as Model.adapter, and its base as Model.pretrained."
        if is_fleetx_checkpoint(self.folder):
            return (
                f"{self.source} is a PaddleFleetX checkpoint, which does not describe its model. "
                "Load it with its recipe and Engine.save_load.ckpt_dir."
            )
        return f"{self.source} holds neither a config.json nor a checkpoint. Name a model's folder, or a run's."


def _read_spec(config: PublishedConfig, scoring: bool) -> Family:
    named = config.peek("architectures")
    classifies = isinstance(named, list) and any(str(name).endswith("ForSequenceClassification") for name in named)
    family = _family_of(config, scoring or classifies)
    if classifies and not scoring and issubclass(family, LanguageSpec):
        return ClassifierSpec.read(family, config)
    return family.from_config(config)


def _family_of(config: PublishedConfig, scoring: bool) -> type[Family]:
    """Only a family that is known already: a config.json never names code to import."""
    kind, by_type = config.peek("model_type"), {family.model_type: family for family in families()}
    if kind not in list(by_type):
        own = f"For a family of your own, set {FAMILIES_VARIABLE}=path/file.py:Class, or name it so as Model.name"
        config.refuse("model_type", kind, f"{', '.join(by_type)}. {own}")
    named = config.peek("architectures") or []
    known = by_type[kind].architectures
    if scoring and issubclass(by_type[kind], LanguageSpec):
        known = (classifier_name(by_type[kind]),)
    if not isinstance(named, list) or any(name not in known for name in named):
        config.refuse("architectures", named, f"{', '.join(known)}, as the model_type is {kind}")
    return by_type[kind]


def _weight_files(source: str) -> list[TensorFile]:
    folder = locate(source, [_INDEX, _WEIGHTS])
    if (folder / _WEIGHTS).is_file():
        return [TensorFile(folder / _WEIGHTS)]
    if not (folder / _INDEX).is_file():
        raise CheckpointError(
            f"{source} has no {_WEIGHTS}. Pickled weights (pytorch_model.bin) are not read: "
            "load such a model in transformers, and call save_pretrained."
        )
    shards = read_object(folder / _INDEX, CheckpointError).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise CheckpointError(f"{folder / _INDEX} has no weight_map from tensors to files.")
    names = sorted(set(shards.values()))
    locate(source, [glob.escape(name) for name in names])
    for name in names:
        if Path(name).name != name or not (folder / name).is_file():
            raise CheckpointError(f"{folder / _INDEX} names {name}, which is not in that folder. Fetch it again.")
    return [TensorFile(folder / name) for name in names]


def _alike(*places: tuple[TensorFile, str]) -> bool:
    """Every row counts: fine-tuning may have moved only those of some tokens."""
    shapes = {tuple(file.shapes()[name]) for file, name in places}
    if len(shapes) > 1:
        return False
    whole = Box.whole(shapes.pop())
    parts = (whole.along(0, row, min(4096, whole.shape[0] - row)) for row in range(0, whole.shape[0], 4096))
    (file, name), (other_file, other_name) = places
    return all(np.array_equal(file.read(name, part), other_file.read(other_name, part)) for part in parts)


S = TypeVar("S", bound=Family)


def peek_checkpoint(folder: str | Path) -> Checkpoint | None:
    """A checkpoint or a run's newest, for its small files. `open_checkpoint` would have each rank read every weight."""
    path = Path(folder).expanduser()
    for candidate in [path] if looks_like_checkpoint(path) else [found.path for found in find_checkpoints(path)]:
        with contextlib.suppress(CheckpointError):  # The engine reports it, if it needs this checkpoint.
            checkpoint = Checkpoint(candidate)
            checkpoint.state()
            return checkpoint
        if not os.path.lexists(candidate):  # A live run has removed it, and so has a newer one.
            return peek_checkpoint(path)
    return None


def saved_model(configs: Mapping[str, Any]) -> Pretrained | None:
    """The checkpoint of a built-in module from which this run will take its weights, if there is one."""
    save_load = written(written(configs.get("Engine")).get("save_load"))
    folders = (Path(save_load[key]).expanduser() for key in ("ckpt_dir", "output_dir") if key in save_load)
    folder = next(filter(Path.exists, folders), None)
    try:
        checkpoint = None if folder is None else peek_checkpoint(folder)
        return None if checkpoint is None else Pretrained(checkpoint.path)
    except UserError:  # It is not a built-in module's.
        return None


def find_pretrained(configs: Mapping[str, Any], *, described: bool) -> Pretrained | None:
    """`Model.pretrained`. A run's checkpoint stands in if that is lost, or if the config does not describe a model."""
    keys = written(configs.get("Model"))
    if is_users_own(keys.get("name")):
        family_named(keys["name"])  # The model to be read may be of that family.
    source = keys.get("pretrained")
    if source is None or is_weights_file(source):
        return None if described else saved_model(configs)
    try:
        return Pretrained(source)
    except UserError as error:
        saved = saved_model(configs)
        if saved is None:
            raise
        notice(f"Model.pretrained cannot be read, so the model's config comes from {saved.folder}. ({error})")
        return saved


def starting_weights(pretrained: Pretrained) -> TensorSource:
    """All ranks call this together. A live run may have gained a checkpoint while they opened it."""
    if not os.path.isdir(os.path.expanduser(pretrained.source)):  # On the hub, a folder is named after its commit.
        commits = sorted(set(topology.current().world.gather(pretrained.folder.name)))
        if len(commits) > 1:
            raise RunError(
                f"The ranks have different commits of {pretrained.source} ({', '.join(commits)}). "
                "Pin one, as NAME@COMMIT."
            )
    if looks_like_checkpoint(pretrained.folder):
        names = sorted(set(topology.current().world.gather(pretrained.folder.name)))
        if len(names) > 1:
            raise ConfigError(
                f"{pretrained.source} is still training, and the ranks opened different checkpoints of it "
                f"({', '.join(names)}). Name one of them."
            )
    return pretrained.weights()


def spec_of(pretrained: Pretrained, kind: type[S]) -> S:
    if not isinstance(spec := pretrained.spec, kind):
        raise ConfigError(f"{pretrained.source} is {spec.kind}, which only Model.module: {spec.module} can run.")
    return spec
