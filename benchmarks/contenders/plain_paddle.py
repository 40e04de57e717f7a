"""The same model in Paddle's own layers and optimizer, with nothing of ppfleetx."""

from __future__ import annotations

import math
import re

import paddle
import paddle.nn.functional as F
from paddle import nn

from contenders.job import CLIP_NORM, LEARNING_RATE, WEIGHT_DECAY, Job, Model, Turns, resident_peak


class RMSNorm(nn.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = self.create_parameter([width], default_initializer=nn.initializer.Constant(1))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return x * paddle.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.weight


def norm(model: Model) -> nn.Layer:
    return RMSNorm(model.width) if model.llama else nn.LayerNorm(model.width)


def rotate(x: paddle.Tensor, angles: paddle.Tensor) -> paddle.Tensor:
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return paddle.concat([first * cos - second * sin, second * cos + first * sin], -1)


class Block(nn.Layer):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, model = job, job.model
        self.attention_norm, self.mlp_norm = norm(model), norm(model)
        self.qkv, self.out, self.up, self.down = (
            nn.Linear(*widths, bias_attr=False if model.llama else None) for widths in model.linear_layers().values()
        )
        if model.qwen3_head_dim:
            self.q_norm, self.k_norm = RMSNorm(model.head_dim), RMSNorm(model.head_dim)

    def forward(self, x: paddle.Tensor, angles: paddle.Tensor) -> paddle.Tensor:
        model, p = self.job.model, self.job.dropout
        qkv = self.qkv(self.attention_norm(x)).reshape([0, 0, model.heads + 2 * model.kv_heads, -1])
        q, k, v = qkv.split([model.heads, model.kv_heads, model.kv_heads], 2)
        if model.qwen3_head_dim:
            q, k = self.q_norm(q), self.k_norm(k)
        if model.llama:
            q, k = rotate(q, angles), rotate(k, angles)
        x = x + F.dropout(self.out(F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True).flatten(2)), p)
        hidden = self.up(self.mlp_norm(x))
        return x + F.dropout(self.down(F.swiglu(hidden) if model.llama else F.gelu(hidden, approximate=True)), p)


def main(job: Job) -> None:
    paddle.set_device(job.device)
    model, half = job.model, job.model.head_dim // 2
    tables = [nn.Embedding(rows, model.width) for rows in [model.vocab, job.length][: 2 - model.llama]]
    blocks, last_norm = [Block(job) for _ in range(model.layers)], norm(model)
    parts = [*zip(("tokens", "positions"), tables, strict=False), ("layers", nn.LayerList(blocks)), ("norm", last_norm)]
    named = dict(nn.LayerDict(parts).named_parameters())
    for name, values in job.initial_weights():
        named[re.sub(r"(embeddings|attention|mlp)\.", "", name)].set_value(values)
    parameters = list(named.values())
    angles = paddle.arange(job.length, dtype="float32")[:, None, None] * 1e4 ** (
        -paddle.arange(half, dtype="float32") / half
    )
    clip = nn.ClipGradByGlobalNorm(CLIP_NORM)
    optimizer = paddle.optimizer.AdamW(LEARNING_RATE, parameters=parameters, weight_decay=WEIGHT_DECAY, grad_clip=clip)
    weights = sum(math.prod(weight.shape) for weight in parameters)
    if job.device == "gpu":
        turns = Turns(weights, paddle.device.synchronize, paddle.device.max_memory_allocated)
    else:
        turns = Turns(weights, lambda: None, resident_peak)
    for (rows,) in job.batches():
        with paddle.amp.auto_cast(job.dtype == "bfloat16", dtype="bfloat16"):
            x = tables[0](paddle.to_tensor(rows[:, :-1]))
            x = F.dropout(x if model.llama else x + tables[1].weight, job.dropout)
            for block in blocks:
                x = block(x, angles)
            logits = paddle.matmul(last_norm(x), tables[0].weight, transpose_y=True)
            loss = F.cross_entropy(logits, paddle.to_tensor(rows[:, 1:]))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
        turns.end_step(loss.item())


if __name__ == "__main__":
    main(Job.from_argument())
