"""The class that a user derives from to tell the engine what to train."""

from __future__ import annotations

from typing import Any, ClassVar

from pydantic import BaseModel

from ppfleetx.config.modules import check_module_config
from ppfleetx.core.callbacks.base import Run
from ppfleetx.core.hooks import ModuleHooks
from ppfleetx.core.learner import Learner
from ppfleetx.core.pretrained import own_pretrained_weights
from ppfleetx.core.types import Hook, Totals, Update
from ppfleetx.data.loading.batches import GlobalBatch
from ppfleetx.distributed.slices import TensorSource


class BasicModule(ModuleHooks):
    """A model, its loss and its hooks.

    Define `get_model`, and either `get_loss_fn` or `training_step`. A step hook returns a mean loss, or a `Loss`.
    `ModuleHooks` has those hooks and most others.
    """

    config_schema: ClassVar[type[BaseModel] | None] = None
    """The keys of `Model`. A class that sets it takes no others. One that inherits it may read further keys."""

    def __init__(self, configs: Any = None) -> None:
        check_module_config(type(self), configs)  # A script may build a module that its config does not name.
        super().__init__(configs)

    def pretrained_weights(self) -> TensorSource | None:
        """Weights to start from, by structural name within `self.model`. By default those of `Model.pretrained`."""
        return own_pretrained_weights(self)

    # A step of several models, or of several passes. All ranks call these together.

    def setup(self, engine: Run) -> None:
        """Build further `Learner`s here. Those put into `engine.learners` are saved and resumed with the run."""

    def run_update(self, learner: Learner, batch: GlobalBatch) -> Update:
        return learner.update(batch)

    def run_evaluation(self, learner: Learner, batch: GlobalBatch, hook: Hook) -> tuple[Totals, list[tuple[int, Any]]]:
        return learner.evaluate(batch, hook)
