"""What a layout costs: the bytes that the fullest rank's tensors take at their peak, and the time of a step."""

from __future__ import annotations

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ppfleetx.config import axes
from ppfleetx.models.common.blocks import TRAINING_FLOPS_PER_PRODUCT, BlockSpec, block_products, pairs_in_row
from ppfleetx.ops.loss import default_chunk_size
from ppfleetx.planner.layouts import Layout
from ppfleetx.planner.workload import Layer, Weight, Workload

_FLOAT = 4
_BUCKETS = 32


@dataclass(frozen=True)
class Memory:
    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int
    peak: int
    """Less than the sum, as they do not all coincide."""


class Unit(NamedTuple):
    """Counts of elements, after splitting and before sharding. Stage 3 gathers the matrices of one at once."""

    trained: float
    frozen: float
    """Both are of matrices."""
    trained_vectors: float
    frozen_vectors: float

    @staticmethod
    def of(weights: Sequence[Weight], layout: Layout) -> Unit:
        sizes = [(one.matrix, one.trained, one.size / layout.mp**one.split / layout.ep**one.expert) for one in weights]
        kinds = itertools.product((True, False), repeat=2)
        return Unit(*(sum(size for *its, size in sizes if tuple(its) == kind) for kind in kinds))

    @staticmethod
    def sum(units: Iterable[tuple[float, Unit]]) -> Unit:
        """Of so many of each."""
        return Unit(*map(sum, zip(*([count * size for size in unit] for count, unit in units), strict=True)))

    @property
    def matrices(self) -> float:
        return self.trained + self.frozen


class Holding(NamedTuple):
    """What one pipeline stage holds."""

    kinds: list[tuple[int, Layer]]
    """Its layers, each with how many there are."""
    embedding: Unit
    block: Unit
    """The largest, without experts that are not sharded."""
    head: Unit
    total: Unit
    """Without the experts, which other ranks shard and sum."""
    experts: Unit
    active: Unit
    """What a token passes in the blocks."""

    @property
    def layers(self) -> int:
        return sum(count for count, _ in self.kinds)

    @property
    def two_units(self) -> float:
        """The most elements that stage 3 has gathered: the unit in use, and the next."""
        ends = max(self.embedding.matrices, self.head.matrices, self.block.matrices * (self.layers > 1))
        return ends + self.block.matrices

    @property
    def largest_bucket(self) -> float:
        """A bucket holds whole weights, so the embedding's or the head's is usually the largest."""
        stack = self.block.trained * 2 / 3 * bool(self.experts.trained)  # Most of a sparse block is one weight.
        return max(self.embedding.trained, self.head.trained, self.total.trained / _BUCKETS, stack)


def holding(workload: Workload, layout: Layout, stage: int) -> Holding:
    each, remainder = divmod(workload.layers, layout.pp)
    first = stage * each + min(stage, remainder)
    counts = Counter(workload.layer_kinds[first : first + each + (stage < remainder)])
    kinds = [(count, workload.kinds[kind]) for kind, count in counts.items()]
    last = [*workload.head_weights, *([workload.tied] if workload.tied and stage else [])]
    embedding = Unit.of(workload.embedding_weights if stage == 0 else (), layout)
    head = Unit.of(last if stage == layout.pp - 1 else (), layout)
    dense, experts, routed, blocks = [], [], [], []
    for count, (spec, weights) in kinds:
        rest, own = (Unit.of([one for one in weights if one.expert == wanted], layout) for wanted in (False, True))
        dense.append((count, rest))
        experts.append((count, own))
        routed.append((count * layout.ep * spec.experts.per_token / spec.experts.count if spec.experts else 0, own))
        blocks.append(Unit.sum([(1, rest), (layout.expert_shards > 1, own)]))
    block, total = max(blocks, key=lambda unit: unit.matrices), Unit.sum([(1, embedding), *dense, (1, head)])
    return Holding(kinds, embedding, block, head, total, Unit.sum(experts), Unit.sum([*dense, *routed]))


def estimate_memory(workload: Workload, layout: Layout, on_cpu: bool) -> Memory:
    # The first stage keeps the most micro-batches, and the last has the loss.
    stages = (_of_stage(workload, layout, stage, on_cpu) for stage in {0, layout.pp - 1})
    return max(stages, key=lambda memory: memory.peak)


def _of_stage(workload: Workload, layout: Layout, stage: int, on_cpu: bool) -> Memory:
    held, is_last = holding(workload, layout, stage), stage == layout.pp - 1
    micro_batches, tokens = layout.micro_batches(workload.global_batch), layout.tokens(workload)
    operand = _FLOAT if workload.dtype == "float32" or (on_cpu and workload.dtype == "float16") else 2

    total, stored = Unit.sum([(1, held.total), (1, held.experts)]), _stored_bytes(workload)
    shares = Unit.sum([(1 / layout.sharding, held.total), (1 / layout.expert_shards, held.experts)])
    shard, gathers = shares.trained, layout.stage == 3
    # Stage 3 gathers trained weights from their masters, and a float32 weight is its own master.
    unsharded = held.experts.trained * (layout.expert_shards == 1)
    resident = shares.frozen + unsharded * workload.half_weights if gathers else total.matrices
    masters = shard if gathers or workload.half_weights else 0
    weights = stored * resident + _FLOAT * (masters + total.trained_vectors + total.frozen_vectors)
    gradients = _FLOAT * ((shard if layout.stage >= 2 else total.trained) + total.trained_vectors)
    # The last stage's copy of a tied weight has no optimizer state.
    copied = workload.tied.size * workload.tied.trained if workload.tied and stage else 0
    updated = shard + total.trained_vectors - copied / layout.mp / layout.sharding
    optimizer = 0 if layout.offload and not on_cpu else _FLOAT * workload.optimizer_slots * max(updated, 0)
    optimizer += _FLOAT * workload.averaged * max(updated, 0)

    sizes = [(count, *_block_bytes(workload, kind.block, layout, operand, on_cpu)) for count, kind in held.kinds]
    whole_block, kept_block = (sum(size[0] * size[at] for size in sizes) / held.layers for at in (1, 2))
    in_flight = min(layout.pp - stage + (layout.pp - 1) / layout.virtual_pp * (layout.virtual_pp > 1), micro_batches)
    spared = min(layout.no_recompute_layers, held.layers)  # As if all lay on this stage.
    kept = spared * whole_block + (held.layers - spared) * kept_block
    activations = tokens * in_flight * kept
    # A block's backward pass holds what it recomputes, and a few more tensors for a moment.
    recomputed = max(whole - kept for _, whole, kept in sizes) * (spared < held.layers)
    in_block = tokens * (recomputed + max(_passing_bytes(kind.block, layout, operand) for _, kind in held.kinds))
    in_loss = _loss_bytes(workload, layout, operand, on_cpu) if is_last else 0
    # Without half weights, an accelerator keeps a half-precision copy of each that a backward pass will need.
    is_cast = not on_cpu and operand < stored and (layout.stage, layout.recompute) != (3, "full")
    copies = stored * held.two_units * gathers + is_cast * operand * total.matrices
    # Stage 2 lets two buckets of unsharded gradients be on their way, and stage 3 one. Another is being filled.
    travelling = _FLOAT * min(total.trained, held.largest_bucket * {2: 2, 3: 1}.get(layout.stage, 0))
    filling = _FLOAT * held.largest_bucket * (layout.stage >= 2)

    # The first micro-batch frees its activations while the gradients appear.
    in_passes = activations + max(in_block, in_loss) + (gradients + travelling) * (micro_batches > 1)
    # Stage 1's shards of the sums arrive beside the unsharded gradients.
    arriving = _FLOAT * (shard - unsharded) * (layout.stage == 1)
    at_end = gradients + max(in_block + travelling + filling, arriving)
    buffers = copies + travelling + max(in_block + filling, in_loss, arriving)
    peak = weights + optimizer + copies + max(in_passes, at_end)
    return Memory(*(round(size) for size in (weights, gradients, optimizer, activations, buffers, peak)))


def _loss_bytes(workload: Workload, layout: Layout, operand: int, on_cpu: bool) -> float:
    """A chunk of logits, the head's gradient, and the hidden states with theirs."""
    tokens, width, rows = layout.tokens(workload), workload.block.width, workload.vocabulary / layout.mp
    chunks = math.ceil(tokens / (workload.loss_chunk or default_chunk_size(on_cpu, _head_is_trained(workload))))
    logits, gradient = rows * tokens / chunks, rows * width * _head_is_trained(workload)
    states: float = tokens * width * (3 * _FLOAT + operand)
    states += 4 * _FLOAT * tokens * workload.masked_logits  # With their bias, their softmax and its gradient.
    if on_cpu:
        return states + _FLOAT * (logits + gradient)
    # First the logits and their softmax; then that, rounded, and this chunk's term of the gradient, in both types.
    moments = 2 * _FLOAT * logits, operand * logits + (_FLOAT + operand % _FLOAT) * gradient
    return states + max(moments) + _FLOAT * gradient * (chunks > 1)


def _stored_bytes(workload: Workload) -> int:
    """Of a matrix's element, as the model uses it and as it is gathered."""
    return 2 if workload.half_weights else _FLOAT


def _exchanged_width(block: BlockSpec, layout: Layout) -> float:
    """Of q, k and v under context parallelism, where a key-value head may go to several ranks."""
    return (block.heads // layout.mp + 2 * math.lcm(block.kv_heads // layout.mp, layout.cp)) * block.head_dim


def _passing_bytes(block: BlockSpec, layout: Layout, operand: int) -> float:
    """For each token, the gradients within an MLP's backward pass."""
    copies, routed = (block.experts.per_token, block.experts.ffn_width) if block.experts else (1, 0)
    ffn = max(block.ffn_width, copies * routed) * (2 if block.gated else 1) / layout.mp
    return 2 * _FLOAT * block.width * copies + (_FLOAT + operand) * ffn


def _block_bytes(
    workload: Workload, block: BlockSpec, layout: Layout, operand: int, on_cpu: bool
) -> tuple[float, float]:
    """For each token: all that a block's backward pass needs, and what of it is kept from the forward pass."""
    along = layout.mp if layout.sequence_parallel else 1
    residual = _FLOAT * block.width / along
    # The CPU's kernels compute a norm's and an activation's result again, unless an exchange has handed it on.
    remade = on_cpu and workload.dtype != "float16"
    normed = 0 if remade and layout.mp == 1 else operand * block.width
    masks = 0 if on_cpu or not block.residual_dropout else 2 * block.width / along
    qkv, attended = operand * sum(block.qkv_widths) / layout.mp, operand * block.qkv_widths[0] / layout.mp
    scores = workload.stores_attention_scores * 2 * _FLOAT * block.heads * workload.length / layout.mp
    mlp = operand * block.ffn_width * (2 + block.gated - remade) / layout.mp
    if experts := block.experts:  # Each copy of a token has an input and a result. The router works in float32.
        hidden = experts.ffn_width * (2 + block.gated - remade) / layout.mp
        mlp += experts.per_token * operand * (2 * block.width + hidden) + 2 * _FLOAT * experts.count / along
        mlp += _FLOAT * block.width / along * (not remade or operand < _FLOAT) - normed * (not block.ffn_width)
    if layout.cp > 1:  # Attention's output is kept by head and by position.
        qkv, attended = operand * _exchanged_width(block, layout), 2 * attended
    whole = 2 * (residual + normed) + masks + qkv + attended + scores + mlp
    dropped = {None: 0, "core_attn": scores, "full_attn": qkv + attended + scores, "full": whole - residual}
    return whole, whole - dropped[layout.recompute]


# How long a step takes: matmuls, the pipeline's bubble, the update, and the traffic that they do not hide.


@dataclass(frozen=True)
class Hardware:
    on_cpu: bool
    flops: float
    """That one device sustains in a model's matmuls."""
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
    bytes_by_axis: dict[str, int]
    hidden: float
    """The part of the traffic's time that passes behind computation."""


class _Traffic:
    """What one rank sends in a step."""

    def __init__(self, layout: Layout, hardware: Hardware) -> None:
        self._hardware, self.sent, self.seconds, self.exposed = hardware, dict.fromkeys(axes.AXES, 0.0), 0.0, 0.0
        # Fleet orders ranks as dp, pp, sharding, cp, mp, with mp's next to each other.
        order = ("mp", "cp", "sharding", "pp", "dp")
        spans = list(itertools.accumulate((getattr(layout, axis) for axis in order), operator.mul))
        self.leaving_node = {
            axis
            for axis, span in zip(order, spans, strict=True)
            if spans[-1] > hardware.per_node and hardware.per_node % span
        }
        # Its ranks are neighbours among those of sharding, and then of dp.
        reach = layout.mp * layout.cp * layout.ep * (layout.pp if layout.ep > layout.sharding else 1)
        if spans[-1] > hardware.per_node and hardware.per_node % reach:
            self.leaving_node.add("ep")

    def send(self, axis: str, size: float, messages: float, behind: float = 0, unhidden: float = 0) -> None:
        """It runs beside `behind` seconds of computation, except for the share `unhidden`, which has none."""
        if not size:
            return
        hardware = self._hardware
        bandwidth = hardware.between_bandwidth if axis in self.leaving_node else hardware.inside_bandwidth
        seconds = size / bandwidth + messages * hardware.latency
        self.sent[axis] += size
        self.seconds += seconds
        # A CPU rank copies its messages with the core that would compute.
        self.exposed += seconds if hardware.on_cpu else max(seconds * unhidden, seconds - behind)


class _Passes(NamedTuple):
    """Seconds of one micro-batch on one stage."""

    forward: float
    backward: float
    weight_gradients: float
    """The part of `backward` in the blocks' matmuls for them."""


def estimate_time(workload: Workload, layout: Layout, hardware: Hardware) -> Timing:
    # The last stage has the head, and the second, if it is not the last, has two neighbours.
    stages = {0, min(1, layout.pp - 1), layout.pp - 1}
    found = [_step_of_stage(workload, layout, hardware, stage) for stage in stages]
    seconds, slowest = max(found, key=lambda pair: pair[0])
    sent = {axis: round(max(traffic.sent[axis] for _, traffic in found)) for axis in axes.AXES}
    between = sum(sent[axis] for axis in slowest.leaving_node)
    idle, hidden = _idle(workload, layout), 1 - slowest.exposed / slowest.seconds if slowest.seconds else 0.0
    return Timing(seconds, idle / (1 + idle), sum(sent.values()) - between, between, sent, hidden)


def _idle(workload: Workload, layout: Layout) -> float:
    return (layout.pp - 1) / (layout.virtual_pp * layout.micro_batches(workload.global_batch))


def _step_of_stage(workload: Workload, layout: Layout, hardware: Hardware, stage: int) -> tuple[float, _Traffic]:
    held, traffic = holding(workload, layout, stage), _Traffic(layout, hardware)
    passes = _passes(workload, layout, hardware, stage)
    _send_activations(traffic, workload, layout, stage, passes)
    computing = layout.micro_batches(workload.global_batch) * (passes.forward + passes.backward)
    bubble = (computing + traffic.exposed) * _idle(workload, layout)
    _send_weights(traffic, workload, layout, held, passes)
    if workload.tied and workload.tied.trained and layout.pp > 1 and stage in (0, layout.pp - 1):
        traffic.send("pp", _FLOAT * workload.tied.size / layout.mp, 2)
    _send_experts(traffic, workload, layout, held, passes)
    updated = held.total.trained / layout.sharding + held.experts.trained / layout.expert_shards
    touched = _FLOAT * updated * (4 + 2 * workload.optimizer_slots)
    return computing + bubble + traffic.exposed + touched / hardware.memory_bandwidth, traffic


def _recomputed(workload: Workload, layout: Layout) -> float:
    """The share of the blocks."""
    return 1 - layout.no_recompute_layers / workload.layers if layout.recompute else 0


def _passes(workload: Workload, layout: Layout, hardware: Hardware, stage: int) -> _Passes:
    held, block, tokens = holding(workload, layout, stage), workload.block, layout.tokens(workload)
    product = TRAINING_FLOPS_PER_PRODUCT / 3 / hardware.flops
    pairs = layout.micro_batch * sum(count * pairs_in_row(kind.block, workload.length) for count, kind in held.kinds)
    attention = block_products(block, 0, pairs) / (layout.mp * layout.cp) * product
    blocks = tokens * held.active.matrices * product + attention
    outputs = workload.vocabulary + workload.masked_logits
    head = (stage == layout.pp - 1) * tokens * block.width * outputs / layout.mp * product
    # A frozen weight needs no matmul for its gradient.
    weight_gradients = tokens * held.active.trained * product
    again = _recomputed(workload, layout) * (layout.recompute == "full")
    backward = (1 + again) * blocks + attention + weight_gradients + head * (1 + _head_is_trained(workload))
    # Each pass reads the weights, and norms and sums, which mp does not split, read the hidden state four times.
    unsplit = 4 * _FLOAT * tokens * block.width * held.layers / (layout.mp if layout.sequence_parallel else 1)
    reading = (
        _stored_bytes(workload) * (held.total.matrices + held.experts.matrices) + unsplit
    ) / hardware.memory_bandwidth
    accumulating = 2 * _FLOAT * (held.total.trained + held.experts.trained) / hardware.memory_bandwidth
    return _Passes(blocks + head + reading, backward + (2 + again) * reading + accumulating, weight_gradients)


def _send_activations(traffic: _Traffic, workload: Workload, layout: Layout, stage: int, passes: _Passes) -> None:
    """As "Messages" in docs/parallelism.md lists them."""
    count, held = layout.micro_batches(workload.global_batch), holding(workload, layout, stage)
    layers, sparse = held.layers, [(number, kind.block) for number, kind in held.kinds if kind.block.experts]
    state = layout.tokens(workload) * workload.block.width * (_FLOAT if workload.dtype == "float32" else 2)
    ends = (stage == 0) + (stage == layout.pp - 1)

    again = _recomputed(workload, layout) * {"full": 2, "full_attn": 1}.get(layout.recompute or "", 0)
    beside_matmuls = layers * (1 if layout.sequence_parallel else 2)
    blocking = layers * (4 + again + workload.adapter_ranks / workload.block.width) - beside_matmuls
    passes_of_mlp = 2 + _recomputed(workload, layout) * (layout.recompute == "full")
    blocking += passes_of_mlp * sum(number for number, block in sparse if block.ffn_width)  # Their shared experts'.
    blocking += ends * bool(workload.vocabulary) * (1.5 if layout.sequence_parallel else 1)
    blocking -= stage == 0 and not any(weight.trained for weight in workload.embedding_weights)  # It needs no gradient.
    size, messages = count * 2 * _ring(layout.mp) * state, count * (2 if layout.sequence_parallel else 1)
    traffic.send("mp", blocking * size, blocking * messages)
    # About half of a block's weights are in column layers.
    traffic.send("mp", beside_matmuls * size, beside_matmuls * messages, count * passes.weight_gradients / 2)

    if layout.cp > 1:
        block, trips = workload.block, count * layers * (2 + _recomputed(workload, layout))
        widening = 2 if workload.adapts_qkv and workload.dtype != "float32" else 1
        by_head = (widening * _exchanged_width(block, layout) + block.qkv_widths[0] / layout.mp) / block.width
        # The last block's output is gathered, and its gradient scattered, in float32.
        joined = 2 * count * (stage == layout.pp - 1) * _FLOAT * layout.tokens(workload) * layout.cp * block.width
        traffic.send("cp", _ring(layout.cp) * (trips * by_head * state + joined), 2 * trips)

    copies = sum(number * block.experts.per_token for number, block in sparse if block.experts)
    trips = 2 * passes_of_mlp * count
    traffic.send("ep", trips * copies * state * _ring(layout.ep), trips * sum(number for number, _ in sparse))

    messages = count * (2 * layout.virtual_pp - ends)
    size = messages * state / (layout.mp if layout.sequence_parallel else 1)
    unhidden = min(1, layout.pp / count) if layout.virtual_pp > 1 else 0.5
    traffic.send("pp", size, messages, count * (passes.forward + passes.backward), unhidden)


def _send_weights(traffic: _Traffic, workload: Workload, layout: Layout, held: Holding, passes: _Passes) -> None:
    """Gradients travel in float32 during a backward pass, and weights as they are stored during a forward pass."""
    count, total, ring = layout.micro_batches(workload.global_batch), held.total, _ring(layout.sharding)
    buckets, stored = held.layers + 2 if layout.stage == 3 else _BUCKETS, _stored_bytes(workload)
    # Nothing hides the last bucket's gradients, or the first bucket's weights.
    first = max(held.embedding.trained / (total.trained or 1), 1 / buckets)
    reductions = count if layout.stage >= 2 else 1
    scattered, backward = ring * _FLOAT * total.trained, passes.backward
    if layout.stage == 3:
        gathered = ring * stored * total.matrices
        first_unit = max(held.embedding.matrices / total.matrices, 1 / buckets)
        traffic.send("sharding", count * gathered, count * buckets, count * passes.forward, first_unit)
        # The backward pass gathers again, on the same link. An embedding's needs no weight.
        both = scattered + ring * stored * (total.matrices - held.embedding.matrices + _tied_size(workload, layout))
        traffic.send("sharding", count * both, 2 * count * buckets, count * backward, first * scattered / both)
    else:
        traffic.send("sharding", ring * stored * total.trained, buckets, passes.forward, first)
        traffic.send("sharding", reductions * scattered, reductions * buckets, reductions * backward, first)
    traffic.send("sharding", 2 * ring * _FLOAT * total.trained_vectors, 1)
    if layout.sequence_parallel:  # Each rank has only its positions' term of an unsplit weight's gradient.
        weights = ((number, one) for number, kind in held.kinds for one in kind.weights)
        unsplit = sum(number * one.size for number, one in weights if one.trained and not one.split)
        traffic.send("mp", 2 * _ring(layout.mp) * _FLOAT * unsplit / layout.sharding, 1)
    summed = _FLOAT * (total.trained / layout.sharding + total.trained_vectors)
    if layout.sharding == 1:
        traffic.send("dp", 2 * _ring(layout.dp * layout.cp) * summed, buckets, backward, first)
    else:  # A shard's replicas sum it after the last pass.
        traffic.send("dp", 2 * _ring(layout.dp * layout.cp) * summed, 1)


def _send_experts(traffic: _Traffic, workload: Workload, layout: Layout, held: Holding, passes: _Passes) -> None:
    """As `_send_weights`, among the ranks that hold the same experts."""
    count, own, shards = layout.micro_batches(workload.global_batch), held.experts, layout.expert_shards
    reductions = count if layout.stage >= 2 else 1
    gathered = _stored_bytes(workload) * (2 * count * own.matrices if layout.stage == 3 else own.trained)
    behind = reductions * passes.backward + (count if layout.stage == 3 else 1) * passes.forward
    # The other weights' traffic has the first call on that time.
    spare = max(behind - traffic.seconds + traffic.exposed, 0)
    traffic.send("sharding", _ring(shards) * (gathered + reductions * _FLOAT * own.trained), 3 * held.layers, spare)
    replicas = layout.dp * layout.cp * layout.sharding // (layout.ep * shards)
    traffic.send("dp", 2 * _ring(replicas) * _FLOAT * own.trained / shards, held.layers, spare * (shards == 1))


def _tied_size(workload: Workload, layout: Layout) -> float:
    return workload.tied.size / layout.mp if workload.tied else 0


def _head_is_trained(workload: Workload) -> bool:
    return (workload.tied or workload.head_weights[-1]).trained


def _ring(ranks: int) -> float:
    """The part of a tensor that each rank sends to scatter or to gather it."""
    return (ranks - 1) / ranks
