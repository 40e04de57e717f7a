"""What a contender is asked to train, and how it reports."""

from __future__ import annotations

import itertools
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
from safetensors import safe_open

LEARNING_RATE, WEIGHT_DECAY, CLIP_NORM = 1e-4, 0.1, 1.0
LORA_RANK, LORA_ALPHA, DPO_BETA = 16, 32, 0.1
GROUP_SIZE, PROMPT_TOKENS, NEW_TOKENS = 8, 200, 64
STEPS_OF_DATA = 64
REPORT_MARK = "step-report "


@dataclass(frozen=True)
class Model:
    """GPT-2's architecture, or with `llama` Llama's. The output layer is tied to the embedding."""

    layers: int
    width: int
    heads: int
    kv_heads: int
    ffn_width: int
    vocab: int
    llama: bool = False
    qwen3_head_dim: int | None = None
    """With `llama`, Qwen3's: heads of this size, whose queries and keys are normed."""

    @property
    def head_dim(self) -> int:
        return self.qwen3_head_dim or self.width // self.heads

    def linear_layers(self) -> dict[str, tuple[int, int]]:
        """A block's, with their inputs and outputs."""
        return {
            "attention.qkv": (self.width, (self.heads + 2 * self.kv_heads) * self.head_dim),
            "attention.out": (self.heads * self.head_dim, self.width),
            "mlp.up": (self.width, self.ffn_width * (2 if self.llama else 1)),
            "mlp.down": (self.ffn_width, self.width),
        }


@dataclass(frozen=True)
class Job:
    model: Model
    batch: int
    length: int
    dtype: str = "float32"
    dropout: float = 0.0
    device: str = "cpu"
    variant: str = ""
    """How the contender runs it, such as "compiled" or "dp2"."""
    ranks: int = 1
    micro_batch: int | None = None
    small_heap: bool = False
    """Whether a peer returns freed memory at once, which is slower and has the lowest peak."""
    inputs: str = ""
    """The folder with the initial weights and the rows, which all contenders read."""
    folder: str = ""

    @classmethod
    def from_argument(cls) -> Job:
        fields = json.loads(sys.argv[1])
        return cls(**fields | {"model": Model(**fields["model"])})

    def flops(self) -> float:
        """Of the products that one step needs, forward and backward."""
        model = self.model
        block = sum(map(math.prod, model.linear_layers().values())) + model.heads * model.head_dim * (self.length + 1)
        return 6 * self.batch * self.length * (model.layers * block + model.width * model.vocab)

    def initial_weights(self) -> Iterator[tuple[str, np.ndarray]]:
        """By ppfleetx's names. A linear layer's is [inputs, outputs]."""
        with safe_open(f"{self.inputs}/weights.safetensors", "numpy") as stored:
            yield from ((name, stored.get_tensor(name)) for name in stored.offset_keys())

    def batches(self, rank: int = 0) -> Iterator[np.ndarray]:
        """This rank's rows of random tokens, one longer than `length`, as [micro-batches, rows, tokens]."""
        size = self.micro_batch or self.batch // self.ranks
        steps = np.load(f"{self.inputs}/rows.npy").reshape(STEPS_OF_DATA, self.ranks, -1, size, self.length + 1)
        return itertools.cycle(steps[:, rank])


@dataclass(frozen=True)
class Task:
    """A whole job, as a user would configure it."""

    kind: str
    """lora, dpo, grpo or moe."""
    model: str
    data: str
    batch: int
    """Rows, pairs or prompts in an update."""
    learning_rate: float
    dtype: str = "float32"
    variant: str = ""
    """Settings that change only the speed, such as "micro_batch=1 oneDNN"."""
    folder: str = ""

    ranks: ClassVar[int] = 1
    device: ClassVar[str] = "cpu"

    @classmethod
    def from_argument(cls) -> Task:
        return cls(**json.loads(sys.argv[1]))

    @property
    def options(self) -> dict[str, str]:
        return dict(word.partition("=")[::2] for word in self.variant.split())


def first_lora_factor(layer: int, projection: str, inputs: int) -> np.ndarray:
    """As [inputs, rank], from the distribution that both sides use. The second factor starts at zero."""
    random = np.random.default_rng([layer, *projection.encode()])
    return (random.uniform(-1, 1, (inputs, LORA_RANK)) / math.sqrt(inputs)).astype(np.float32)


def share_of_lower_case(completion: str) -> float:
    """A reward that costs nothing, and differs within a group."""
    return sum(map(str.islower, completion)) / max(len(completion), 1)


def resident_peak() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


class Turns:
    """Times each step, and between steps waits for a line on standard input."""

    def __init__(self, weights: int, synchronize: Callable[[], None], peak_memory: Callable[[], int]) -> None:
        self._weights, self._synchronize, self._peak_memory = weights, synchronize, peak_memory
        self._wait()

    def end_step(self, loss: float, **more: float) -> None:
        self._synchronize()
        seconds = time.perf_counter() - self._started
        report = {"seconds": seconds, "loss": loss, "weights": self._weights, "memory": self._peak_memory(), **more}
        print(REPORT_MARK + json.dumps(report), flush=True)
        self._wait()

    def _wait(self) -> None:
        if not sys.stdin.readline():
            os._exit(0)  # At once, with no final checkpoint.
        self._started = time.perf_counter()
