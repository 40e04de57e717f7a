"""The operations that models are built from. Each has one signature, and picks its kernel by device and precision."""

from ppfleetx.ops.attention_ops import attention, cached_attention, fuses_decoding, rotary, self_attention
from ppfleetx.ops.functional import add, dropout, glu, linear, swiglu, to_float32
from ppfleetx.ops.loss import VocabularyShard
from ppfleetx.ops.mixed_precision import autocast, check_precision, once, recompute
from ppfleetx.ops.optimizer_ops import adamw_, has_fused_adamw, sum_of_squares
from ppfleetx.ops.precision import direct_gradients, weights_changed

__all__ = [
    "VocabularyShard",
    "adamw_",
    "add",
    "attention",
    "autocast",
    "cached_attention",
    "check_precision",
    "direct_gradients",
    "dropout",
    "fuses_decoding",
    "glu",
    "has_fused_adamw",
    "linear",
    "once",
    "recompute",
    "rotary",
    "self_attention",
    "sum_of_squares",
    "swiglu",
    "to_float32",
    "weights_changed",
]
