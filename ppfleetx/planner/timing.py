"""How long a step takes: products, the pipeline's bubble, the update, and traffic, none of them overlapped."""

from __future__ import annotations

from dataclasses import dataclass

from ppfleetx.models.common.blocks import TRAINING_FLOPS_PER_PRODUCT, block_products, pairs_in_row
from ppfleetx.planner.layouts import Layout
from ppfleetx.planner.memory import holding
from ppfleetx.planner.workload import Workload

_FLOAT = 4


@dataclass(frozen=True)
class Hardware:
    on_cpu: bool
    flops: float
    """That one device sustains in a model's products."""
    memory_bandwidth: float
    per_node: int
    inside_bandwidth: float
    """Bytes a second that one device sends to another of its node."""
    between_bandwidth: float
    latency: float

    @staticmethod
    def usual(on_cpu: bool, dtype: str) -> Hardware:
        """One recent x86 core; or an A100 at 60% of its peak, with NVLink and 100 Gb/s of network for each."""
        if on_cpu:
            return Hardware(True, 150e9 if dtype == "bfloat16" else 80e9, 10e9, 64, 1.2e9, 1.2e9, 3e-4)
        return Hardware(False, 0.6 * (156e12 if dtype == "float32" else 312e12), 1.3e12, 8, 200e9, 12.5e9, 3e-5)


@dataclass(frozen=True)
class Timing:
    step_seconds: float
    bubble: float
    """The part of the passes' time in which a stage is idle."""
    bytes_inside_node: int
    """That one rank sends in a step."""
    bytes_between_nodes: int


class _Traffic:
    def __init__(self, hardware: Hardware, devices: int) -> None:
        self._hardware, self._devices = hardware, devices
        self.inside = self.between = 0.0

    def send(self, size: float, messages: float, span: int) -> float:
        """The seconds that it takes within a group that spreads over `span` neighbouring ranks."""
        hardware = self._hardware
        crosses = self._devices > hardware.per_node and hardware.per_node % span != 0
        self.between, self.inside = self.between + size * crosses, self.inside + size * (not crosses)
        bandwidth = hardware.between_bandwidth if crosses else hardware.inside_bandwidth
        return size / bandwidth + messages * hardware.latency if size else 0.0


def estimate_time(workload: Workload, layout: Layout, hardware: Hardware) -> Timing:
    count, tokens = layout.micro_batches(workload.global_batch), layout.micro_batch * workload.length
    first, block = holding(workload, layout, 0), workload.block
    # Fleet orders ranks as dp, pp, sharding, mp, with mp's next to each other.
    sharding_span = layout.mp * layout.sharding
    pp_span = sharding_span * layout.pp
    traffic = _Traffic(hardware, pp_span * layout.dp)

    forwards = 2 - layout.no_recompute_layers / workload.layers if layout.recompute == "full" else 1
    pairs = tokens * pairs_in_row(block, workload.length) / workload.length
    in_block = block_products(block, tokens, round(pairs)) * (2 + forwards) / 3
    in_last = holding(workload, layout, layout.pp - 1).layers * in_block + tokens * block.width * workload.vocabulary
    computing = TRAINING_FLOPS_PER_PRODUCT * max(first.layers * in_block, in_last) / layout.mp / hardware.flops
    # Each micro-batch reads the weights twice and adds to their gradients; norms and sums are not split by mp.
    unsplit = tokens * block.width * first.layers * (8 + 4 * forwards) / (layout.mp if layout.sequence_parallel else 1)
    passes = count * (computing + _FLOAT * (4 * first.weights + unsplit) / hardware.memory_bandwidth)

    hidden = tokens * block.width * (_FLOAT if hardware.on_cpu or workload.dtype == "float32" else 2)
    reductions = count * first.layers * (2 + 2 * forwards)
    messages = reductions * (2 if layout.sequence_parallel else 1)
    passes += traffic.send(reductions * 2 * _ring(layout.mp) * hidden, messages, layout.mp)
    if layout.pp > 1:
        handed = 2 * count * layout.virtual_pp
        passes += traffic.send(handed * tokens * block.width * _FLOAT, handed, pp_span)

    gradients, tensors = _FLOAT * first.trained, first.layers * len(workload.block_weights)
    scattered, gathered = _ring(layout.sharding) * gradients, _ring(layout.sharding) * _FLOAT * first.weights
    if layout.stage >= 2:
        each = scattered + (layout.stage == 3) * (1 + forwards) * gathered
        passes += traffic.send(count * each, count * tensors * (3 if layout.stage == 3 else 1), sharding_span)
    once = scattered * {0: 0, 1: 2, 2: 1, 3: 0}[layout.stage]
    update = traffic.send(once, tensors, sharding_span)
    update += traffic.send(2 * _ring(layout.dp) * gradients / layout.sharding, first.layers, pp_span * layout.dp)
    if workload.tied and layout.pp > 1:
        update += traffic.send(2 * _FLOAT * workload.tied.size / layout.mp, 2, pp_span)
    update += gradients / layout.sharding * (4 + 2 * workload.optimizer_slots) / hardware.memory_bandwidth

    idle = (layout.pp - 1) / (layout.virtual_pp * count)
    return Timing(passes * (1 + idle) + update, idle / (1 + idle), round(traffic.inside), round(traffic.between))


def _ring(ranks: int) -> float:
    """The part of a tensor that each rank sends to scatter or to gather it."""
    return (ranks - 1) / ranks
