"""Batch normalisation: statistics over all data ranks, and running statistics that only applied updates change."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle import nn

from ppfleetx import paddle_private as private
from ppfleetx.core.across_ranks import in_filler, stack
from ppfleetx.distributed import topology
from ppfleetx.distributed.executor import Executor
from ppfleetx.distributed.parameters import ModelState
from ppfleetx.log import notice
from ppfleetx.ops.mixed_precision import autocast
from ppfleetx.ops.precision import widened

Copies = list[tuple[paddle.Tensor, paddle.Tensor]]


def batch_norms(module: nn.Layer) -> list[nn.Layer]:
    return [layer for layer in module.sublayers() if isinstance(layer, private.BatchNorm | nn.BatchNorm)]


class BatchNorms:
    """Build it before the executor, which may take weights off this rank."""

    def __init__(self, module: nn.Layer, state: ModelState, synchronised: bool) -> None:
        self._norms, self._synchronised = batch_norms(module), synchronised
        for norm in self._norms:
            if type(norm) is nn.SyncBatchNorm:
                norm.__class__ = SyncBatchNorm
        self._names = {state.entry_of(tensor).name for norm in self._norms for tensor in _running(norm)}
        self._agreed = True

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Only for the length of an update, so that export sees the plain layers."""
        synchronised = self._synchronised and topology.current().data.size > 1
        self._agreed = not self._norms
        with contextlib.ExitStack() as undo:
            for norm in self._norms:
                if "forward" in vars(norm):
                    undo.callback(vars(norm).__setitem__, "forward", vars(norm)["forward"])
                else:
                    undo.callback(vars(norm).pop, "forward")
                vars(norm)["forward"] = functools.partial(_in_training, norm, norm.forward, synchronised)
            yield

    def remember(self, executor: Executor) -> Copies:
        tensors = [held.tensor for held in executor.weights() if held.name in self._names] if self._names else []
        return [(tensor, tensor.detach().clone()) for tensor in tensors]

    def agree(self, executor: Executor) -> None:
        """Give every data rank the first one's running statistics, which are those that a checkpoint holds."""
        axis = topology.current().loss
        if axis.size > 1 and not self._agreed:
            with paddle.no_grad():
                for held in executor.weights():
                    if held.name in self._names and held.slicing.flat is None:
                        dist.broadcast(held.tensor, src=axis.group.ranks[0], group=axis.group)
        self._agreed = True


def restore(copies: Copies) -> None:
    with paddle.no_grad():
        for tensor, copy in copies:
            paddle.assign(copy, tensor)


class SyncBatchNorm(nn.SyncBatchNorm):
    """Paddle's has no CPU kernel, and would count fillers and the ranks that hold other parts of the model."""

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return F.batch_norm(
            x,
            *_running(self),
            self.weight,
            self.bias,
            training=self.training,
            momentum=private.norm_momentum.of(self),
            epsilon=private.norm_epsilon.of(self),
            data_format=private.data_format.of(self),
        )


def _running(norm: nn.Layer) -> tuple[paddle.Tensor, paddle.Tensor]:
    return private.running_mean.of(norm), private.running_variance.of(norm)


def _in_training(norm: nn.Layer, forward: Callable[..., Any], synchronised: bool, *args: Any, **kwargs: Any) -> Any:
    if not norm.training or private.use_global_stats.of(norm):
        return forward(*args, **kwargs)
    if synchronised or isinstance(norm, nn.SyncBatchNorm):
        if type(norm).forward.__module__.startswith(("paddle.", "ppfleetx.")):
            return _over_ranks(norm, *args, *kwargs.values())
        notice(f"{type(norm).__name__} has a forward of its own, so its statistics are not synchronised.")
    momentum = private.norm_momentum.of(norm)
    private.norm_momentum.set(norm, 1.0 if in_filler.get() else momentum)
    try:
        return forward(*args, **kwargs)
    finally:
        private.norm_momentum.set(norm, momentum)


def _over_ranks(norm: nn.Layer, x: paddle.Tensor) -> paddle.Tensor:
    """Ranks exchange their means and variances, which lose less to rounding than sums of squares."""
    layout = (private.data_layout if isinstance(norm, nn.BatchNorm) else private.data_format).of(norm)
    channel = 1 if layout.startswith("NC") else x.ndim - 1
    others = [axis for axis in range(x.ndim) if axis != channel]
    shape = [-1 if axis == channel else 1 for axis in range(x.ndim)]
    count = math.prod(x.shape[axis] for axis in others)
    with autocast("float32"):
        values = widened(x)
        own_mean = values.mean(others)
        centred = values - own_mean.reshape(shape)
        # A weight of nearly 0 still gives statistics where every rank runs a filler.
        own_count = paddle.full_like(own_mean, 1e-20 if in_filler.get() else count)
        # Not `paddle.stack`, whose second derivative crashes.
        own = paddle.concat([own_mean, centred.square().mean(others), own_count])
        means, variances, counts = stack(own).split(3, axis=1)
        counts = counts.detach()
        shares = counts / counts.sum(0)
        mean = (shares * means).sum(0)
        variance = (shares * (variances + (means - mean).square())).sum(0)
        scale = (variance + private.norm_epsilon.of(norm)).rsqrt()
        scale = scale if norm.weight is None else scale * norm.weight
        shift = (own_mean - mean) * scale
        shift = shift if norm.bias is None else shift + norm.bias
        result = centred * scale.reshape(shape) + shift.reshape(shape)
        # Paddle passes a single value through, and learns no statistics from it.
        several = (counts.sum(0) > 1.5).astype(values.dtype)
        if count == 1:
            result = several.reshape(shape) * result + (1 - several.reshape(shape)) * values
        result = result.astype(x.dtype)
        rate = several * (1 - private.norm_momentum.of(norm))
        for running, new in zip(_running(norm), (mean, variance), strict=True):
            running.detach().add_((new.detach() - running.detach()) * rate)
    activation = private.activation.of(norm) if isinstance(norm, nn.BatchNorm) else None
    return result if activation is None else getattr(F, activation)(result)
