"""The frozen model of the KL term. Checkpoints do not hold it, but say where it came from and what it was."""

from __future__ import annotations

from typing import Any

import numpy as np

from ppfleetx.checkpoint import Checkpoint, is_checkpoint
from ppfleetx.core import Learner
from ppfleetx.distributed import topology
from ppfleetx.errors import UserError
from ppfleetx.log import logger
from ppfleetx.models.language_module import CausalLMModule
from ppfleetx.posttrain.roles import build_role, check_reads_same_tokens, role_keys


def build_reference(
    config: Any, policy: CausalLMModule, continued: Checkpoint | None
) -> tuple[Learner, dict[str, Any]]:
    """And the record that the policy keeps as `reference` in its extra state."""
    saved = None if continued is None else (continued.state().get("module") or {}).get("reference")
    start_from = None
    if saved is not None and saved["is_start"] and is_checkpoint(saved["source"]):
        start_from = saved["source"]  # The config may no longer name it, or name a folder that has a newer one.
    elif saved is None and continued is not None and _is_of_another_module(continued, config):
        start_from = str(continued.path)
    keys = role_keys(config, "reference", start_from)
    try:
        module = build_role(CausalLMModule, config, "reference", keys)
    except UserError as error:
        if saved is None:
            raise
        raise type(error)(f"{error} {_how_to_keep(saved)}") from None
    check_reads_same_tokens(module, policy, "reference")
    learner = Learner(module, config)

    source = keys.get("pretrained", "")
    if source and module._origin is not None and is_checkpoint(source):
        source = str(module._origin.folder.resolve())
    is_start = not (config.Model.get("reference") or {}).get("pretrained")
    record = {"source": source, "is_start": is_start and bool(source), "checksum": _checksum(learner)}
    if saved is not None and saved["checksum"] != record["checksum"]:
        logger.warning("The reference model has changed, and the run continues with it. %s", _how_to_keep(saved))
    return learner, record


def _is_of_another_module(checkpoint: Checkpoint, config: Any) -> bool:
    return bool((checkpoint.config.get("Model") or {}).get("module") != config.Model.get("module"))


def _how_to_keep(saved: dict[str, Any]) -> str:
    if not saved["source"]:
        return "Until now it had the initial weights of the run's Global.seed."
    return f"Until now it was read from {saved['source']}. To keep that model, name it as Model.reference.pretrained."


def _checksum(learner: Learner) -> str:
    """A sum of the weights' bits, which is the same in any layout."""
    parts = learner.local_state().weights.values()
    views = (view for part in parts for _, view in part.slicing.views(part.array))
    mine = sum(int(view.view(np.uint32).sum(dtype=np.uint64)) for view in views)
    return f"{sum(topology.current().world.gather(mine)) % 2**64:x}"
