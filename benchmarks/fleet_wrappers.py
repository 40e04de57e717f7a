"""Fleet's wrappers for data parallelism and sharding, each on four ranks, as docs/fleet.md reports them.

python -m benchmarks.fleet_wrappers [--device cpu] [TRIAL ...]

The model has bfloat16 weights. Its blocks sleep in place of a GPU's kernels, so four ranks need no four cores.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import re
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.utils import tensor_fusion_helper
from paddle.distributed.fleet.utils.mix_precision_utils import MixPrecisionLayer, MixPrecisionOptimizer
from paddle.distributed.sharding import group_sharded_parallel

from ppfleetx.config import resolve
from ppfleetx.distributed import startup
from tests import standin
from tests.support import devices
from tests.support.ranks import RankError, run_ranks

RANKS, BLOCKS, WIDTH, VOCABULARY = 4, 4, 256, 12288
INNER = 4608  # `fully_shard` leaves a weight of up to 2**20 elements unsharded.
COLLECTIVES = ("all_reduce", "reduce_scatter", "reduce", "all_gather", "broadcast")


class Kernel(paddle.autograd.PyLayer):
    seconds = 0.0

    @staticmethod
    def forward(ctx: Any, hidden: Any) -> Any:
        time.sleep(Kernel.seconds)
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        time.sleep(2 * Kernel.seconds)
        return gradient


class Linear(nn.Linear):
    def forward(self, hidden: Any) -> Any:
        return Kernel.apply(super().forward(hidden))


class Block(nn.Sequential):
    def forward(self, hidden: Any) -> Any:
        return hidden + super().forward(hidden)


def build(dtype: str, main_grad: bool) -> tuple[Any, Any]:
    paddle.seed(0)
    blocks = [Block(Linear(WIDTH, INNER), nn.Tanh(), Linear(INNER, WIDTH)) for _ in range(BLOCKS)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, Linear(WIDTH, VOCABULARY)).to(dtype=dtype)
    # Unlike Adam, this shows a wrongly scaled gradient.
    optimizer = paddle.optimizer.Momentum(0.5, parameters=model.parameters(), multi_precision=True)
    return (MixPrecisionLayer(model, "bfloat16"), MixPrecisionOptimizer(optimizer)) if main_grad else (model, optimizer)


def data_parallel(model: Any, optimizer: Any) -> tuple[Any, Any]:
    return paddle.DataParallel(model, comm_buffer_size=2), optimizer


def stage1(model: Any, optimizer: Any, overlap: bool = False) -> tuple[Any, Any]:
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": RANKS}
    settings = strategy.hybrid_configs["sharding_configs"]
    settings.split_param, settings.comm_buffer_size_MB, settings.use_reduce_avg = True, 2, False
    settings.comm_overlap, settings.accumulate_steps = overlap, 1
    return fleet.distributed_model(model), fleet.distributed_optimizer(optimizer, strategy)


def stage1_as_on_gpu(model: Any, optimizer: Any, **settings: Any) -> tuple[Any, Any]:
    """The buffers know the alignment of gpu, npu and xpu alone."""
    tensor_fusion_helper.alignment |= {standin.NAME: 256, "unknown": 256}
    return stage1(model, optimizer, **settings)


def stage1_private_overlap(model: Any, optimizer: Any) -> tuple[Any, Any]:
    model, optimizer = stage1_as_on_gpu(model, optimizer, overlap=True)
    optimizer._set_all_gather_overlap_forward(True, model)
    return model, optimizer


def group_sharded(model: Any, optimizer: Any, level: str) -> tuple[Any, Any]:
    return group_sharded_parallel(model, optimizer, level)[:2]


def stage2_private_overlap(model: Any, optimizer: Any) -> tuple[Any, Any]:
    model, optimizer = group_sharded(model, optimizer, "os_g")
    model._set_reduce_overlap(True)
    optimizer._set_broadcast_overlap(True, model)
    return model, optimizer


def fsdp_as_on_gpu(model: Any, optimizer: Any) -> tuple[Any, Any]:
    """`fully_shard` only calls this class, which takes any device for a GPU unless it is told."""
    from paddle.distributed.fleet.meta_parallel.sharding import group_sharded_fully_shard

    group_sharded_fully_shard.alignment[standin.NAME] = 256
    return group_sharded_fully_shard.FullyShard(model, device=paddle.get_device().split(":")[0]), optimizer


def fsdp(model: Any, optimizer: Any) -> tuple[Any, Any]:
    from paddle.distributed.fsdp import fully_shard  # Paddle 3.2 has none.

    return fully_shard(model), optimizer


# How to wrap, and whether in `MixPrecisionLayer` and `MixPrecisionOptimizer` first.
TRIALS: dict[str, tuple[Callable[[Any, Any], tuple[Any, Any]], bool]] = {
    "DataParallel": (data_parallel, False),
    "DataParallel+main_grad": (data_parallel, True),
    "V2": (stage1, True),
    "V2+alignment": (stage1_as_on_gpu, True),
    "V2+alignment+overlap": (lambda *both: stage1_as_on_gpu(*both, overlap=True), True),
    "V2+alignment+private": (stage1_private_overlap, True),
    "stage2": (lambda *both: group_sharded(*both, "os_g"), True),
    "stage2+private": (stage2_private_overlap, True),
    "stage3": (lambda *both: group_sharded(*both, "p_g_os"), True),
    "fsdp": (fsdp, True),
    "fsdp+alignment": (fsdp_as_on_gpu, True),
}


def update(model: Any, optimizer: Any, ranks: list[int], micro_batches: int) -> None:
    batches = [(rank, index) for rank in ranks for index in range(micro_batches)]
    for batch in batches:
        ids = paddle.to_tensor(np.random.default_rng(batch).integers(0, 64, [8]))
        holds_back = isinstance(model, paddle.DataParallel) and batch != batches[-1]
        with model.no_sync() if holds_back else contextlib.nullcontext():
            (nn.functional.cross_entropy(model(ids).cast("float32"), ids) / len(batches)).backward()
    optimizer.step()
    optimizer.clear_grad()


def logits(model: Any) -> Any:
    with paddle.no_grad():
        return model(paddle.arange(64)).cast("float32").numpy()


def timed(model: Any, optimizer: Any, rank: int) -> Any:
    """Of the fastest of a few updates: its seconds, and the link's figures."""
    marks = []
    for _ in range(5):
        update(model, optimizer, [rank], 1)
        marks.append([time.perf_counter(), *standin.link()])
    steps = np.diff(marks, axis=0)
    return steps[:, 0].min(), *steps[:, 1:].mean(0)


def trial(name: str, device: str, varying: bool) -> dict[str, Any]:
    layout = {"dp_degree": RANKS} if name.startswith("DataParallel") else {"sharding": {"sharding_degree": RANKS}}
    settings = {"Global": {"device": devices.paddle_name(device), "global_batch_size": RANKS}, "Distributed": layout}
    world = startup.start(resolve(settings, world_size=RANKS)).world
    rank, (wrap, main_grad) = world.rank, TRIALS[name]
    dtype = "float32" if device == "cpu" else "bfloat16"  # Paddle's CPU kernels have no bfloat16.
    counts = (1, 2) if varying else (1, 1)

    plain, optimizer = build("float32", False)
    weights, start = sum(int(weight.size) for weight in plain.parameters()), logits(plain)
    for count in counts:
        update(plain, optimizer, list(range(RANKS)), count)
    model, inner = build(dtype, main_grad)
    model, optimizer = wrap(model, inner)
    for count in counts:
        update(model, optimizer, [rank], count)
    found = {"error": np.linalg.norm(logits(model) - logits(plain)) / np.linalg.norm(logits(plain) - start)}
    state = sum(int(tensor.size) for key, tensor in inner.state_dict().items() if "velocity" in key)
    found["largest shard"] = state * RANKS / weights
    if device == "cpu" or varying:
        return found

    update(model, optimizer, [rank], 1)  # An update's gathers may start in the next forward pass.
    before = standin.counts()
    update(model, optimizer, [rank], 1)
    for kind, (calls, size) in standin.counts().items():
        if kind in (*COLLECTIVES, "d2h") and calls > before[kind].calls:
            found[kind] = f"{calls - before[kind].calls} of {(size - before[kind].bytes) / weights:.1f} B a weight"

    Kernel.seconds = 0.05
    free, sent, received, *_ = timed(model, optimizer, rank)
    found["sent, B a weight"] = sent / weights
    computing = 3 * Kernel.seconds * (2 * BLOCKS + 1)
    os.environ["STANDIN_BANDWIDTH_GB_S"] = str(max(world.gather(max(sent, received))) / (computing / 2) / 1e9)
    seconds, _, _, busy, _ = timed(model, optimizer, rank)
    # A reduce or a broadcast keeps some ranks' links busier than others'.
    return found | {"hidden": 1 - (seconds - free) / max(world.gather(busy))}


def outcome(name: str, device: str, varying: bool) -> str:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            ranks = run_ranks(trial, RANKS, name, device, varying, device=device, timeout=150)
    except RankError as error:
        causes = [line.strip() for line in str(error).splitlines() if re.match(r"\s*\w*Error\b", line)]
        return "fails: " + " ".join(dict.fromkeys(causes) or [str(error)])[-300:]
    worst = {
        key: (min if key == "hidden" else max)(rank.get(key, value) for rank in ranks)
        for key, value in ranks[0].items()
    }
    return "; ".join(
        f"{key} {value if isinstance(value, str) else format(value, '.2g')}" for key, value in worst.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["standin", "cpu"], default="standin")
    parser.add_argument("trials", nargs="*", metavar="TRIAL", help=f"of {', '.join(TRIALS)}")
    args = parser.parse_args()
    if unknown := set(args.trials) - set(TRIALS):
        parser.error(f"there is no trial {min(unknown)}")
    for name in args.trials or TRIALS:
        print(f"{name}\n  {(result := outcome(name, args.device, False))}", flush=True)
        if not result.startswith("fails"):
            print(f"  with 1 micro-batch and then 2: {outcome(name, args.device, True)}", flush=True)


if __name__ == "__main__":
    main()
