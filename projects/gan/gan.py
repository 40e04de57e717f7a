"""A GAN that learns points on a ring: two optimizers that take turns, and a moving average of the weights."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from ppfleetx.core import BasicModule

NOISE = 8


class Ring(paddle.io.Dataset):
    """Each sample brings its own noise, so that the result is the same in every layout."""

    def __init__(self, size: int, seed: int) -> None:
        random = np.random.default_rng(seed)
        angle, radius = random.uniform(0, 2 * np.pi, size), random.normal(2, 0.05, size)
        self.points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).astype("float32")
        self.noise = random.normal(size=(size, NOISE)).astype("float32")

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.points[index], self.noise[index]


def network(inputs: int, width: int, outputs: int) -> nn.Layer:
    layers = (
        nn.Linear(inputs, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, outputs),
    )
    return nn.Sequential(*layers)


def coverage(points: np.ndarray) -> float:
    """The share of the ring's 32 sectors that hold a point. A generator that has collapsed reaches few."""
    near = points[np.abs(np.linalg.norm(points, axis=1) - 2) < 0.25]
    return float(np.histogram(np.arctan2(near[:, 1], near[:, 0]), 32, (-np.pi, np.pi))[0].astype(bool).mean())


class GAN(BasicModule):
    def get_model(self) -> nn.Layer:
        width = self.configs.Model.width
        return nn.LayerDict({"generator": network(NOISE, width, 2), "discriminator": network(2, width, 1)})

    def configure_optimizers(self) -> dict[str, paddle.optimizer.Optimizer]:
        return {
            name: paddle.optimizer.Adam(self.configs.Model.rate, beta1=0.5, parameters=self.model[name].parameters())
            for name in ("discriminator", "generator")
        }

    def training_step(self, batch: list[paddle.Tensor], optimizer: str) -> paddle.Tensor:
        """Only that optimizer's weights get gradients, so nothing needs detaching."""
        real, noise = batch
        judge = self.model["discriminator"]
        on_fakes = judge(self.model["generator"](noise))
        if optimizer == "generator":
            return F.softplus(-on_fakes).mean()
        return F.softplus(-judge(real)).mean() + F.softplus(on_fakes).mean()

    def evaluation_metrics(self) -> dict[str, object]:
        return {"coverage": coverage}

    def validation_step(self, batch: list[paddle.Tensor]) -> paddle.Tensor:
        """The mean distance from the ring."""
        points = self.model["generator"](batch[1])
        self.feed_metrics(points)
        return (points.norm(axis=1) - 2).abs().mean()
