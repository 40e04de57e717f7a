"""Writing inference models, and running them on Paddle Inference."""

from ppfleetx.export.inference import InferenceEngine, TensorRTConfig
from ppfleetx.export.writer import export_model

__all__ = ["InferenceEngine", "TensorRTConfig", "export_model"]
