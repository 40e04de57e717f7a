"""The arithmetic of the chunked cross-entropy; loss.cc explains it."""

from __future__ import annotations

from typing import Any

import paddle

from ppfleetx.ops.cpu.autograd import Sink
from ppfleetx.ops.cpu.memory import ABSENT, BFLOAT16, array, convert, dense, empty, indices, pointer, size
from ppfleetx.ops.native.library import Array, kernels


class NativeChunks:
    """See `PlainChunks`."""

    def __init__(self, weight: paddle.Tensor, rows: int, dtype: paddle.dtype, differentiable: bool) -> None:
        self.dtype = BFLOAT16 if dtype == BFLOAT16 else paddle.float32
        self.weight, self.rows, self.differentiable = dense(weight), rows, differentiable
        # Whole cache lines, and an odd number of them, so that a column does not fall into one cache set.
        self.stride = (-(-rows // 16) | 1) * 16
        self.logits: Any = None
        self.weight_gradient: Any = None

    def _exponentials(self) -> Array:
        return Array(pointer(self.logits), self.dtype == BFLOAT16)

    def forward(self, hidden: paddle.Tensor, labels: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        self.hidden, self.labels = convert(hidden, self.dtype), dense(labels)
        tokens, width = hidden.shape
        if self.logits is None or self.logits.shape[0] < tokens:
            self.logits = empty([tokens, self.stride])
        operands = array(self.hidden), width, False, array(self.weight), width, True
        kernels().multiply(tokens, self.rows, width, *operands, pointer(self.logits), self.stride, False)
        self.largest, log_sums, self.picked = empty([tokens]), empty([tokens]), empty([tokens])
        kernels().softmax_rows(
            tokens,
            self.rows,
            pointer(self.logits),
            self.stride,
            indices(self.labels),
            self._exponentials() if self.differentiable else ABSENT,
            *map(pointer, (self.largest, log_sums, self.picked)),
        )
        return log_sums, self.picked

    def backward(self, log_sums: paddle.Tensor, weights: paddle.Tensor, train_weight: bool) -> paddle.Tensor:
        (tokens, width), library = self.hidden.shape, kernels()
        log_sums, weights, factors = dense(log_sums), dense(weights), empty([tokens])
        gradient, stride = self._exponentials(), self.stride * (2 if self.dtype == BFLOAT16 else 1)
        statistics = map(pointer, (self.largest, log_sums, self.picked, weights, factors))
        library.softmax_gradient(tokens, self.rows, gradient, self.stride, indices(self.labels), *statistics)
        if train_weight:
            scaled, accumulate = empty([tokens, width], self.dtype), self.weight_gradient is not None
            if not accumulate:
                self.weight_gradient = empty(self.weight.shape)
            library.scale_rows(tokens, width, array(self.hidden), pointer(factors), array(scaled))
            operands = gradient, stride, True, array(scaled), width, False
            library.multiply(self.rows, width, tokens, *operands, pointer(self.weight_gradient), width, accumulate)
        out = empty([tokens, width])
        operands = gradient, stride, False, array(self.weight), width, False
        library.multiply(tokens, width, self.rows, *operands, pointer(out), width, False)
        library.scale_rows(tokens, width, array(out), pointer(factors), array(out))
        return out

    def whole_weight_gradient(self) -> paddle.Tensor:
        if self.rows < self.weight.shape[0]:
            self.weight_gradient[self.rows :] = 0.0
        return self.weight_gradient

    @staticmethod
    def deliver(weight: paddle.Tensor, gradient: paddle.Tensor, scale: paddle.Tensor) -> paddle.Tensor | None:
        """What `backward` returns for `gradient * scale`. It may overwrite `gradient`."""
        sink, factor = Sink(weight, fresh=gradient), scale.item()
        if sink.tensor is not gradient or factor != 1:
            earlier = array(sink.tensor) if sink.accumulate else ABSENT
            kernels().scale_add(size(gradient), factor, array(gradient), earlier, array(sink.tensor))
        return sink.result()
