"""PaddleFleetX's `AutoEngine`, for its tools/auto.py and auto_export.py."""

from __future__ import annotations

from typing import Any

from ppfleetx._fleetx_paths import Refused
from ppfleetx.core import EagerEngine
from ppfleetx.errors import ConfigError
from ppfleetx.log import notice


class AutoEngine(EagerEngine):
    """An `EagerEngine` under that engine's names for its arguments."""

    tune = Refused("AutoEngine.tune", "`ppfleetx plan` ranks layouts and recomputation without running them.")

    def __init__(self, configs: Any, module: Any = None, mode: str = "train") -> None:
        if module is None:
            raise ConfigError("AutoEngine needs a module: converting a saved program is not implemented.")
        notice("AutoEngine runs as EagerEngine. The layout is that of Distributed; nothing is searched for.")
        super().__init__(configs, module, mode=mode)

    def fit(self, epoch: int | None = None, train_dataset: Any = None, valid_dataset: Any = None) -> None:
        super().fit(epoch, train_dataset, valid_dataset)

    def evaluate(self, valid_dataset: Any = None) -> dict[str, Any]:  # type: ignore[override]
        return super().evaluate(1, valid_dataset)

    def predict(self, test_dataset: Any = None) -> list[dict[str, Any]]:  # type: ignore[override]
        return super().predict(1, test_dataset)
