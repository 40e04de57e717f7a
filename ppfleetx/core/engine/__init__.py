from ppfleetx import _fleetx_paths
from ppfleetx.core.engine.basic_engine import BasicEngine
from ppfleetx.core.engine.eager_engine import EagerEngine
from ppfleetx.export import InferenceEngine, TensorRTConfig

__all__ = ["BasicEngine", "EagerEngine", "InferenceEngine", "TensorRTConfig"]


_fleetx_paths.add_names(globals())
