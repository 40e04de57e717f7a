"""The loop: batches go to the `Learner`, and callbacks decide the rest."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import paddle
from paddle import nn

from ppfleetx import device
from ppfleetx.config import axes, resolve
from ppfleetx.config.derived import is_derived
from ppfleetx.core.callbacks.base import Callback, Run
from ppfleetx.core.callbacks.dashboard import Dashboard
from ppfleetx.core.callbacks.monitor import EarlyStopping, monitored
from ppfleetx.core.callbacks.periodic import LoggingWindow, Periodic, SkipGuard
from ppfleetx.core.callbacks.profiling import Profiling
from ppfleetx.core.callbacks.run_folder import RunFolder
from ppfleetx.core.callbacks.trackers import Trackers
from ppfleetx.core.engine import construction, evaluation
from ppfleetx.core.engine.basic_engine import BasicEngine
from ppfleetx.core.engine.checkpointing import Persistence
from ppfleetx.core.hooks import check_module, is_built_in
from ppfleetx.core.learner import Learner
from ppfleetx.core.loops import micro_batch_multiple
from ppfleetx.core.module.basic_module import BasicModule
from ppfleetx.core.performance import advising_on_memory
from ppfleetx.core.summary import gather_fields
from ppfleetx.core.types import Length, Progress, Step, Task
from ppfleetx.data import build_dataloader
from ppfleetx.data.loading.feed import Feed
from ppfleetx.distributed import startup, timers, topology
from ppfleetx.distributed.half_weights import in_float32
from ppfleetx.errors import CheckpointError, ConfigError, DataError, FleetXError, Stopped
from ppfleetx.export import InferenceEngine, export_model
from ppfleetx.log import logger, notice

_MODES = ("train", "eval", "predict", "test", "export", "inference")


class EagerEngine(Run, BasicEngine):
    """Runs a module in the layout of `configs`. Every rank builds one, and calls the same methods on it."""

    module: BasicModule

    def __init__(
        self,
        configs: Mapping[str, Any] | None,
        module: BasicModule,
        optimizer: Any = None,
        lr: Any = None,
        mode: str = "train",
        callbacks: Iterable[Callback] | None = None,
    ) -> None:
        if mode not in _MODES:
            raise ConfigError(f"mode is {mode!r}. It must be one of {', '.join(_MODES)}.")
        check_module(module)
        super().__init__(config := resolve(configs), module, mode)
        self._has_max_steps = config.Engine.max_steps is not None and not is_derived(config, "Engine.max_steps")
        self._validation: dict[str, Feed] = {}
        self._early_stopping = EarlyStopping(config.Engine.early_stopping, config.Engine.monitor)
        self._failure: Exception | None = None
        self._inference: InferenceEngine | None = None
        startup.start(config)
        self._device = paddle.get_device()
        self.persistence = Persistence(self)
        self.callbacks = [
            RunFolder(self.store.path),
            Dashboard(self.store.path),
            *([Trackers(config.Engine.report_to)] if config.Engine.report_to else []),
            LoggingWindow(config),
            SkipGuard(config.Engine.max_nonfinite_steps),
            *construction.users_callbacks(config, callbacks),
            *([self._early_stopping] if config.Engine.early_stopping.patience else []),
            Periodic(config.Engine),
            *([Profiling(config.Profiler)] if config.Profiler and config.Profiler.enable else []),
        ]
        pretrained = not self.persistence.replaces_pretrained
        module.__dict__["_engines_pretrained"] = config.Model.get("pretrained")  # It may have been built without.
        with advising_on_memory(config, building=True):
            if mode == "train":
                optimizer, schedule = construction.choose_optimizer(module, config, optimizer, lr)
                self.learner = Learner(module, config, optimizer, schedule=schedule, pretrained=pretrained)
            elif mode != "inference":
                self.learner = Learner(module, config, pretrained=pretrained)
            if mode != "inference":
                self.learners["main"] = self.learner
                module.setup(self)

    def fit(self, epoch: int | None = None, train_data_loader: Any = None, valid_data_loader: Any = None) -> None:
        """Train, from the newest checkpoint if there is one, and end with a checkpoint.

        `epoch` limits the passes over the data, as `Engine.num_train_epochs` does. Loaders default to the config's.
        """
        if self.mode != "train":
            raise ConfigError(f"This engine was built with mode={self.mode!r}. To fit, build it with mode='train'.")
        epoch = _checked_epoch(epoch, "fit", "train_data_loader")
        with contextlib.ExitStack() as stack:
            feed = self._open(stack, train_data_loader, "Train")
            if self.configs.Engine.eval_freq:
                self._validation = self._open_evaluation(stack, valid_data_loader)
                stack.callback(setattr, self, "_validation", {})
                if not self._validation:
                    notice("Engine.eval_freq is set, but there is no evaluation data. Add Data.Eval.")
            length = self._prepare_schedules(epoch, feed)
            with advising_on_memory(self.configs, building=True):
                stack.enter_context(self.persistence.training(feed.dataset))
            stack.callback(setattr, self, "_failure", None)
            stack.callback(setattr, self, "_batches", iter(()))
            stack.enter_context(self._running("fit"))
            if length.reached(self.progress):
                logger.info("The run is complete at step %d. Make it longer to train further.", self.progress.step)
            else:
                stack.enter_context(self.console.showing("train", length.total_steps, self.progress.step))
                self._train(feed)
            self.persistence.finish(complete=self._failure is None and not self.requests.signal)
            if self._failure is not None:
                raise self._failure
            if self.requests.signal:
                raise Stopped(self.requests.signal)

    def evaluate(self, epoch: int | None = 1, valid_data_loader: Any = None) -> dict[str, Any]:
        """Make `epoch` passes. Returns the last one's line of metrics.jsonl."""
        epoch = _checked_epoch(epoch, "evaluate", "valid_data_loader")
        with contextlib.ExitStack() as stack:
            feeds = self._open_evaluation(stack, valid_data_loader) or {"": self._open(stack, None, "Eval")}
            stack.enter_context(self._running("evaluate"))
            for index in range(epoch or 1):
                if (record := evaluation.evaluate(self, self.module, feeds, index)) is None:
                    raise Stopped(self.requests.signal)
        assert record is not None
        return record

    def predict(self, epoch: int = 1, test_data_loader: Any = None, *, collect: bool = True) -> list[dict[str, Any]]:
        """Write predictions.jsonl, and return its rows unless `collect` is false. `epoch` is a label."""
        _checked_epoch(epoch, "predict", "test_data_loader")
        with contextlib.ExitStack() as stack:
            feed = self._open(stack, test_data_loader, "Test")
            stack.enter_context(self._running("predict"))
            return evaluation.predict(self, self.module, feed, epoch, collect)

    def save(
        self,
        epoch: int | None = None,
        step: int | None = None,
        *,
        tag: str | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> Path:
        """Write a checkpoint and wait for it. `epoch` and `step` label it; `load` returns `state`."""
        return self.persistence.save(epoch, step, tag, state)

    def load(self) -> dict[str, Any]:
        """Load `ckpt_dir`, or the newest checkpoint in `output_dir`. Returns the `state` that it was saved with."""
        with advising_on_memory(self.configs, building=True):
            loaded = self.persistence.load()
        if not loaded and not self.learner.pretrained:
            missing = f"Engine.save_load.ckpt_dir is not set, and {self.store.path} holds no checkpoint"
            if self.mode != "train":
                raise CheckpointError(f"There are no weights: {missing}. Train first, or set Model.pretrained.")
            notice(f"Nothing was loaded: {missing}.")
        return self.persistence.users_state

    def export(self) -> Path:
        if topology.current().world.size > 1:
            raise ConfigError("Export runs in one process, from a checkpoint of any layout: use `ppfleetx export`.")
        with advising_on_memory(self.configs, building=True):
            self.persistence.before_using_weights()
        self._inference = None  # It would go on answering from the earlier export.
        with (
            self.learner.averaged(),
            self.learner.evaluating(),
            in_float32(self.module.parameters()),
            self.module.exporting(),
        ):
            return export_model(self.module, self.configs)

    def inference(self, data: Any) -> Any:
        if self._inference is None:
            self._inference = InferenceEngine.from_config(self.configs)
        return self._inference.predict(data)

    def validate(self) -> bool:
        """Evaluate in the course of `fit`. False if it was cut short, by a signal or a failure that ends `fit`."""
        if not self._validation:
            return True
        monitor = self.configs.Engine.monitor
        try:
            record = evaluation.evaluate(self, self.module, self._validation, self.progress.epoch)
            value = math.nan if record is None else monitored(record, monitor)
        except Exception as error:
            if topology.current().world.size > 1 and not (isinstance(error, FleetXError) and error.on_all_ranks):
                raise
            # It waits until this step's hooks have run and the step is saved.
            self._failure, record = error, None
            self.requests.stop = True
        if record is not None:
            for learner in self.learners.values():
                if learner.optimizer is not None:
                    learner.rate.after_evaluation(value, monitor.mode)
            self.persistence.evaluated(value)
            self._early_stopping.evaluated(self, value)
            with self.learner.averaged(), self.learner.evaluating():
                for tag, text in self.module.sample_texts().items():
                    self.log_text(tag, text)
        return record is not None

    def _train(self, feed: Feed) -> None:
        for layer in (self.module, self.module.model):
            if isinstance(layer, nn.Layer) and not layer.training:
                layer.train()
        self.learner.forget_gradients()
        has_users_hooks = not all(is_built_in(type(one)) for one in (self.module, *self.callbacks))
        self.requests.votes_after_hooks = has_users_hooks or topology.current().world.size == 1
        self._batches = timers.timed(feed.batches(self.progress.position or feed.start, epochs=self.length.epochs))
        while not (self.length.reached(self.progress) or self.requests.stop or self.requests.signal):
            started, clocks = time.perf_counter(), timers.seconds_since()
            with self.persistence.saving_on_bad_data():
                if (batch := next(self._batches, None)) is None:
                    break
                self.learner.rider, self.learner.riders = functools.partial(self._rider, clocks), None
                update = self.module.run_update(self.learner, batch)
            riders = (
                gather_fields({"": self._rider(clocks)})[""] if self.learner.riders is None else self.learner.riders
            )
            self.rank_times, ballots = riders[:, :3], riders[:, 3:]
            self.progress = Progress(self.progress.step + (not update.skipped), batch.epoch, batch.position)
            step = Step(self.progress.step, update, batch, time.perf_counter() - started, timers.seconds_since(clocks))
            if not update.skipped:
                self.console.advance()
            ends_epoch = batch.ends_epoch and not feed.repeats
            if ends_epoch:  # Before the hooks, as one of them may save.
                for learner in self.learners.values():
                    learner.rate.after_epoch()
            self.emit("on_skip" if update.skipped else "on_step_end", step)
            if ends_epoch:
                self.emit("on_epoch_end")
            self.requests.agree(ballots)
            self.persistence.after_step()
            self.emit("on_batch_end", "fit")
        if self.length.reached(self.progress):
            self._report_early_end()

    def _rider(self, clocks: dict[str, float]) -> list[float]:
        """What the log and the stop vote need of each rank. It travels with the update's own message."""
        spans = timers.seconds_since(clocks)
        return [
            topology.current().pp.rank,
            spans["data"],
            spans["forward"] + spans["backward"],
            *self.requests.ballot(),
        ]

    def _report_early_end(self) -> None:
        step, by_epoch = self.progress.step, self.configs.Engine.run_mode == "epoch"
        if by_epoch and self.progress.epochs_done < (self.length.epochs or 0):
            notice(f"Training ends at step {step}, before its epochs are done: set Engine.max_steps to null for all.")
        elif self._has_max_steps and step < (self.length.max_steps or 0):
            notice(f"Training ends at step {step}, before max_steps: its epochs are done.")

    def _prepare_schedules(self, epoch: int | None, feed: Feed) -> Length:
        self.length = length = self._length(epoch, feed)
        for learner in self.learners.values():
            learner.rate.prepare(length.total_steps, length.total_epochs, length.batches_per_epoch)
        return length

    def _length(self, epoch: int | None, feed: Feed) -> Length:
        settings = self.configs.Engine
        if feed.repeats:
            if settings.max_steps is None:
                raise ConfigError("This dataset repeats without end. Use Engine.run_mode: step, and set max_steps.")
            if self.configs.Optimizer and self.configs.Optimizer.lr.get("run_mode") == "epoch":
                notice("This dataset has no epochs, so a schedule never advances. Set Optimizer.lr.run_mode to step.")
            return Length(settings.max_steps)
        epochs = epoch or settings.num_train_epochs
        if epochs is None and (settings.run_mode == "epoch" or not self._has_max_steps):
            epochs = 1
        return Length(settings.max_steps, epochs, feed.batches_per_epoch)

    def _open(self, stack: contextlib.ExitStack, loader: Any, mode: str) -> Feed:
        feed = self._open_if_any(stack, loader, mode)
        if feed is None:
            raise DataError(f"There is no data for this: add Data.{mode} to the config, or pass a loader.")
        return feed

    def _open_evaluation(self, stack: contextlib.ExitStack, given: Any) -> dict[str, Feed]:
        """By name; `Data.Eval`, or a single loader, has none."""
        loaders = given if isinstance(given, Mapping) else {"": given}
        if given is None:
            sections = self.configs.Data.get("EvalSets") or {}
            loaders = {"": None, **{name: build_dataloader(self.configs.Data, "Eval", name) for name in sections}}
        feeds = {str(name): self._open_if_any(stack, loader, "Eval") for name, loader in loaders.items()}
        return {name: feed for name, feed in feeds.items() if feed is not None}

    def _open_if_any(self, stack: contextlib.ExitStack, loader: Any, mode: str) -> Feed | None:
        if self.mode == "inference":
            raise ConfigError("This engine was built with mode='inference', and has no weights. Use mode='eval'.")
        if loader is None:
            loader = self.module.build_dataloader(mode)
        if loader is None and (loader := build_dataloader(self.configs.Data, mode)) is None:
            return None
        feed = Feed(loader, self.configs, training=mode == "Train", multiple_of=micro_batch_multiple(self.configs))
        stack.callback(feed.close)
        if feed.dataset is not None:
            self.module.check_dataset(feed.dataset)
        return feed

    @contextlib.contextmanager
    def _running(self, task: Task) -> Iterator[None]:
        if self._task is not None:  # A callback evaluates in the course of `fit`.
            yield
            return
        paddle.set_device(self._device)  # An engine that was built later may have chosen another.
        with advising_on_memory(self.configs, building=True):
            self.persistence.before_using_weights()
        logger.info("%s", self._describe())
        with self.requests.listening(), contextlib.ExitStack() as stack:
            self._task = task
            stack.callback(setattr, self, "_task", None)
            for callback in self.callbacks:
                callback.on_start(self, task)
                stack.callback(callback.on_end, self, task)
            with advising_on_memory(self.configs):
                yield

    def _describe(self) -> str:
        degrees = (f"{name} {degree}" for name, degree in axes.degrees(self.configs).items() if degree > 1)
        layout = " x ".join(degrees).replace("sharding", f"stage-{axes.sharding_stage(self.configs)} sharding")
        size = sum(math.prod(shape) for shape in self.learner.state.shapes.values())
        return (
            f"{type(self.module).__name__} with {size:,} weights on {device.describe()}; {layout or 'one process'}; "
            f"precision {self.learner.precision.describe()}."
        )


def _checked_epoch(epoch: Any, method: str, loader: str) -> int | None:
    if epoch is None:
        return None
    if not isinstance(epoch, Integral):
        raise ConfigError(f"{method}'s epoch is a {type(epoch).__name__}, not an integer. Pass data as {loader}=.")
    if int(epoch) < {"fit": 1}.get(method, 0):
        raise ConfigError(f"{method}'s epoch is {epoch}. It counts passes over the data, and must be at least 1.")
    return int(epoch)
