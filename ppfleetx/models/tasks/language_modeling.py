"""Training a language model to predict the next token."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import paddle
from paddle import nn
from paddle.static import InputSpec

from ppfleetx import device
from ppfleetx.checkpoint import Checkpoint
from ppfleetx.config import AttrDict, Config, axes
from ppfleetx.config.fleetx import GPT2, is_weights_file
from ppfleetx.config.schema.model import LanguageKeys, LoraKeys
from ppfleetx.core.hooks import is_built_in
from ppfleetx.core.module.basic_module import BasicModule
from ppfleetx.core.pretrained import weights_by_name
from ppfleetx.core.types import Loss
from ppfleetx.data.datasets.preference import PreferenceDataset
from ppfleetx.data.formats.corpus import corpus_tokenizer
from ppfleetx.data.loading.language_batch import CheckedBatch, read_batch
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.distributed import topology
from ppfleetx.distributed.context.positions import joined, own_part, summed
from ppfleetx.distributed.expert.routing import Rows
from ppfleetx.distributed.parameters import Held
from ppfleetx.distributed.plan import Plan
from ppfleetx.distributed.slices import TensorSource
from ppfleetx.errors import ConfigError, DataError, UserError
from ppfleetx.generation import Generator, Sampling
from ppfleetx.log import notice
from ppfleetx.models.common import lora
from ppfleetx.models.common.blocks import TRAINING_FLOPS_PER_PRODUCT, Context, Execution, block_products, written
from ppfleetx.models.common.causal_lm import CausalLM
from ppfleetx.models.common.compaction import Compaction, has_users_code
from ppfleetx.models.common.images import BatchImages
from ppfleetx.models.common.spec import SIZE_KEYS, LanguageSpec, language_spec
from ppfleetx.models.gpt.fleetx import fleetx_weights, is_fleetx_checkpoint
from ppfleetx.models.hf import adapters, base_model
from ppfleetx.models.hf.loading import with_tokenizer
from ppfleetx.models.hf.pretrained import (
    Pretrained,
    config_file,
    find_pretrained,
    saved_model,
    spec_of,
    starting_weights,
)
from ppfleetx.models.hf.resizing import fit_language_weights
from ppfleetx.ops import bounds
from ppfleetx.ops.native.library import kernels

_LOSS_HOOKS = ("loss_from_output", "get_loss_fn")
_SAMPLING = Sampling(max_new_tokens=48, temperature=0.8, top_k=40, seed=0)


class CausalLMModule(BasicModule):
    """A language model of any family, from `Model.pretrained` or from scratch.

    A subclass's `get_loss_fn` replaces the fused loss with a function of the logits, the labels and the mask.
    """

    config_schema: ClassVar[type[LanguageKeys]] = LanguageKeys
    lazy_init = True
    handles_recompute = True
    static_graph = True
    half_weights = True
    model: CausalLM
    tokenizer: Tokenizer | None
    _lora: LoraKeys | None = None
    _loaded_record: dict[str, Any] | None = None
    _inherits_dropout: ClassVar[bool] = True
    _takes_pairs: ClassVar[bool] = False
    _learns_added_tokens: ClassVar[bool] = True
    _trained: CausalLMModule | None = None
    _ranks_run_users_code: bool | None = None
    _last: tuple[Any, CheckedBatch, tuple[paddle.Tensor, paddle.Tensor, Context]] | None = None

    def get_model(self) -> CausalLM:
        self._keys = keys = written((self.configs or {}).get("Model"))
        self._pretrained = adapters.with_adapter(self._find_pretrained(), self.configs or {})
        base = None if self._pretrained is None else spec_of(self._pretrained, LanguageSpec)
        self.tokenizer = self._find_tokenizer()
        if base is None and "vocab_size" not in keys:
            self.tokenizer = self.tokenizer or _tokenizer_of_data(self.configs or {})
            if self.tokenizer is not None:
                keys = keys | {"vocab_size": self.tokenizer.vocab_size}
        spec = with_tokenizer(language_spec(keys, base, type(self)), self.tokenizer)
        if spec.reads_images and self.tokenizer is not None:
            self.tokenizer = self.tokenizer.resizing_images(keys.get("image_longest_edge"))
        model = CausalLM(spec, Execution.from_config(self.configs, spec.num_layers))
        options = {"adapters_dropout": self._inherits_dropout, "added_tokens": self._learns_added_tokens}
        self._lora = adapters.lora_settings(self.configs or {}, self._pretrained, spec, self.tokenizer, **options)
        if self._lora is not None:
            lora.add_adapters(model, self._lora)
            if keys.get("freeze_vision") is False:
                notice("Model.freeze_vision: false has no effect under LoRA, which leaves the vision tower frozen.")
        losses = [(getattr(type(self), hook), getattr(CausalLMModule, hook)) for hook in _LOSS_HOOKS]
        if keys.get("z_loss_coef") and any(own is not usual for own, usual in losses):
            notice(f"Model.z_loss_coef applies only to CausalLMModule's loss, and {type(self).__name__} has its own.")
        return model

    def _find_pretrained(self) -> Pretrained | None:
        return find_pretrained(self.configs or {}, described=bool(SIZE_KEYS & self._keys.keys()))

    def _find_tokenizer(self) -> Tokenizer | None:
        return find_tokenizer(self.configs or {}, self._keys, self._pretrained)

    def check_dataset(self, dataset: Any) -> None:
        if isinstance(dataset, PreferenceDataset) and not (self._takes_pairs or self._has_own_loss()):
            raise ConfigError(
                f"{type(self).__name__} would learn PreferenceDataset's rejected answers too. "
                "Set Model.module to DPOModule or RewardModule."
            )
        theirs = getattr(dataset, "tokenizer", None)
        if isinstance(theirs, Tokenizer):
            if self.tokenizer is None:
                self.tokenizer = theirs
                self.model.spec = with_tokenizer(self.model.spec, theirs)
            elif not self.tokenizer.agrees_with(theirs):
                raise ConfigError(
                    "The data was made with another tokenizer than the model's, so its ids mean other text. "
                    "Tokenize it with the model's, or name the data's as Model.tokenizer."
                )
            elif theirs.images and self.tokenizer.images and theirs.images != self.tokenizer.images:
                notice(
                    "The dataset prepares images otherwise than the model's processor, which checkpoints keep for "
                    "generation. Give the dataset and Model the same image_longest_edge and tokenizer."
                )
        if hasattr(dataset, "check_fits"):
            dataset.check_fits(self.model.spec.vocab_size, self.model.spec.max_positions)

    # One step

    def _read(self, batch: Any) -> CheckedBatch:
        """Its ids are in range, so an accelerator need not check them again."""
        return read_batch(batch, self.model.spec, self._last[1] if self._last and self._last[0] is batch else None)

    def _inputs(self, batch: Any) -> tuple[paddle.Tensor, paddle.Tensor, Context]:
        # A pipeline asks once for each unit.
        if self._last is None or self._last[0] is not batch:
            rows = self._read(batch)
            (tokens, positions), starts, mask = rows.tensors[:2], rows.starts, rows.loss_mask
            if (compaction := self._compaction(rows)) is not None:
                tokens, positions = (device.to_tensor(compaction.computed(a)) for a in (rows.tokens, rows.position_ids))
                starts, mask = compaction.starts(), compaction.computed(mask)
            context = self.model.context(positions, None if starts is None else device.to_tensor(starts))
            context.compaction = compaction
            context.images = BatchImages.of(batch, rows, self.model.spec)
            if self.training and self._has_experts():
                context.rows = Rows.of(starts, mask, self._has_balance_loss())
            self._last = batch, rows, (tokens, positions, context)
        return self._last[2]

    def _has_experts(self) -> bool:
        return any(block.experts for block in self.model.spec.block_counts)

    @functools.cached_property
    def _compacts(self) -> bool:
        """A user's code may read any position. Only the tiled attention takes a long sequence at its rows' cost."""
        is_ours = is_built_in(type(self)) and is_built_in(type(self.model.spec))
        is_tiled = device.is_cpu() and kernels() is not None and self._keys.get("attn_implementation") != "eager"
        return is_ours and is_tiled and not self.model.spec.reads_images

    @functools.cached_property
    def _dropouts(self) -> list[nn.Dropout]:
        return [layer for layer in self.sublayers() if isinstance(layer, nn.Dropout)]

    def _compact_like(self, trained: CausalLMModule) -> None:
        """For a frozen model, so that the same weights give the same bits."""
        self.__dict__["_trained"] = trained  # Not as a sublayer.

    def _compaction(self, rows: CheckedBatch) -> Compaction | None:
        trained = self._trained or self
        if not (self._compacts and trained._compacts) or getattr(self, "loss_fn", None) is not None:
            return None
        # Each row has its own dropout, and counts in the experts' balance.
        shares = not (trained._has_experts() or any(layer.p for layer in trained._dropouts))
        compaction, modules = Compaction.of(rows, shares), dict.fromkeys((self, trained))
        return None if compaction is None or any(one._runs_users_code() for one in modules) else compaction

    def _runs_users_code(self) -> bool:
        """Ranks that share a micro-batch must lay it out alike, even if only one has a hook. They agree on it once."""
        found, job = has_users_code(self), topology.current()
        if job.world.size == job.data.size:
            return found
        if self._ranks_run_users_code is None:
            self._ranks_run_users_code = any(job.pp.gather(any(job.same_samples.gather(found))))
        if found and not self._ranks_run_users_code:
            notice(
                "A hook or layer that was added after the first step sees each micro-batch as one sequence, without "
                "padding and repeated prompts. In this layout, add it before the first step to see the rows."
            )
        return self._ranks_run_users_code

    def _computed_tokens(self, batch: Any) -> int | None:
        """For a pipeline, whose messages then have this length."""
        compaction = self._compaction(self._read(batch)) if self._compacts else None
        return None if compaction is None else len(compaction.originals)

    def _has_balance_loss(self) -> bool:
        """Rows weigh in it by their labels, so it would be out of scale beside a loss that counts anything else."""
        counts_labels = type(self).loss_weight is CausalLMModule.loss_weight
        if not counts_labels and vars(self.model.spec).get("router_aux_loss_coef"):
            notice(f"Model.router_aux_loss_coef has no effect on {type(self).__name__}, which has its own loss_weight.")
        return counts_labels

    def _run_layers(self, batch: Any) -> paddle.Tensor:
        self._last = None  # The caller may have changed the batch in place.
        with bounds.deferred(None):
            inputs = self._inputs(batch)
            return _restored(self.model.run_layers(*inputs), inputs[2])

    def _token_losses(self, hidden: paddle.Tensor, batch: Any) -> paddle.Tensor:
        """Of shape [batch, length], and 0 where the mask is."""
        with bounds.deferred(None):
            labels = self._read(batch).tensors[2]
            return joined(self.model.head(own_part(hidden), own_part(labels, -1)), labels.shape[1])

    def training_step(self, batch: Any) -> Any:
        return self.loss_from_output(self._run_layers(batch), batch)

    def test_step(self, batch: Any) -> Any:
        return self.predict_from_output(self._run_layers(batch), batch)

    def run_unit(self, unit: nn.Layer, hidden: Any, batch: Any) -> Any:
        inputs = self._inputs(batch)
        with bounds.deferred(None):
            hidden = self.model.run_unit(unit, hidden, *inputs)
        return _restored(hidden, inputs[2]) if unit is self.model.layers[-1] else hidden

    def loss_from_output(self, output: Any, batch: Any) -> Any:
        """`output` is that of the last block."""
        rows = self._read(batch)
        _, _, labels, mask = rows.tensors
        if (loss_fn := getattr(self, "loss_fn", None)) is None:
            z_loss = self._keys.get("z_loss_coef", 0.0) if self.training else 0.0
            with bounds.deferred(None):
                parts = self.model.norm(own_part(output)), own_part(labels, -1), own_part(mask)
                total = summed(self.model.head(*parts, z_loss=z_loss))
            apart = self._has_own_loss() and not self.model.training
            return Loss(total, rows.weight, {"cross_entropy": total} if apart else {})
        logits = self.model.head(hidden := self.model.norm(output))
        if not rows.weight:  # A mean over no tokens would not be a number.
            return Loss(logits.sum() * 0, 0.0)
        own = loss_fn(logits, labels.clip(min=0), mask.clone())  # It may write to them.
        if self.model.training:
            return own
        if isinstance(own, paddle.Tensor):
            weight = self.loss_weight(batch)
            own = Loss(own.astype("float32") * weight, weight)
        if not isinstance(own := Loss(*own) if isinstance(own, tuple) and len(own) in (2, 3) else own, Loss):
            return own
        with bounds.deferred(None):
            plain = {"cross_entropy": (self.model.head(hidden, labels, mask), rows.weight)}
        return dataclasses.replace(own, metrics={**(own.metrics or {}), **plain})

    def _has_own_loss(self) -> bool:
        """Whether the user's code computes the loss, whose exponential then need not be the perplexity."""
        hooks = (type(self).training_step, type(self).validation_step, type(self).loss_from_output)
        is_overridden = any(not hook.__module__.startswith("ppfleetx.") for hook in hooks)
        return is_overridden or getattr(self, "loss_fn", None) is not None

    def predict_from_output(self, output: Any, batch: Any) -> Any:
        """Each row's mean loss, and the weight of the tokens that it is taken over."""
        rows = self._read(batch)
        sums = (self._token_losses(self.model.norm(output), batch) * rows.tensors[3]).sum(axis=1)
        weights = rows.loss_mask.sum(axis=1).tolist()
        losses = [total / weight if weight else None for total, weight in zip(sums.tolist(), weights, strict=True)]
        return Loss(sums.sum(), rows.weight, predictions={"loss": losses, "tokens": weights})

    def loss_weight(self, batch: Any) -> float:
        self._last = None
        return self._read(batch).weight

    def count_tokens(self, batch: Any) -> int:
        return self._read(batch).token_count

    def count_flops(self, batch: Any) -> float | None:
        spec, rows = self.model.spec, self._read(batch)
        if spec.reads_images:  # The count below knows no vision tower.
            return None
        blocks = sum(
            count * block_products(block, rows.token_count, rows.attention_pairs(block.window))
            for block, count in spec.block_counts.items()
        )
        products = blocks + rows.token_count * spec.hidden_size * spec.vocab_size
        return TRAINING_FLOPS_PER_PRODUCT * products if self._lora is None else None  # Frozen weights cost less.

    def sample_texts(self) -> Mapping[str, str]:
        """On the first rank. Without `Model.sample_prompts`, one text from nothing where that is possible."""
        job, prompts = topology.current(), self._keys.get("sample_prompts")
        sliced = job.world.size > job.data.size or (job.data.size > 1 and axes.splits_weights(self.configs))
        if self.tokenizer is None or sliced:
            if prompts:
                notice("Model.sample_prompts has no effect: it needs a tokenizer, and an unsharded model.")
            return {}
        if job.world.rank != 0:
            return {}
        texts = [""] if prompts is None else list(prompts)
        try:
            completions = Generator(self.model, self.tokenizer).generate(texts, _SAMPLING)
        except DataError as error:  # No reason to end a run.
            notice(f"No texts are generated for Model.sample_prompts. {error}")
            return {}
        return {f"sample/{index}": texts[index] + completion.text for index, completion in enumerate(completions)}

    def summarize(self, metrics: dict[str, float]) -> dict[str, float]:
        loss = metrics.get("cross_entropy", None if self._has_own_loss() else metrics.get("loss"))
        if loss is None and "loss" in metrics:
            notice("No perplexity is logged: the module has its own loss. Give its Loss the metric cross_entropy.")
        return {"perplexity": math.exp(loss)} if loss is not None and loss < 700 else {}

    def parallel_plan(self) -> Plan:
        plan = self.model.parallel_plan()
        return plan if self._lora is None else lora.adapted_plan(plan, self.model)

    # Weights and checkpoints

    def pretrained_weights(self) -> TensorSource | None:
        if is_weights_file(source := self._keys.get("pretrained")):
            if "adapter" in self._keys:
                raise ConfigError("Model.adapter needs a folder or hub name as Model.pretrained, not a weights file.")
            named = weights_by_name(self, source)
            return named if self._lora is None else lora.under_adapters(named, self.model)
        if self._pretrained is None or source is None:
            return None
        weights = fit_language_weights(
            starting_weights(self._pretrained), spec_of(self._pretrained, LanguageSpec), self.model.spec
        )
        if self._lora is None:
            return weights
        return adapters.with_factors(lora.under_adapters(weights, self.model), weights, self._pretrained, self._lora)

    def base_record(self, frozen: Sequence[Held]) -> dict[str, Any] | None:
        if not self._keys.get("save_adapter_only") or self._pretrained is None:
            return None
        base = getattr(self._pretrained, "base", self._pretrained)
        if base.source != self._keys["pretrained"]:  # The run's own checkpoint stands in for it.
            return self._loaded_record
        buffers = {name for name, _ in self.model.named_buffers()}  # They may change without an optimizer.
        fixed = [held for held in frozen if held.name not in buffers]
        return base_model.leave_out(base, self.model.spec, fixed, topology.current().world)

    def with_base(self, checkpoint: Checkpoint, saved: TensorSource, learner: str) -> TensorSource:
        self._loaded_record = checkpoint.meta(learner).get("base")
        if self._loaded_record is None:
            return saved
        also, world = self._keys.get("pretrained"), topology.current().world
        return base_model.whole_weights(checkpoint, saved, self.model.spec, learner, also, world)

    def foreign_weights(self, path: Path) -> TensorSource | None:
        return fleetx_weights(path, self.model.spec) if is_fleetx_checkpoint(path) else None

    def architecture(self) -> dict[str, Any]:
        return self.model.spec.architecture() | {"lora": self._lora and self._lora.architecture()}

    def plain_weights(self, weights: Iterator[tuple[str, np.ndarray]]) -> Iterator[tuple[str, np.ndarray]]:
        return weights if self._lora is None else lora.merge_each(weights, self._lora)

    def exporting(self) -> AbstractContextManager[None]:
        return lora.merged_in_place(self.model)

    def checkpoint_files(self) -> Mapping[str, bytes]:
        files = {"config.json": config_file(self.model.spec)}
        files |= {} if self._pretrained is None else self._pretrained.side_files
        return files | ({} if self.tokenizer is None else self.tokenizer.files())

    def input_spec(self) -> list[InputSpec]:
        return [InputSpec([None, None], "int64", "tokens"), InputSpec([None, None], "int64", "ids")]


class GPTModule(CausalLMModule):
    """PaddleFleetX's name for `CausalLMModule`."""


def _restored(hidden: paddle.Tensor, context: Context) -> paddle.Tensor:
    return hidden if context.compaction is None else context.compaction.restored(hidden)


def find_tokenizer(
    configs: Mapping[str, Any], keys: Mapping[str, Any], pretrained: Pretrained | None
) -> Tokenizer | None:
    """The one that the `Model` keys name, else the pretrained model's, else that in the run's checkpoint."""
    source = keys.get("tokenizer")
    if source is None:
        holder = pretrained or saved_model(configs)
        tokenizer = None if holder is None else holder.tokenizer
        if holder and tokenizer and keys.get("pretrained", holder.source) != holder.source:
            Tokenizer.stand_in(keys["pretrained"], tokenizer)
        return tokenizer
    try:
        return Tokenizer.load(source)
    except UserError as error:
        saved = saved_model(configs)
        if saved is None or saved.tokenizer is None:
            raise
        notice(f"Model.tokenizer cannot be read, so the tokenizer comes from {saved.folder}. ({error})")
        Tokenizer.stand_in(source, saved.tokenizer)
        return saved.tokenizer


def _tokenizer_of_data(configs: Mapping[str, Any]) -> Tokenizer | None:
    dataset = written(written(written(configs.get("Data")).get("Train")).get("dataset"))
    if dataset.get("name") == "GPTDataset":
        return corpus_tokenizer(dataset["input_dir"])
    if dataset.get("name") in ("JsonlDataset", "PreferenceDataset") and "tokenizer" in dataset:
        return Tokenizer.load(dataset["tokenizer"])
    return None


_GPT2_SIZES = range(50257, 51201)  # as it is, and as PaddleFleetX's recipes pad it


class TextModule(GPTModule):
    def process_configs(self, configs: Any) -> Any:
        return AttrDict(configs) if type(configs) is dict else configs

    configs: Config

    def _find_tokenizer(self) -> Tokenizer | None:
        """PaddleFleetX's recipes name no tokenizer, because theirs is always GPT-2's."""
        tokenizer = super()._find_tokenizer()
        if tokenizer is not None or self._keys.get("vocab_size") not in _GPT2_SIZES:
            return tokenizer
        try:
            tokenizer = Tokenizer.load(GPT2)
        except UserError as error:
            notice(f"Model.tokenizer is not set, and GPT-2's cannot be had, so only token ids can be used. ({error})")
            return None
        notice(f"Model.tokenizer is not set, so it is {GPT2}, as in PaddleFleetX.")
        return tokenizer

    def _require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ConfigError(
                f"{type(self).__name__} needs a tokenizer to read text, and the model has none. Set Model.tokenizer."
            )
        return self.tokenizer
