"""The weights and rows that all contenders start from."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from contenders.job import PROMPT_TOKENS, STEPS_OF_DATA, Job
from ppfleetx.log import logger

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOE = {
    "vocab_size": 8192,
    "hidden_size": 384,
    "num_hidden_layers": 6,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 192,
    "norm_topk_prob": True,
    "tie_word_embeddings": True,
}
MOE_LENGTH = 256


def write_pretraining_inputs(job: Job, folder: str) -> None:
    """Random weights, a corpus of random tokens, and its rows in the order that GPTDataset gives them."""
    from ppfleetx.data import GPTDataset

    logger.setLevel(logging.WARNING)
    model, random = job.model, np.random.default_rng(0)
    shapes = {"embeddings.tokens": (model.vocab, model.width), "norm": (model.width,)}
    shapes |= {} if model.llama else {"embeddings.positions": (job.length, model.width)}
    block = model.linear_layers() | dict.fromkeys(("attention_norm", "mlp_norm"), (model.width,))
    if model.qwen3_head_dim:
        block |= dict.fromkeys(("attention.q_norm", "attention.k_norm"), (model.head_dim,))
    shapes |= {f"layers.{index}.{name}": shape for index in range(model.layers) for name, shape in block.items()}
    weights = {}
    for name, shape in shapes.items():
        is_norm = len(shape) == 1
        weights[f"{name}.weight"] = np.ones(shape, "f") if is_norm else 0.02 * random.standard_normal(shape, "f")
        if not model.llama and not name.startswith("embeddings"):
            weights[f"{name}.bias"] = np.zeros(shape[-1], "f")
    save_file(weights, f"{folder}/weights.safetensors")

    tokens = random.integers(0, model.vocab - 1, STEPS_OF_DATA * job.batch * job.length + 1, np.uint16)
    np.save(f"{folder}/corpus_ids.npy", tokens)
    np.savez(f"{folder}/corpus_idx.npz", lens=np.array([len(tokens)]))
    samples = GPTDataset(f"{folder}/corpus", [1], job.length)
    np.save(f"{folder}/rows.npy", [np.append(ids, labels[-1]) for ids, _, labels, _ in samples])


class Chats:
    """Passages of Python's reference manual as turns, with the log-normal lengths of instruction data."""

    def __init__(self) -> None:
        from transformers import AutoTokenizer

        self.tokenizer, self._random = AutoTokenizer.from_pretrained(CHAT_MODEL), np.random.default_rng(0)
        self._words = re.findall(r"[A-Za-z][a-z]*[,.]?", " ".join(topics.values()))

    def passage(self, count: int) -> list[str]:
        start = self._random.integers(len(self._words) - count)
        return self._words[start : start + count]

    def turn(self, role: str, median_words: int) -> list[dict[str, str]]:
        count = int(np.clip(self._random.lognormal(np.log(median_words), 0.7), 4, 4 * median_words))
        return [{"role": role, "content": " ".join(self.passage(count))}]

    def ids(self, messages: list[dict[str, str]]) -> list[int]:
        asks = messages[-1]["role"] == "user"
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=asks, return_dict=False)

    def lora(self) -> dict[str, Any]:
        """As ids, since trainers differ on whether the line break after a turn has loss."""
        prompt = self.turn("user", 40)
        ids, start = self.ids(prompt + self.turn("assistant", 80)), len(self.ids(prompt))
        return {"input_ids": ids, "labels": [-100] * start + ids[start:]}

    def dpo(self) -> dict[str, Any]:
        return {"prompt": self.turn("user", 40)} | {side: self.turn("assistant", 80) for side in ("chosen", "rejected")}

    def grpo(self) -> dict[str, Any]:
        """It asks for a long answer, so that nearly every sample runs to the limit on both sides."""
        while True:
            words = self.passage(PROMPT_TOKENS)
            for count in range(PROMPT_TOKENS // 2, PROMPT_TOKENS):
                text = f"{' '.join(words[:count])}\n\nWrite a long, detailed tutorial on the text above, with examples."
                if len(self.ids(prompt := [{"role": "user", "content": text}])) == PROMPT_TOKENS:
                    return {"prompt": prompt}


def write_task_inputs(kind: str, count: int, folder: str) -> tuple[str, str]:
    """The model, and the file of `count` rows."""
    model, data = CHAT_MODEL, Path(folder, "rows.jsonl")
    if kind == "moe":
        import transformers

        transformers.set_seed(0)
        transformers.logging.disable_progress_bar()
        model = f"{folder}/model"
        transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**MOE)).save_pretrained(model)
        tokens = np.random.default_rng(0).integers(0, MOE["vocab_size"], (count, MOE_LENGTH)).tolist()
        rows: Iterator[dict[str, Any]] = ({"input_ids": ids, "labels": ids} for ids in tokens)
    else:
        make = getattr(Chats(), kind)
        rows = (make() for _ in range(count))
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return model, str(data)
