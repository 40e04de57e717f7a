"""Show runs' curves and profiles in VisualDL, on this machine only and with its telemetry off."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from pathlib import Path

import yaml

from ppfleetx.errors import UserError
from ppfleetx.fileio import read_text
from ppfleetx.log import report

# VisualDL's other tabs convert and deploy models, and install packages to do so.
_TABS = ("scalar", "text", "histogram", "profiler")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's output_dir, or a profiler_log folder")
    parser.add_argument("--port", type=int, default=8040, help="the next free one is taken if it is in use")


def run(args: argparse.Namespace) -> None:
    if not 0 < args.port < 65536:
        raise UserError(f"--port is {args.port}. Give a number from 1 to 65535.")
    folders = dict.fromkeys(str(folder) for name in args.runs for folder in log_folders(Path(name).expanduser()))
    command = [sys.executable, "-c", "from visualdl.server.app import main; main()", "--logdir", *folders]
    command += ["--host", "127.0.0.1", "--port", str(args.port), "--disable-telemetry", "--language", "en"]
    report(f"Showing {', '.join(folders)}. Ctrl-C ends it.")
    os.execv(sys.executable, [*command, "--component_tabs", *_TABS])


def log_folders(run: Path) -> list[Path]:
    """The folders of a run that hold curves or traces."""
    candidates = [run / "vdl", run]
    if (run / "config.yaml").is_file():
        with contextlib.suppress(yaml.YAMLError, KeyError, TypeError):  # The run may not have been profiled.
            candidates.append(Path(yaml.safe_load(read_text(run / "config.yaml"))["Profiler"]["profiler_log"]))
    found = [folder.expanduser() for folder in candidates if _has_logs(folder.expanduser())]
    if not found:
        raise UserError(f"{run} holds no curves or traces. Name a run's output_dir, or a profiler_log folder.")
    return found


def _has_logs(folder: Path) -> bool:
    return any(folder.glob("vdlrecords.*")) or any(folder.glob("*.paddle_trace.json"))
