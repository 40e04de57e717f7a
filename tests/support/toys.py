"""Modules as a user would write them: one of plain layers with a plan, and one of fleet's own layers."""

from dataclasses import replace

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.utils import recompute

from ppfleetx.core import BasicModule, Loss
from ppfleetx.distributed.plan import Plan
from ppfleetx.distributed.rng import split_stream
from ppfleetx.distributed.slices import ArraySource
from tests.support.runs import tiny_settings

WIDTH, INNER = 16, 12


def toy_settings(output_dir, module="Toy", optimizer="sgd", **overrides):
    """Three steps of four rows, with a clipping threshold that always binds."""
    data = {"dataset": {"name": f"{__name__}:Rows"}, "loader": {"collate_fn": f"{__name__}:pad"}}
    recipe = {
        "Model": {"module": f"{__name__}:{module}"},
        "Data": {mode: {key: dict(value) for key, value in data.items()} for mode in ("Train", "Eval", "Test")},
        "Global.global_batch_size": 4,
        "Engine.max_steps": 3,
        "Optimizer.grad_clip.clip_norm": 0.1,
    }
    return tiny_settings(output_dir, optimizer=optimizer, **(recipe | overrides))


class Rows(paddle.io.Dataset):
    """Rows of 1 to 11 tokens, odd and even, some of them the padding token."""

    def __init__(self, count=7):
        generator = np.random.default_rng(0)
        self.rows = [generator.integers(0, 22, length + 1) for length in (7, 8, 1, 11, 4, 5, 10)[:count]]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def pad(rows):
    length = max(map(len, rows)) - 1
    tokens, labels = np.zeros([len(rows), length], "int64"), np.full([len(rows), length], -100, "int64")
    for index, row in enumerate(rows):
        tokens[index, : len(row) - 1], labels[index, : len(row) - 1] = row[:-1], row[1:]
    return [tokens, labels]


class Block(nn.Layer):
    """The mean mixes positions, as attention would."""

    def __init__(self, dropout, paddles_recompute):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * INNER)
        self.gain = Gain()
        # Without a bias the padding token would stay zero, and its norms' gradients would swamp all others.
        self.down = nn.Linear(INNER, WIDTH, bias_attr=nn.initializer.Normal(std=0.5))
        self.dropout = nn.Dropout(dropout)
        self._paddles_recompute = paddles_recompute

    def forward(self, x):
        return x + self.dropout(recompute(self._branch, x) if self._paddles_recompute else self._branch(x))

    def _branch(self, x):
        gate, value = self.up(self.norm(x)).astype("float32").chunk(2, axis=-1)
        mixed = value + value.mean(axis=1, keepdim=True)
        with split_stream():
            inner = self.dropout(self.gain(F.sigmoid(gate) * mixed))
        return self.down(inner)


class Gain(nn.Layer):
    """A whole weight that acts on split features."""

    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([1], default_initializer=nn.initializer.Constant(0.5))

    def forward(self, x):
        return x * self.weight


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Network(nn.Layer):
    """Neither 2 nor 4 divides its vocabulary or its blocks."""

    def __init__(self, keys):
        super().__init__()
        self.embed = nn.Embedding(keys.get("vocabulary", 23), WIDTH, padding_idx=0)
        options = keys.get("dropout", 0.0), keys.get("paddles_recompute", False)
        self.blocks = nn.LayerList([Block(*options) for _ in range(keys.get("num_layers", 5))])
        self.head = (Doubling if keys.get("doubling") else nn.Linear)(WIDTH, 23)
        for first, second in keys.get("ties", []):
            self.blocks[second].up.weight = self.blocks[first].up.weight
        for name, parameter in self.named_parameters():
            parameter.trainable = not name.startswith(tuple(keys.get("frozen", ())))
        self.blocks[0].up.register_forward_post_hook(lambda layer, inputs, output: output * 1.5)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden)
        return hidden


class Toy(BasicModule):
    """`Model.plan` changes fields of its plan; false leaves it without one."""

    PLAN = Plan(
        column=["blocks.*.up"],
        row=["blocks.*.down"],
        vocabulary=["embed", "head"],
        sections={"blocks.*.up": [INNER, INNER]},
        partial=["blocks.*.gain"],
        sequence=["blocks.*"],
        stages=["embed", "blocks.*"],
        head=["head"],
    )

    def get_model(self):
        return Network(self.configs.Model)

    def parallel_plan(self):
        changes = self.configs.Model.get("plan", {})
        return None if changes is False else replace(self.PLAN, **changes)

    def loss_from_output(self, output, batch):
        logits = self.model.head(output).astype("float32")
        losses = F.cross_entropy(logits, batch[1], reduction="none")
        return Loss(losses.sum(), (batch[1] >= 0).sum().item())

    def predict_from_output(self, output, batch):
        return self.model.head(output)[:, 0]


class LazyToy(Toy):
    lazy_init = True


class TwiceCallingToy(Toy):
    """Sequences of two lengths wait for one backward pass."""

    def training_step(self, batch):
        longer = [paddle.concat([part, part[:, :1]], axis=1) for part in batch]
        first, second = (self.loss_from_output(self.model(rows[0]), rows) for rows in (batch, longer))
        return Loss(first.sum + second.sum, first.weight + second.weight)


class TuplePassingToy(Toy):
    """Stages pass on a tensor that has no gradient, and one that the next stage does not use."""

    def run_unit(self, unit, hidden, batch):
        if hidden is None:
            return unit(batch[0]), batch[0]
        output = unit(hidden[0])
        return output, hidden[1], output * 2

    def training_step(self, batch):
        return super().loss_from_output(self.model(batch[0]), batch)

    def loss_from_output(self, output, batch):
        assert paddle.equal_all(output[1], batch[0])
        return super().loss_from_output(output[0], batch)


class PaddleTransformer(BasicModule):
    """Paddle's stock layers, and the default hooks."""

    def get_model(self):
        blocks = [nn.TransformerEncoderLayer(WIDTH, 4, INNER, dropout=0.0, activation="gelu") for _ in range(2)]
        return nn.Sequential(nn.Embedding(23, WIDTH), *blocks, nn.Linear(WIDTH, 23))

    def get_loss_fn(self):
        return nn.CrossEntropyLoss()

    def training_step(self, batch):
        return self.loss_fn(self(batch[0]), batch[1])

    def parallel_plan(self):
        return Plan(
            column=["*.self_attn.q_proj", "*.self_attn.k_proj", "*.self_attn.v_proj", "*.linear1"],
            row=["*.self_attn.out_proj", "*.linear2"],
            vocabulary=["0", "3"],
            sequence=["1", "2"],
            stages=["*"],
        )


# In the manner of PaddleFleetX

FLEET_VOCABULARY, FLEET_BLOCKS = 22, 4


class FleetEmbedding(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words = meta_parallel.VocabParallelEmbedding(FLEET_VOCABULARY, WIDTH)
        self.positions = nn.Embedding(16, WIDTH)

    @property
    def table(self):
        return self.words.weight

    def forward(self, inputs):
        tokens, positions = inputs
        return self.words(tokens) + self.positions(positions)


class FleetBlock(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up = meta_parallel.ColumnParallelLinear(WIDTH, INNER, has_bias=True, gather_output=False)
        self.down = meta_parallel.RowParallelLinear(INNER, WIDTH, input_is_parallel=True)

    def forward(self, x):
        return x + self.down(paddle.tanh(self.up(x)))


def fleet_logits(embedding, hidden):
    group = fleet.get_hybrid_communicate_group().get_model_parallel_group()
    if group.nranks > 1:
        hidden = paddle.distributed.collective._c_identity(hidden, group=group)
    return paddle.matmul(hidden, embedding.table, transpose_y=True)


def fleet_loss(logits, targets):
    labels, mask = targets
    if logits.shape[-1] < FLEET_VOCABULARY:
        losses = meta_parallel.ParallelCrossEntropy()(logits, labels.unsqueeze(-1))
    else:
        losses = F.cross_entropy(logits, labels.unsqueeze(-1), reduction="none")
    return (losses.squeeze(-1) * mask).sum() / mask.sum()


def fleet_weights():
    shapes = {"shared_layers.embed.words.weight": (FLEET_VOCABULARY, WIDTH)}
    shapes["shared_layers.embed.positions.weight"] = (16, WIDTH)
    for index in range(1, FLEET_BLOCKS + 1):
        shapes |= {f"{index}.up.weight": (WIDTH, INNER), f"{index}.up.bias": (INNER,)}
        shapes |= {f"{index}.down.weight": (INNER, WIDTH), f"{index}.down.bias": (WIDTH,)}
    generator = np.random.default_rng(1)
    return {name: generator.normal(0, 0.2, shape).astype("float32") for name, shape in shapes.items()}


class FleetToy(BasicModule):
    def get_model(self):
        hcg = fleet.get_hybrid_communicate_group()
        layers = [
            meta_parallel.SharedLayerDesc("embed", FleetEmbedding, shared_weight_attr="table"),
            *(meta_parallel.LayerDesc(FleetBlock) for _ in range(FLEET_BLOCKS)),
            meta_parallel.SharedLayerDesc("embed", FleetEmbedding, fleet_logits, "table"),
        ]
        return meta_parallel.PipelineLayer(
            layers,
            topology=hcg.topology(),
            loss_fn=fleet_loss,
            seg_method="layer:FleetBlock",
            num_virtual_pipeline_stages=self.configs.Distributed.virtual_pp_degree,
            recompute_interval=self.configs.Model.get("recompute_interval", 0),
            recompute_ctx={"mp_group": hcg.get_model_parallel_group(), "offload": False, "partition": False},
        )

    def pretrained_weights(self):
        return None if self.configs.Model.get("from_scratch") else ArraySource(fleet_weights())

    def pretreating_batch(self, batch):
        tokens, labels = batch
        positions = paddle.arange(tokens.shape[1]).expand(tokens.shape)
        return [(tokens, positions), (labels.clip(0), (labels >= 0).astype("float32"))]
