"""A dataset and a module of your own: telling interleaved spirals apart."""

import numpy as np
import paddle
from paddle import nn

from ppfleetx.core import BasicModule, Loss


class Spirals(paddle.io.Dataset):
    """Points on the arms of a spiral, each with the number of its arm. The arguments are keys of config.yaml."""

    def __init__(self, size: int, arms: int, seed: int) -> None:
        random = np.random.default_rng(seed)
        self.labels = random.integers(arms, size=size)
        radius = random.uniform(0.2, 2, size)
        angle = 2 * np.pi * self.labels / arms + 2.5 * radius + random.normal(0, 0.2, size)
        self.points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).astype("float32")

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.points[index], self.labels[index]


class Classifier(BasicModule):
    """The model and its loss. The engine does the loop, the layout and the checkpoints."""

    def get_model(self) -> nn.Layer:
        width, classes = self.configs.Model.width, self.configs.Model.classes
        return nn.Sequential(
            nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, classes)
        )

    def training_step(self, batch: list[paddle.Tensor]) -> Loss:
        points, labels = batch
        logits = self.model(points)
        correct = (logits.argmax(axis=-1) == labels).astype("float32").sum()
        # Sums with a weight stay exact when a batch is split among ranks or micro-batches.
        total = nn.functional.cross_entropy(logits, labels, reduction="sum")
        return Loss(total, weight=len(labels), metrics={"accuracy": correct})

    def input_spec(self) -> list[paddle.static.InputSpec]:
        """Needed only by `ppfleetx export`."""
        return [paddle.static.InputSpec([None, 2], "float32", "points")]
