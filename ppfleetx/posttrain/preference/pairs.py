"""What DPO and reward modelling share: each answer gets a reward, and a pair's two rewards give its loss."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import paddle

from ppfleetx import device, ops
from ppfleetx.core import Loss
from ppfleetx.data.datasets.preference import PairBatch
from ppfleetx.errors import DataError
from ppfleetx.posttrain.roles import PostTrainingModule


class PairModule(PostTrainingModule):
    """The loss is the mean over the pairs of the global batch."""

    _takes_pairs = True

    def rewards(self, hidden: paddle.Tensor, batch: PairBatch) -> tuple[paddle.Tensor, dict[str, paddle.Tensor]]:
        """For each answer, from the normed hidden states; and further values of each answer to log, by name."""
        raise NotImplementedError

    def pair_losses(self, chosen: paddle.Tensor, rejected: paddle.Tensor, batch: PairBatch) -> paddle.Tensor:
        raise NotImplementedError

    def loss_weight(self, batch: Any) -> float:
        self._last = None
        return float(self._counted(batch).sum())

    def loss_from_output(self, output: Any, batch: Any) -> Loss:
        return self._summed(self._by_pair(output, batch), batch)

    def predict_from_output(self, output: Any, batch: Any) -> Loss:
        """Each pair's loss and rewards."""
        values, counted = self._by_pair(output, batch), self._counted(batch)
        columns = {
            name: [value if counts else None for value, counts in zip(column.tolist(), counted, strict=True)]
            for name, column in values.items()
            if name != "accuracy"
        }
        return replace(self._summed(values, batch), predictions=columns)

    def _by_pair(self, output: paddle.Tensor, batch: PairBatch) -> dict[str, paddle.Tensor]:
        rewards, others = self.rewards(self.model.norm(output), batch)
        with ops.autocast("float32"):  # A margin is a small difference of large sums.
            values = {
                f"{side}_{name}": part
                for name, both in {"reward": rewards, **others}.items()
                for side, part in zip(("chosen", "rejected"), by_side(both), strict=True)
            }
            chosen, rejected = values["chosen_reward"], values["rejected_reward"]
            return {
                "loss": self.pair_losses(chosen, rejected, batch),
                "accuracy": (chosen > rejected).cast("float32"),
                "margin": chosen - rejected,
                **values,
            }

    def _summed(self, values: Mapping[str, paddle.Tensor], batch: PairBatch) -> Loss:
        counted = self._counted(batch)
        weights = device.to_tensor(counted.astype(np.float32))
        with ops.autocast("float32"):
            metrics = {name: (value.detach() * weights).sum() for name, value in values.items() if name != "loss"}
            return Loss((values["loss"] * weights).sum(), float(counted.sum()), metrics)

    def _counted(self, batch: Any) -> np.ndarray:
        """Not the pairs whose prompt leaves no room for their answers."""
        if not isinstance(batch, PairBatch) or len(mask := self._read(batch).loss_mask) % 2:
            raise DataError(
                f"{type(self).__name__} learns from pairs. Set the dataset's name to PreferenceDataset, "
                "and keep its own collate_fn."
            )
        return mask.reshape(len(mask) // 2, -1).sum(axis=1) > 0


def by_side(values: paddle.Tensor) -> list[paddle.Tensor]:
    """Those of the chosen answers, and those of the rejected."""
    return paddle.unbind(values.reshape([-1, 2]), axis=1)
