"""What is to be trained, as the sizes that memory and time follow from."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ppfleetx.config import Config
from ppfleetx.config.derived import is_derived, value_at
from ppfleetx.distributed.plan import find_layers
from ppfleetx.errors import ConfigError
from ppfleetx.models.common.blocks import BlockSpec
from ppfleetx.models.common.lora import LoraLinear
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.vit.model import ViTSpec
from ppfleetx.ops.precision import HALF_TYPES, KINDS

PLANNED_MODULES: tuple[str, ...] = ("CausalLMModule", "GPTModule", "GeneralClsModule", "MaskedLMModule", "ErnieModule")
PLANNED_MODULES += ("SequenceClassificationModule", "ErnieSeqClsModule", "GPTFinetuneModule")
_OPTIMIZER_SLOTS = {"SGD": 0, "Momentum": 1}  # Muon has one for its matrices, so its estimate is an upper bound.


class Weight(NamedTuple):
    size: int
    split: bool
    """By tensor parallelism."""
    trained: bool
    matrix: bool
    """Only these are kept in half precision, and sharded."""
    expert: bool = False


class Layer(NamedTuple):
    block: BlockSpec
    weights: tuple[Weight, ...]


@dataclass(frozen=True)
class Workload:
    kinds: tuple[Layer, ...]
    """The layers that differ, such as dense and sparse ones."""
    layer_kinds: tuple[int, ...]
    """For each layer, its index in `kinds`."""
    length: int
    vocabulary: int
    """0 for a model whose output is small."""
    masked_logits: float
    """An encoder's, for each token of a row. Every tensor-parallel rank has them all."""
    embedding_weights: tuple[Weight, ...]
    head_weights: tuple[Weight, ...]
    tied: Weight | None
    """One of the embeddings' weights, if the head uses it too."""
    adapter_ranks: float
    """The sum of the ranks of a block's LoRA adapters, as a mean over the blocks."""
    adapts_qkv: bool
    """If so, q, k and v leave their layer in float32."""
    divisible: tuple[int, ...]
    """What `mp_degree` must divide."""
    global_batch: int
    dtype: str
    half_weights: bool
    """Whether matrices are stored in `dtype`, the trained ones beside float32 masters."""
    optimizer_slots: int
    averaged: bool
    """Whether `Engine.ema_decay` keeps another copy of the trained weights."""
    loss_chunk: int | None
    stores_attention_scores: bool
    offload: bool
    has_sampler_batch: bool
    """Whether the config writes a rank's batch in its sampler, which another layout must unset."""
    has_no_recompute_layers: bool

    @property
    def block(self) -> BlockSpec:
        """For the sizes that all layers share."""
        return self.kinds[0].block

    @property
    def layers(self) -> int:
        return len(self.layer_kinds)

    @property
    def experts(self) -> int:
        """What `ep_degree` must divide."""
        return math.gcd(*(kind.block.experts.count for kind in self.kinds if kind.block.experts)) or 1

    @property
    def parameters(self) -> int:
        ends = sum(weight.size for weight in (*self.embedding_weights, *self.head_weights))
        return ends + sum(weight.size for kind in self.layer_kinds for weight in self.kinds[kind].weights)


def describe(config: Config, module: Any) -> Workload:
    """`module` is a built-in one that no engine has taken yet."""
    model, plan = module.model, module.parallel_plan()
    split = {id(layer.weight) for layer in find_layers(model, plan.row, "row").values()}  # Their biases stay whole.
    for layer in find_layers(model, [*plan.column, *plan.vocabulary], "column").values():
        split |= {id(parameter) for parameter in layer.parameters()}
    stacks = find_layers(model, plan.experts, "experts").values()
    experts = {id(parameter) for layer in stacks for parameter in layer.parameters()}
    split |= experts - {id(layer.down.bias) for layer in stacks}

    def weights(*layers: Any) -> dict[int, Weight]:
        found = (parameter for layer in layers for parameter in layer.parameters())
        return {
            id(one): Weight(math.prod(one.shape), id(one) in split, one.trainable, one.ndim >= 2, id(one) in experts)
            for one in found
        }

    tower = [] if getattr(model, "vision", None) is None else [model.vision]
    first, last = weights(model.embeddings, *tower), weights(*find_layers(model, plan.head, "head").values())
    is_language = isinstance(model.spec, LanguageSpec)
    precision = config.Engine.mix_precision
    adapters = [layer for layer in model.layers.sublayers() if isinstance(layer, LoraLinear)]
    sampler = (config.Data.get("Train") or {}).get("sampler") or {}
    layers = [Layer(model.spec.block(at), tuple(weights(one).values())) for at, one in enumerate(model.layers)]
    kinds = tuple(dict.fromkeys(layers))
    return Workload(
        kinds=kinds,
        layer_kinds=tuple(map(kinds.index, layers)),
        length=model.spec.grid**2 + 1 if isinstance(model.spec, ViTSpec) else _length(config, model.spec),
        vocabulary=model.spec.vocab_size if is_language else 0,
        masked_logits=_masked_logits(config, model.spec),
        embedding_weights=tuple(first.values()),
        head_weights=tuple(weight for key, weight in last.items() if key not in first),
        tied=next((weight for key, weight in last.items() if key in first), None),
        adapter_ranks=sum(one.rank * len(one.sections) for one in adapters) / len(layers),
        adapts_qkv=any(isinstance(getattr(layer, "qkv", None), LoraLinear) for layer in model.layers.sublayers()),
        divisible=tuple(plan.divisible.values()),
        global_batch=config.Global.global_batch_size,
        dtype=precision.dtype if precision.enable else "float32",
        half_weights=_has_half_weights(config, module),
        optimizer_slots=_OPTIMIZER_SLOTS.get(config.Optimizer.name if config.Optimizer else "", 2),
        averaged=config.Engine.ema_decay is not None,
        loss_chunk=config.Model.get("loss_chunk_size"),
        stores_attention_scores=config.Model.get("attn_implementation") == "eager",
        offload=config.Distributed.sharding.sharding_offload,
        has_sampler_batch=bool(sampler.get("batch_size")) and not is_derived(config, "Data.Train.sampler.batch_size"),
        has_no_recompute_layers=bool(config.Model.get("no_recompute_layers")),
    )


def check_plannable(config: Config) -> None:
    if config.Model.get("module") not in PLANNED_MODULES:
        raise ConfigError(
            f"The planner knows the activations of {', '.join(PLANNED_MODULES)}, and not those of Model.module: "
            f"{config.Model.get('module')}. Plan one of those with the same sizes."
        )


def _has_half_weights(config: Config, module: Any) -> bool:
    """As `half_weights.dtype_for` decides, but for the config's device and not for this process's."""
    precision = config.Engine.mix_precision
    is_emulated = config.Global.device == "cpu" and precision.dtype == "float16"
    is_half = precision.enable and precision.level == "O2" and precision.dtype in HALF_TYPES and not is_emulated
    multiplies_in_half = KINDS["product"].isdisjoint(precision.custom_black_list or ())
    return bool(getattr(module, "half_weights", False) and is_half and multiplies_in_half)


def _masked_logits(config: Config, spec: Any) -> float:
    share = value_at(config, "Data.Train.dataset.masked_lm_prob") or 1.0
    return share * spec.vocab_size if getattr(spec, "masked_lm", False) else 0.0


def _length(config: Config, spec: LanguageSpec) -> int:
    dataset = (config.Data.get("Train") or {}).get("dataset") or {}
    return int(min(dataset.get("max_seq_len") or spec.max_positions, spec.max_positions))
