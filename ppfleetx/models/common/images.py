"""A batch's images on the device, and putting their features among the tokens' embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from ppfleetx import device, ops
from ppfleetx.data.loading.language_batch import CheckedBatch
from ppfleetx.data.text.images import Picture, image_slots
from ppfleetx.errors import DataError


class BatchImages(NamedTuple):
    """On the host, since only a pipeline's first stage needs them."""

    pictures: Sequence[Picture]
    slots: np.ndarray
    """[batch, length]: the row of the pictures' features that replaces each token, or -1."""
    features: paddle.Tensor | None = None
    """If the tower has run already."""

    @staticmethod
    def of(batch: Any, rows: CheckedBatch, spec: Any) -> BatchImages | None:
        """None for a model without a vision tower."""
        placed = getattr(batch, "extras", {}).get("images")
        if not spec.reads_images:
            if isinstance(placed, np.ndarray) and placed.dtype.hasobject and any(map(len, placed)):
                raise DataError(f"The batch has images, which a {spec.name} cannot read. Use a model that can.")
            return None
        (count, length), is_image = rows.tokens.shape, rows.tokens == spec.image_token_id
        if placed is None:
            if (is_image & (rows.visible > 0)).any():
                raise DataError(
                    'The batch has image tokens, but no extras["images"]. Keep the dataset\'s collate_fn, and have '
                    "hooks change the batch in place."
                )
            placed = [()] * count
        if len(placed) == count and all(one.columns[-1] < length for row in placed for one in row):
            pictures, slots = image_slots(placed, length)
            for processor in {picture.processor for picture in pictures}:  # A teacher has not chosen it.
                spec.check_tiles(processor)
            if is_image[slots >= 0].all():
                return BatchImages(pictures, slots)
        raise DataError(
            "The batch's image tokens are no longer where its images are. A hook must not move or cut them."
        )

    def pixels(self) -> paddle.Tensor | None:
        return device.to_tensor(np.concatenate([one.pixels() for one in self.pictures])) if self.pictures else None


def with_features(hidden: paddle.Tensor, features: paddle.Tensor, slots: np.ndarray) -> paddle.Tensor:
    """Features that no token takes get a gradient of zero, so all ranks reduce the same weights in the same order."""
    with ops.autocast("float32"):
        taken = paddle.gather(features, device.to_tensor(np.maximum(slots, 0).reshape(-1))).reshape(hidden.shape)
        return paddle.where(device.to_tensor(slots[..., None] >= 0), taken, hidden)
