"""A reference or a teacher. Checkpoints do not hold it, but say where it came from and what it was."""

from __future__ import annotations

from typing import Any

import numpy as np

from ppfleetx.checkpoint import Checkpoint, is_checkpoint
from ppfleetx.core import Learner
from ppfleetx.distributed import topology
from ppfleetx.errors import UserError
from ppfleetx.log import logger
from ppfleetx.models.language_module import CausalLMModule
from ppfleetx.posttrain.roles import build_role, role_keys


class FrozenRole:
    """A module keeps `record` in its extra state, under the role's name."""

    def __init__(self, config: Any, role: str, continued: Checkpoint | None) -> None:
        self._config, self._role = config, role
        self.record: dict[str, Any] | None = None
        start_from = None
        if continued is not None:
            self.record = (continued.state().get("module") or {}).get(role)
            if self.record is None and _is_of_another_module(continued, config):
                start_from = str(continued.path)
        if self.record is not None and self.record["is_start"] and is_checkpoint(self.record["source"]):
            start_from = self.record["source"]  # The config may no longer name it, or name a folder with a newer one.
        self.keys = role_keys(config, role, start_from)

    def build(self, kind: type[CausalLMModule]) -> Learner:
        saved = self.record
        try:
            module = build_role(kind, self._config, self._role, self.keys)
        except UserError as error:
            if saved is None:
                raise
            raise type(error)(f"{error} {self._how_to_keep(saved)}") from None
        learner = Learner(module, self._config)

        source = self.keys.get("pretrained", "")
        if source and module._origin is not None and is_checkpoint(source):
            source = str(module._origin.folder.resolve())
        is_start = bool(source) and not (self._config.Model.get(self._role) or {}).get("pretrained")
        self.record = {"source": source, "is_start": is_start, "checksum": _checksum(learner)}
        if saved is not None and saved["checksum"] != self.record["checksum"]:
            logger.warning(
                "The %s model has changed, and the new one is used. %s", self._role, self._how_to_keep(saved)
            )
        return learner

    def _how_to_keep(self, saved: dict[str, Any]) -> str:
        if not saved["source"]:
            return "Until now it had the initial weights of the run's Global.seed."
        key = f"Model.{self._role}.pretrained"
        return f"Until now it was read from {saved['source']}. To keep that model, name it as {key}."


def _is_of_another_module(checkpoint: Checkpoint, config: Any) -> bool:
    return bool((checkpoint.config.get("Model") or {}).get("module") != config.Model.get("module"))


def _checksum(learner: Learner) -> str:
    """A sum of the weights' bits, which is the same in any layout."""
    parts = learner.local_state().weights.values()
    views = (view for part in parts for _, view in part.slicing.views(part.array))
    mine = sum(int(view.view(np.uint32).sum(dtype=np.uint64)) for view in views)
    return f"{sum(topology.current().world.gather(mine)) % 2**64:x}"
