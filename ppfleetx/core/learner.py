"""One model and its optimizer: an update, an evaluation step, and their state, in any layout."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.optimizer import Optimizer

from ppfleetx import device, ops
from ppfleetx import paddle_private as private
from ppfleetx.checkpoint import Checkpoint, LearnerState
from ppfleetx.config import axes, resolve
from ppfleetx.core import batch_norm, weights
from ppfleetx.core.hooks import ModuleHooks, check_module, declared_metrics, takes_turns
from ppfleetx.core.metrics import SetMetrics
from ppfleetx.core.micro_batches import MicroBatches, total
from ppfleetx.core.pretrained import first_names
from ppfleetx.core.recompute import recomputed_blocks, recomputing
from ppfleetx.core.summary import Summary
from ppfleetx.core.types import Hook, Number, Totals, Update
from ppfleetx.data.loading.feed import GlobalBatch
from ppfleetx.distributed import startup, topology
from ppfleetx.distributed.executor import Report
from ppfleetx.distributed.expert.balancing import Balancing
from ppfleetx.distributed.parallelize import parallelize
from ppfleetx.distributed.parameters import Entry
from ppfleetx.distributed.rng import preserved_streams
from ppfleetx.distributed.slices import TensorSource
from ppfleetx.distributed.timers import span
from ppfleetx.errors import CheckpointError, ConfigError, DataError, ModuleError, suggestion
from ppfleetx.log import notice
from ppfleetx.optims.average import MovingAverage, Unaveraged
from ppfleetx.optims.lr_scheduler import Rate, Rates
from ppfleetx.optims.optimizer_set import Gradients, OptimizerSet
from ppfleetx.optims.precision import Precision
from ppfleetx.optims.state import keep_state_on_host

_learners: weakref.WeakSet[Learner] = weakref.WeakSet()
"""One's loss may call another's model, as a generator's calls the discriminator."""


class Learner:
    """Without an optimizer it only evaluates. All ranks must call each method together."""

    def __init__(
        self,
        module: ModuleHooks,
        config: Mapping[str, Any] | None,
        optimizer: Optimizer | Mapping[str, Optimizer] | None = None,
        *,
        schedule: Mapping[str, Any] | None = None,
        pretrained: bool = True,
        averaged: bool = True,
    ) -> None:
        """`schedule` is a config's `Optimizer.lr`, for an optimizer whose rate is still to be built from it.

        Without `pretrained`, the module's pretrained weights are not read, as others will be loaded. Without
        `averaged`, `Engine.ema_decay` is not meant for this model.
        """
        check_module(module)
        self.module = module
        self.config = config = resolve(config)
        self._seed = config.Global.seed
        self._pending: list[MicroBatches] = []
        self._stepping: set[str] = set()
        """The optimizers that they are for."""
        self._summary = Summary()
        self.rider: Callable[[], Sequence[float]] = tuple
        """Gives numbers of the caller's own, to travel with each update's summary."""
        self.riders: np.ndarray | None = None
        """All ranks' from the latest."""
        self.trained: frozenset[str] = frozenset()
        """The names of the weights that the optimizer updates, on any rank."""
        self._offloaded = self._has_updated = self._ends_update = False
        self._statistics: batch_norm.Copies = []
        self._average: MovingAverage | None = None
        self._metrics: SetMetrics | None = None
        job, sharding = startup.start(config), config.Distributed.sharding
        self.precision = Precision(config.Engine.mix_precision)
        named = optimizer if isinstance(optimizer, Mapping) else {} if optimizer is None else {"": optimizer}
        self._optimizers = optimizers = OptimizerSet(named, module, axes.splits_weights(config))
        self.optimizer: Any = optimizers.by_name.get("", optimizers.by_name or None)
        self._turns = list(named) if isinstance(optimizer, Mapping) and takes_turns(module) else []
        if self._turns and job.pp.size > 1:
            raise ModuleError("A pipeline has one loss, so optimizers cannot take turns. Set pp_degree to 1.")
        weights.cancel(module)
        with preserved_streams():
            self.state, self.pretrained = weights.describe(module, self._seed, optimizers, pretrained)
            self._tied = {name: first for name, first in first_names(module).items() if name != first}
            self._norms = batch_norm.BatchNorms(module, self.state, config.Engine.sync_batch_norm)
            bind = functools.partial(optimizers.bind, self.state) if named else None
            self.executor = parallelize(module, self.state, bind, config)
        self._balancing = Balancing(module, self.state)
        _learners.add(self)
        if pretrained:
            weights.keep(module, self.pretrained)
        if not named:
            return
        optimizers.follow(self.executor)
        if averaged and config.Engine.ema_decay is not None:
            self._average = MovingAverage(self.executor, config.Engine.ema_decay)
        self.trained = frozenset().union(*job.world.gather([held.name for held in self.executor.optimized()]))
        self._frozen = [entry for entry in self.state.entries.values() if _is_frozen(entry)]
        self.forget_gradients()
        if sharding.sharding_offload:
            self.offload_optimizer("Distributed.sharding.sharding_offload")
        lr_settings = config.Optimizer.lr if config.Optimizer else {}
        per_epoch = lr_settings.get("run_mode") == "epoch"
        rates = {name: Rate(one, schedule, per_epoch) for name, one in optimizers.by_name.items()}
        self.rate: Rate | Rates = rates.get("") or Rates(rates)
        self._recomputed: list[nn.Layer] = []
        if config.Model.get("use_recompute") and not module.handles_recompute:
            self._recomputed = recomputed_blocks(module)
            if not self._recomputed:
                raise ConfigError("Model.use_recompute needs a model that is an nn.Layer, or a list of layers.")

    def update(self, batch: GlobalBatch) -> Update:
        """One update that equals that of a single large batch. It is never applied with a value that is not finite.

        Optimizers that take turns each make one, until one is skipped.
        """
        if not self._turns:
            return self._update(batch, None)
        updates: dict[str, Update] = {}
        for name in self._turns:
            updates[name] = last = self._update(batch, name)
            if last.skipped:
                return last
        totals = Totals.of_turns({name: update.totals for name, update in updates.items()})
        return replace(last, totals=totals, grad_norm=math.hypot(*(one.grad_norm for one in updates.values())))

    def backward(
        self, batch: GlobalBatch, loss: Callable[[Any], Any] | None = None, optimizer: str | None = None
    ) -> None:
        """Add a batch's gradients to those of the next `step`. `loss` takes the place of `training_step`.

        No other `Learner`'s weights get a gradient. If one `optimizer` of several is named, only its weights do.
        """
        if self.optimizer is None:
            raise ModuleError("This Learner has no optimizer, so it can only evaluate. Pass it one.")
        if loss is not None and topology.current().pp.size > 1:
            raise ModuleError("A pipeline takes its loss from the module's loss_from_output. Pass no function.")
        if optimizer is not None and optimizer not in self._optimizers.by_name:
            raise ModuleError(f"There is no optimizer {optimizer!r}. {suggestion(optimizer, self._optimizers.by_name)}")
        nominal = self._pending[0].nominal_weight if self._pending else None
        others = [other for other in _learners if other.module is not self.module]
        if not self._pending:
            self.forget_gradients()
            self._statistics = [copy for one in (self, *others) for copy in one._norms.remember(one.executor)]
        try:
            with preserved_streams(), self._training(optimizer, others), recomputing(self._recomputed):
                work = MicroBatches(
                    *(self.module, batch, "training_step", self.precision, self._seed, nominal, loss),
                    is_last=self._ends_update,
                    optimizer=optimizer if self._turns else None,
                )
                self.executor.run(work)
        except BaseException:
            self.forget_gradients()
            batch_norm.restore(self._statistics)
            raise
        self._pending.append(work)
        self._stepping.update(self._optimizers.by_name if optimizer is None else [optimizer])

    def step(self, advance_schedule: bool = True) -> Update:
        """Reduce, clip and apply the gradients of the batches since the last step, as those of one batch."""
        if not self._pending:
            raise ModuleError("There are no gradients to apply. Call backward before step.")
        try:
            gradients, totals, found = self._reduce()
            if found["report"][:, Report._fields.index("late")].any():
                gradients, totals, found = self._reduce()
            with span("optimizer"):
                update = self._apply(gradients, totals, found)
        except (DataError, ModuleError):  # Such as an id out of range, which an accelerator reports only now.
            batch_norm.restore(self._statistics)
            raise
        finally:
            self.forget_gradients()
        if update.skipped:
            batch_norm.restore(self._statistics)
        elif advance_schedule:
            self.rate.after_update()
        if thawed := next((entry.name for entry in self._frozen if not _is_frozen(entry)), None):
            notice(
                f"{thawed} is not trained, as it was frozen when the engine was built. "
                "Freeze a weight after building the engine, if it is to be released later."
            )
        return update

    def forget_gradients(self) -> None:
        """Drop those of `backward`, and any that other code has left on the weights."""
        self._pending.clear()
        self._balancing.clear()
        self._stepping.clear()
        self.executor.clear_gradients()

    @contextlib.contextmanager
    def predicting(self) -> Iterator[Any]:
        """The model, to call for outputs without gradients or dropout, such as a teacher's."""
        if topology.current().pp.size > 1:
            raise ModuleError("No rank of a pipeline has every layer to call. Use evaluate, or pp_degree 1.")
        with self.evaluating(), paddle.no_grad(), self.executor.running(), self.precision.forward():
            yield self.module.model

    def evaluate(self, batch: GlobalBatch, hook: Hook = "validation_step") -> tuple[Totals, list[tuple[int, Any]]]:
        """The global batch's totals, and for `test_step` its outputs in sample order. Call it inside `evaluating`."""
        with preserved_streams(), paddle.no_grad():
            work = MicroBatches(self.module, batch, hook, self.precision, self._seed, metrics=self._metrics)
            self.executor.run(work)
        totals = self._summary.exchange([work], {})[0]
        if self._metrics:
            everyones = [one for part in topology.current().world.gather(work.feedings) for one in part]
            for _, feedings in sorted(everyones, key=lambda one: one[0]):
                self._metrics.update(feedings)
        shares = topology.current().world.gather(work.predictions) if hook == "test_step" else []
        return totals, sorted((row for rows in shares for row in rows), key=lambda row: row[0])

    @contextlib.contextmanager
    def measuring(self) -> Iterator[SetMetrics]:
        """Meanwhile `evaluate` feeds the module's `evaluation_metrics`."""
        before, self._metrics = self._metrics, SetMetrics(declared_metrics(self.module))
        try:
            yield self._metrics
        finally:
            self._metrics = before

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Meanwhile the model has the moving average of its weights, if `Engine.ema_decay` keeps one."""
        return contextlib.nullcontext() if self._average is None else self._average.applied()

    @contextlib.contextmanager
    def unsharded(self, *layers: nn.Layer) -> Iterator[None]:
        """Meanwhile the weights of these layers, or all, can be read and written. All ranks must write the same."""
        vars(self).pop("_base", None)
        with self.executor.unsharded(weight for layer in layers or [self.module] for weight in layer.parameters()):
            yield
        ops.weights_changed()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Afterwards each layer is back in its own mode, since a user may keep some out of training."""
        self._norms.agree(self.executor)
        modes = [(layer, layer.training) for layer in self.module.sublayers(include_self=True)]
        self.module.eval()
        try:
            yield
        finally:
            self.module.train()
            for layer, training in modes:
                layer.training = training

    def local_state(self) -> LearnerState:
        """Views of what this rank must save."""
        weights.notice_additions(self.module, self.state)
        left_out = set(self._base["weights"]) if self._base else ()
        state = LearnerState(weights.primary_slices(self.executor, left_out), trained=self.trained)
        if self.optimizer is not None:
            state.optimizer = self._optimizers.local_state()
            state.meta = {"optimizer": self._optimizers.describe(), "precision": self.precision.state_dict()}
        state.meta |= {"base": self._base} if self._base else {}
        state.meta |= {"tied": self._tied} if self._tied else {}  # For `convert`, which builds no module.
        if self._average is not None:
            self._average.add_to(state.weights, state.optimizer)
        return state

    @functools.cached_property
    def _base(self) -> dict[str, Any] | None:
        """Frozen weights change only by being loaded, or within `unsharded`."""
        held = (one for one in self.executor.weights() if one.primary and one.name not in self.trained)
        return self.module.base_record([one for one in held if not self.state.entries[one.name].trainable])

    def load_weights(self, source: TensorSource, origin: str) -> None:
        weights.load(self.executor, self.state, source, origin)
        vars(self).pop("_base", None)
        weights.keep(self.module, self.pretrained)
        if self._average is not None:
            self._average.reset()

    def load(self, checkpoint: Checkpoint, name: str = "main") -> None:
        """The weights, and the optimizer's state if there is an optimizer."""
        meta = checkpoint.meta(name)
        if self.optimizer is not None and meta.get("optimizer") != self._optimizers.describe():
            raise CheckpointError(
                f"{checkpoint.path} was saved with {meta.get('optimizer', 'no optimizer')}, and this run uses "
                f"{self._optimizers.describe()}. To start a new run from its weights, name it as "
                "Engine.save_load.ckpt_dir, set weights_only, and choose another output_dir."
            )
        saved = self.module.with_base(checkpoint, checkpoint.weights(name, self.trained), name)
        self.load_weights(saved, str(checkpoint.path))
        if self.optimizer is None:
            return
        if (unaveraged := Unaveraged(saved, checkpoint.optimizer(name))).names:
            if self._average is None:
                notice(f"Engine.ema_decay is not set, so the moving average in {checkpoint.path} ends there.")
            else:
                self._average.start()
            weights.load(self.executor, self.state, unaveraged, str(checkpoint.path))
        self._optimizers.load_state(checkpoint.optimizer(name))
        self.precision.load_state_dict(meta["precision"])

    def whole_weights(self) -> dict[str, np.ndarray]:
        """A copy of the whole model on every rank."""
        return dict(self.each_whole_weight())

    def each_whole_weight(self) -> Iterator[tuple[str, np.ndarray]]:
        """The same, gathered one weight at a time as it is read."""
        yield from weights.as_arrays(weights.each_whole_tensor(self.executor, self.state))

    def offload_optimizer(self, key: str) -> None:
        """Keep its state in host memory between updates. `key` is the setting that asks for it."""
        if device.is_cpu():
            notice(f"{key} saves nothing on CPU, where all memory is the host's.")
        for optimizer in self._optimizers.by_name.values() if not self._offloaded else ():
            keep_state_on_host(optimizer)
        self._offloaded = True

    def _update(self, batch: GlobalBatch, optimizer: str | None) -> Update:
        self._ends_update = True
        try:
            self.backward(batch) if optimizer is None else self.backward(batch, optimizer=optimizer)
        finally:
            self._ends_update = False
        return self.step() if optimizer in (None, *self._turns[-1:]) else self.step(advance_schedule=False)

    @contextlib.contextmanager
    def _training(self, optimizer: str | None, others: list[Learner]) -> Iterator[None]:
        theirs = [entry.tensor for other in others for entry in other.state.entries.values() if entry.trainable]
        resting = [weight for weight in theirs if not self.state.knows(weight)]
        if optimizer is not None:
            own = [entry.tensor for entry in self.state.entries.values() if entry.trainable]
            resting += [weight for weight in own if not self._optimizers.updates(optimizer, weight)]
        with contextlib.ExitStack() as stack:
            for weight in resting:
                weight.stop_gradient = True
                stack.callback(setattr, weight, "stop_gradient", False)
            for other in others:
                stack.enter_context(other.executor.visited())
            for learner in (self, *others):
                stack.enter_context(learner._norms.training())
            yield

    def _reduce(self) -> tuple[Gradients, Totals, dict[str, np.ndarray]]:
        with span("communication" if topology.current().world.size > 1 else "optimizer"):
            gradients = self.executor.reduce_gradients()
        with span("optimizer"):
            nominal = self._pending[0].nominal_weight
            fields: dict[str, Sequence[Number]] = {
                "squares": [_squares(part) for part in self._optimizers.by_clipping(gradients)],
                "nominal": [0.0 if nominal is None else nominal],
                "report": self.executor.report(),
                "riders": self.rider(),
                "experts": self._balancing.numbers(),
            }
            totals, found = self._summary.exchange(self._pending, fields)
        self.riders = found["riders"]
        for metric in self._balancing.metrics(found["experts"], totals.weight):
            totals.add(*metric)
        paths = {(group, path) for group, path, _ in found["report"].tolist()}
        if len(paths) > len({group for group, _ in paths}):
            name = type(self.module).__name__
            cause = (
                f"{name}.static_graph"
                if self.module.static_graph
                else "At stage 3, Distributed.sharding.broadcast_overlap"
            )
            error = ModuleError(
                f"The ranks used different weights, or used them in another order. {cause} needs every rank to run "
                "the same layers. Turn it off."
            )
            error.on_all_ranks = True
            raise error
        return gradients, totals, found

    def _apply(self, gradients: Gradients, totals: Totals, found: Mapping[str, np.ndarray]) -> Update:
        nominal_weight = float(found["nominal"].max())  # Only a pipeline's last stage may know it.
        squares = found["squares"].sum(axis=0).tolist()
        lr, loss_scale = self.rate.value, self.precision.loss_scale
        if totals.weight == 0:
            return Update(totals, lr, loss_scale, 0.0, "no targets")
        correction = nominal_weight / (loss_scale * totals.weight)
        norm = math.sqrt(sum(squares)) * correction
        if not (math.isfinite(norm) and math.isfinite(totals.means()["loss"])):
            return Update(totals, lr, loss_scale, norm, "overflow" if self.precision.lower_scale() else "not finite")

        if self._average is not None:
            self._average.start()
        self._optimizers.apply(gradients, squares, correction, self._stepping)
        self._balancing.step()
        if self._average is not None:
            self._average.update(lambda weight: any(self._optimizers.updates(name, weight) for name in self._stepping))
        ops.weights_changed()
        if not self._has_updated:
            self._has_updated = True
            weights.keep(self.module, self.pretrained)
            weights.notice_additions(self.module, self.state)
            self._optimizers.check_can_be_saved()
        self.precision.after_finite_gradients()
        return Update(totals, lr, loss_scale, norm, None)


def _is_frozen(entry: Entry) -> bool:
    return isinstance(entry.tensor, private.Parameter) and not entry.trainable


def _squares(gradients: Gradients) -> Number:
    """Each element is counted on one rank only. Its replicas are equal, so none can overflow unseen."""
    tensors = [gradient for held, gradient in gradients if held.primary]
    return total([ops.sum_of_squares(tensors)]) if tensors else 0.0
