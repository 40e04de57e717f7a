"""Run an export on `Data.Test`, and pass each batch's outputs to the module's `inference_end`."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ppfleetx.cli.launch.job import add_job_arguments, run_in_one_process
from ppfleetx.config import Config
from ppfleetx.errors import ConfigError, DataError, UserError
from ppfleetx.log import report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write each batch's outputs to a new folder")


def run(args: argparse.Namespace) -> int:
    return run_in_one_process(args, partial(_infer, save=args.save and args.save.expanduser()))


def _infer(config: Config, save: Path | None) -> None:
    import numpy as np

    from ppfleetx.data import Tokenizer
    from ppfleetx.export import InferenceEngine
    from ppfleetx.models import build_module

    if save is not None and save.exists() and (not save.is_dir() or any(save.iterdir())):
        raise UserError(f"--save: {save} exists and is not an empty folder. Name another.")
    engine, module = InferenceEngine.from_config(config), build_module(config)
    if hasattr(module, "prompts_of") != (engine.output_names() == ["ids", "scores"]) and hasattr(module, "tokenizer"):
        raise ConfigError(f"{engine.model_dir} was made with another Model.module. Export again with this config.")
    if getattr(module, "tokenizer", False) is None:
        module.tokenizer = Tokenizer.find(engine.model_dir)  # type: ignore[attr-defined, unused-ignore]
    for index, batch in enumerate(_batches(module, config)):
        started = time.perf_counter()
        outputs = engine.predict(_inputs(module, batch, engine.input_names()))
        shapes = ", ".join(f"{name}: {list(array.shape)}" for name, array in outputs.items())
        report(f"[inference] batch: {index}, {shapes}, cost: {time.perf_counter() - started:.5f} sec")
        module.inference_end(outputs)
        if save is not None:
            try:
                save.mkdir(parents=True, exist_ok=True)
                np.savez(save / f"batch_{index:06}.npz", **outputs)  # type: ignore[arg-type, unused-ignore]
            except OSError as error:
                raise UserError(f"--save: cannot write to {save}: {error.strerror}.") from error


def _batches(module: Any, config: Config) -> Iterator[Any]:
    """The micro-batches of `Engine.test_iters` global batches."""
    from ppfleetx.data import build_dataloader
    from ppfleetx.data.loading.feed import Feed

    loader = module.build_dataloader("Test")
    if loader is None and (loader := build_dataloader(config.Data, "Test")) is None:
        raise DataError("There is no data to run the export on. Add Data.Test to the config.")
    with contextlib.closing(Feed(loader, config, training=False)) as feed:
        for batch in itertools.islice(feed.batches(feed.start, epochs=1), config.Engine.test_iters or None):
            yield from (micro.batch for micro in batch.micro_batches if micro.samples)


def _inputs(module: Any, batch: Any, names: list[str]) -> Any:
    """A batch holds the model's inputs first, and may hold labels after them."""
    import paddle

    from ppfleetx.data.loading.language_batch import read_batch
    from ppfleetx.models.tasks.language_modeling import CausalLMModule

    batch = module.pretreating_batch(batch)
    if hasattr(module, "prompts_of"):
        return [module.prompts_of(batch)]
    built_in = isinstance(module, CausalLMModule) and names == ["tokens", "ids"] and not isinstance(batch, Mapping)
    if built_in and read_batch(batch, module.model.spec).starts is not None:
        raise DataError("In an export, packed rows would see each other. Give each row of Data.Test its own sequence.")
    if isinstance(batch, Mapping):
        return {name: value for name, value in batch.items() if name in names}
    return paddle.utils.flatten(batch)[: len(names)]
