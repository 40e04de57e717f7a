"""JAX at its best: the whole step in one jitted function that reuses the buffers of the weights and the moments."""

from __future__ import annotations

import functools
import os
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

from contenders.job import CLIP_NORM, LEARNING_RATE, WEIGHT_DECAY, Job, Model, Turns, resident_peak

Weights = dict[str, jax.Array]
QUERY_BLOCK = 128


def norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    if f"{name}.bias" not in weights:
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * weights[f"{name}.weight"]
    x = x - x.mean(-1, keepdims=True)
    x = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)
    return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def linear(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)


def rotate(x: jax.Array) -> jax.Array:
    length, half = x.shape[1], x.shape[-1] // 2
    angles = np.arange(length)[:, None, None] * 1e4 ** (-np.arange(half) / half)
    (first, second), cos, sin = jnp.split(x, 2, -1), np.cos(angles).astype("f"), np.sin(angles).astype("f")
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Each block of queries meets only the keys up to its end. On CPU, `dot_product_attention` computes all scores."""
    rows, length, heads, dim = q.shape
    q = (q * dim**-0.5).reshape(rows, length, k.shape[2], -1, dim).transpose(0, 2, 1, 3, 4)
    k, v, group, parts = k.swapaxes(1, 2), v.swapaxes(1, 2), q.shape[3], []
    for start in range(0, length, QUERY_BLOCK):
        stop = min(start + QUERY_BLOCK, length)
        scores = q[:, :, start:stop].reshape(rows, k.shape[1], -1, dim) @ k[:, :, :stop].swapaxes(2, 3)
        visible = jnp.arange(start, stop).repeat(group)[:, None] >= jnp.arange(stop)
        parts.append(jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)) @ v[:, :, :stop])
    return jnp.concatenate(parts, 2).reshape(q.shape).transpose(0, 2, 1, 3, 4).reshape(rows, length, heads, dim)


def block(model: Model, weights: Weights, x: jax.Array, rows: int) -> jax.Array:
    qkv = linear(weights, "attention.qkv", norm(weights, "attention_norm", x))
    by_head = qkv.reshape(rows, len(x) // rows, -1, model.head_dim)
    q, k, v = jnp.split(by_head, [model.heads, model.heads + model.kv_heads], 2)
    if model.qwen3_head_dim:
        q, k = norm(weights, "attention.q_norm", q), norm(weights, "attention.k_norm", k)
    if model.llama:
        q, k = rotate(q), rotate(k)
    x = x + linear(weights, "attention.out", attend(q, k, v).reshape(len(x), -1))
    hidden = linear(weights, "mlp.up", norm(weights, "mlp_norm", x))
    if model.llama:
        gate, up = jnp.split(hidden, 2, -1)
        return x + linear(weights, "mlp.down", jax.nn.silu(gate) * up)
    return x + linear(weights, "mlp.down", jax.nn.gelu(hidden))


def loss_of(weights: Weights, rows: jax.Array, model: Model) -> jax.Array:
    table = weights["embeddings.tokens.weight"]
    x = (table[rows[:, :-1]] + weights.get("embeddings.positions.weight", 0)).reshape(-1, model.width)
    for prefix in (f"layers.{index}." for index in range(model.layers)):
        own = {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
        x = block(model, own, x, len(rows))
    x = norm(weights, "norm", x)
    return jnp.mean(jax.nn.logsumexp(x @ table.T, -1) - jnp.sum(x * table[rows[:, 1:].ravel()], -1))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def step(model: Model, state: tuple[Weights, ...], count: int, rows: jax.Array) -> tuple[tuple, jax.Array]:
    weights, means, squares = state
    loss, gradients = jax.value_and_grad(loss_of)(weights, rows, model)
    factor = CLIP_NORM / jnp.maximum(jnp.sqrt(sum(jnp.vdot(one, one) for one in gradients.values())), CLIP_NORM)
    for name, gradient in gradients.items():
        means[name] = 0.9 * means[name] + 0.1 * factor * gradient
        squares[name] = 0.999 * squares[name] + 0.001 * jnp.square(factor * gradient)
        change = means[name] / (1 - 0.9**count) / (jnp.sqrt(squares[name] / (1 - 0.999**count)) + 1e-8)
        weights[name] -= LEARNING_RATE * (change + WEIGHT_DECAY * weights[name])
    return (weights, means, squares), loss


def main(job: Job) -> None:
    jax.config.update("jax_compilation_cache_dir", f"{tempfile.gettempdir()}/jax_{os.getuid()}")
    weights = {name: jnp.array(values) for name, values in job.initial_weights()}
    state = (weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in range(2)))
    turns = Turns(sum(weight.size for weight in weights.values()), lambda: jax.block_until_ready(state), resident_peak)
    for count, (rows,) in enumerate(job.batches(), 1):
        state, loss = step(job.model, state, count, rows)
        turns.end_step(loss.item())


if __name__ == "__main__":
    os.environ["PJRT_NPROC"] = os.environ["OMP_NUM_THREADS"]  # XLA's threads.
    main(Job.from_argument())
