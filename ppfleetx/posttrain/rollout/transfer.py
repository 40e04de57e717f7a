"""The model in training as a folder that a server loads: all weights under Hugging Face's names, or a PEFT adapter."""

from __future__ import annotations

import collections
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ppfleetx.core import Learner
from ppfleetx.core.weights import as_arrays
from ppfleetx.distributed.gathering import each_joined
from ppfleetx.distributed.slices import ArraySource
from ppfleetx.distributed.topology import all_or_none
from ppfleetx.errors import ModuleError, RunError
from ppfleetx.models.common import lora
from ppfleetx.models.hf import peft
from ppfleetx.models.hf.convert import write_weights
from ppfleetx.models.hf.pretrained import config_file
from ppfleetx.models.hf.weight_names import Weights, their_shapes, their_tensors

Named = Iterable[tuple[str, np.ndarray]]
WEIGHTS = "model.safetensors"


def write_model(learner: Learner, weights: Named, folder: Path | None, with_tokenizer: bool = False) -> None:
    """All ranks read `weights` together. One that has a `folder` writes each as it comes, and keeps none."""
    module: Any = learner.module
    spec, dtype = module.model.spec, learner.precision.dtype
    known = spec.weight_map()
    in_order = filter(None, map(lora.plain_name, learner.state.shapes))
    table = {name: known[name] for name in in_order if name in known} | known
    stream = (pair for pair in weights if pair[0] in table)

    def theirs() -> Iterator[tuple[str, np.ndarray]]:
        for wanted, pieces in table.items():
            name, values = next(stream, (None, None))
            if name != wanted or values is None:  # A server would take such a folder, and answer with a wrong model.
                raise ModuleError(f"The rollout engine needs {wanted} next, and {type(module).__name__} gave {name}.")
            yield from their_tensors({wanted: pieces}, ArraySource({wanted: values}))

    files = {"config.json": config_file(spec, dtype=dtype, torch_dtype=dtype)}
    if with_tokenizer and module.tokenizer is not None:
        files |= module.tokenizer.files()
    _write(folder, files, lambda path: write_weights(path / WEIGHTS, their_shapes(table), theirs(), dtype), stream)


def frozen_weights(learner: Learner) -> Named:
    """Those under the adapter."""
    return ((plain, values) for name, values in learner.each_whole_weight() if (plain := lora.plain_name(name)))


def gather_adapter(learner: Learner) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Its config and tensors, as PEFT has them. No frozen weight is read."""
    module: Any = learner.module
    shapes = {name: shape for name, shape in learner.state.shapes.items() if lora.plain_name(name) is None}
    held = (one for one in learner.executor.weights() if one.primary and one.name in shapes)
    factors = ArraySource(dict(as_arrays(each_joined({one.name: (one.tensor, one.slicing) for one in held}, shapes))))
    weights = Weights()
    for name, shape in learner.state.shapes.items():
        weights.take(name, factors, shape=shape)
    return peft.as_peft(weights, module._lora, module.model.spec.weight_map(), ())


def write_adapter(learner: Learner, folder: Path | None) -> None:
    config, tensors = gather_adapter(learner)
    shapes = {name: values.shape for name, values in tensors.items()}
    files = {peft.CONFIG: json.dumps(config).encode()}
    _write(folder, files, lambda path: write_weights(path / peft.WEIGHTS, shapes, tensors.items(), "float32"))


def _write(folder: Path | None, files: Mapping[str, bytes], write: Callable[[Path], None], rest: Named = ()) -> None:
    failure: Exception | None = None
    try:
        if folder is not None:
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(content)
            write(folder)
    except OSError as error:
        failure = RunError(f"{folder} cannot be written: {error.strerror}. Change Model.rollout.weights_dir.")
    except ModuleError as error:
        failure = error
    collections.deque(rest, maxlen=0)  # Each weight is a collective, in which the other ranks are waiting.

    def report() -> None:
        if failure is not None:
            raise failure

    all_or_none(report)
