"""Contrastive learning with a momentum encoder: negatives from all ranks, and from a queue of earlier keys."""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

from ppfleetx.core import BasicModule, GlobalBatch, Learner, Loss, Update, loops

SEEN, HIDDEN = 32, 6


class Views(paddle.io.Dataset):
    """Two views of each thing. They share a few directions, and have strong noise of their own in the others."""

    def __init__(self, size: int, seed: int) -> None:
        random = np.random.default_rng(seed)
        shared = np.repeat(random.normal(size=(size, 1, HIDDEN)), 2, axis=1)
        own = random.normal(0, 2, (size, 2, SEEN - HIDDEN))
        rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(SEEN, SEEN)))[0]
        self.views = (np.concatenate([shared, own], axis=2) @ rotation).astype("float32")

    def __len__(self) -> int:
        return len(self.views)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.views[index, 0], self.views[index, 1]


class Encoders(nn.Layer):
    def __init__(self, width: int, queue: int) -> None:
        super().__init__()
        self.query, self.key = (
            nn.Sequential(nn.Linear(SEEN, width), nn.GELU(), nn.Linear(width, 16)) for _ in range(2)
        )
        self.key.set_state_dict(self.query.state_dict())
        for weight in self.key.parameters():
            weight.stop_gradient = True
        self.register_buffer("queue", F.normalize(paddle.randn([queue, 16])))


def retrieval(queries: np.ndarray, keys: np.ndarray) -> float:
    """How often a view's nearest neighbour, in the whole set, is its twin."""
    return float(((queries @ keys.T).argmax(axis=1) == np.arange(len(keys))).mean())


class MomentumContrast(BasicModule):
    def get_model(self) -> nn.Layer:
        return Encoders(self.configs.Model.width, self.configs.Model.queue)

    def training_step(self, batch: list[paddle.Tensor]) -> Loss:
        queries, own_keys = F.normalize(self.model.query(batch[0])), F.normalize(self.model.key(batch[1]))
        self.feed_metrics(queries, own_keys)
        keys, start = loops.gather_with_gradients(own_keys)
        if self.training:
            self.new_keys.append(keys)
        logits = queries @ paddle.concat([keys, self.model.queue]).T / 0.2
        twins = start + paddle.arange(len(queries))
        return Loss(F.cross_entropy(logits, twins, reduction="sum"), len(queries))

    def run_update(self, learner: Learner, batch: GlobalBatch) -> Update:
        self.new_keys: list[paddle.Tensor] = []
        update, model, momentum = learner.update(batch), self.model, self.configs.Model.momentum
        if not update.skipped:
            model.queue = paddle.concat([*self.new_keys, model.queue])[: len(model.queue)]
            with learner.unsharded(model.query, model.key), paddle.no_grad():
                for query, key in zip(model.query.parameters(), model.key.parameters(), strict=True):
                    key.set_value(momentum * key + (1 - momentum) * query)
        return update

    def evaluation_metrics(self) -> dict[str, object]:
        return {"retrieval": retrieval}
