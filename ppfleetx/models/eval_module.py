"""Scoring a language model on a text file, as the config's `Offline_Eval` section says."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import paddle

from ppfleetx import device
from ppfleetx.core.loss import Loss
from ppfleetx.data.collate import gpt_collate_fn
from ppfleetx.data.loader import Loader
from ppfleetx.data.sampler import Sampler
from ppfleetx.errors import ConfigError
from ppfleetx.generation.scores import score
from ppfleetx.log import notice
from ppfleetx.models.eval_data import Passages, Windows
from ppfleetx.models.text_module import TextModule


class GPTEvalModule(TextModule):
    """Sliding-window perplexity, or with `cloze_eval` the accuracy on each row's last word."""

    _windows: Windows | None = None

    def process_configs(self, configs: Any) -> Any:
        if not (configs or {}).get("Offline_Eval"):
            raise ConfigError("GPTEvalModule needs Offline_Eval.eval_path. To score Data.Eval, use GPTModule.")
        return configs

    def build_dataloader(self, mode: str) -> Loader | None:
        if mode != "Eval":
            return None
        keys, tokenizer = self.configs["Offline_Eval"], self._require_tokenizer()
        path, length = keys["eval_path"], keys["max_seq_len"]
        if length > self.model.spec.max_positions:
            raise ConfigError(
                f"Offline_Eval.max_seq_len is {length}, but the model has {self.model.spec.max_positions} positions. "
                "Lower it."
            )
        if self.configs["Engine"]["eval_iters"]:
            notice("Engine.eval_iters has no effect: GPTEvalModule scores all of Offline_Eval.eval_path.")
        dataset: Passages | Windows
        if keys["cloze_eval"]:
            dataset = Passages(path, tokenizer, length)
        else:
            stride = keys["overlapping_eval"] or length
            dataset = self._windows = Windows(path, tokenizer, length, stride, keys["detokenize"])
        return Loader(dataset, Sampler(batch_size=keys["batch_size"], shuffle=False, drop_last=False), gpt_collate_fn)

    def loss_from_output(self, output: Any, batch: Any) -> Any:
        if self.model.training:
            return super().loss_from_output(output, batch)
        # Most positions are only context, and need no logits.
        labels = self._read(batch)[0].labels.numpy()
        scored = np.flatnonzero(labels >= 0)
        hidden = paddle.gather(self.model.norm(output).flatten(0, 1), paddle.to_tensor(scored))
        targets = labels.ravel()[scored]
        if not self.configs["Offline_Eval"]["cloze_eval"]:
            return Loss(self.model.head(hidden, paddle.to_tensor(targets)).sum(), float(len(scored)))
        logits = device.host_array(self.model.head(hidden))
        loss = -sum(score(row, int(target), 0).logprob for row, target in zip(logits, targets, strict=True))
        wrong_rows = np.unique(scored[logits.argmax(-1) != targets] // labels.shape[1])
        accuracy = float(len(labels) - len(wrong_rows)), float(len(labels))
        return Loss(paddle.to_tensor(loss, "float32"), float(len(scored)), {"accuracy": accuracy})

    def summarize(self, metrics: dict[str, float]) -> dict[str, float]:
        """`adjusted_perplexity` is per word of the file, so it compares models with different tokenizers."""
        figures = super().summarize(metrics)
        if self._windows is not None and self._windows.words > 1 and "loss" in metrics:
            figures["token_ratio"] = ratio = self._windows.targets / (self._windows.words - 1)
            if metrics["loss"] * ratio < 700:
                figures["adjusted_perplexity"] = math.exp(metrics["loss"] * ratio)
        return figures
