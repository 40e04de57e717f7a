"""The keys of each section, and `Config`, which holds the sections."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ppfleetx.config.attrdict import AttrDict
from ppfleetx.config.schema.engine import DistributedKeys, EngineKeys, GlobalKeys, ProfilerKeys
from ppfleetx.config.schema.optimizer import OptimizerKeys
from ppfleetx.config.schema.serving import ExportKeys, GenerationKeys, InferenceKeys, OfflineEvalKeys

if TYPE_CHECKING:
    _Sections = dict[str, Any]  # An AttrDict would let any misspelt attribute pass.
else:
    _Sections = AttrDict


class Config(_Sections):
    """A checked and complete config: what `resolve` and `get_config` return.

    It and its sections are AttrDicts at run time, and a type checker sees each section as its schema. So annotate a
    config as `Config` and a section with its schema, such as `SaveLoadKeys`, and read keys as attributes. Pydantic's
    methods are not there. Index for a section as a mapping, or for one of your own: `**config["Generation"]`.
    The keys of `Model` and `Data` depend on the module and the datasets, and are there only if they were written.
    """

    Global: GlobalKeys
    Engine: EngineKeys
    Model: AttrDict
    Data: AttrDict
    Optimizer: OptimizerKeys | None
    Distributed: DistributedKeys
    Profiler: ProfilerKeys
    Generation: GenerationKeys
    Export: ExportKeys
    Inference: InferenceKeys
    Offline_Eval: OfflineEvalKeys | None
