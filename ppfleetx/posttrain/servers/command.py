"""The command line and environment that start a server. This file does not import Paddle."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from typing import Any, Literal

from ppfleetx.config.schema.posttrain import ServerKeys

SERVED_NAME = "ppfleetx-model"
_VLLM_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


@dataclass(frozen=True)
class Purpose:
    """What a server must be able to do."""

    role: Literal["rollout", "teacher", "reward"]
    engine: str
    gpu: bool
    dtype: str = "auto"
    sleeps: bool = False
    lora_rank: int | None = None
    """The largest rank of the adapters that it will be sent."""
    top_k: int | None = None
    """How many of the likeliest tokens it will be asked for."""


def server_command(
    purpose: Purpose, settings: ServerKeys, model: str, host: str, port: int
) -> tuple[list[str], dict[str, str]]:
    """One replica's arguments, and the variables to add to its environment. The caller chooses its devices."""
    options, variables = (_vllm if purpose.engine == "vllm" else _sglang)(purpose, settings)
    start = ["vllm.entrypoints.cli.main", "serve"]
    if purpose.engine == "sglang":
        start = ["sglang.launch_server", "--model-path"]
    command = [os.path.expanduser(settings.python or sys.executable), "-m", *start, model]
    shared = {"host": host, "port": port, "served-model-name": settings.model or SERVED_NAME, "dtype": purpose.dtype}
    for name, value in (shared | options).items():
        if value:
            command += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    variables = {"DO_NOT_TRACK": "1", **variables, **{name: str(value) for name, value in settings.env.items()}}
    return [*command, *map(str, settings.args)], variables


def _vllm(purpose: Purpose, settings: ServerKeys) -> tuple[dict[str, Any], dict[str, str]]:
    rank = purpose.lora_rank
    options = {
        "tensor-parallel-size": settings.tensor_parallel_size,
        "gpu-memory-utilization": settings.memory_fraction,
        "generation-config": "vllm",
        "runner": purpose.role == "reward" and "pooling",
        "max-logprobs": purpose.top_k,
        "enable-sleep-mode": purpose.sleeps and purpose.gpu,  # A CPU refuses the flag, and sleeps without it.
        "enable-lora": rank is not None,
        "max-lora-rank": rank and next((allowed for allowed in _VLLM_LORA_RANKS if allowed >= rank), rank),
    }
    variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if purpose.role == "rollout":
        variables |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": str(int(rank is not None))}
    return options, variables


def _sglang(purpose: Purpose, settings: ServerKeys) -> tuple[dict[str, Any], dict[str, str]]:
    rank = purpose.lora_rank
    options = {
        "tp-size": settings.tensor_parallel_size,
        "mem-fraction-static": settings.memory_fraction,
        "sampling-defaults": "openai",
        "is-embedding": purpose.role == "reward",
        "enable-memory-saver": purpose.sleeps and purpose.gpu,
        "enable-weights-cpu-backup": purpose.sleeps and purpose.gpu,
        "enable-lora": rank is not None,
        "max-lora-rank": rank,
        "lora-target-modules": rank and "all",
    }
    # Otherwise its log-probabilities follow the temperature.
    return options, {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1"}
