"""Reading a Hugging Face config.json, so that no option in it goes unnoticed."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, NoReturn

from ppfleetx.config.schema import limits
from ppfleetx.data.formats.jsonl import read_object
from ppfleetx.errors import CheckpointError
from ppfleetx.log import notice

ACTIVATIONS = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}

# Keys that say nothing about what the model computes.
_DESCRIPTIVE = frozenset(
    """
    architectures model_type dtype torch_dtype transformers_version transformers.js_config use_cache return_dict
    bos_token_id eos_token_id pad_token_id sep_token_id unk_token_id decoder_start_token_id tokenizer_class
    id2label label2id num_labels problem_type task_specific_params finetuning_task prefix output_attentions
    output_hidden_states
    output_past output_scores torchscript use_bfloat16 tf_legacy_loss gradient_checkpointing is_decoder
    chunk_size_feed_forward attn_implementation unsloth_version unsloth_fixed max_length min_length do_sample
    early_stopping num_beams num_beam_groups diversity_penalty temperature top_k top_p typical_p repetition_penalty
    length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids num_return_sequences
    return_dict_in_generate remove_invalid_values
    """.split()  # noqa: SIM905
)
_LIMITS = {
    key: limit
    for keys, limit in [
        ("num_hidden_layers n_layer", limits.LAYERS),
        ("num_attention_heads num_key_value_heads n_head", limits.HEADS),
        ("hidden_size n_embd head_dim intermediate_size n_inner moe_intermediate_size num_channels", limits.WIDTH),
        ("vocab_size type_vocab_size task_type_vocab_size num_labels", limits.VOCABULARY),
        ("max_position_embeddings n_positions", limits.POSITIONS),
        ("num_experts num_local_experts moe_num_experts moe_num_shared_experts", limits.EXPERTS),
        ("image_size patch_size scale_factor", limits.PIXELS),
        ("r", limits.LORA_RANK),
    ]
    for key in keys.split()
}
_REQUIRED: Any = object()


class PublishedConfig:
    """The keys of one config.json. Each is taken once, and `finish` accounts for the rest."""

    def __init__(self, path: Path, values: dict[str, Any] | None = None) -> None:
        self.path = path
        self._left = read_object(path, CheckpointError) if values is None else values
        self._carried: dict[str, Any] = {}

    def assume(self, **defaults: Any) -> None:
        """The values that transformers gives to keys which the file lacks. A null stays."""
        self._left = defaults | self._left

    def carry(self, **values: Any) -> None:
        """Keys that were taken, and are to be written back as they came."""
        self._carried |= values

    def peek(self, key: str) -> Any:
        return self._left.get(key)

    def take(self, key: str, default: Any = None) -> Any:
        value = self._left.pop(key, None)
        if value is None and default is _REQUIRED:
            raise CheckpointError(f"{self.path} does not give {key}.")
        if type(value) is int and value > _LIMITS.get(key, value):
            self.wrong(key, value, f"at most {_LIMITS[key]}")
        return default if value is None else value

    def count(self, key: str, default: int = _REQUIRED) -> int:
        value = self.take(key, default)
        return value if type(value) is int and value > 0 else self.wrong(key, value, "a positive integer")

    def positive(self, key: str, default: float = _REQUIRED) -> float:
        return self.as_positive(key, self.take(key, default))

    def as_positive(self, key: str, value: Any) -> float:
        fits = type(value) in (int, float) and 0 < value < math.inf
        return float(value) if fits else self.wrong(key, value, "a positive number")

    def not_negative(self, key: str, default: float) -> float:
        value = self.take(key, default)
        fits = type(value) in (int, float) and 0 <= value < math.inf
        return float(value) if fits else self.wrong(key, value, "a number of 0 or more")

    def whole(self, key: str, default: int) -> int:
        value = self.take(key, default)
        return value if type(value) is int and value >= 0 else self.wrong(key, value, "an integer of 0 or more")

    def layers(self, key: str) -> tuple[int, ...]:
        value = self.take(key, [])
        fits = isinstance(value, list) and all(type(index) is int for index in value)
        return tuple(value) if fits else self.wrong(key, value, "a list of layers")

    def probability(self, key: str, default: float) -> float:
        value = self.take(key, default)
        return float(value) if type(value) in (int, float) and 0 <= value < 1 else self.wrong(key, value, "in [0, 1)")

    def switch(self, key: str, default: bool) -> bool:
        value = self.take(key, default)
        return value if isinstance(value, bool) else self.wrong(key, value, "true or false")

    def activation(self, key: str, default: str) -> str:
        value = self.take(key, default)
        return ACTIVATIONS[value] if value in list(ACTIVATIONS) else self.refuse(key, value, ", ".join(ACTIVATIONS))

    def classes(self) -> int:
        """A classifier's outputs. Their names stay among the keys that are written back."""
        labels = self.peek("id2label") or {}
        if not isinstance(labels, dict) or set(labels) != set(map(str, range(len(labels)))):
            self.wrong("id2label", labels, "a name for each class, counted from 0")
        count = self.count("num_labels", len(labels) or 2)
        if len(labels) != count:
            self._left["id2label"] = {str(index): f"LABEL_{index}" for index in range(count)}
        return count

    def only(self, key: str, *allowed: Any) -> None:
        """An option that we implement at these values alone."""
        value = self.take(key)
        if value is not None and value not in allowed:
            self.refuse(key, value, " or ".join(map(json.dumps, allowed)) or "a model without it")

    def refuse(self, key: str, value: Any, supported: str) -> NoReturn:
        raise CheckpointError(f"{self.path}: {key} = {json.dumps(value)} is not implemented. Supported: {supported}.")

    def wrong(self, key: str, value: Any, wanted: str) -> NoReturn:
        raise CheckpointError(f"{self.path}: {key} must be {wanted}, not {json.dumps(value)}.")

    def rest(self) -> dict[str, Any]:
        """The keys that were not taken."""
        return dict(self._left)

    def finish(self, *harmless: str) -> dict[str, Any]:
        """The keys that were not taken, to be written back with the model."""
        for key in ("quantization_config", "auto_map"):
            self.only(key)
        self.only("pruned_heads", {})
        self.only("add_cross_attention", False)
        self.only("is_encoder_decoder", False)
        left = {key: value for key, value in self._left.items() if not key.startswith("_")}
        unknown = [key for key, value in left.items() if value and key not in _DESCRIPTIVE and key not in harmless]
        if unknown:
            notice(f"{self.path}: {', '.join(unknown)}: no option of this architecture, so without effect.")
        left.pop("transformers_version", None)
        return left | self._carried


def activation_name(ours: str) -> str:
    return next(theirs for theirs, name in ACTIVATIONS.items() if name == ours)


def token_ids(value: Any) -> tuple[int, ...]:
    """A config gives no id, one or several."""
    return tuple(item for item in (value if isinstance(value, list) else [value]) if type(item) is int and item >= 0)
