"""The keys of the sections `Generation`, `Export`, `Inference` and `Offline_Eval`."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from ppfleetx.config.schema import limits
from ppfleetx.config.schema.section import Section


class GenerationKeys(Section):
    """How `GPTGenerationModule` and its export continue a prompt."""

    without_effect: ClassVar[dict[str, str]] = {
        "use_cache": "decoding always uses a cache",
        "use_topp_sampling": "top_p needs no operator of its own",
        "inference": "the same decoding serves a model and its export",
        "early_finish": "a text always ends at its end-of-text token",
        "bos_token_id": "a prompt is continued as it is",
        "pad_token_id": "short results are padded with the end-of-text token",
        "eos_token_id": "the end-of-text token comes from the model and its tokenizer",
    }

    max_dec_len: limits.Positions = Field(20, ge=1)
    """The most new tokens."""
    min_dec_len: int = Field(0, ge=0)
    """The end-of-text token is ruled out until there are this many."""
    decode_strategy: Literal["sampling", "greedy_search"] = "sampling"
    """Draw each token, or take the likeliest."""
    temperature: float = Field(1.0, ge=0, allow_inf_nan=False)
    """Divides the logits. 0 is greedy."""
    top_k: int = Field(0, ge=0)
    """Draw from this many of the likeliest tokens. 0 is all."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Draw from the fewest tokens that hold this much probability."""
    repetition_penalty: float = Field(1.0, gt=0, allow_inf_nan=False)
    """Above 1, tokens that have appeared become less likely."""
    num_return_sequences: limits.Copies = Field(1, ge=1)
    """Continuations of each prompt."""

    @model_validator(mode="after")
    def _check_lengths(self) -> GenerationKeys:
        if self.min_dec_len > self.max_dec_len:
            raise ValueError(f"min_dec_len ({self.min_dec_len}) must not exceed max_dec_len ({self.max_dec_len})")
        return self


class ExportKeys(Section):
    """What `ppfleetx export` writes, and where."""

    onnx: bool = False
    """Also write `model.onnx`. Needs the extra `onnx`."""
    output_dir: str | None = None
    """By default, `export` within `Engine.save_load.output_dir`."""


class InferenceKeys(Section):
    """What `ppfleetx inference` runs."""

    model_dir: str | None = None
    """An export, or the run folder that holds it. By default, where `ppfleetx export` writes."""
    # The next two are refused by InferenceEngine, not here, so that a recipe that has them still trains and exports.
    mp_degree: int | None = Field(None, ge=1)
    """Must be 1: an export is one unsharded model."""
    TensorRT: dict[str, Any] | None = None
    """Refused. Export to ONNX to use TensorRT."""


class OfflineEvalKeys(Section):
    """What `GPTEvalModule` scores."""

    without_effect: ClassVar[dict[str, str]] = {"logging_freq": "Engine.logging_freq sets how often progress is logged"}

    eval_path: str
    """A text file, or for `cloze_eval` JSON Lines with a `text` in each row."""
    cloze_eval: bool = False
    """Measure how often the last word of a row is predicted, in place of perplexity."""
    overlapping_eval: int | None = Field(32, ge=1)
    """How many tokens each window moves on by. Null is a full window."""
    batch_size: limits.Batch = Field(8, ge=1)
    """Windows or rows in a batch."""
    max_seq_len: limits.Positions = Field(1024, ge=1)
    """Tokens in a window."""
    detokenize: bool | None = None
    """Undo WikiText's spaces around punctuation. By default, if the file has its ` @-@ `."""

    @model_validator(mode="after")
    def _check_stride(self) -> OfflineEvalKeys:
        if not self.cloze_eval and (self.overlapping_eval or 0) > self.max_seq_len:
            raise ValueError(
                f"overlapping_eval ({self.overlapping_eval}) must not exceed max_seq_len ({self.max_seq_len}), "
                "or tokens between the windows would go unscored"
            )
        return self
