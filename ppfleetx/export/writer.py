"""Exporting a module: write, reload, compare, and only then publish."""

from __future__ import annotations

import filecmp
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import paddle
from paddle.static import InputSpec

from ppfleetx import device
from ppfleetx import paddle_private as private
from ppfleetx.config import Config
from ppfleetx.distributed import topology
from ppfleetx.errors import ConfigError, ModuleError, RunError
from ppfleetx.export.checking import Example, compare, compare_decoding, run_examples
from ppfleetx.export.diagnosis import from_rounding
from ppfleetx.export.folder import DECODE, MANIFEST, MODEL, Export, LanguageInfo, Manifest, TensorInfo, checksum
from ppfleetx.export.inference import ExportedDecoder, Predictor, decoding_step, step_inputs, summary
from ppfleetx.export.onnx import require_onnx, write_onnx
from ppfleetx.export.publishing import destination_of, publishing
from ppfleetx.export.tracing import flat_forward, save_program
from ppfleetx.generation.decoder import evaluating, is_language_model
from ppfleetx.log import logger


def export_model(module: Any, config: Mapping[str, Any]) -> Path:
    """Export a module that holds its whole weights, as a resolved config says. Returns the folder."""
    if topology.current().world.size > 1:
        raise ConfigError("An export is written by one process. Save a checkpoint, then run `ppfleetx export`.")
    resolved = Config(config)
    if resolved.Export.onnx:
        require_onnx()
    inputs = _inputs_of(module)
    language = _language_of(module.model)
    destination = destination_of(resolved)
    # TF32 alone moves logits by more than the comparison allows.
    with publishing(destination) as folder, evaluating(module), device.full_float32():
        examples = run_examples(module, inputs, language)
        outputs = list(examples[0].outputs)
        manifest = Manifest(
            inputs=inputs,
            outputs=["logits"] if language is not None and outputs == ["output"] else outputs,
            language=language,
            generation=getattr(module, "generation", None) if language is not None else None,
            seed=resolved.Global.seed,
        )
        save_program(module, flat_forward, inputs, folder / MODEL)
        differences = [_compare_model(module, folder, examples)]
        if language is not None:
            _save_decoding_step(module.model, language, folder)
            manifest.sizes = _sizes(folder)
            differences.append(compare_decoding(ExportedDecoder(Export(folder, manifest)), module.model))
        if resolved.Export.onnx:
            differences.append(write_onnx(module, folder, manifest, examples))
        manifest.sizes = _sizes(folder)
        manifest.crc32 = {name: checksum(folder / name) for name in manifest.sizes}
        if (tokenizer := getattr(module, "tokenizer", None)) is not None and hasattr(tokenizer, "files"):
            for name, content in tokenizer.files().items():
                (folder / name).write_bytes(content)
                manifest.tokenizer_files.append(name)
        (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    logger.info("Exported to %s. Reloaded, it differs from the model by at most %.1e.", destination, max(differences))
    return destination


def _inputs_of(module: Any) -> list[TensorInfo]:
    specs = module.input_spec()
    specs = [specs] if isinstance(specs, InputSpec) else specs
    if not isinstance(specs, list | tuple) or not specs or not all(isinstance(spec, InputSpec) for spec in specs):
        raise ModuleError(
            f"To be exported, {type(module).__name__} needs an input_spec that returns a paddle.static.InputSpec for "
            'each argument of forward, such as [InputSpec([None, 784], "float32", "images")].'
        )
    inputs = [
        TensorInfo(name=spec.name or f"input_{index}", dtype=private.dtype_name(spec.dtype), shape=list(spec.shape))
        for index, spec in enumerate(specs)
    ]
    if len({info.name for info in inputs}) < len(inputs):
        raise ModuleError(f"The input_spec of {type(module).__name__} repeats a name. Give each input its own.")
    return inputs


def _language_of(model: Any) -> LanguageInfo | None:
    return LanguageInfo.model_validate(model.spec, from_attributes=True) if is_language_model(model) else None


def _compare_model(module: Any, folder: Path, examples: Sequence[Example]) -> float:
    predictor = Predictor(folder / f"{MODEL}.json", folder / f"{MODEL}.pdiparams")
    hint = "A static program keeps Python's numbers and branches as they were when it was written, and nothing random."

    def why(example: Example, found: float) -> str:
        return from_rounding(module, example, found) or hint

    differences = []
    for example in examples:
        try:
            outputs = predictor.run([paddle.to_tensor(array) for array in example.inputs])
        except (RuntimeError, ValueError, OSError) as error:
            raise RunError(f"The exported model does not run, so nothing was published: {summary(error)}") from error
        arrays = [output.numpy() for output in outputs]
        differences.append(compare("The exported model", arrays, list(example.outputs.values()), partial(why, example)))
    return max(differences)


def _save_decoding_step(model: Any, language: LanguageInfo, folder: Path) -> None:
    save_program(model, decoding_step, step_inputs(language), folder / DECODE)
    if filecmp.cmp(folder / f"{DECODE}.pdiparams", folder / f"{MODEL}.pdiparams", shallow=False):
        (folder / f"{DECODE}.pdiparams").unlink()


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in sorted(folder.iterdir())}
