"""What logging every step to VisualDL costs, as a share of the demo's step: python benchmarks/dashboard.py"""

from __future__ import annotations

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from ppfleetx.config import get_config
from ppfleetx.core import EagerEngine
from ppfleetx.core.callbacks.dashboard import Dashboard
from ppfleetx.models import build_module

RECIPE = Path(__file__).parents[1] / "projects" / "demo" / "gpt.yaml"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        length = get_config(RECIPE).Data.Train.dataset.max_seq_len
        rows = ({"input_ids": [first, *range(1, length)]} for first in range(64))  # Equal rows would be computed once.
        Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        dataset = {"name": "JsonlDataset", "path": f"{folder}/rows.jsonl", "max_seq_len": length}
        overrides = [
            f"Data={json.dumps({'Train': {'dataset': dataset}})}",
            f"Engine={json.dumps({'max_steps': 30, 'save_load': {'output_dir': folder}})}",
        ]
        config = get_config(RECIPE, overrides)
        engine = EagerEngine(config, build_module(config))
        (dashboard,) = (callback for callback in engine.callbacks if isinstance(callback, Dashboard))
        write, costs, steps = dashboard.on_log, [], []

        def timed(engine: EagerEngine, record: dict[str, Any]) -> None:
            started = time.perf_counter()
            write(engine, record)
            costs.append(time.perf_counter() - started)
            steps.append(record["step_time"])

        dashboard.on_log = timed  # type: ignore[method-assign]
        engine.fit()
    cost, step = statistics.median(costs), statistics.median(steps)
    print(f"VisualDL takes {cost * 1e3:.2f} ms of a step of {step * 1e3:.0f} ms: {cost / step:.2%}")


if __name__ == "__main__":
    main()
