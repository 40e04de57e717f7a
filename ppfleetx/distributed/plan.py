"""The declaration of how a model may be split."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Plan:
    """Names sublayers of `module.model` by structural name, where `*` stands for one part: `layers.*.mlp.up`."""

    column: Sequence[str] = ()
    """Linear layers split by output feature. Their output stays split."""

    row: Sequence[str] = ()
    """Linear layers split by input feature. They take a split input, and their output is whole."""

    vocabulary: Sequence[str] = ()
    """Embeddings and output heads split by token. The degree need not divide the vocabulary."""

    sections: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For a column layer that joins several projections, such as q, k and v: their widths. Each is split alone."""

    divisible: Mapping[str, int] = field(default_factory=dict)
    """Counts that `mp_degree` must divide, such as attention heads, by the name that an error should give."""

    partial: Sequence[str] = ()
    """Layers with whole weights that run between a column and a row layer, such as a norm of each attention head."""

    sequence: Sequence[str] = ()
    """Consecutive blocks, each taking and returning [batch, length, width], that `sequence_parallel` may split."""

    stages: Sequence[str] = ()
    """The units of a pipeline, in the order in which they run. Each passes one tensor to the next."""

    head: Sequence[str] = ()
    """Layers that `loss_from_output` calls. They live on the last pipeline stage."""
