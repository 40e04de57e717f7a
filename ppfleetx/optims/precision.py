"""Mixed precision: what computes in which type, and the loss scale that keeps float16 gradients in range."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from ppfleetx import device, ops
from ppfleetx.config.schema.engine import PrecisionKeys


class Precision:
    """Master weights, gradient sums and optimizer state are float32 under every setting."""

    def __init__(self, settings: PrecisionKeys) -> None:
        self._settings = settings
        self.dtype: str = settings.dtype if settings.enable else "float32"
        ops.check_precision(self.dtype)
        self.scales_loss = self.dtype == "float16"
        self.loss_scale = float(settings.scale_loss) if self.scales_loss else 1.0
        self._good_updates = 0

    def forward(self) -> AbstractContextManager[Any]:
        if self.dtype == "float32":
            return ops.autocast("float32")
        settings = self._settings
        return ops.autocast(settings.dtype, settings.level, settings.custom_white_list, settings.custom_black_list)

    def after_finite_gradients(self) -> None:
        self._good_updates += 1
        if self.scales_loss and self._good_updates >= self._settings.scale_growth_interval:
            self.loss_scale *= 2
            self._good_updates = 0

    def lower_scale(self) -> bool:
        """After an overflow. False if the scale can go no lower, so that it is not the cause."""
        self._good_updates = 0
        if not self.scales_loss or self.loss_scale <= self._settings.min_scale:
            return False
        self.loss_scale = max(self.loss_scale / 2, float(self._settings.min_scale))
        return True

    def state_dict(self) -> dict[str, Any] | None:
        return {"loss_scale": self.loss_scale, "good_updates": self._good_updates} if self.scales_loss else None

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        if state is not None and self.scales_loss:
            self.loss_scale, self._good_updates = state["loss_scale"], state["good_updates"]

    def describe(self) -> str:
        if self.dtype == "float32":
            return "float32"
        words = f"{self.dtype} {self._settings.level} with float32 master weights"
        if self.scales_loss:
            words += f", loss scale {self.loss_scale:g}"
            if device.is_cpu():
                words += " (on CPU float16 is emulated by rounding, and is no faster)"
        return words
