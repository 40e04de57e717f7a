"""Stage 2: every rank has every weight, but only its share of the gradients and of the optimizer's state."""

from __future__ import annotations

from ppfleetx import ops
from ppfleetx.distributed.buckets import ShardedBucket
from ppfleetx.distributed.executor import Executor, MicroBatchRunner


class Stage2Executor(Executor):
    """The buckets leave during every backward pass, where stage 1 keeps them until the last."""

    def run(self, runner: MicroBatchRunner) -> None:
        buckets = [bucket for bucket in self._early if isinstance(bucket, ShardedBucket)]
        self._reducer.most_in_flight = 2 * max((bucket.size for bucket in buckets), default=0)
        with self.running(), self._reducer.collecting(buckets):
            for index in range(runner.count):
                if (loss := runner.run_whole(index)) is not None:
                    with self._reducer.sending(list(buckets), passes=1), ops.direct_gradients():
                        runner.backward(loss)
