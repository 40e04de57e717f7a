"""A whole job in TRL's trainers, or transformers' for the experts: SDPA, fused AdamW and no recomputation."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

from contenders import job
from contenders.job import Task, Turns, resident_peak
from contenders.torch_onednn import use_onednn


class Report(transformers.TrainerCallback):
    def on_train_begin(self, *_: Any, model: torch.nn.Module, **__: Any) -> None:
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        for name, weight in trained.items():
            if found := re.search(r"layers\.(\d+)\.\w+\.(\w+)_proj\.lora_A", name):
                weight.data.copy_(torch.from_numpy(job.first_lora_factor(int(found[1]), found[2], weight.shape[1]).T))
        self.turns = Turns(sum(weight.numel() for weight in trained.values()), lambda: None, resident_peak)

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        self.turns.end_step(float(logs["loss"]), sampled=logs.get("completions/mean_length", 0))


def reward(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [job.share_of_lower_case(turns[0]["content"]) for turns in completions]


def build(task: Task) -> transformers.Trainer:
    options, rows = task.options, task.batch * (job.GROUP_SIZE if task.kind == "grpo" else 1)
    micro_batch, has_lora = int(options.get("micro_batch", rows)), task.kind in ("lora", "dpo")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        task.model,
        dtype=getattr(torch, task.dtype) if has_lora else torch.float32,  # Frozen weights need no float32 copy.
        attn_implementation="sdpa",
        experts_implementation=options.get("experts"),
    )
    if "compiled" in options:
        for block in model.model.layers:
            block.compile(dynamic=task.kind != "moe")
    settings = {
        "output_dir": task.folder,
        "use_cpu": True,
        "bf16": task.dtype == "bfloat16",
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": rows // micro_batch,
        "gradient_checkpointing": False,
        "train_sampling_strategy": "sequential",
        "optim": "adamw_torch_fused",
        "learning_rate": task.learning_rate,
        "lr_scheduler_type": "constant",
        "weight_decay": 0,
        "max_grad_norm": job.CLIP_NORM,
        "max_steps": 10**6,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    data = datasets.Dataset.from_list([json.loads(line) for line in Path(task.data).read_text().splitlines()])
    parts: dict[str, Any] = {"model": model, "train_dataset": data, "callbacks": [Report()]}
    if has_lora:
        parts["peft_config"] = peft.LoraConfig(r=job.LORA_RANK, lora_alpha=job.LORA_ALPHA, target_modules="all-linear")
    if task.kind == "lora":
        if "padding_free" in options:
            settings |= {"padding_free": True, "max_length": None}
        return trl.SFTTrainer(args=trl.SFTConfig(**settings), **parts)
    if task.kind == "dpo":
        return trl.DPOTrainer(args=trl.DPOConfig(beta=job.DPO_BETA, **settings), **parts)
    if task.kind == "grpo":
        settings |= {"num_generations": job.GROUP_SIZE, "max_completion_length": job.NEW_TOKENS, "beta": 0}
        settings |= {"shuffle_dataset": False, "cache_implementation": options.get("cache")}
        if "continuous" in options:  # Its cache would take most of the machine's memory.
            settings["use_transformers_continuous_batching"] = True
            settings["transformers_continuous_batching_config"] = {"num_blocks": 64, "max_batch_tokens": 512}
        return trl.GRPOTrainer(args=trl.GRPOConfig(**settings), reward_funcs=reward, **parts)
    return transformers.Trainer(args=transformers.TrainingArguments(**settings), **parts)


if __name__ == "__main__":
    given = Task.from_argument()
    if "oneDNN" in given.options:
        use_onednn()
    build(given).train()
