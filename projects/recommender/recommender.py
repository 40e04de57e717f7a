"""Predicting clicks: sparse embeddings with an optimizer of their own, and AUC over the whole evaluation set."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from ppfleetx.core import BasicModule

USERS, ITEMS = 300, 200


class Clicks(paddle.io.Dataset):
    """Whether a user clicks on an item follows from hidden tastes."""

    def __init__(self, size: int, seed: int) -> None:
        tastes, traits = (np.random.default_rng(count).normal(size=(count, 3)) for count in (USERS, ITEMS))
        random = np.random.default_rng(seed)
        self.users, self.items = random.integers(USERS, size=size), random.integers(ITEMS, size=size)
        odds = 2 * (tastes[self.users] * traits[self.items]).sum(axis=1)
        self.clicks = (random.logistic(size=size) < odds).astype("int64")

    def __len__(self) -> int:
        return len(self.clicks)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.users[index], self.items[index], self.clicks[index]


class Scorer(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.tables = nn.LayerList(nn.Embedding(count, width, sparse=True) for count in (USERS, ITEMS))
        self.head = nn.Linear(width, 2)

    def forward(self, users: paddle.Tensor, items: paddle.Tensor) -> paddle.Tensor:
        return self.head(self.tables[0](users) * self.tables[1](items))


class Recommender(BasicModule):
    def get_model(self) -> nn.Layer:
        return Scorer(self.configs.Model.width)

    def configure_optimizers(self) -> dict[str, paddle.optimizer.Optimizer]:
        """`training_step` takes no optimizer's name, so both share its loss."""
        return {
            "tables": paddle.optimizer.Adam(0.02, parameters=self.model.tables.parameters(), lazy_mode=True),
            "head": paddle.optimizer.Momentum(0.05, parameters=self.model.head.parameters()),
        }

    def training_step(self, batch: list[paddle.Tensor]) -> paddle.Tensor:
        users, items, clicks = batch
        logits = self.model(users, items)
        self.feed_metrics(F.softmax(logits), clicks)
        return F.cross_entropy(logits, clicks)

    def evaluation_metrics(self) -> dict[str, paddle.metric.Metric]:
        return {"auc": paddle.metric.Auc()}
