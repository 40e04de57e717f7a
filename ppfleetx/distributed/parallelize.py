"""Choosing how a module runs in the job's layout."""

from __future__ import annotations

from typing import Any

from ppfleetx.config import Config, axes
from ppfleetx.distributed import placement, topology
from ppfleetx.distributed.executor import Executor, MakeOptimizer, members, needs_whole_weights
from ppfleetx.distributed.parameters import ModelState
from ppfleetx.errors import ModuleError
from ppfleetx.log import notice


def parallelize(module: Any, state: ModelState, make_optimizer: MakeOptimizer | None, config: Config) -> Executor:
    """Apply the module's plan, give this rank its weights, and bind the optimizer to them."""
    job = topology.current()
    if job.mp.size > 1:
        from ppfleetx.distributed.tensor_parallel.splitting import apply_plan

        apply_plan(module.model, module.parallel_plan(), state, config, getattr(module, "half_weights", False))
    if job.cp.size > 1:
        from ppfleetx.distributed.context.positions import split_blocks

        split_blocks(module.model)
    if job.ep.size > 1:
        from ppfleetx.distributed.expert.splitting import split_experts

        if (plan := module.parallel_plan()) is not None and plan.experts:
            split_experts(module.model, plan, state, config)
        elif make_optimizer is not None:  # Its teacher or its critic may have some.
            notice(f"Distributed.ep_degree has no effect on this {type(module).__name__}: its plan names no experts.")
    executor = _executor_class(job, axes.sharding_stage(config))(module, state, make_optimizer, config)
    if axes.splits_weights(config) and (name := needs_whole_weights(executor.optimizer)):
        raise ModuleError(
            f"{name} needs each weight unsharded, and this layout gives it "
            "slices. Set Distributed.mp_degree and ep_degree to 1, or use another optimizer."
        )
    placement.move_module(module)  # Only now, when this rank has dropped what it need not hold.
    for optimizer in members(executor.optimizer):
        placement.move_optimizer(optimizer, config.Distributed.sharding.sharding_offload)
    state.release_source()
    return executor


def _executor_class(job: topology.Topology, stage: int) -> Any:
    if job.pp.size > 1:
        from ppfleetx.distributed.pipeline.executor import PipelineExecutor

        return PipelineExecutor
    if stage > 1:
        from ppfleetx.distributed.sharded import Stage2Executor, Stage3Executor

        return Stage2Executor if stage == 2 else Stage3Executor
    return Executor
