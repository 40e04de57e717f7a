"""The hooks through which a module tells the engine what to train."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from inspect import Parameter, ismethod, signature
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import paddle
from paddle import nn

from ppfleetx import paddle_private as private
from ppfleetx.checkpoint import Checkpoint
from ppfleetx.core.metrics import as_list, feeder
from ppfleetx.distributed.parameters import Held
from ppfleetx.distributed.plan import Plan
from ppfleetx.distributed.slices import TensorSource
from ppfleetx.errors import ModuleError
from ppfleetx.log import notice


def is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("ppfleetx.")


class ModuleHooks(nn.Layer):
    """All of `BasicModule` but the three hooks that are handed the engine or a `Learner`, which are built on this."""

    lazy_init: ClassVar[bool] = False
    """Whether `build_module` may build the model without memory, so that a rank fills in only its own part.

    Set it if the constructor gives weights their values only through `ParamAttr` initialisers, and never reads them.
    """

    handles_recompute: ClassVar[bool] = False
    """Whether the model reads `Model.use_recompute` itself. If not, the engine recomputes its blocks."""

    static_graph: ClassVar[bool] = False
    """Whether in training all ranks run the same layers, in the same order. Then collectives overlap the computation.

    Ranks that differ get an error. A subclass of a built-in module sets it again.
    """

    half_weights: ClassVar[bool] = False
    """Whether the weights of linear layers, and of `ops.layers`' embeddings and heads, may be half precision at O2.

    Set it if only their own layers read them, and none writes to them. A subclass of a built-in module sets it again.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for promise in ("static_graph", "half_weights"):  # We cannot make them for a user's code.
            if not is_built_in(cls) and is_built_in(next(kind for kind in cls.__mro__ if promise in vars(kind))):
                setattr(cls, promise, False)

    def __init__(self, configs: Any = None) -> None:
        super().__init__()
        self.configs = self.process_configs(configs)
        self.model = self.get_model()

    # What to train

    def process_configs(self, configs: Any) -> Any:
        return configs

    def get_model(self) -> Any:
        """The model: a layer or any callable. A constructor may set `self.model` in its place."""
        return None

    def get_loss_fn(self) -> Any:
        """A callable from the model's output and the labels to the loss. Used if `self.loss_fn` is not set."""
        return None

    def configure_optimizers(self) -> Any:
        """An optimizer, an optimizer and its schedule, or a dictionary of those. Used if none is passed or configured.

        Several share one loss, unless `training_step` takes `optimizer`: then it gets each one's name in turn.
        """
        return None

    def build_dataloader(self, mode: str) -> Any:
        """The data for `Train`, `Eval` or `Test`, where the config's `Data` has none."""
        return None

    def check_dataset(self, dataset: Any) -> None:
        """Raise a `DataError` if the model cannot take this dataset. Called before the first batch."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    # One step

    def pretreating_batch(self, batch: Any) -> Any:
        return batch

    def training_step(self, batch: Any) -> Any:
        """By default a batch is `[inputs, labels]`, and either may be a list."""
        return self.loss_from_output(self(*_inputs_and_labels(batch)[0]), batch)

    def validation_step(self, batch: Any) -> Any:
        if needs_optimizer_name(self):
            raise ModuleError(f"{type(self).__name__} has a loss for each optimizer. Define validation_step too.")
        return self.training_step(batch)

    def test_step(self, batch: Any) -> Any:
        """A loss, or outputs with one entry a sample, which `predict` writes down."""
        return self.predict_from_output(self(*_inputs_and_labels(batch)[0]), batch)

    def backward(self, loss: paddle.Tensor) -> None:
        loss.backward()

    def loss_weight(self, batch: Any) -> paddle.Tensor | float | None:
        """The weight that this batch's `Loss` will have, if it is known before the forward pass.

        It keeps the size of float16 gradients the same in every layout. A step hook that returns a mean is weighted
        by it, in place of the number of samples.
        """
        return None

    # Tensor and pipeline parallelism. A pipeline calls these in place of the step hooks.

    def parallel_plan(self) -> Plan | None:
        return None

    def run_unit(self, unit: nn.Layer, hidden: Any, batch: Any) -> Any:
        """Run one of the plan's `stages`. `hidden` is the output of the one before, or None for the first."""
        return unit(*_inputs_and_labels(batch)[0]) if hidden is None else unit(hidden)

    def loss_from_output(self, output: Any, batch: Any) -> Any:
        loss_fn = getattr(self, "loss_fn", None)
        if loss_fn is None:
            raise ModuleError(f"{type(self).__name__} has no loss: define get_loss_fn, or training_step.")
        labels = _inputs_and_labels(batch)[1]
        self.feed_metrics(output, *labels)
        return loss_fn(output, *labels)

    def predict_from_output(self, output: Any, batch: Any) -> Any:
        return output

    # Metrics over a whole evaluation set

    def evaluation_metrics(self) -> Any:
        """By name, `paddle.metric.Metric`s, or functions of the whole set's arrays."""
        return {}

    def feed_metrics(self, *arguments: Any, only: str | None = None) -> None:
        """Give a micro-batch's outputs and labels to those metrics. In training, and for a filler, it does nothing."""
        if (feed := feeder.get()) is not None:
            feed(arguments, only)

    # Logging. The engine prints its own line; these are for more.

    def training_step_end(self, log_dict: dict[str, Any]) -> None: ...

    def validation_step_end(self, log_dict: dict[str, Any]) -> None: ...

    def test_step_end(self, log_dict: dict[str, Any]) -> None: ...

    def training_epoch_end(self, log_dict: dict[str, Any]) -> None: ...

    def validation_epoch_end(self, log_dict: dict[str, Any]) -> None: ...

    def count_tokens(self, batch: Any) -> paddle.Tensor | int | None:
        """The tokens in a batch, for tokens/s. Without it, speed is given in samples."""
        return None

    def count_flops(self, batch: Any) -> float | None:
        """The whole model's operations in a forward and a backward pass over a batch. Without it, there is no MFU."""
        return None

    def sample_texts(self) -> Mapping[str, str]:
        """Texts to show in VisualDL, by title. All ranks are asked after each evaluation in the course of `fit`."""
        return {}

    def summarize(self, metrics: dict[str, float]) -> dict[str, float]:
        """Further metrics that follow from an evaluation's means, such as perplexity."""
        return {}

    # Weights and checkpoints

    def pretrained_weights(self) -> TensorSource | None:
        """Weights to start from, by structural name within `self.model`."""
        return None

    def foreign_weights(self, path: Path) -> TensorSource | None:
        """The weights in a `ckpt_dir` of another program's format, if this module can read them."""
        return None

    def base_record(self, frozen: Sequence[Held]) -> dict[str, Any] | None:
        """JSON that says where to find those frozen weights that checkpoints leave out. `weights` lists their names.

        All ranks are asked before the first save, each with its own slices.
        """
        return None

    def with_base(self, checkpoint: Checkpoint, saved: TensorSource, learner: str) -> TensorSource:
        """`saved`, with the weights that `checkpoint.meta(learner)["base"]` stands for. All ranks are asked."""
        return saved

    def plain_weights(self, weights: Iterator[tuple[str, np.ndarray]]) -> Iterator[tuple[str, np.ndarray]]:
        """The model's whole weights as a copy without adapters takes them, such as a rollout engine's."""
        return weights

    def architecture(self) -> dict[str, Any] | None:
        """Settings that decide what the weights mean, as JSON. A run is not resumed if they have changed."""
        return None

    def checkpoint_files(self) -> Mapping[str, bytes]:
        """Files to keep in every checkpoint, such as the tokenizer, by name."""
        return {}

    def extra_state(self) -> dict[str, Any]:
        """State of your own to keep in checkpoints: JSON values, arrays and tensors."""
        return {}

    def load_extra_state(self, state: dict[str, Any]) -> None: ...

    # Export

    def input_spec(self) -> Any:
        return None

    def exporting(self) -> AbstractContextManager[None]:
        """A context in which the model has the form to export."""
        return nullcontext()

    def inference_end(self, outputs: Any) -> Any: ...


def takes_turns(module: ModuleHooks) -> bool:
    """Whether its optimizers each have a loss of their own."""
    return "optimizer" in signature(module.training_step).parameters


def needs_optimizer_name(module: ModuleHooks) -> bool:
    return takes_turns(module) and signature(module.training_step).parameters["optimizer"].default is Parameter.empty


def declared_metrics(module: ModuleHooks) -> Any:
    """A module that is older than `evaluation_metrics` may use that name for something of its own."""
    hook = module.evaluation_metrics
    if ismethod(hook) and all(one.default is not Parameter.empty for one in signature(hook).parameters.values()):
        return hook()
    notice(f"{type(module).__name__}.evaluation_metrics is not used, as it is no method without arguments.")
    return {}


def _inputs_and_labels(batch: Any) -> tuple[list[Any], list[Any]]:
    """Read `inputs`, `[inputs]`, `[inputs, labels]` or `[input, input, ..., labels]`."""
    parts = list(batch) if isinstance(batch, list | tuple) else [batch]
    if len(parts) > 2:
        return parts[:-1], parts[-1:]
    inputs, labels = parts[0], parts[1] if len(parts) == 2 else []
    return as_list(inputs), as_list(labels)


def check_module(module: Any) -> None:
    if not isinstance(module, ModuleHooks):
        found = f"the class {module.__name__}" if isinstance(module, type) else f"a {type(module).__name__}"
        raise ModuleError(f"The module must be an instance of a class derived from BasicModule, not {found}.")
    name = type(module).__name__
    if private.own_parameters.name not in vars(module):
        raise ModuleError(f"{name}.__init__ must call super().__init__(configs).")
    model = getattr(module, "model", None)
    has_own_steps = type(module).forward is not ModuleHooks.forward or (
        type(module).training_step is not ModuleHooks.training_step
    )
    if isinstance(model, type) or not (callable(model) or (model is None and has_own_steps and module.parameters())):
        raise ModuleError(f"{name}.model is {model!r}. Have get_model return an nn.Layer or another callable.")
    if getattr(module, "loss_fn", None) is None and (loss_fn := module.get_loss_fn()) is not None:
        module.loss_fn = loss_fn
    loss_fn = getattr(module, "loss_fn", None)
    if loss_fn is not None and (isinstance(loss_fn, type) or not callable(loss_fn)):
        raise ModuleError(f"{name}.loss_fn is {loss_fn!r}. It must be a function or an instance of an nn.Layer.")
