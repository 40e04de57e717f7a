"""Pipeline parallelism."""

from ppfleetx.distributed.pipeline.executor import PipelineExecutor

__all__ = ["PipelineExecutor"]
