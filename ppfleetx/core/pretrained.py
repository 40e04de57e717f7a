"""`Model.pretrained` as weights by structural name: a run, a checkpoint, or a .pdparams or .safetensors file."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
from paddle import nn

from ppfleetx import paddle_private as private
from ppfleetx.checkpoint import is_checkpoint, open_on_all_ranks
from ppfleetx.checkpoint.pdparams import StoredArrays, load_arrays
from ppfleetx.checkpoint.tensorfile import TensorFile
from ppfleetx.config.derived import value_at
from ppfleetx.config.fleetx import is_weights_file
from ppfleetx.config.modules import is_library, reads
from ppfleetx.core.hooks import ModuleHooks
from ppfleetx.distributed import topology
from ppfleetx.distributed.plan import named_layers
from ppfleetx.distributed.slices import Box, Shape, TensorSource
from ppfleetx.errors import CheckpointError, ConfigError
from ppfleetx.fileio import require_path
from ppfleetx.log import logger, notice


def own_pretrained_weights(module: ModuleHooks) -> TensorSource | None:
    """For a user's module, unless its own code takes care of the key."""
    kind, source = type(module), _source_for(module)
    if source is None or source is False:
        return None
    if _reads_the_key(kind):
        logger.info("Model.pretrained is left to %s, which reads that key itself.", kind.__name__)
        return None
    is_missing = str(source).startswith((".", "/", "~")) and not Path(str(source)).expanduser().exists()
    if reads(kind, "pretrained") and not (is_missing or _is_readable(source)):  # It may pass on the whole section.
        notice(f"Model.pretrained is left to {kind.__name__}: {source} is no run, checkpoint or file of weights.")
        return None
    return weights_by_name(module, source)


def weights_by_name(module: ModuleHooks, source: Any) -> TensorSource:
    """All ranks call this together."""
    require_path(source, "Model.pretrained")
    if not _is_readable(source):
        found = "is none of those" if Path(str(source)).expanduser().exists() else "does not exist"
        raise ConfigError(
            f"Model.pretrained must be a run, a checkpoint, or a .pdparams or .safetensors file, and {source} {found}."
        )
    path = Path(source).expanduser()
    if is_checkpoint(path):
        stored = open_on_all_ranks(path).weights()
    elif not path.is_file():
        raise ConfigError(f"Model.pretrained: there is no file {path}. Paths are relative to the working directory.")
    elif (foreign := module.foreign_weights(path)) is not None:
        return foreign
    else:
        stored = StoredArrays(load_arrays(path)) if path.suffix == ".pdparams" else _safetensors(module, path)
    names = first_names(module)
    weights = _Untied(stored, names)
    if not any(topology.current().world.gather(not weights.shapes().keys().isdisjoint(names))):
        theirs, ours = (", ".join(list(each)[:3]) for each in (weights.shapes(), names))
        raise CheckpointError(
            f"No name in {source} is one of the model's. It has {theirs} and so on, and the model has {ours}. "
            "The names must be those of module.model.state_dict()."
        )
    return weights


def first_names(module: nn.Layer) -> dict[str, str]:
    """For each name in the model's state dict, the one that its tensor is saved under. They differ if it is tied."""
    root = _root(module)
    first: dict[int, str] = {}
    names = {}
    for path, layer in [("", root), *named_layers(root)]:
        for key, tensor in {**private.own_parameters.of(layer), **private.own_buffers.of(layer)}.items():
            if tensor is not None and key not in private.unsaved_buffer_names.of(layer):
                name = f"{path}.{key}" if path else key
                names[name] = first.setdefault(id(tensor), name)
    return names


class _Untied:
    """A source with each tied weight under its first name alone."""

    def __init__(self, source: TensorSource, first: Mapping[str, str]) -> None:
        self._source = source
        self._theirs: dict[str, str] = {}
        shapes = source.shapes()

        def whole(name: str) -> np.ndarray:
            return source.read(name, Box.whole(shapes[name]))

        for name in shapes:
            other = self._theirs.setdefault(first.get(name, name), name)
            if other != name and not np.array_equal(whole(name), whole(other)):
                raise CheckpointError(
                    f"{other} and {name} differ in Model.pretrained, but are one weight in this model. Untie them."
                )
        self._shapes = {ours: shapes[theirs] for ours, theirs in self._theirs.items()}

    def shapes(self) -> Mapping[str, Shape]:
        return self._shapes

    def read(self, name: str, box: Box) -> np.ndarray:
        return self._source.read(self._theirs[name], box)


def _root(module: nn.Layer) -> nn.Layer:
    return model if isinstance(model := getattr(module, "model", None), nn.Layer) else module


def _safetensors(module: nn.Layer, path: Path) -> TensorFile:
    file = TensorFile(path)
    linears = (f"{name}.weight" for name, layer in named_layers(_root(module)) if isinstance(layer, nn.Linear))
    if file.metadata.get("format") == "pt" and (name := next((one for one in linears if one in file.tensors), None)):
        # A square matrix would load without an error.
        raise CheckpointError(
            f"{path} is in PyTorch's format, where a linear layer's weight such as {name} is the transpose of "
            "Paddle's. Transpose those, and save them with paddle.save."
        )
    return file


def _is_readable(source: Any) -> bool:
    return isinstance(source, str | Path) and (is_weights_file(source) or is_checkpoint(source))


def _source_for(module: ModuleHooks) -> Any:
    """A config's key is for the module that it runs, and not for others that this one builds with the same config."""
    if (source := vars(module).get("_engines_pretrained")) is not None:
        return source
    configs = getattr(module, "configs", None)
    named = value_at(configs, "Model.module")
    classes = [base.__name__ for base in type(module).__mro__]
    is_another = isinstance(named, str) and named.rpartition(":")[2] not in classes
    return None if is_another else value_at(configs, "Model.pretrained")


def _reads_the_key(kind: type) -> bool:
    """As an attribute or an index. A comment does not count, nor does an argument such as `pretrained=False`."""

    def names_it(code: CodeType) -> bool:
        inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
        return "pretrained" in (*code.co_names, *code.co_consts) or any(map(names_it, inner))

    own = (base for base in kind.__mro__ if not is_library(base))
    methods = [method for base in own for method in _functions(base)]
    called = (method.__globals__.get(name) for method in methods for name in method.__code__.co_names)
    helpers = [function for one in called if not is_library(one) for function in _functions(one)]
    return any(names_it(function.__code__) for function in (*methods, *helpers))


def _functions(code: Any) -> list[Any]:
    members = vars(code).values() if isinstance(code, type) else [code]
    return [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
