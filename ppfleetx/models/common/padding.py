"""A padding mask in the form that every attention kernel takes: the first key that a query may see."""

from __future__ import annotations

import paddle


class PaddedInputs:
    """Between the embeddings and the head, each row has its masked tokens first, and then the others in their order.

    The tokens keep their position ids, so the result is that of any mask: on the right, on the left or with holes.
    """

    def __init__(
        self,
        input_ids: paddle.Tensor,
        attention_mask: paddle.Tensor | None = None,
        token_type_ids: paddle.Tensor | None = None,
    ) -> None:
        ones = paddle.ones_like(input_ids)
        self._columns = columns = paddle.cumsum(ones, axis=1) - 1
        self._row_starts = (paddle.cumsum(ones[:, :1], axis=0) - 1) * ones.sum(axis=1, keepdim=True)
        self._given = input_ids
        self._real = real = ones if attention_mask is None else attention_mask.cast("bool").cast("int64")
        self._places = columns
        """Where each column of the input stands inside the model. `positions` is its inverse."""
        self.ids, self.types, self.positions, self.starts = input_ids, token_type_ids, columns, None
        if attention_mask is not None:
            masked, so_far = (1 - real).sum(axis=1, keepdim=True), paddle.cumsum(real, axis=1)
            self._places = real * (masked + so_far - 1) + (1 - real) * (columns - so_far)
            self.positions, self.starts = paddle.argsort(self._places, axis=1), masked * ones
            self.ids = self._take_ids(input_ids, self.positions)
            self.types = None if token_type_ids is None else self._take_ids(token_type_ids, self.positions)

    def picked(self, hidden: paddle.Tensor, columns: paddle.Tensor | None = None) -> paddle.Tensor:
        """The hidden states of these columns of the input, [batch, count], or of all in the input's order."""
        return self._take(hidden, self._places if columns is None else self._take_ids(self._places, columns))

    def first(self, hidden: paddle.Tensor) -> paddle.Tensor:
        return self.picked(hidden, self._columns[:, :1]).squeeze(1)

    def last(self, hidden: paddle.Tensor, pad_id: int | None) -> paddle.Tensor:
        """Of each row's last token that is neither masked nor `pad_id`."""
        real = self._real if pad_id is None else self._real * (self._given != pad_id).cast("int64")
        return self.picked(hidden, (self._columns * real).max(axis=1, keepdim=True)).squeeze(1)

    def _take_ids(self, ids: paddle.Tensor, columns: paddle.Tensor) -> paddle.Tensor:
        return self._take(ids.unsqueeze(2), columns).squeeze(2)

    def _take(self, values: paddle.Tensor, columns: paddle.Tensor) -> paddle.Tensor:
        width = values.shape[2]
        rows = paddle.gather(values.reshape([-1, width]), (columns + self._row_starts).flatten())
        shape = columns.shape if paddle.in_dynamic_mode() else paddle.shape(columns)
        return rows.reshape([shape[0], shape[1], width])
