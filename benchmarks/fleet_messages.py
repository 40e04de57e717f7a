"""Fleet's own pipeline messages, column layer and split cross-entropy on the stand-in, as docs/fleet.md reports them.

python -m benchmarks.fleet_messages [TRIAL ...]
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import re
from typing import Any

import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, LayerDesc, ParallelCrossEntropy, PipelineLayer

from tests import standin
from tests.support.ranks import RankError, run_ranks

WIDTH, MICRO_BATCHES = 16, 8


def start(axis: str, options: dict[str, Any], cache: bool = True) -> None:
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {f"{axis}_degree": paddle.distributed.get_world_size(), f"{axis}_configs": options}
    strategy.pipeline_configs = {"accumulate_steps": MICRO_BATCHES, "micro_batch_size": 1, "p2p_cache_shape": cache}
    fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")


def pipeline(options: dict[str, Any], lengths: list[int], chunks: int = 1, cache: bool = True) -> str:
    start("pp", {"use_batch_p2p_comm": False, **options}, cache)
    layers = PipelineLayer(
        [LayerDesc(nn.Linear, WIDTH, WIDTH) for _ in range(8)],
        topology=fleet.get_hybrid_communicate_group().topology(),
        loss_fn=lambda output, _: output.square().mean(),
        seg_method="layer:Linear",
        num_virtual_pipeline_stages=chunks,
        use_dualpipev="use_dualpipev" in options,
    )
    model = fleet.distributed_model(layers)
    optimizer = fleet.distributed_optimizer(paddle.optimizer.SGD(0.01, layers.parameters()))
    downloads = []
    for length in lengths:
        rows, before = paddle.ones([MICRO_BATCHES, length, WIDTH]), standin.counts()["d2h"].calls
        model.train_batch([rows, rows], optimizer)
        downloads.append(standin.counts()["d2h"].calls - before)
    return f"downloads in each update {downloads}"


def column(frozen: bool) -> str:
    start("mp", {"mp_async_allreduce": True})
    layer = ColumnParallelLinear(WIDTH, WIDTH, has_bias=True, gather_output=False)
    layer.weight.stop_gradient = frozen
    x = paddle.ones([4, WIDTH])
    x.stop_gradient, before = False, standin.counts()["all_reduce"].bytes
    with paddle.amp.auto_cast(dtype="bfloat16"):
        y = layer(x)
    y.astype("float32").sum().backward()
    return f"{(standin.counts()['all_reduce'].bytes - before) / (4 * WIDTH):g} bytes an element"


def cross_entropy() -> str:
    start("mp", {})
    logits = paddle.zeros([4, WIDTH])
    logits[:, 1] = 200.0
    labels, logits.stop_gradient, before = paddle.zeros([4, 1], "int64"), False, standin.counts()
    loss = ParallelCrossEntropy()(logits, labels).mean()
    loss.backward()
    calls = {kind: standin.counts()[kind].calls - before[kind].calls for kind in ("all_reduce", "d2h")}
    return f"{calls}, loss {loss.item():g} where 200.693 is right"


DYNAMIC, OVERLAP = {"enable_dynamic_shape": True}, {"overlap_p2p_comm": True}
TRIALS = {
    "fixed": (pipeline, 2, {}, [4, 4]),
    "new-length": (pipeline, 2, {}, [4, 6]),
    "no-cache": (pipeline, 2, {}, [4, 4, 6], 1, False),
    "dynamic": (pipeline, 2, DYNAMIC, [4, 4, 6]),
    "dynamic-no-cache": (pipeline, 2, DYNAMIC, [4, 4, 6], 1, False),
    "overlap-pp2": (pipeline, 2, OVERLAP, [4, 4], 2),
    "overlap-pp4": (pipeline, 4, OVERLAP, [4, 4], 2),
    "overlap-dynamic": (pipeline, 4, OVERLAP | DYNAMIC, [4, 6], 2),
    "overlap-no-cache": (pipeline, 4, OVERLAP | DYNAMIC, [4, 6], 2, False),
    "dualpipev": (pipeline, 2, {"use_dualpipev": True}, [4, 4]),
    "async-allreduce": (column, 2, False),
    "async-allreduce-frozen": (column, 2, True),
    "cross-entropy": (cross_entropy, 2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", default=list(TRIALS), metavar="TRIAL", help=", ".join(TRIALS))
    for name in parser.parse_args().trials:
        function, ranks, *arguments = TRIALS[name]
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                outcome = run_ranks(function, ranks, *arguments, device="standin", variables={"STANDIN_TIMEOUT": "10"})[
                    -1
                ]
        except RankError as error:
            outcome = [str(error), *re.findall(r"^\w*Error.*", str(error), re.MULTILINE)][-1]
        print(f"{name:<24}{outcome}", flush=True)


if __name__ == "__main__":
    importlib.import_module("benchmarks.fleet_messages").main()  # The ranks find a trial by its module's name.
