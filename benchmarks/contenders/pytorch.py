"""PyTorch at its best: fused projections, SDPA, fused AdamW, and on request each block and the loss compiled."""

from __future__ import annotations

import contextlib
import os
import re

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from contenders.job import CLIP_NORM, LEARNING_RATE, WEIGHT_DECAY, Job, Model, Turns, resident_peak
from contenders.torch_onednn import use_onednn


def norm(model: Model) -> nn.Module:
    return nn.RMSNorm(model.width, 1e-6) if model.llama else nn.LayerNorm(model.width)


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    cos, sin = cos.to(x.dtype), sin.to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Block(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        model = job.model
        self.model, self.dropout = model, job.dropout
        self.attention_norm, self.mlp_norm = norm(model), norm(model)
        self.qkv, self.out, self.up, self.down = (
            nn.Linear(*widths, bias=not model.llama) for widths in model.linear_layers().values()
        )
        if model.qwen3_head_dim:
            self.q_norm, self.k_norm = nn.RMSNorm(model.head_dim, 1e-6), nn.RMSNorm(model.head_dim, 1e-6)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        model, counts = self.model, [self.model.heads, self.model.kv_heads, self.model.kv_heads]
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (sum(counts), -1)).split(counts, 2)
        if model.qwen3_head_dim:
            q, k = self.q_norm(q), self.k_norm(k)
        if model.llama:
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        attended = F.scaled_dot_product_attention(
            *(part.transpose(1, 2) for part in (q, k, v)),
            dropout_p=self.dropout,
            is_causal=True,
            enable_gqa=model.llama,
        )
        x = x + F.dropout(self.out(attended.transpose(1, 2).flatten(2)), self.dropout)
        hidden = self.up(self.mlp_norm(x))
        if model.llama:
            gate, up = hidden.chunk(2, -1)
            hidden = F.silu(gate) * up
        else:
            hidden = F.gelu(hidden, approximate="tanh")
        return x + F.dropout(self.down(hidden), self.dropout)


class LanguageModel(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        model, self.dropout = job.model, job.dropout
        self.tokens = nn.Embedding(model.vocab, model.width)
        self.positions = None if model.llama else nn.Embedding(job.length, model.width)
        self.blocks = nn.ModuleList(Block(job) for _ in range(model.layers))
        self.norm = norm(model)
        half = model.head_dim // 2
        angles = torch.arange(job.length)[:, None, None] * 1e4 ** (-torch.arange(half) / half)
        self.cos, self.sin = (nn.Buffer(table, persistent=False) for table in (angles.cos(), angles.sin()))
        for name, values in job.initial_weights():
            own = re.sub(r"(embeddings|attention|mlp)\.", "", name).replace("layers", "blocks")
            self.get_parameter(own).data.copy_(torch.from_numpy(values.T if name.startswith("layers") else values))

    def loss(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(F.linear(self.norm(x), self.tokens.weight).flatten(0, 1), labels.flatten())

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        x = self.tokens(rows[:, :-1])
        x = F.dropout(x if self.positions is None else x + self.positions.weight, self.dropout)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.loss(x, rows[:, 1:])


def shard(model: LanguageModel, job: Job, place: torch.device) -> None:
    """A unit for each block. "FSDP stage 2" keeps a micro-batch's weights for the next, and shards only gradients."""
    from torch.distributed.fsdp import fully_shard

    mesh, blocks = dist.init_device_mesh(place.type, (job.ranks,)), list(model.blocks)
    for block in blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=job.variant != "FSDP stage 2")
    fully_shard(model, mesh=mesh, reshard_after_forward=False)
    if job.variant == "FSDP tuned":
        # As torchtitan does, the last block is kept for the backward pass, which starts with it.
        blocks[-1].set_reshard_after_forward(False)
        for unit, following in zip([model, *blocks], blocks, strict=False):
            unit.set_modules_to_forward_prefetch([following])
        model.set_reduce_scatter_max_input_buffers(2)
        model.set_separate_reduce_scatter_group()


def main(job: Job) -> None:
    rank, gpu = int(os.environ.get("RANK", "0")), job.device == "gpu"
    place = torch.device("cuda", rank) if gpu else torch.device("cpu")
    if gpu:
        torch.cuda.set_device(place)
        torch.set_float32_matmul_precision("high")  # TF32, which is Paddle's default.
    model = LanguageModel(job).to(place)
    weights = sum(weight.numel() for weight in model.parameters())
    if job.ranks > 1:
        dist.init_process_group(
            "nccl" if gpu else "gloo", f"file://{job.folder}/store", rank=rank, world_size=job.ranks
        )
    if "oneDNN" in job.variant:
        use_onednn()
    if job.variant.startswith("compiled"):
        for block in model.blocks:
            block.compile()
        model.loss = torch.compile(model.loss)
    elif job.variant == "DDP":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif job.variant.startswith("FSDP"):
        shard(model, job, place)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    if gpu:
        turns = Turns(weights, torch.cuda.synchronize, torch.cuda.max_memory_allocated)
    else:
        turns = Turns(weights, lambda: None, resident_peak)
    for batch in job.batches(rank):
        for index, rows in enumerate(torch.from_numpy(batch).to(place), 1):
            if job.variant in ("FSDP tuned", "FSDP stage 2"):
                model.set_is_last_backward(index == len(batch))
            if job.variant == "FSDP stage 2":
                model.set_reshard_after_backward(index == len(batch))
            with model.no_sync() if job.variant == "DDP" and index < len(batch) else contextlib.nullcontext():
                with torch.autocast(place.type, torch.bfloat16, enabled=job.dtype == "bfloat16"):
                    loss = model(rows)
                (loss / len(batch)).backward()
        nn.utils.clip_grad_norm_(parameters, CLIP_NORM)
        optimizer.step()
        optimizer.zero_grad()
        turns.end_step(loss.item())


if __name__ == "__main__":
    main(Job.from_argument())
