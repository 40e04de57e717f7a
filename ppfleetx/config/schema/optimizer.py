"""The keys of the `Optimizer` section: optimizers, learning-rate schedules and clipping."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ppfleetx.config.schema.section import Section

Decay = Annotated[float, Field(ge=0, lt=1)]
Length = Annotated[PositiveInt | None, BeforeValidator(lambda value: None if value == -1 else value)]


class ClipKeys(Section):
    """Gradient clipping. Without this section there is none."""

    without_effect: ClassVar[dict[str, str]] = {"multi_precision": "the norm is always taken in float32"}

    name: Literal["ClipGradByGlobalNorm"] = "ClipGradByGlobalNorm"
    """Scales all gradients alike, by their global norm."""
    clip_norm: NonNegativeFloat = 1.0
    """The largest norm. 0 turns clipping off."""


class GroupKeys(Section):
    """Weights with a decay or a rate of their own. Where groups overlap, the later one counts."""

    match: str | list[str]
    """Names within the model, where `*` stands for any text: `embeddings.*`, `*norm*` or `*.bias`."""
    weight_decay: NonNegativeFloat | None = None
    """In place of the optimizer's."""
    lr_scale: NonNegativeFloat | None = None
    """Multiplies the schedule's rate."""


class OptimizerKeys(Section):
    """What every optimizer takes."""

    without_effect: ClassVar[dict[str, str]] = {"multi_precision": "the optimizer always updates float32 weights"}

    name: Any = "AdamW"
    """`AdamW`, `FusedAdamW` (AdamW without decay on biases and norms), `Muon`, `Adam`, `Momentum` or `SGD`."""
    lr: Any = None
    """A number, or a schedule."""
    grad_clip: ClipKeys | None = None
    groups: list[GroupKeys] | None = None
    """Decays and rates by name pattern."""
    tensor_fusion: bool | None = None
    """The older place of `Distributed.tensor_fusion`."""


class OwnOptimizerKeys(OptimizerKeys):
    model_config = ConfigDict(extra="allow")


class SGDKeys(OptimizerKeys):
    """Plain gradient descent."""

    weight_decay: NonNegativeFloat = 0.0
    """Adds this times the weight to its gradient."""


class MomentumKeys(SGDKeys):
    """Gradient descent with momentum."""

    momentum: Decay = 0.9
    """The decay of the velocity."""
    use_nesterov: bool = False
    """Use Nesterov's form."""


class AdamKeys(SGDKeys):
    """Adam."""

    beta1: Decay = 0.9
    """The decay of the first moment."""
    beta2: Decay = 0.999
    """The decay of the second moment."""
    epsilon: PositiveFloat = 1e-8
    """Added to the root of the second moment."""


class AdamWKeys(AdamKeys):
    """Adam with decoupled weight decay."""

    weight_decay: NonNegativeFloat = 0.01
    """Each update shrinks a weight by this times the learning rate."""


class MuonKeys(AdamWKeys):
    """Muon for the hidden matrices, and AdamW at the same rate for the rest. Biases and norms do not decay."""

    momentum: Decay = 0.95
    """The decay of the matrices' momentum."""
    nesterov: bool = True
    """Use Nesterov's form."""
    newton_schulz_steps: int = Field(5, ge=1, le=100)
    """Iterations that orthogonalise an update."""


class ScheduleKeys(Section):
    """What every schedule takes."""

    without_effect: ClassVar[dict[str, str]] = {"verbose": "every log line has the learning rate"}

    name: Any = None
    """A schedule below, or your own `LRScheduler`. Without a name the rate is constant."""
    run_mode: Literal["step", "epoch"] = "step"
    """Whether the schedule advances after each update or after each epoch. Its lengths are in that unit."""
    use_increments: bool = False
    """`CosineAnnealingWithWarmupDecay` then starts at 0, and not one update into its warm-up."""
    total_steps: Length = None
    """The run's updates. The engine fills it in."""
    epochs: Length = None
    """The run's epochs. The engine fills it in."""
    step_each_epoch: Length = None
    """Updates per epoch. The engine fills it in."""


class OwnScheduleKeys(ScheduleKeys):
    model_config = ConfigDict(extra="allow")
    without_effect: ClassVar[dict[str, str]] = {}


class ConstantKeys(ScheduleKeys):
    """A constant rate."""

    learning_rate: NonNegativeFloat = 0.001
    """The rate."""


class PeakKeys(ScheduleKeys):
    learning_rate: NonNegativeFloat
    """The highest rate."""


class WarmupCosineKeys(ScheduleKeys):
    """A straight line from 0 to `max_lr`, half a cosine to `min_lr` at `decay_steps`, then constant."""

    max_lr: NonNegativeFloat
    """The rate at the end of the warm-up."""
    min_lr: NonNegativeFloat = 0.0
    """The final rate."""
    warmup_rate: float = Field(0.0, ge=0, le=1)
    """The part of `decay_steps` that is warm-up."""
    decay_steps: PositiveInt | None = None
    """The update at which the rate reaches `min_lr`. By default the last."""

    @model_validator(mode="after")
    def _check_order(self) -> WarmupCosineKeys:
        if self.min_lr > self.max_lr:
            raise ValueError(f"min_lr ({self.min_lr:g}) must not exceed max_lr ({self.max_lr:g})")
        return self


class LinearKeys(PeakKeys):
    """A straight warm-up, then the line that falls from `learning_rate` at the run's start to 0 at its end."""

    warmup: NonNegativeInt | NonNegativeFloat = 0
    """Updates of warm-up, or with a decimal point the part of the run."""

    @field_validator("warmup", "decay", check_fields=False)
    @classmethod
    def _check_part(cls, length: float) -> float:
        if isinstance(length, float) and length > 1:
            raise ValueError("must be a part of the run up to 1.0, or a number of updates without a decimal point")
        return length


class WarmupStableDecayKeys(LinearKeys):
    """A straight warm-up, a constant rate, and a decay at the run's end."""

    decay: NonNegativeInt | NonNegativeFloat = 0.1
    """Updates of decay, or with a decimal point the part of the run."""
    decay_type: Literal["linear", "cosine", "1-sqrt"] = "linear"
    """The decay's shape."""
    min_lr: NonNegativeFloat = 0.0
    """The final rate."""


class ViTScheduleKeys(PeakKeys):
    """A straight warm-up, then a decay until the run's end."""

    decay_type: Literal["cosine", "linear"] = "cosine"
    """Half a cosine to 0, or a straight line to `linear_end`."""
    linear_end: NonNegativeFloat = 1e-5
    """The final rate of the linear decay."""
    warmup_steps: NonNegativeInt = 0
    """Updates of warm-up."""


class MultiStepKeys(PeakKeys):
    """A rate that is multiplied by `gamma` at each milestone."""

    milestones: list[PositiveInt]
    """Rising counts of updates, or of epochs with `run_mode: epoch`."""
    gamma: PositiveFloat = 0.1
    """The factor."""

    @field_validator("milestones")
    @classmethod
    def _check_rising(cls, milestones: list[int]) -> list[int]:
        if milestones != sorted(set(milestones)):
            raise ValueError("must rise")
        return milestones


class CosineKeys(PeakKeys):
    """A straight warm-up, then half a cosine to 0 at the last epoch's end."""

    update_unit: Literal["epoch", "step"] = "epoch"
    """Whether the rate changes once an epoch or with every update."""
    warmups: NonNegativeInt = 0
    """Epochs of warm-up."""


OPTIMIZERS: dict[str, type[OptimizerKeys]] = {
    "AdamW": AdamWKeys,
    "FusedAdamW": AdamWKeys,
    "Muon": MuonKeys,
    "Adam": AdamKeys,
    "Momentum": MomentumKeys,
    "SGD": SGDKeys,
}

SCHEDULES: dict[str, type[ScheduleKeys]] = {
    "CosineAnnealingWithWarmupDecay": WarmupCosineKeys,
    "LinearDecayWithWarmup": LinearKeys,
    "WarmupStableDecay": WarmupStableDecayKeys,
    "ViTLRScheduler": ViTScheduleKeys,
    "MultiStepDecay": MultiStepKeys,
    "CosineDecay": CosineKeys,
}
