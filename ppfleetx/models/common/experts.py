"""Mixtures of experts: the MLP of a sparse layer, and the options of a family that has such layers."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import paddle
from paddle import nn

from ppfleetx import ops
from ppfleetx.distributed.expert.routing import Router
from ppfleetx.distributed.plan import Plan
from ppfleetx.errors import ConfigError
from ppfleetx.models.common.blocks import MLP, BlockSpec, Context, ExpertSpec, normal
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.hf.config_json import PublishedConfig
from ppfleetx.ops.layers import Experts

_BALANCING = ("router_aux_loss_coef", "router_bias_update_rate")


class SparseMLP(nn.Layer):
    """The shared experts, which take every token, are one MLP as wide as all of them."""

    takes_context = True

    def __init__(self, spec: BlockSpec, index: int) -> None:
        super().__init__()
        experts = spec.experts
        assert experts is not None
        self.router = Router(
            spec.width,
            experts.count,
            experts.per_token,
            label=index,
            normalize=experts.normalize,
            bias=experts.router_bias,
            loss_coefficient=experts.loss_coefficient,
            bias_rate=experts.bias_rate,
            weight_attr=normal(spec.init_std),
        )
        options = spec.activation, spec.gated, spec.mlp_bias, normal(spec.init_std), normal(spec.output_init_std)
        self.experts = Experts(experts.count, spec.width, experts.ffn_width, *options)
        self.shared = MLP(spec) if spec.ffn_width else None

    def forward(self, hidden: paddle.Tensor, context: Context) -> paddle.Tensor:
        mixed = self.experts(hidden, *self.router(hidden, context.rows))
        return mixed if self.shared is None else ops.add(mixed, self.shared(hidden))


@dataclass(frozen=True, kw_only=True)
class WithExperts(LanguageSpec):
    """Put it before the dense family among a class's bases. `ExpertKeys` says what the fields mean."""

    training_only = LanguageSpec.training_only | set(_BALANCING)
    layer_lists = ("dense_layers",)
    has_router_bias: ClassVar[bool] = False

    num_experts: int = 8
    num_experts_per_tok: int = 2
    moe_ffn_hidden_size: int | None = None
    num_shared_experts: int = 0
    dense_layers: tuple[int, ...] = ()
    norm_topk_prob: bool = True
    router_aux_loss_coef: float = 0.01
    router_bias_update_rate: float = 0.0

    @property
    def expert_width(self) -> int:
        return self.moe_ffn_hidden_size or self.ffn_hidden_size

    @property
    def sparse_layers(self) -> list[int]:
        return [index for index in range(self.num_layers) if self.num_experts and index not in self.dense_layers]

    def overridden(self, values: Mapping[str, Any]) -> LanguageSpec:
        spec: Any = super().overridden(values)
        if not spec.num_experts and (idle := values.keys() & _FIELDS - {"num_experts"}):
            raise ConfigError(f"Model.{min(idle)} needs experts. Set Model.num_experts, or remove the key.")
        return spec

    def architecture(self) -> dict[str, Any]:
        return super().architecture() | {"moe_ffn_hidden_size": self.expert_width if self.num_experts else None}

    def check(self) -> None:
        if self.router_bias_update_rate and not self.has_router_bias:
            raise ConfigError(
                f"Model.router_bias_update_rate moves a bias that {self.name}'s routers do not have. "
                "Use Model.router_aux_loss_coef, or a family with that bias: Ernie4.5-MoE or GPT."
            )
        super().check()
        if not self.num_experts and type(self).num_experts:
            raise ConfigError(
                f"{self.name} needs Model.num_experts of 1 or more. Or name a dense family as Model.name."
            )
        if 0 < self.num_experts < self.num_experts_per_tok:
            raise ConfigError(
                f"Model.num_experts_per_tok ({self.num_experts_per_tok}) must be at most Model.num_experts "
                f"({self.num_experts})."
            )

    def block(self, index: int = 0) -> BlockSpec:
        block = super().block(index)
        if not self.num_experts or index in self.dense_layers:
            return block
        experts = ExpertSpec(
            count=self.num_experts,
            per_token=self.num_experts_per_tok,
            ffn_width=self.expert_width,
            normalize=self.norm_topk_prob,
            router_bias=self.has_router_bias,
            loss_coefficient=self.router_aux_loss_coef / max(len(self.sparse_layers), 1),
            bias_rate=self.router_bias_update_rate,
        )
        return dataclasses.replace(block, experts=experts, ffn_width=self.num_shared_experts * self.expert_width)

    def build_mlp(self, index: int) -> nn.Layer:
        block = self.block(index)
        return super().build_mlp(index) if block.experts is None else SparseMLP(block, index)

    def plan(self) -> Plan:
        plan, sparse = super().plan(), self.sparse_layers
        if not sparse:
            return plan
        block = self.block(sparse[0])
        mlps = {"layers.*.mlp": self.ffn_hidden_size} if len(sparse) < self.num_layers else {}
        divisible = {key: count for key, count in plan.divisible.items() if mlps or key != "Model.ffn_hidden_size"}
        divisible["Model.moe_ffn_hidden_size" if self.moe_ffn_hidden_size else "Model.ffn_hidden_size"] = (
            self.expert_width
        )
        mlps |= {"layers.*.mlp.shared": block.ffn_width} if block.ffn_width else {}
        sections = {name: widths for name, widths in plan.sections.items() if name != "layers.*.mlp.up"}
        return dataclasses.replace(
            plan,
            column=[*(name for name in plan.column if name != "layers.*.mlp.up"), *(f"{mlp}.up" for mlp in mlps)],
            row=[*(name for name in plan.row if name != "layers.*.mlp.down"), *(f"{mlp}.down" for mlp in mlps)],
            sections=sections | {f"{mlp}.up": (width, width) for mlp, width in mlps.items() if block.gated},
            divisible=divisible,
            experts=["layers.*.mlp.experts"],
        )

    @classmethod
    def read_balancing(cls, config: PublishedConfig) -> dict[str, float]:
        """Transformers adds its balance loss only under `output_router_logits`."""
        published = config.not_negative("router_aux_loss_coef", 0.001)
        is_on = config.switch("output_router_logits", False)
        config.carry(router_aux_loss_coef=published, output_router_logits=is_on)
        defaults = zip(_BALANCING, (published * is_on, 0.0), strict=True)
        return {key: config.not_negative(f"ppfleetx_{key}", default) for key, default in defaults}

    def write_balancing(self) -> dict[str, float]:
        """Under names of our own: with `output_router_logits`, transformers would add the loss in evaluation too."""
        published = self.carried.get("router_aux_loss_coef", 0.0) * self.carried.get("output_router_logits", False)
        defaults = zip(_BALANCING, (published, 0.0), strict=True)
        return {f"ppfleetx_{key}": getattr(self, key) for key, default in defaults if getattr(self, key) != default}


_FIELDS = {field.name for field in dataclasses.fields(WithExperts)} - {
    field.name for field in dataclasses.fields(LanguageSpec)
}
