"""The import paths that PaddleFleetX's scripts use, where ppfleetx has no file of that name.

A name leads to ours, as `module:Name`. One that is not implemented can be imported too, so that a script which only
imports it still runs; using it is an error that names the alternative.
"""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from ppfleetx.errors import ConfigError


class Refused:
    def __init__(self, name: str, advice: str) -> None:
        self._message = f"{name} is not implemented. {advice}"

    def __call__(self, *_arguments: Any, **_options: Any) -> NoReturn:
        raise ConfigError(self._message)

    __mro_entries__ = __call__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `inspect` and `copy` look for these.
            raise AttributeError(name)
        self()


def _in(module: str, names: str) -> dict[str, str | Refused]:
    return {name: f"{module}:{name}" for name in names.split()}


def _refused(names: str, advice: str) -> dict[str, str | Refused]:
    return {name: Refused(name, advice) for name in names.split()}


_BY_ENGINE = "EagerEngine does that, and Learner in a loop of your own: see docs/own-loops.md."
_BY_CONFIG = "Build the model from a config, as build_module(config).model."
_COMPRESSION = "Nor is any other compression."
_PROTEINS = "Nor is the rest of protein folding."
_GPT_LAYERS = """GPTModel GPTModelHybrid GPTForPretraining GPTForPretrainingHybrid GPTForPretrainingPipe
    GPTForGeneration GPTForGenerationHybrid GPTForSequenceClassification
    GPTPretrainingCriterion GPTPretrainingCriterionHybird"""
_SCHEDULES = "CosineAnnealingWithWarmupDecay LinearDecayWithWarmup ViTLRScheduler MultiStepDecay CosineDecay"
_GPT_MODULES = (
    _in("models.tasks.language_modeling", "GPTModule")
    | _in("models.tasks.text_generation", "GPTGenerationModule")
    | _in("models.tasks.offline_eval", "GPTEvalModule")
    | _in("models.tasks.sequence_classification", "GPTFinetuneModule")
)
_ERNIE_MODULES = _in("models.tasks.masked_lm", "ErnieModule") | _in(
    "models.tasks.sequence_classification", "ErnieSeqClsModule"
)
_IMAGES = _in("data", "GeneralClsDataset ImageFolder CIFAR10")
_SAMPLERS = _in("data", "GPTBatchSampler") | {"DistributedBatchSampler": "paddle.io:DistributedBatchSampler"}

PATHS: dict[str, dict[str, str | Refused]] = {
    "core.engine.auto_engine": _in("utils.auto", "AutoEngine"),
    "core.engine.inference_engine": _in("export", "InferenceEngine TensorRTConfig"),
    "data.dataset": _in("data", "GPTDataset ErnieDataset") | _IMAGES,
    "data.dataset.gpt_dataset": _in("data", "GPTDataset"),
    "data.dataset.gpt_dataset_auto": _refused("create_pretrained_dataset_auto get_train_data_file", "Use GPTDataset."),
    "data.dataset.vision_dataset": _IMAGES,
    "data.tokenizers": _in("utils.tokenizer", "GPTTokenizer")
    | _refused("GPTChineseTokenizer", "Name a tokenizer.json as Model.tokenizer, or to ppfleetx.data.Tokenizer.load."),
    "data.utils": _in("data", "gpt_collate_fn"),
    "distributed.apis.amp": _refused("MixPrecisionLayer MixPrecisionOptimizer MixPrecisionScaler", _BY_ENGINE),
    "distributed.apis.io": _refused("save load", _BY_ENGINE),
    "distributed.apis.strategy": _refused("wrap_with_fleet", _BY_ENGINE),
    "distributed.protein_folding": _refused("dap bp dp", _PROTEINS),
    "distributed.protein_folding.scg": _refused("scg", _PROTEINS),
    "models.language_model": {},
    "models.language_model.ernie": _ERNIE_MODULES,
    "models.language_model.gpt": _refused(_GPT_LAYERS, _BY_CONFIG),
    "models.language_model.gpt.auto": {},
    "models.language_model.gpt.auto.gpt_auto_module": _refused("parse_yaml_auto GPTAutoModule", _BY_CONFIG),
    "models.language_model.gpt.dygraph": _refused(_GPT_LAYERS, _BY_CONFIG),
    "models.language_model.gpt.dygraph.sequence_parallel_utils": _refused(
        "register_sequence_parallel_allreduce_hooks", _BY_ENGINE
    ),
    "models.language_model.language_module": _GPT_MODULES,
    "models.language_model.metrics": _refused(
        "AccuracyAndF1 Mcc PearsonAndSpearman", "SequenceClassificationModule evaluates all of these by itself."
    ),
    "models.protein_folding": {},
    "models.protein_folding.evoformer": _refused("DistEmbeddingsAndEvoformer", _PROTEINS),
    "optims.grad_clip": dict.fromkeys(
        ["ClipGradByGlobalNorm", "ClipGradForMOEByGlobalNorm"], "paddle.nn:ClipGradByGlobalNorm"
    ),
    "utils.check": {"check_version": "backend:require_paddle", "check_device": "device:select"},
    "utils.compression_helper": _refused("prune_model quant_model", _COMPRESSION),
    "utils.device": _in("device", "synchronize"),
    "utils.export": _refused("export_inference_model", "EagerEngine.export writes a module's model, and checks it."),
    "utils.tensor_fusion_helper": _refused("all_reduce_parameters fused_parameters", _BY_ENGINE),
}
FURTHER_NAMES: dict[str, dict[str, str | Refused]] = {
    "core": _in("utils.auto", "AutoEngine"),
    "core.engine": _in("utils.auto", "AutoEngine"),
    "data": {"build_auto_dataset": "data:build_dataloader"},
    "data.loading.sampler": _SAMPLERS | _in("utils.helpers", "Stack Tuple"),
    "log": _in("utils.helpers", "advertise get_timestamp convert_timestamp_to_data"),
    "optims.lr_scheduler": _in("utils.helpers", _SCHEDULES),
    "optims.optimizer": _in("utils.helpers", "FusedAdamW") | _in("paddle.optimizer", "Adam Momentum"),
}
"""Of modules that ppfleetx has too. Each calls `add_names`, or asks `names_of`."""


def names_of(module: str) -> Callable[[str], Any]:
    path = module.removeprefix("ppfleetx.")

    def look_up(name: str) -> Any:
        target = (PATHS | FURTHER_NAMES)[path].get(name)
        if target is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        if isinstance(target, Refused):
            return target
        place, _, attribute = target.partition(":")
        return getattr(importlib.import_module(place if place.startswith("paddle") else f"ppfleetx.{place}"), attribute)

    return look_up


def add_names(namespace: dict[str, Any]) -> None:
    """They are looked up on first use, as some lie in packages that import this module."""
    namespace["__getattr__"] = names_of(namespace["__name__"])


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_listed = name.startswith("ppfleetx.") and name.removeprefix("ppfleetx.") in PATHS
        return importlib.util.spec_from_loader(name, self, is_package=True) if is_listed else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__all__"] = list(PATHS[module.__name__.removeprefix("ppfleetx.")])
        add_names(vars(module))
