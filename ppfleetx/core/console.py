"""What the user watches: a progress bar on a terminal, and PaddleFleetX's log lines in a pipe or a file."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rich.console import Console as RichConsole
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ppfleetx.distributed import topology
from ppfleetx.log import is_first_rank, report


class Console:
    def __init__(self) -> None:
        self._bar: Progress | None = None

    @contextlib.contextmanager
    def showing(self, label: str, total: int | None, done: int = 0) -> Iterator[None]:
        """A bar for the length of the block, under any that is there already."""
        with contextlib.ExitStack() as stack:
            if self._bar is None and is_first_rank() and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
                self._bar = stack.enter_context(_new_bar())
                stack.callback(setattr, self, "_bar", None)
            if self._bar is not None:
                task = self._bar.add_task(label, total=total, completed=done, figures="")
                if label != "train":
                    stack.callback(self._bar.remove_task, task)
            yield

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.advance(self._bar.task_ids[-1])

    def training(self, record: Mapping[str, Any], log_dict: Mapping[str, Any], metrics: Iterable[str] = ()) -> None:
        unit = "tokens" if record["tokens_per_s"] else "samples"
        speed = record[f"{unit}_per_s"]
        if self._bar is not None:
            figures = f"loss {record['loss']:.4f}  {speed:,.0f} {unit}/s"
            figures += f"  reward {record['reward']:.4g}" if "reward" in record else ""
            figures += f"  MFU {record['mfu']:.0%}" if "mfu" in record else ""
            self._bar.update(self._bar.task_ids[0], figures=figures)
            return
        fields = {
            "epoch": f"[{log_dict['epoch']}/{log_dict['total_epoch']}]",
            "batch": f"[{log_dict['batch']}/{log_dict['total_batch'] or '?'}]",
            "loss": f"{record['loss']:.9f}",
            "avg_batch_cost": f"{record['step_time']:.5f} sec",
            "speed": f"{1 / record['step_time']:.2f} step/s",
            "ips_total": f"{speed:.0f} {unit}/s",
            "ips": f"{speed / topology.current().data.size:.0f} {unit}/s",
            **({"loss_scale": f"{record['loss_scale']:.9f}"} if "loss_scale" in record else {}),
            "learning rate": f"{record['lr']:.5e}",
            "found_inf": log_dict["found_inf"],
        }
        # On-policy, GRPO's loss is 0, and only its metrics show how it is doing. Scripts search the line for `loss:`.
        fields |= {name: f"{record[name]:.6g}" for name in metrics if name not in fields and "loss" not in name}
        _line("[train]", fields)

    def evaluating(self, log_dict: Mapping[str, Any]) -> None:
        if self._bar is None:
            fields = {
                "epoch": log_dict["epoch"],
                "batch": f"{log_dict['batch']}/{log_dict['total_batch'] or '?'}",
                "loss": f"{log_dict['loss']:.9f}",
                "avg_eval_cost": f"{log_dict['eval_cost']:.5f} sec",
                "speed": f"{1 / log_dict['eval_cost']:.2f} step/s",
            }
            _line("[eval]", fields)

    def evaluated(self, record: Mapping[str, Any]) -> None:
        # Without `loss:`, which scripts that read the lines above search for.
        figures = ", ".join(f"{name} {value:.6g}" for name, value in record.items() if isinstance(value, float))
        report(f"Evaluation at step {record['step']} over {record['samples']} samples: {figures}")


def _line(prefix: str, fields: Mapping[str, Any]) -> None:
    report(f"{prefix} " + ", ".join(f"{label}: {value}" for label, value in fields.items()))


def _new_bar() -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[figures]}", markup=False),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=RichConsole(markup=False, highlight=False, emoji=False, soft_wrap=True),
        refresh_per_second=2,
        speed_estimate_period=300,
        redirect_stderr=sys.stderr.isatty(),
    )
