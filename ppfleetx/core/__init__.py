"""The module that a user writes, and the engine that runs it."""

from ppfleetx import _fleetx_paths
from ppfleetx.core.callbacks import Callback, Run, Step
from ppfleetx.core.engine import BasicEngine, EagerEngine, InferenceEngine, TensorRTConfig
from ppfleetx.core.learner import Learner
from ppfleetx.core.module.basic_module import BasicModule
from ppfleetx.core.types import Loss, Totals, Update
from ppfleetx.data.loading.batches import GlobalBatch
from ppfleetx.distributed.plan import Plan
from ppfleetx.distributed.rng import split_stream
from ppfleetx.distributed.slices import Box, TensorSource

__all__ = [
    "BasicEngine",
    "BasicModule",
    "Box",
    "Callback",
    "EagerEngine",
    "GlobalBatch",
    "InferenceEngine",
    "Learner",
    "Loss",
    "Plan",
    "Run",
    "Step",
    "TensorRTConfig",
    "TensorSource",
    "Totals",
    "Update",
    "split_stream",
]


_fleetx_paths.add_names(globals())
