"""What of an engine goes into a checkpoint, which saved state a run starts from, and how it comes back."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from ppfleetx import device
from ppfleetx.checkpoint import Checkpoint, Snapshot, Store, check_resume, is_checkpoint, open_on_all_ranks
from ppfleetx.checkpoint.compare import architecture_changes
from ppfleetx.checkpoint.reader import Trained
from ppfleetx.config.schema.engine import SaveLoadKeys
from ppfleetx.core.callbacks.base import Callback, Run
from ppfleetx.core.hooks import ModuleHooks
from ppfleetx.core.loops import restore_learners, schedules_of, trained_by
from ppfleetx.core.types import Progress
from ppfleetx.distributed import topology
from ppfleetx.distributed.slices import TensorSource
from ppfleetx.distributed.timers import span
from ppfleetx.errors import CheckpointError, ConfigError, DataError, FleetXError
from ppfleetx.log import logger, notice

_ELSEWHERE = "Choose another Engine.save_load.output_dir"


class Persistence:
    def __init__(self, engine: Run) -> None:
        self._engine = engine
        self._settings = engine.configs.Engine.save_load
        self.store = engine.store
        self.users_state: dict[str, Any] = {}
        self._has_state = False
        """Whether the engine has loaded, trained or saved, after which nothing is loaded unasked."""
        self._refusal: OtherRun | None = None
        """Why it may write nothing to `output_dir`. What it has loaded can still be evaluated."""
        self._data_size: int | None = None
        self._saved: Progress | None = None
        self._evaluation: tuple[int, float] | None = None
        self._locked = self._was_locked = self._reserved = False
        if engine.mode != "inference":  # Now, as a module's `setup` looks at the checkpoint that will be loaded.
            self.store.download(engine.configs, training=engine.mode == "train")
        self.replaces_pretrained = bool(
            engine.configs.Model.get("pretrained") and (self._settings.ckpt_dir or self.store.has_checkpoints())
        )
        """A run must resume even if the weights that it once started from are gone."""

    @contextlib.contextmanager
    def training(self, dataset: Any) -> Iterator[None]:
        """Hold the run's folder, and resume."""
        with self._holding_folder():
            had_state = self._has_state
            if not had_state:
                self.load()
            if self._refusal is not None:
                raise self._refusal
            if had_state:
                refuse_to_overwrite(self.store, self._engine.progress.step)
            size = _size_of(dataset)
            if None not in (self._data_size, size) and self._data_size != size:
                notice(f"Data.Train had {self._data_size:,} samples and now has {size:,}, so their order changes.")
            self._has_state, self._data_size = True, size
            self.store.start_uploads()
            yield

    def load(self) -> bool:
        """Whether there was anything to load."""
        engine = self._engine
        if engine.mode == "train":
            with self._holding_folder():
                try:
                    found = for_training(self.store, self._settings, engine.module, trained_by(engine.learners))
                    self._refusal = None
                except OtherRun as refusal:
                    if not self._settings.ckpt_dir:
                        raise
                    self._refusal = refusal
                    found = named(self._settings, engine.module, self._settings.weights_only)
        else:
            found = named(self._settings, engine.module, weights_only=False) or self.store.latest()
        if found is None:
            return False
        if isinstance(found, Weights):
            engine.learner.load_weights(found.source, str(found.path))
            logger.info("Loaded the weights of %s.", found.path)
        else:
            self._restore(found)
        self._has_state = True
        return True

    def load_if_owed(self) -> None:
        """For a script that does not call `load`."""
        if (self._settings.ckpt_dir or self.replaces_pretrained) and not self._has_state:
            self.load()

    def before_using_weights(self) -> None:
        self.load_if_owed()
        if not self._has_state and self.store.has_checkpoints():
            notice(f"The module's own weights are used, not a checkpoint in {self.store.path}. For that, call load().")

    def evaluated(self, metric: float) -> None:
        self._evaluation = (self._engine.progress.step, metric)
        if self._settings.keep_best:  # Otherwise the best step might have no checkpoint to keep.
            self._engine.requests.save = True

    def after_step(self) -> None:
        engine = self._engine
        self.store.poll()
        ending = engine.requests.signal or engine.requests.stop or engine.length.reached(engine.progress)
        if engine.requests.save and not ending:
            self._write(self._snapshot(), wait=False)
        elif not (self._reserved or ending) and engine.progress.step and self._will_save_on_the_way():
            if device.is_cpu():  # What comes from an accelerator is a copy already.
                self.store.reserve(engine.learner.local_state())
            self._reserved = True
        engine.requests.save = False

    def finish(self, complete: bool) -> None:
        """A run that is `complete` fails if its mirror is behind, or a scheduler would give up its disk."""
        progress = self._engine.progress
        if progress != self._saved or self._engine.requests.save:
            path = self._write(self._snapshot(), wait=True)
            logger.info("Saved %s.", path)
        self.store.finish_uploads(required=complete)

    @contextlib.contextmanager
    def saving_on_bad_data(self) -> Iterator[None]:
        """Keep the steps so far when a later sample is bad. Several ranks can only if all of them know."""
        try:
            yield
        except FleetXError as error:
            progress = self._engine.progress
            known = error.on_all_ranks or (isinstance(error, DataError) and topology.current().world.size == 1)
            if known and progress.step and progress != self._saved:
                logger.info("Saved %s.", self._write(self._snapshot(), wait=True))
                self.store.finish_uploads(required=False)
            raise

    def save(self, epoch: int | None, step: int | None, tag: str | None, state: Mapping[str, Any] | None) -> Path:
        for name, number in (("epoch", epoch), ("step", step)):
            if number is not None and (not isinstance(number, Integral) or number < 0):
                raise ConfigError(f"save's {name} is {number!r}. It must be an integer, 0 or more.")
        self.load_if_owed()
        if self._refusal is not None:
            raise self._refusal
        if state is not None:
            self.users_state = dict(state)
        snapshot = self._snapshot()
        epoch, step = int(snapshot.epoch if epoch is None else epoch), int(snapshot.step if step is None else step)
        name, training = f"epoch_{epoch}_step_{step}", self._engine.mode == "train"
        if step == snapshot.step:
            snapshot.epoch = epoch
        elif tag is None:
            snapshot.label = name  # The true step must still decide which checkpoint is the newest.
        with self._holding_folder(continuing=tag is None and training and self._has_state and self._was_locked):
            if tag is None and not (training and self._has_state):
                refuse_to_displace(self.store, name, training)
            self._has_state = True
            return self._write(snapshot, wait=True, tag=tag, automatic=False)

    @contextlib.contextmanager
    def _holding_folder(self, continuing: bool = False) -> Iterator[None]:
        if self._locked:
            yield
            return
        self.store.lock(continuing=continuing)
        self._locked = self._was_locked = True
        try:
            yield
        finally:
            self._locked = self._reserved = False
            self.store.close()

    def _will_save_on_the_way(self) -> bool:
        engine, settings = self._engine, self._settings
        by_epoch = engine.configs.Engine.run_mode == "epoch" and 0 < settings.save_epoch < engine.length.total_epochs
        by_step = 0 < settings.save_steps < (engine.length.total_steps or float("inf"))
        return by_epoch or by_step or bool(settings.keep_best)

    def _write(self, snapshot: Snapshot, wait: bool, tag: str | None = None, automatic: bool = True) -> Path:
        with span("saving"):
            path = self.store.save(snapshot, tag, wait=wait)
        # One that a hook asks for lacks what later hooks do at this step.
        if automatic:
            self._saved = self._engine.progress
        self._engine.emit("on_save", path)
        return path

    def _snapshot(self) -> Snapshot:
        engine = self._engine
        progress, module = engine.progress, engine.module
        state = {
            "progress": asdict(progress),
            "schedules": schedules_of(engine.learners),
            "callbacks": {name: callback.state_dict() for name, callback in self._callbacks().items()},
            "data_size": self._data_size,
            "module": module.extra_state(),
            "user": self.users_state,
        }
        with span("saving"):
            self.store.wait()  # Or the host would hold the copies of two saves.
            learners = {name: learner.local_state() for name, learner in engine.learners.items()}
        return Snapshot(
            progress.step,
            progress.epoch,
            learners,
            state,
            engine.configs,
            module.architecture(),
            module.checkpoint_files(),
            self._evaluation[1] if self._evaluation and self._evaluation[0] == progress.step else None,
        )

    def _restore(self, checkpoint: Checkpoint) -> None:
        engine = self._engine
        training = engine.mode == "train"
        # Outside training only the architecture matters, so the config is compared with itself.
        check_resume(checkpoint, engine.configs if training else checkpoint.config, engine.module.architecture())
        state = checkpoint.state()
        if training and "progress" not in state:
            raise CheckpointError(
                f"{checkpoint.path} was saved by a loop of your own, which the engine cannot continue. Name it as "
                "Engine.save_load.ckpt_dir, set weights_only, and choose another output_dir."
            )
        restore_learners(engine.learners, checkpoint, state)
        engine.progress = Progress(**state.get("progress", {"step": checkpoint.step}))
        self.users_state = state["user"]
        if state.get("module"):
            engine.module.load_extra_state(state["module"])
        if training:
            self._data_size = state.get("data_size")
            callbacks = self._callbacks()
            for name, saved in state["callbacks"].items():
                if saved and name in callbacks:
                    callbacks[name].load_state_dict(saved)
                elif saved:
                    notice(f"The checkpoint holds the state of the callback {name}, which this run does not have.")
            engine.resumed_own_run = checkpoint.path.parent.resolve() == self.store.path.resolve()
            self._saved = engine.progress if engine.resumed_own_run else None
        verb = "Resumed from" if training and self._refusal is None else "Loaded"
        logger.info("%s %s, at step %d.", verb, checkpoint.path, checkpoint.step)

    def _callbacks(self) -> dict[str, Callback]:
        """By class name, so that adding or reordering callbacks keeps each one's state."""
        counts: Counter[str] = Counter()
        named = {}
        for callback in self._engine.callbacks:
            kind = type(callback)
            name = f"ppfleetx.{kind.__name__}" if kind.__module__.startswith("ppfleetx.") else kind.__name__
            counts[name] += 1
            named[name if counts[name] == 1 else f"{name}#{counts[name]}"] = callback
        return named


def _size_of(dataset: Any) -> int | None:
    try:
        return len(dataset)
    except (TypeError, RuntimeError):  # Paddle's streams have a `__len__` that raises.
        return None


@dataclass(frozen=True)
class Weights:
    """Weights without a run to continue."""

    source: TensorSource
    path: Path


class OtherRun(CheckpointError):
    """`output_dir` holds a run that this one must not write into."""


def for_training(
    store: Store, settings: SaveLoadKeys, module: ModuleHooks, trained: Trained
) -> Checkpoint | Weights | None:
    """The same command continues its own run; no command overwrites another's."""
    newest = store.latest(trained)
    if newest is None:
        return named(settings, module, settings.weights_only, trained)
    saved_settings = newest.config.get("Engine", {}).get("save_load", {})
    if settings.ckpt_dir and not settings.weights_only and _same_path(settings.ckpt_dir, newest.path, store.path):
        return newest
    if settings.resume == "never":
        raise OtherRun(
            f"{store.path} holds {newest.path.name}, and Engine.save_load.resume is never. {_ELSEWHERE}, "
            "or set resume to auto."
        )
    if not settings.ckpt_dir or _same_path(settings.ckpt_dir, saved_settings.get("ckpt_dir")):
        return newest
    found = named(settings, module, settings.weights_only)  # A wrong path is the likelier mistake, so say that first.
    if isinstance(found, Checkpoint) and found.step == newest.step and _same_path(found.path.parent, store.path):
        return found
    raise OtherRun(
        f"{store.path} holds {newest.path.name}, of a run that did not start from ckpt_dir {settings.ckpt_dir}. "
        f"{_ELSEWHERE}, or unset Engine.save_load.ckpt_dir to continue that run."
    )


def refuse_to_overwrite(store: Store, step: int) -> None:
    """For an engine that has its state already."""
    newest = store.latest()
    if newest is not None and newest.step > step:
        raise CheckpointError(
            f"{store.path} holds {newest.path.name}, and this engine is at step {step}. {_ELSEWHERE}."
        )


def refuse_to_displace(store: Store, name: str, training: bool) -> None:
    """For an engine that is not the one training the folder's run, and is to save under `name`."""
    newest = store.latest()
    if newest is None:
        return
    if training and newest.step and newest.path.name == name:
        raise CheckpointError(f"{newest.path} is of a run that this engine has not loaded. {_ELSEWHERE}.")
    if not training and "optimizer" in newest.meta():
        raise CheckpointError(
            f"This engine has no optimizer, so the run in {store.path} could not continue from what it saves. "
            f"{_ELSEWHERE}, or pass a tag."
        )


def named(
    settings: SaveLoadKeys, module: ModuleHooks, weights_only: bool, trained: Trained | None = None
) -> Checkpoint | Weights | None:
    """What `ckpt_dir` names."""
    if not settings.ckpt_dir:
        return None
    path = Path(settings.ckpt_dir).expanduser()
    if path.exists() and not is_checkpoint(path) and (source := module.foreign_weights(path)) is not None:
        return Weights(source, path)
    checkpoint = open_on_all_ranks(path)
    if not weights_only:
        return checkpoint
    for change in architecture_changes(checkpoint, module.architecture()):
        notice(f"{change}. The weights of {checkpoint.path} were not trained for that.")
    saved = checkpoint.weights("main", (trained or {}).get("main", ()))
    return Weights(module.with_base(checkpoint, saved, "main"), checkpoint.path)


def _same_path(path: str | Path, *others: str | Path | None) -> bool:
    return any(_real(path) == _real(other) for other in others if other)


def _real(path: str | Path) -> str:
    return os.path.realpath(os.path.expanduser(path))
