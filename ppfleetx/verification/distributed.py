"""The ranks' half: take the steps, then have the first rank start the single process."""

from __future__ import annotations

import contextlib
import gc
import os
import subprocess
import sys
import tempfile

import paddle
from safetensors import SafetensorError

from ppfleetx import device
from ppfleetx.config import Config, dump
from ppfleetx.core.batch_norm import batch_norms
from ppfleetx.core.hooks import is_built_in
from ppfleetx.distributed import topology
from ppfleetx.distributed.failure import Failure, PeerError
from ppfleetx.errors import RunError
from ppfleetx.log import logger
from ppfleetx.verification.comparison import Record
from ppfleetx.verification.settings import in_one_process
from ppfleetx.verification.trial import Trial


def verify(config: Config, steps: int, tolerance: float) -> None:
    """Every rank calls it. On a mismatch the first raises, which ends the job."""
    world = topology.current().world
    with tempfile.TemporaryDirectory(prefix="ppfleetx-verify-") as folder:
        record = Record(folder)
        config.Engine.save_load.output_dir = folder  # The run's checkpoints would take the place of Model.pretrained.
        try:
            keeps_micro_batch = _take_steps(config, steps, record if world.rank == 0 else None)
        except SafetensorError as error:
            raise RunError(f"Cannot keep the weights in {folder} ({error}). Set TMPDIR, or pass --shrink.") from None
        gc.collect()
        if not device.is_cpu():
            paddle.device.empty_cache()  # The single process shares the first rank's device.
        if world.rank == 0:
            record.config.write_text(dump(in_one_process(config, keeps_micro_batch)), encoding="utf-8")
            _compare_with_one_process(record, steps, tolerance)
    world.gather(None)  # No rank ends well before the verdict is in.


def _take_steps(config: Config, steps: int, record: Record | None) -> bool:
    """Returns whether the module is known to treat each sample by itself."""
    trial = Trial(config)
    logger.info("%s", trial._describe())
    weights = trial.weights()
    if record:
        record.write_start(weights)
    del weights
    with contextlib.closing(trial.outcomes()) as outcomes:
        for step, outcome in zip(range(1, steps + 1), outcomes, strict=False):
            if record:
                record.write(step, outcome)
    return is_built_in(type(trial.module)) and not batch_norms(trial.module)


def _compare_with_one_process(record: Record, steps: int, tolerance: float) -> None:
    job_variables = (
        "PADDLE_TRAINER",
        "PADDLE_MASTER",
        "PADDLE_LOCAL",
        "PADDLE_GLOBAL",
        "PADDLE_RANK",
        "PADDLE_CURRENT",
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith(job_variables)}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    command = [
        sys.executable,
        "-m",
        "ppfleetx.verification.single_process",
        str(record.folder),
        str(steps),
        repr(tolerance),
    ]
    # It ends when its input closes, so it cannot outlive this rank.
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE) as process:
        status = process.wait()
    if record.failure.exists():
        raise PeerError(Failure.decode(record.failure.read_bytes()))
    if status:
        raise RunError(f"The single process ended with status {status}. If memory ran out, pass --shrink.")
