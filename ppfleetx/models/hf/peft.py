"""LoRA adapters in PEFT's format, read and written through a family's table of weight names."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppfleetx.checkpoint.tensorfile import TensorFile
from ppfleetx.config.schema import limits
from ppfleetx.config.schema.model import LORA_SECTIONS, LoraKeys
from ppfleetx.data.download import locate
from ppfleetx.distributed.slices import Box, Shape, TensorSource
from ppfleetx.errors import CheckpointError
from ppfleetx.models.common import lora
from ppfleetx.models.common.spec import LanguageSpec
from ppfleetx.models.hf.config_json import PublishedConfig
from ppfleetx.models.hf.weight_names import Piece, WeightMap, Weights

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX, _ROWS = "base_model.model.", "token_adapter.trainable_tokens_delta"
_TOKENS, _HEAD = "embeddings.tokens", "head"
_IN_BLOCK = re.compile(rf"layers\.(\d+)\.({'|'.join(map(re.escape, LORA_SECTIONS))})")
_TENSOR = re.compile(rf"(.*?)\.(lora_[AB]\.weight|{_ROWS}|(?:token_adapter\.)?(?:base_layer\.)?(?:weight|bias))")
# The tensors' names say which layers are adapted. The rest matters only to PEFT, or only before training.
_HARMLESS = frozenset(
    """
    target_modules exclude_modules layers_to_transform layers_pattern fan_in_fan_out auto_mapping peft_version
    inference_mode megatron_core qalora_group_size runtime_config eva_config
    """.split()  # noqa: SIM905
)


class Adapter:
    """A folder or hub name. Methods take the spec of the model that it is put on."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.folder = locate(source, [CONFIG, WEIGHTS])
        if not (self.folder / CONFIG).is_file():
            raise CheckpointError(
                f"{source} has no {CONFIG}. Name a PEFT adapter. `ppfleetx convert RUN DEST --to peft` writes one."
            )
        if not (self.folder / WEIGHTS).is_file():
            raise CheckpointError(
                f"{source} has no {WEIGHTS}. Pickled weights (adapter_model.bin) are not read: "
                "load such an adapter in PEFT, and call save_pretrained."
            )
        self._read_config(PublishedConfig(self.folder / CONFIG))
        self._file = TensorFile(self.folder / WEIGHTS)
        self._parts: dict[tuple[str, str], str] = {}
        """The file's name for each tensor, by their layer and its role there."""
        for name in self._file.shapes():
            if (match := _TENSOR.fullmatch(name.removeprefix(_PREFIX))) is None:
                raise self._unsupported(name)
            self._parts[match[1], re.sub(r"^(token_adapter\.)?base_layer\.", "", match[2])] = name

    def _read_config(self, config: PublishedConfig) -> None:
        config.only("peft_type", "LORA")
        config.only("task_type", "CAUSAL_LM")
        config.only("bias", "none", "all", "lora_only")
        # The other ways to initialise an adapter also change the weights under it.
        config.only("init_lora_weights", True, False, "gaussian", "eva", "orthogonal")
        self.base, self.revision = config.take("base_model_name_or_path"), config.take("revision")
        self._rank, self._dropout = config.count("r", 8), config.probability("lora_dropout", 0.0)
        self._alpha = config.positive("lora_alpha", 8) * math.sqrt(self._rank) ** config.switch("use_rslora", False)
        self._token_ids = config.take("trainable_token_indices", [])
        lists = self._token_ids.values() if isinstance(self._token_ids, dict) else [self._token_ids]
        possible = range(limits.VOCABULARY)
        if not all(isinstance(ids, list) and all(type(one) is int and one in possible for one in ids) for ids in lists):
            config.wrong("trainable_token_indices", self._token_ids, "token ids")
        self._tokens = sorted({token for ids in lists for token in ids})
        self._copies = [] if config.take("ensure_weight_tying") else config.peek("modules_to_save") or []
        config.take("modules_to_save")
        for key, value in config.rest().items():
            if value and key not in _HARMLESS:
                config.refuse(key, value, "plain LoRA. Merge this adapter in PEFT, and use the model that results")

    def fit(self, spec: LanguageSpec) -> LanguageSpec:
        """An adapter may bring more tokens, and an output layer that is no longer the embedding."""
        embedding, shapes = _their_layer(spec.weight_map()[f"{_TOKENS}.weight"][0]), self._file.shapes()
        tables = (name for layer in (embedding, "lm_head") if (name := self._parts.get((layer, "weight"))))
        size = max(spec.vocab_size, *(shapes[name][0] for name in tables), *(token + 1 for token in self._tokens), 0)
        unties = any(_is_named(layer, copy) for layer in (embedding, "lm_head") for copy in self._copies)
        if isinstance(self._token_ids, dict):  # PEFT ties only the rows of the embedding to the output layer.
            unties = unties or ("lm_head", _ROWS) in self._parts
        return dataclasses.replace(spec, vocab_size=size, tie_word_embeddings=spec.tie_word_embeddings and not unties)

    def settings(self, spec: LanguageSpec) -> LoraKeys:
        places = [match for layer, _ in self._factors(spec) if (match := _IN_BLOCK.fullmatch(layer))]
        found: set[Any] = {section or layer.split(".", 2)[2] for layer, section in self._factors(spec)}
        layers = sorted({int(place[1]) for place in places})
        return LoraKeys(
            rank=self._rank,
            alpha=self._alpha,
            targets=sorted(found),
            dropout=self._dropout,
            layers=None if len(layers) == spec.num_layers else layers,
            trainable_tokens=[*self._tokens] or None,
        )

    def replaced(self, base: TensorSource, spec: LanguageSpec) -> tuple[Weights, list[str]]:
        """The plain model's weights, with those that the adapter stores whole, and the names of these."""
        table, weights, own = spec.weight_map(), Weights(), []
        left = {".".join(part): name for part, name in self._parts.items() if part[1] in ("weight", "bias")}
        if spec.tie_word_embeddings:
            left.pop("lm_head.weight", None)
        for name in base.shapes():
            pieces = table.get(name, [])
            if pieces and all(piece.name in left for piece in pieces):
                stored = [dataclasses.replace(piece, name=left.pop(piece.name)) for piece in pieces]
                for piece in stored:
                    self._check_shape(piece.name, piece.shape)
                weights.join(name, self._file, stored)
                own.append(name)
            else:
                weights.take(name, base)
        if left:
            raise self._unsupported(next(iter(left.values())))
        return weights, own

    def tensors(self, plain: TensorSource, spec: LanguageSpec, ids: Sequence[Any]) -> Weights:
        """Its factors, and the rows of the tokens `ids`, under our names. `plain` has the rows that it lacks."""
        weights = Weights()
        for (layer, section), piece in self._factors(spec).items():
            inputs, outputs = piece.our_shape
            shapes = {"lora_A.weight": (self._rank, inputs), "lora_B.weight": (outputs, self._rank)}
            for factor, (role, shape) in zip(lora.factor_names(section), shapes.items(), strict=True):
                name = self._parts.get((_their_layer(piece), role), f"{_their_layer(piece)}.{role}")
                self._check_shape(name, shape)
                weights.join(f"{layer}.{factor}.weight", self._file, [Piece(name, shape, transposed=True)])
        tables = {_their_layer(pieces[0]): name for name, pieces in spec.weight_map().items() if _is_table(name)}
        for theirs, role in self._parts:
            if role == _ROWS and theirs not in tables:
                raise self._unsupported(self._parts[theirs, role])
        for theirs, name in tables.items() if ids else ():
            rows = lora.read_rows(plain, name, ids, Box.whole((len(ids), spec.hidden_size)))
            if (stored := self._parts.get((theirs, _ROWS))) is not None:
                own = self._token_ids
                own = next((own[key] for key in own if _is_named(theirs, key)), []) if isinstance(own, dict) else own
                self._check_shape(stored, (len(own), spec.hidden_size))
                slots = {token: slot for slot, token in enumerate(ids)}
                rows[[slots[token] for token in own]] = _whole(self._file, stored)
            weights.define(name.replace("weight", lora.ROWS), rows.shape, functools.partial(Box.cut, array=rows))
        return weights

    def _factors(self, spec: LanguageSpec) -> dict[tuple[str, str], Piece]:
        """For our layer and section, the weight of theirs that is adapted."""
        known = {
            _their_layer(piece): (layer, LORA_SECTIONS[match[2]][index] if len(pieces) > 1 else "", piece)
            for name, pieces in spec.weight_map().items()
            if (match := _IN_BLOCK.fullmatch(layer := name.removesuffix(".weight")))
            for index, piece in enumerate(pieces)
        }
        found = {}
        for (theirs, role), name in self._parts.items():
            if role.startswith("lora_"):
                if theirs not in known:
                    raise self._unsupported(name)
                found[known[theirs][:2]] = known[theirs][2]
        if not found:
            raise CheckpointError(f"{self._file.path} holds no LoRA weights. Save the adapter again.")
        return found

    def _check_shape(self, name: str, shape: Shape) -> None:
        if (found := self._file.shapes().get(name)) != shape:
            fault = "is missing" if found is None else f"has shape {list(found)}, and not {list(shape)}"
            raise CheckpointError(f"{self.source}: {name} {fault}. {self._whose()}")

    def _unsupported(self, name: str) -> CheckpointError:
        return CheckpointError(
            f"{self.source}: the model has no place for {name}. LoRA is read for the linear layers of attention "
            f"and of a plain MLP; merge any other in PEFT. {self._whose()}"
        )

    def _whose(self) -> str:
        return f"Check that the adapter was made for this model{f': it names {self.base}' if self.base else ''}."


def as_peft(
    saved: TensorSource, settings: LoraKeys, table: WeightMap, ids: Sequence[int]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The config and tensors of the adapter in a run's weights. It replaces the rows of the tokens `ids`."""
    factors: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    transposed = True
    for name, pieces in table.items():
        layer, start = name.removesuffix(".weight"), 0
        found = lora.corrections(saved, layer)
        for piece in pieces if found else ():
            if pair := _factors_of_columns(saved, found, start, piece.our_shape[1]):
                factors[_their_layer(piece)], transposed = pair, piece.transposed
            start += piece.our_shape[1]
    # A fused layer of theirs may need the ranks of several corrections. Zeros give the others that rank.
    rank, tensors = max(len(first) for first, _ in factors.values()), {}
    for layer, (first, second) in factors.items():
        tensors[f"{layer}.lora_A.weight"] = np.pad(first, [(0, rank - len(first)), (0, 0)])
        tensors[f"{layer}.lora_B.weight"] = np.pad(second, [(0, 0), (0, rank - len(first))])

    plain, tokens = lora.merge(saved, settings.scale, settings.trainable_tokens or ()), {}
    for name in filter(_is_table, table) if ids else ():
        tokens[layer := _their_layer(table[name][0])] = list(ids)
        tensors[f"{layer}.{_ROWS}"] = lora.read_rows(plain, name, ids, Box.whole((len(ids), plain.shapes()[name][1])))
    alpha = settings.scale * rank
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": round(alpha) if math.isclose(alpha, round(alpha)) else alpha,
        "lora_dropout": settings.dropout,
        "target_modules": _shortest_names(factors, table),
        "fan_in_fan_out": not transposed,
        "bias": "none",
        "inference_mode": True,
    }
    if "score.weight" in saved.shapes():  # A reward model's.
        config |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
        tensors["score.weight"] = _whole(saved, "score.weight").T
    if tokens:
        config["trainable_token_indices"] = tokens if len(tokens) > 1 else list(ids)
    return config, {_PREFIX + name: np.ascontiguousarray(array, np.float32) for name, array in tensors.items()}


def _factors_of_columns(
    saved: TensorSource, corrections: Sequence[lora.Correction], start: int, width: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """A and B, as PEFT stores them, for those columns of one of our layers."""
    firsts, seconds = [], []
    for one in corrections:
        low, high = max(start, one.start), min(start + width, one.start + one.width)
        if low < high:
            firsts.append(_whole(saved, one.down).T)
            inside = _whole(saved, one.up)[:, low - one.start : high - one.start]
            seconds.append(np.pad(inside, [(0, 0), (low - start, start + width - high)]).T)
    return (np.concatenate(firsts), np.concatenate(seconds, axis=1)) if firsts else None


def _shortest_names(adapted: Mapping[str, Any], table: WeightMap) -> list[str]:
    """Such as `q_proj`, where that selects just the adapted layers."""
    short = {layer.rpartition(".")[2] for layer in adapted}
    layers = {_their_layer(piece) for pieces in table.values() for piece in pieces}
    return sorted(short if {one for one in layers if one.rpartition(".")[2] in short} == set(adapted) else adapted)


def _their_layer(piece: Piece) -> str:
    return piece.name.rpartition(".")[0]


def _is_named(layer: str, name: Any) -> bool:
    return layer == name or layer.endswith(f".{name}")


def _is_table(name: str) -> bool:
    return name in (f"{_TOKENS}.weight", f"{_HEAD}.weight")


def _whole(source: TensorSource, name: str) -> np.ndarray:
    return source.read(name, Box.whole(source.shapes()[name]))
