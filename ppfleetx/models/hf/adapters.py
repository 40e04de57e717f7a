"""A run's LoRA settings, a PEFT adapter on a pretrained model, and writing a run's adapter for PEFT."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ppfleetx.checkpoint import is_checkpoint, open_checkpoint
from ppfleetx.config.schema.model import LORA_SECTIONS, LoraKeys
from ppfleetx.data.download import locate, split_revision
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.distributed.slices import TensorSource
from ppfleetx.errors import CheckpointError, ConfigError, UserError
from ppfleetx.log import notice
from ppfleetx.models.common import lora
from ppfleetx.models.common.blocks import written
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.hf import base_model, peft
from ppfleetx.models.hf.pretrained import Pretrained, peek_checkpoint, saved_model, spec_of
from ppfleetx.models.hf.resizing import fit_language_weights
from ppfleetx.models.hf.weight_names import Weights


class Adapted(Pretrained):
    """A model under an adapter. Unless that is merged, its factors are left out of `weights` for `with_factors`."""

    spec: LanguageSpec

    def __init__(self, base: Pretrained, adapter: peft.Adapter, merge: bool) -> None:
        vars(self).update(vars(base))
        self.base, self.adapter, self.merge = base, adapter, merge
        self.spec = adapter.fit(spec_of(base, LanguageSpec))
        self.settings = adapter.settings(self.spec)

    def weights(self) -> TensorSource:
        fitted = fit_language_weights(self.base.weights(), spec_of(self.base, LanguageSpec), self.spec)
        plain, replaced = self.adapter.replaced(fitted, self.spec)
        if not self.merge:
            if replaced:
                notice(f"{self.adapter.source} also replaces {', '.join(replaced[:3])}. Such weights stay frozen.")
            return plain
        ids = self.settings.trainable_tokens or ()
        adapted = self.adapter.tensors(plain, self.spec, ids)
        corrected = {lora.split_name(name)[0] for name in adapted.shapes() if not name.endswith(lora.ROWS)}
        for name in plain.shapes():
            layer, part = lora.split_name(name)
            adapted.take(f"{layer}.base.{part}" if layer in corrected else name, plain, name)
        return lora.merge(adapted, self.settings.scale, ids)


def open_model(source: str | os.PathLike[str]) -> Pretrained:
    """A `Pretrained`. A PEFT adapter is merged into the model that it names."""
    folder = locate(source, ["config.json", peft.CONFIG])
    if (folder / "config.json").is_file() or not (folder / peft.CONFIG).is_file():
        return Pretrained(source)
    adapter = peft.Adapter(os.fspath(source))
    if not isinstance(adapter.base, str) or not adapter.base:
        raise CheckpointError(f"{folder / peft.CONFIG} names no model. Set its base_model_name_or_path.")
    try:
        base = base_model.open_revision(adapter.base, adapter.revision)
    except UserError as error:
        raise type(error)(f"{source} is an adapter for {adapter.base}. {error}") from None
    model = Adapted(base, adapter, merge=True)
    model.tokenizer = Tokenizer.load_if_present(source) or base.tokenizer
    return model


# In a run


def with_adapter(pretrained: Pretrained | None, configs: Mapping[str, Any]) -> Pretrained | None:
    """Puts `Model.adapter` on `Model.pretrained`. If either is lost, the run's checkpoint stands in."""
    keys = written(configs.get("Model"))
    if "adapter" not in keys or pretrained is None or pretrained.source != keys.get("pretrained"):
        return pretrained
    try:
        adapter = peft.Adapter(keys["adapter"])
    except UserError as error:
        if (saved := saved_model(configs)) is None:
            raise type(error)(f"Model.adapter: {error}") from None
        notice(f"Model.adapter cannot be read, so its settings come from {saved.folder}. ({error})")
        return saved
    theirs, ours = Tokenizer.find(adapter.folder), pretrained.tokenizer
    if "tokenizer" not in keys and theirs and not (ours and _same_use(ours, theirs)):
        notice(f"{adapter.source} has another tokenizer than the model. To use it, name it as Model.tokenizer.")
    return Adapted(pretrained, adapter, bool(keys.get("merge_adapter")))


def _same_use(ours: Tokenizer, theirs: Tokenizer) -> bool:
    return (ours.vocab_size, ours.chat_template, ours.eos_id) == (
        theirs.vocab_size,
        theirs.chat_template,
        theirs.eos_id,
    )


def with_factors(weights: Weights, plain: TensorSource, pretrained: Pretrained, settings: LoraKeys) -> Weights:
    """Adds those of an adapter that is trained further to a run's starting weights. `plain` has no adapters."""
    if isinstance(pretrained, Adapted) and not pretrained.merge:
        tensors = pretrained.adapter.tensors(plain, pretrained.spec, settings.trainable_tokens or ())
        for name in tensors.shapes():
            weights.take(name, tensors)
        weights.left_out = set()
    return weights


def lora_settings(
    configs: Mapping[str, Any],
    pretrained: Pretrained | None,
    spec: LanguageSpec,
    tokenizer: Tokenizer | None,
    *,
    adapters_dropout: bool,
    added_tokens: bool,
) -> LoraKeys | None:
    """`Model.lora` over the settings of `Model.adapter`, with the trainable tokens as sorted ids."""
    keys = written(configs.get("Model"))
    continues = "adapter" in keys and not keys.get("merge_adapter")
    if not continues and "lora" not in keys:
        return None
    own = LoraKeys.model_validate(written(keys.get("lora")))
    saved = saved_model(configs)
    checkpoint = None if saved is None else peek_checkpoint(saved.folder)
    earlier = None if checkpoint is None else lora.saved_settings(checkpoint)
    settings = own
    if continues:
        theirs = pretrained.settings if isinstance(pretrained, Adapted) else earlier
        if theirs is None:
            raise ConfigError("Model.adapter and Model.pretrained must both be readable to start a run.")
        _check_agrees(own, theirs)
        keeps_dropout = adapters_dropout and "dropout" not in own.model_fields_set
        settings = theirs if keeps_dropout else theirs.model_copy(update={"dropout": own.dropout})

    ids = set(settings.trainable_tokens or ()) if continues else set()
    if own.trainable_tokens is not None:
        ids |= {_token_id(token, tokenizer, spec.vocab_size) for token in own.trainable_tokens}
    elif added_tokens:
        added = _added_tokens(keys, pretrained, spec, tokenizer)
        # A run goes on with the tokens that it began with.
        ids |= set(added if earlier is None else earlier.trainable_tokens or ())
        if added and not ids:
            notice(f"The {len(added)} added tokens stay frozen under LoRA, as they are in the run's checkpoint.")
    return settings.model_copy(update={"trainable_tokens": sorted(ids) or None})


def _check_agrees(own: LoraKeys, theirs: LoraKeys) -> None:
    def meaning(settings: LoraKeys, key: str) -> Any:
        value = getattr(settings, key)
        whole = {sections[0]: path for path, sections in LORA_SECTIONS.items() if len(sections) == 1}
        if key == "targets" and "all-linear" in value:
            value = [section for sections in LORA_SECTIONS.values() for section in sections]
        return {whole.get(item, item) for item in value} if isinstance(value, list) else value

    for key in sorted(own.model_fields_set & {"rank", "alpha", "targets", "layers"}):
        if meaning(own, key) != meaning(theirs, key):
            raise ConfigError(
                f"Model.lora.{key} is {getattr(own, key)}, but Model.adapter has {getattr(theirs, key)}. Remove the "
                "key to train that adapter further, or set Model.merge_adapter to train a new one on top."
            )


def _added_tokens(
    keys: Mapping[str, Any], pretrained: Pretrained | None, spec: LanguageSpec, tokenizer: Tokenizer | None
) -> range:
    """Those that the pretrained model has never seen. Rows that only pad the vocabulary are no tokens."""
    if pretrained is None:
        return range(0)
    base = pretrained.base if isinstance(pretrained, Adapted) and not pretrained.merge else pretrained
    known = spec_of(base, LanguageSpec).vocab_size
    if tokenizer is None:
        return range(known, keys.get("vocab_size", known))
    first = min(known, (base.tokenizer or tokenizer).vocab_size)
    return range(first, min(spec.vocab_size, tokenizer.vocab_size))


def _token_id(token: int | str, tokenizer: Tokenizer | None, vocab_size: int) -> int:
    found = token if isinstance(token, int) else None if tokenizer is None else tokenizer.backend.token_to_id(token)
    if found is None:
        raise ConfigError(f"Model.lora.trainable_tokens: {token!r} is no token of the model's tokenizer. Give its id.")
    if found >= vocab_size:
        raise ConfigError(
            f"Model.lora.trainable_tokens: {token!r} is beyond the vocabulary of {vocab_size}. Raise Model.vocab_size."
        )
    return int(found)


# For PEFT


def peft_files(source: str) -> tuple[dict[str, bytes], dict[str, np.ndarray]]:
    """The small files and the tensors of a run's adapter. PEFT computes with them what the run does."""
    checkpoint = open_checkpoint(source) if is_checkpoint(source) else None
    settings = None if checkpoint is None else lora.saved_settings(checkpoint)
    if checkpoint is None or settings is None:
        raise CheckpointError(f"{source} is no run that trained with LoRA, so it has no adapter. Use --to hf.")
    model = Pretrained(checkpoint.path)
    spec = base_model.decoder_of(model.spec, source)
    keys = checkpoint.config.get("Model") or {}
    record = checkpoint.meta().get("base") or {"source": keys.get("pretrained"), "revision": None}
    if not record["source"]:
        raise CheckpointError(f"{source} did not start from Model.pretrained, which its adapter needs. Use --to hf.")
    saved = base_model.whole_weights(checkpoint, checkpoint.weights(), spec)
    ids: set[Any] = set(settings.trainable_tokens or ())
    try:
        base = base_model.open_revision(record["source"], record["revision"])
        weights = base.weights()
    except UserError as error:
        notice(f"The adapter is written without a check that {record['source']} has its frozen weights. ({error})")
    else:
        trained = base_model.decoder_of(base.spec, base.source)
        # A reward model has no output layer, tied or not.
        tied = spec.tie_word_embeddings if spec is model.spec else trained.tie_word_embeddings
        _check_same_base(saved, dataclasses.replace(spec, tie_word_embeddings=tied), base, weights, source)
        ids |= set(range(trained.vocab_size, spec.vocab_size))  # PEFT's would be random.
        record = record if record["revision"] else base_model.identify(base)
        if is_checkpoint(base.folder):
            notice(f"PEFT cannot load the adapter's base, {base.folder}. Convert that with --to hf.")
    config, tensors = peft.as_peft(saved, settings, spec.weight_map(), sorted(ids))
    name, pinned = split_revision(record["source"])
    config |= {"base_model_name_or_path": name, "revision": record["revision"] or pinned}
    config["lora_dropout"] = (keys.get("lora") or {}).get("dropout") or 0.0
    files = {peft.CONFIG: json.dumps(config, indent=2, sort_keys=True).encode() + b"\n"}
    return files | ({} if model.tokenizer is None else model.tokenizer.files()), tensors


def _check_same_base(
    saved: TensorSource, spec: LanguageSpec, base: Pretrained, weights: TensorSource, run: str
) -> None:
    theirs = dataclasses.replace(
        base_model.decoder_of(base.spec, base.source), vocab_size=spec.vocab_size
    ).architecture()
    other = next((f"Model.{key}" for key, value in spec.architecture().items() if value != theirs.get(key)), None)
    if other is None:
        fitted = base_model.fit_base(weights, base, spec)
        frozen = ((name, plain) for name in saved.shapes() if (plain := lora.plain_name(name) or "") in fitted.shapes())
        differing = (
            plain
            for name, plain in frozen
            for box in base_model.row_blocks(saved.shapes()[name])
            if not np.array_equal(saved.read(name, box), fitted.read(plain, box))
        )
        other = next(differing, None)
    if other is not None:
        raise CheckpointError(
            f"{run} differs from {base.source} in {other}, which an adapter cannot hold. Use --to hf."
        )
