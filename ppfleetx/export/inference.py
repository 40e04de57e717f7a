"""Running an export on Paddle Inference."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import inference

from ppfleetx import device as devices
from ppfleetx import ops
from ppfleetx.config import Config
from ppfleetx.data.text.tokenizer import Tokenizer
from ppfleetx.errors import CheckpointError, ConfigError, DataError
from ppfleetx.export.folder import DECODE, MODEL, Export, LanguageInfo, TensorInfo
from ppfleetx.export.publishing import destination_of
from ppfleetx.generation.decoder import Cache, Decoder, StepInputs, wanted_logits
from ppfleetx.generation.generator import Generator, as_arrays, complete
from ppfleetx.log import notice


@dataclass
class TensorRTConfig:
    """PaddleFleetX's TensorRT settings. `InferenceEngine` refuses them: Paddle 3 cannot apply them to its programs."""

    max_batch_size: int = 1
    workspace_size: int = 1 << 30
    min_subgraph_size: int = 3
    precision: str = "fp16"
    use_static: bool = False
    use_calib_mode: bool = False
    collect_shape: bool = False
    shape_range_info_filename: str | None = None


class InferenceEngine:
    """Predicts with the export in `model_dir`, or in its subfolder `export`. By default on the current device."""

    def __init__(
        self,
        model_dir: str | os.PathLike[str],
        mp_degree: int = 1,
        tensorrt_config: TensorRTConfig | Mapping[str, Any] | None = None,
        device: str | None = None,
    ) -> None:
        if mp_degree != 1:
            raise ConfigError(
                f"Inference.mp_degree is {mp_degree}, but an export is unsharded, whatever layout trained it. "
                "Set it to 1."
            )
        if tensorrt_config is not None:
            raise ConfigError(
                "Inference.TensorRT cannot be honoured: Paddle 3 does not apply these settings to an exported program. "
                "Remove it. For TensorRT, export with Export.onnx=true and build an engine from model.onnx."
            )
        if device is not None:
            devices.select(device)
        export = Export.find(Path(model_dir).expanduser())
        self.model_dir = export.path
        self._manifest = export.manifest
        self._generator: Generator | None = None
        self._generation = {} if export.manifest.generation is None else export.manifest.generation.model_dump()
        if not self._generation:
            self._predictor = Predictor(*export.files_of(MODEL))
        else:
            self._generator = Generator(ExportedDecoder(export), Tokenizer.find(export.path))

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> InferenceEngine:
        """From a resolved config."""
        resolved = Config(config)
        keys = resolved.Inference
        folder = keys.model_dir or destination_of(resolved)
        engine = cls(folder, keys.mp_degree or 1, keys.TensorRT, resolved.Global.device)
        if engine._generation not in ({}, resolved.Generation):
            notice(f"{engine.model_dir} keeps the Generation settings that it was made with. Export again for these.")
        return engine

    def input_names(self) -> list[str]:
        return [info.name for info in self._manifest.inputs]

    def output_names(self) -> list[str]:
        return list(self._manifest.outputs) if self._generator is None else ["ids", "scores"]

    def predict(self, data: Sequence[Any] | Mapping[str, Any]) -> dict[str, np.ndarray]:
        """`data` holds an array, a tensor or nested lists for each input: in their order, or by name."""
        values = self._in_order(data)
        if self._generator is not None:
            prompts = values[0].numpy() if isinstance(values[0], paddle.Tensor) else values[0]
            prompts = prompts if isinstance(prompts, list | tuple | np.ndarray) else [prompts]
            completions = complete(self._generator, list(prompts), self._generation, self._manifest.seed)
            return as_arrays(self._generator, completions)
        arrays = [_as_input(value, info) for value, info in zip(values, self._manifest.inputs, strict=True)]
        self._check_tokens(arrays)
        try:
            outputs = self._predictor.run([paddle.to_tensor(array) for array in arrays])
        except (RuntimeError, ValueError, IndexError, OSError) as error:
            shapes = [list(array.shape) for array in arrays]
            raise DataError(f"The model fails on these inputs, of shapes {shapes}: {summary(error)}") from error
        return {name: output.numpy() for name, output in zip(self._manifest.outputs, outputs, strict=True)}

    def _in_order(self, data: Any) -> list[Any]:
        names = self.input_names()
        if isinstance(data, Mapping):
            if set(data) != set(names):
                raise DataError(f"The model's inputs are {names}, but the data has {list(data)}.")
            return [data[name] for name in names]
        values = list(data) if isinstance(data, list | tuple) else [data]
        if len(values) != len(names):
            raise DataError(f"The model's inputs are {names}, but the data has {len(values)} entries. Pass one each.")
        return values

    def _check_tokens(self, arrays: list[np.ndarray]) -> None:
        """An index out of range reads other memory on some devices."""
        if (language := self._manifest.language) is None:
            return
        tokens = arrays[0]
        if tokens.shape[-1] > language.max_positions:
            raise DataError(
                f"The rows have {tokens.shape[-1]} tokens; the model's context is {language.max_positions}."
            )
        for index, (array, info) in enumerate(zip(arrays, self._manifest.inputs, strict=True)):
            if index == 0 or info.name in ("ids", "position_ids"):
                if array.shape != tokens.shape:
                    raise DataError(f"The input {info.name} must have the tokens' shape, {list(tokens.shape)}.")
                limit = language.max_positions if index else language.vocab_size
                if (outside := array[(array < 0) | (array >= limit)]).size:
                    raise DataError(f"The input {info.name} holds {outside[0]}, but must be from 0 to {limit - 1}.")


def _as_input(value: Any, info: TensorInfo) -> np.ndarray:
    try:
        # NumPy would get bfloat16 as its bits, in whole numbers.
        array = ops.to_float32(value).numpy() if isinstance(value, paddle.Tensor) else np.asarray(value)
    except ValueError:
        raise DataError(f"The rows of the input {info.name} differ in length. Pad them on the right.") from None
    fits = array.ndim == len(info.shape) and all(
        size == wanted or (wanted < 0 < size) for size, wanted in zip(array.shape, info.shape, strict=True)
    )
    if not fits:
        wanted = ", ".join("any" if size < 0 else str(size) for size in info.shape)
        raise DataError(f"The input {info.name} must have the shape [{wanted}], not {list(array.shape)}.")
    if not np.can_cast(array.dtype, info.dtype, "same_kind"):
        raise DataError(f"The input {info.name} must be {info.dtype}, not {array.dtype}.")
    converted = np.array(array, info.dtype, order="C")
    if converted.dtype.kind in "iu" and (lost := array[converted != array]).size:
        raise DataError(f"The input {info.name} holds {lost[0]}, which does not fit {info.dtype}.")
    return converted


class Predictor:
    """One saved program, loaded in Paddle Inference. Runs on Paddle's current device."""

    def __init__(self, program: Path, weights: Path) -> None:
        devices.prepare_process()
        try:
            config = inference.Config(str(program), str(weights))
            config.disable_glog_info()
            _place(config)
            self._predictor = inference.create_predictor(config)
        except (RuntimeError, ValueError, OSError) as error:
            raise CheckpointError(
                f"Paddle {paddle.__version__} cannot load {program}: {summary(error)} "
                "If another version wrote it, export again."
            ) from error

    def run(self, inputs: Sequence[paddle.Tensor]) -> list[paddle.Tensor]:
        """The outputs are the predictor's own memory, which its next run overwrites."""
        try:
            return self._predictor.run([tensor.contiguous() for tensor in inputs])
        finally:
            devices.prepare_process()  # A predictor leaves the whole process with one thread.


def _place(config: inference.Config) -> None:
    kind, _, index = paddle.get_device().partition(":")
    if kind == "cpu":
        config.disable_gpu()
        config.disable_onednn()
        config.set_cpu_math_library_num_threads(devices.threads())
    elif kind == "gpu":
        config.enable_use_gpu(256, int(index))  # The first number is the starting pool in MB; it grows.
    elif kind == "xpu":
        config.enable_xpu()
        config.set_xpu_device_id(int(index))
    else:
        config.enable_custom_device(kind, int(index))


def summary(error: BaseException) -> str:
    """The sentence that says what went wrong, out of Paddle's many lines."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    cause = next((line for line in reversed(lines) if "Error:" in line or line.startswith("(")), lines[0])
    return cause.rstrip(".") + "."


# A language model's cached decoding step: as a function to export, and as a decoder over the exported program.


def step_inputs(language: LanguageInfo) -> list[TensorInfo]:
    past = [-1, -1, language.kv_heads, language.head_dim]
    return [
        *(TensorInfo(name=name, dtype="int64", shape=[-1, -1]) for name in ("input_ids", "position_ids", "starts")),
        TensorInfo(name="wanted", dtype="int64", shape=[-1]),
        *(
            TensorInfo(name=f"past_{kind}_{layer}", dtype="float32", shape=past)
            for layer in range(language.num_layers)
            for kind in ("keys", "values")
        ),
    ]


def decoding_step(model: Any, inputs: list[paddle.Tensor]) -> list[paddle.Tensor]:
    """From `step_inputs` to the wanted logits, and each layer's keys and values for the new tokens only."""
    cache = _GivenPast(inputs[4:])
    logits = wanted_logits(model, StepInputs(*inputs[:4]), cache)
    return [logits, *cache.fresh]


class _GivenPast:
    def __init__(self, past: list[paddle.Tensor]) -> None:
        self._past = past
        self.fresh: list[paddle.Tensor] = []

    def extend(self, layer: int, keys: paddle.Tensor, values: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        self.fresh += [keys, values]
        return paddle.concat([self._past[2 * layer], keys], 1), paddle.concat([self._past[2 * layer + 1], values], 1)


class ExportedDecoder(Decoder):
    def __init__(self, export: Export) -> None:
        if export.manifest.language is None:
            raise CheckpointError(f"{export.path} cannot generate text: it is not an export of a GPT or Llama model.")
        self._language = export.manifest.language
        self._predictor = Predictor(*export.files_of(DECODE))
        self.vocab_size = self._language.vocab_size
        self.max_positions = self._language.max_positions
        self.eos_ids = tuple(self._language.eos_ids)

    def logits(self, step: StepInputs, cache: Cache) -> paddle.Tensor:
        layers, rows = range(self._language.num_layers), step.input_ids.shape[0]
        nothing = paddle.zeros([rows, 0, self._language.kv_heads, self._language.head_dim], "float32")
        past = [tensor for layer in layers for tensor in cache.past(layer) or (nothing, nothing)]
        logits, *fresh = self._predictor.run([*step, *past])
        for layer in layers:
            cache.extend(layer, fresh[2 * layer], fresh[2 * layer + 1])
        return logits
