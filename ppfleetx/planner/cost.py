"""What a layout costs: the bytes that the fullest rank's tensors take at their peak, and the time of a step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ppfleetx.models.common.blocks import TRAINING_FLOPS_PER_PRODUCT, block_products, pairs_in_row
from ppfleetx.planner.layouts import Layout
from ppfleetx.planner.workload import Weight, Workload

_FLOAT = 4
_DEFAULT_CHUNK = {True: 512, False: 4096}


@dataclass(frozen=True)
class Memory:
    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int
    peak: int
    """Less than the sum with one micro-batch, as activations are then freed while gradients appear."""


class Holding(NamedTuple):
    """Counts of elements on one pipeline stage, after tensor parallelism and before sharding."""

    layers: int
    weights: float
    trained: float
    largest: float


def holding(workload: Workload, layout: Layout, stage: int) -> Holding:
    each, remainder = divmod(workload.layers, layout.pp)
    layers = each + (stage < remainder)
    ends: list[Weight] = list(workload.embedding_weights) if stage == 0 else []
    if stage == layout.pp - 1:
        ends += [*workload.head_weights, *([workload.tied] if workload.tied and stage else [])]
    weights = trained = largest = 0.0
    for group, count in ((ends, 1), (workload.block_weights, layers)):
        for weight in group:
            size = weight.size / (layout.mp if weight.split else 1)
            weights, trained = weights + count * size, trained + count * size * weight.trained
            largest = max(largest, size)
    return Holding(layers, weights, trained, largest)


def estimate_memory(workload: Workload, layout: Layout, on_cpu: bool) -> Memory:
    # The first stage keeps the most micro-batches, and the last has the loss.
    stages = (_of_stage(workload, layout, stage, on_cpu) for stage in {0, layout.pp - 1})
    return max(stages, key=lambda memory: memory.peak)


def _of_stage(workload: Workload, layout: Layout, stage: int, on_cpu: bool) -> Memory:
    held, is_last = holding(workload, layout, stage), stage == layout.pp - 1
    micro_batches, tokens = layout.micro_batches(workload.global_batch), layout.micro_batch * workload.length
    operand = _FLOAT if workload.dtype == "float32" or (on_cpu and workload.dtype == "float16") else 2

    # Stages 1 and 2 deal out whole weights; stage 3 cuts each.
    share = held.trained / layout.sharding
    owned = share if layout.stage == 3 else min(held.trained, max(share, held.largest))
    # The last stage's copy of a tied weight has no optimizer state.
    copied = workload.tied.size * workload.tied.trained if workload.tied and stage else 0
    updated = owned - copied / layout.mp / layout.sharding
    weights = _FLOAT * held.weights / (layout.sharding if layout.stage == 3 else 1)
    gradients = _FLOAT * (owned if layout.stage >= 2 else held.trained)
    optimizer = 0 if layout.offload and not on_cpu else _FLOAT * workload.optimizer_slots * max(updated, 0)

    whole_block, kept_block = _block_bytes(workload, layout, operand, on_cpu)
    in_flight = min(layout.pp - stage + (layout.pp - 1) / layout.virtual_pp * (layout.virtual_pp > 1), micro_batches)
    spared = min(layout.no_recompute_layers, held.layers)  # As if all lay on this stage.
    kept = spared * whole_block + (held.layers - spared) * kept_block
    activations = tokens * (in_flight * kept + (whole_block - kept_block) * (spared < held.layers))
    width, ffn = workload.block.width, workload.block.ffn_width * (2 if workload.block.gated else 1) / layout.mp
    # A block's backward pass, and the loss's, each hold a few more tensors for a moment.
    in_block = tokens * (2 * _FLOAT * width + (_FLOAT + operand) * ffn)
    head = workload.vocabulary * width / layout.mp if is_last else 0
    head_gradient = _FLOAT * head if (workload.tied or workload.head_weights[-1]).trained else 0
    logits = min(workload.loss_chunk or _DEFAULT_CHUNK[on_cpu], tokens) * head / width * _FLOAT * (1 if on_cpu else 3)
    in_loss = is_last * tokens * width * (3 * _FLOAT + operand) + logits + head_gradient + head * (operand % _FLOAT)
    gathered = _FLOAT * held.largest * (layout.stage == 3)
    # An accelerator keeps a half-precision copy of each weight that a backward pass will need.
    is_cast = not on_cpu and operand != _FLOAT and (layout.stage, layout.recompute) != (3, "full")
    casts = is_cast * operand * held.weights
    buffers = max(in_block, in_loss) + gathered + casts

    # The embedding's whole gradient arrives last, beside all the others.
    at_end = gradients + gathered + casts + _FLOAT * min(held.largest, held.trained) * (layout.stage >= 2)
    peak = weights + optimizer + max(activations + buffers + gradients * (micro_batches > 1), at_end + in_block)
    return Memory(*(round(size) for size in (weights, gradients, optimizer, activations, buffers, peak)))


def _block_bytes(workload: Workload, layout: Layout, operand: int, on_cpu: bool) -> tuple[float, float]:
    """For each token: all that a block's backward pass needs, and what of it is kept from the forward pass."""
    block, along = workload.block, layout.mp if layout.sequence_parallel else 1
    residual = _FLOAT * block.width / along
    # The CPU's kernels compute a norm's and an activation's result again, unless an exchange has handed it on.
    remade = on_cpu and workload.dtype != "float16"
    normed = 0 if remade and layout.mp == 1 else operand * block.width
    masks = 0 if on_cpu or not block.residual_dropout else 2 * block.width / along
    qkv, attended = operand * sum(block.qkv_widths) / layout.mp, operand * block.qkv_widths[0] / layout.mp
    scores = workload.stores_attention_scores * 2 * _FLOAT * block.heads * workload.length / layout.mp
    mlp = operand * block.ffn_width * (2 + block.gated - remade) / layout.mp
    whole = 2 * (residual + normed) + masks + qkv + attended + scores + mlp
    dropped = {None: 0, "core_attn": scores, "full_attn": qkv + attended + scores, "full": whole - residual}
    return whole, whole - dropped[layout.recompute]


# How long a step takes: products, the pipeline's bubble, the update, and traffic, none of them overlapped.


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
