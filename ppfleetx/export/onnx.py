"""Converting an exported program to ONNX. Needs the extra `onnx`."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ppfleetx import device
from ppfleetx.errors import InstallError, RunError
from ppfleetx.export.checking import Example, compare
from ppfleetx.export.diagnosis import from_conversion, from_rounding
from ppfleetx.export.folder import MODEL, Manifest

OPSET = 17

# paddle2onnx aborts its process on an operator that it lacks, and its default optimiser installs packages.
_CONVERT = f"""
import sys, onnx, paddle2onnx
model, *names = sys.argv[1:]
paddle2onnx.export(
    model + ".json", model + ".pdiparams", model + ".onnx",
    opset_version={OPSET}, optimize_tool=None, external_file=model + ".onnx.data",
)
converted = onnx.load(model + ".onnx", load_external_data=False)
for output, name in zip(converted.graph.output, names, strict=True):
    converted.graph.node.append(onnx.helper.make_node("Identity", [output.name], [name]))
    output.name = name
onnx.save(converted, model + ".onnx")
"""


def require_onnx() -> None:
    if missing := [name for name in ("paddle2onnx", "onnxruntime") if importlib.util.find_spec(name) is None]:
        raise InstallError(
            f"Export.onnx needs {' and '.join(missing)}: pip install 'ppfleetx[onnx]'. "
            "paddle2onnx is built for Python up to 3.12."
        )


def write_onnx(module: Any, folder: Path, manifest: Manifest, examples: Sequence[Example]) -> float:
    """Write model.onnx beside the program, and return its largest difference from the examples."""
    import onnxruntime

    # Relative names, because a model above 2 GB records where its weights are.
    command = [sys.executable, "-c", _CONVERT, MODEL, *manifest.outputs]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise RunError(
            f"paddle2onnx cannot convert the model, so nothing was published: {cause} "
            f"Export without Export.onnx; {MODEL}.json then lists the model's operators."
        )
    file, names = folder / f"{MODEL}.onnx", [info.name for info in manifest.inputs]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # Errors only: it warns once for every constant that it folds away.
    options.intra_op_num_threads = device.threads()

    def run(model: Path | bytes, some: Sequence[Example]) -> list[Any]:
        try:
            session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
            used = {node.name for node in session.get_inputs()}
            feeds = (dict(zip(names, example.inputs, strict=True)) for example in some)
            return [session.run(None, {name: feed[name] for name in used}) for feed in feeds]
        except Exception as error:  # Its errors share no narrower class.
            raise RunError(f"onnxruntime cannot run the converted model, so nothing was published: {error}") from error

    def why(example: Example, found: float) -> str:
        cause = from_rounding(module, example, found)
        return cause or from_conversion(module, example, file, lambda model: run(model, [example])[0])

    return max(
        compare("The ONNX model", result, list(example.outputs.values()), partial(why, example))
        for result, example in zip(run(file, examples), examples, strict=True)
    )
