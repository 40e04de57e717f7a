"""A whole job in ppfleetx, from a config as a user would write it."""

from __future__ import annotations

import math
import re
from typing import Any

from contenders import job
from contenders.job import Task, Turns, resident_peak
from contenders.ours import configured
from ppfleetx import device

LORA = {"lora": {"rank": job.LORA_RANK, "alpha": job.LORA_ALPHA, "targets": "all-linear"}}
GRPO = {
    "group_size": job.GROUP_SIZE,
    "kl_coef": 0,
    "reward": {"function": "contenders.ours_task:reward"},
    "rollout": {"max_new_tokens": job.NEW_TOKENS},
}
SETTINGS = {
    "lora": ("JsonlDataset", {"module": "CausalLMModule", **LORA}),
    "dpo": ("PreferenceDataset", {"module": "DPOModule", "beta": job.DPO_BETA, **LORA}),
    "grpo": ("PromptDataset", {"module": "GRPOModule", **GRPO}),
    "moe": ("JsonlDataset", {"module": "CausalLMModule"}),
}


def reward(rollout: Any) -> float:
    return job.share_of_lower_case(rollout.completion)


def configure(task: Task) -> Any:
    dataset, model = SETTINGS[task.kind]
    data = {"name": dataset, "path": task.data} | ({"packing": True} if "packing" in task.options else {})
    micro_batch = int(task.options.get("micro_batch", task.batch))
    optimizer = {"weight_decay": 0, "lr": {"learning_rate": task.learning_rate}}
    return configured(task, data, micro_batch, optimizer, Model=model | {"pretrained": task.model})


def main(task: Task) -> None:
    config = configure(task)
    device.prepare_process()
    from ppfleetx import ops
    from ppfleetx.core import Callback, EagerEngine
    from ppfleetx.models import build_module

    class Report(Callback):
        def on_start(self, engine: Any, _: str) -> None:
            trained = {name: one for name, one in engine.module.model.named_parameters() if one.trainable}
            for name, weight in trained.items():
                if found := re.fullmatch(r"layers\.(\d+)\.\w+\.(\w+)\.lora_a_?(\w*)\.weight", name):
                    projection = found[3] or found[2].replace("out", "o")
                    weight.set_value(job.first_lora_factor(int(found[1]), projection, weight.shape[0]))
            ops.weights_changed()
            self.turns = Turns(sum(math.prod(one.shape) for one in trained.values()), device.synchronize, resident_peak)

        def on_step_end(self, engine: Any, step: Any) -> None:
            self.step = step.loss, step.update.totals.means().get("length", 0)

        def on_batch_end(self, engine: Any, _: str) -> None:
            self.turns.end_step(self.step[0], sampled=self.step[1])

    EagerEngine(config, build_module(config), callbacks=[Report()]).fit()


if __name__ == "__main__":
    main(Task.from_argument())
