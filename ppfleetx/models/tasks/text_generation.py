"""Continuing prompts as the config's `Generation` section says."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from paddle.static import InputSpec

from ppfleetx import paddle_private as private
from ppfleetx.config import axes
from ppfleetx.core import EagerEngine, Run
from ppfleetx.errors import ConfigError, DataError
from ppfleetx.generation import Completion, Generator
from ppfleetx.generation.generator import Prompt, complete
from ppfleetx.log import report
from ppfleetx.models.tasks.language_modeling import TextModule

_WHOLE_LAYERS = (
    "GPTGenerationModule cannot generate with Distributed.pp_degree or ep_degree above 1, sharding_stage 3 or "
    "sequence_parallel. Any checkpoint loads in any layout: use one process, dp_degree or mp_degree."
)


class GPTGenerationModule(TextModule):
    """`generate`, `predict` and this module's export give continuations. It trains and evaluates as `GPTModule`."""

    _engine: EagerEngine | None = None

    def setup(self, engine: Run) -> None:
        self._engine = cast(EagerEngine, engine)

    @property
    def generation(self) -> dict[str, Any]:
        return dict(self.configs["Generation"])

    def generate(self, input_text: str | Sequence[str]) -> list[str]:
        """`num_return_sequences` continuations of each text. The weights come from this module's engine."""
        self._require_tokenizer()
        if self._engine is None and self.configs.Engine.save_load.ckpt_dir:  # PaddleFleetX's script builds none.
            EagerEngine(self.configs, self, mode="eval")
        if self._engine is not None:  # Until it has loaded its checkpoint, they are random.
            self._engine.persistence.before_using_weights()
        prompts = [input_text] if isinstance(input_text, str) else input_text
        return [completion.text for completion in self._complete(prompts)]

    def test_step(self, batch: Any) -> Any:
        """For each row, a list of continuations."""
        completions, count = self._complete(self.prompts_of(batch)), self.generation["num_return_sequences"]
        rows = [completions[start : start + count] for start in range(0, len(completions), count)]
        predictions: dict[str, Any] = {"ids": [[completion.token_ids for completion in row] for row in rows]}
        if self.tokenizer is not None:
            predictions["text"] = [[completion.text for completion in row] for row in rows]
        return predictions

    def predict_from_output(self, output: Any, batch: Any) -> Any:
        raise ConfigError(_WHOLE_LAYERS)

    def input_spec(self) -> list[InputSpec]:
        return [InputSpec([None, None], "int64", "input_ids")]

    def inference_end(self, outputs: Mapping[str, np.ndarray]) -> None:
        for row in outputs["ids"]:
            report(str(row.tolist()) if self.tokenizer is None else self.tokenizer.decode(row[row >= 0]))

    def _complete(self, prompts: Sequence[Prompt]) -> list[Completion]:
        layout, precision = self.configs.Distributed, self.configs.Engine.mix_precision
        sharded = axes.sharding_stage(self.configs) == 3
        if (
            sharded
            or max(layout.pp_degree, layout.ep_degree) > 1
            or (layout.sequence_parallel and layout.mp_degree > 1)
        ):
            raise ConfigError(_WHOLE_LAYERS)
        if not all(private.has_memory(weight) for weight in self.model.parameters()):
            raise ConfigError('The model has no weights yet. Call EagerEngine(config, module, mode="eval").load().')
        generator = Generator(self.model, self.tokenizer, dtype=precision.dtype if precision.enable else "float32")
        return complete(generator, prompts, self.generation, self.configs.Global.seed)

    def prompts_of(self, batch: Any) -> list[Prompt]:
        """What precedes a row's first token with loss, or the whole row if the loss starts at once."""
        rows = self._read(batch)
        if rows.starts is not None:
            raise DataError("GPTGenerationModule cannot continue packed rows. Give each row its own sequence.")
        if len(batch) == 2:
            return rows.tokens.tolist()
        prompts: list[Prompt] = []
        for tokens, labels in zip(rows.tokens.tolist(), rows.labels, strict=True):
            scored = np.flatnonzero(labels >= 0)
            if not scored.size:
                raise DataError("A row of Data.Test has no token with loss, so the end of its prompt is unknown.")
            if scored[0] > 0:
                prompts.append(tokens[: scored[0] + 1])
            else:
                last = int(labels[scored[-1]])
                prompts.append(tokens[: scored[-1] + 1] + ([] if last in self.model.spec.eos_ids else [last]))
        return prompts
