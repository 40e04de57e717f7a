"""ppfleetx: through the engine with its own dataset, logging every step; or the same model in a bare loop."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from contenders.job import CLIP_NORM, LEARNING_RATE, WEIGHT_DECAY, Job, Task, Turns, resident_peak
from ppfleetx import device
from ppfleetx.config import resolve

LAYOUTS = {
    "dp2": {"dp_degree": 2},
    "mp2": {"mp_degree": 2},
    "pp2": {"pp_degree": 2},
    "stage 1": {"sharding": {"sharding_degree": 2, "sharding_stage": 1}},
    "stage 2": {"sharding": {"sharding_degree": 2, "sharding_stage": 2}},
    "stage 3": {"sharding": {"sharding_degree": 2, "sharding_stage": 3}},
}


def configured(
    job: Job | Task, dataset: dict[str, Any], micro_batch: int, optimizer: dict[str, Any], **sections: Any
) -> Any:
    """What all benchmarks set, with these further sections of the config."""
    sizes = {"global_batch_size": job.batch, "micro_batch_size": micro_batch}
    settings = {
        "Global": {"device": job.device, **sizes},
        "Engine": {
            "max_steps": 10**6,
            "logging_freq": 1,
            "mix_precision": {"enable": job.dtype != "float32", "dtype": "bfloat16"},
            "save_load": {"output_dir": f"{job.folder}/run"},
        },
        "Data": {"Train": {"dataset": dataset, "sampler": {"shuffle": False}}},
        "Optimizer": {"name": "AdamW", "grad_clip": {"clip_norm": CLIP_NORM}, **optimizer},
    }
    return resolve(settings | sections)


def configure(job: Job) -> Any:
    model = job.model
    dataset = {"name": "GPTDataset", "input_dir": f"{job.inputs}/corpus", "split": [1], "eos_id": model.vocab - 1}
    return configured(
        job,
        dataset | {"max_seq_len": job.length},
        job.micro_batch or job.batch,
        {"weight_decay": WEIGHT_DECAY, "lr": {"learning_rate": LEARNING_RATE}},
        Distributed=LAYOUTS.get(job.variant, {}),
        Model={
            "module": "CausalLMModule",
            "pretrained": f"{job.inputs}/weights.safetensors",
            "name": "Qwen3" if model.qwen3_head_dim else "Llama" if model.llama else "GPT",
            "head_dim": model.qwen3_head_dim,
            "num_layers": model.layers,
            "hidden_size": model.width,
            "num_attention_heads": model.heads,
            "num_key_value_heads": model.kv_heads if model.llama else None,
            "ffn_hidden_size": model.ffn_width,
            "vocab_size": model.vocab,
            "max_position_embeddings": job.length,
            "tie_word_embeddings": True,
            "hidden_dropout_prob": job.dropout,
            "attention_probs_dropout_prob": job.dropout,
        },
    )


def main(job: Job) -> None:
    config = configure(job)
    device.prepare_process()
    from ppfleetx.core import Callback, EagerEngine
    from ppfleetx.models import build_module
    from ppfleetx.ops.peak_flops import matrix_rate

    class Report(Callback):
        def on_start(self, engine: Any, task: str) -> None:
            self.turns = Turns(weights, device.synchronize, memory)

        def on_step_end(self, engine: Any, step: Any) -> None:
            self.loss = step.loss

        def on_batch_end(self, engine: Any, task: str) -> None:
            self.turns.end_step(self.loss)
            if job.variant == "alternating":
                bare_step(engine, next(batches)[0], job.dtype, self.turns)

    if job.variant == "matrix rate":
        device.select(job.device)
        turns = Turns(0, device.synchronize, resident_peak)
        while True:
            turns.end_step(0, rate=matrix_rate.__wrapped__(job.dtype))

    module, batches = build_module(config), job.batches()
    weights = sum(math.prod(weight.shape) for weight in module.parameters())
    memory = resident_peak if device.is_cpu() else device.peak_memory
    engine = EagerEngine(config, module, callbacks=[Report()])
    if job.variant != "bare loop":
        engine.fit()
        return
    turns = Turns(weights, device.synchronize, memory)
    for (rows,) in batches:
        bare_step(engine, rows, job.dtype, turns)


def bare_step(engine: Any, rows: np.ndarray, dtype: str, turns: Turns) -> None:
    """A step with the engine's model and optimizer, and nothing else of it."""
    import paddle

    from ppfleetx import ops

    model, optimizer = engine.learner.module.model, engine.learner.optimizer
    inputs, labels = paddle.to_tensor(rows[:, :-1]), paddle.to_tensor(rows[:, 1:])
    token_weights = paddle.full(labels.shape, 1 / labels.size)
    before = device.allocated_memory()
    with ops.autocast(dtype):
        loss = model.head(model.hidden_states(inputs), labels, token_weights)
    kept = device.allocated_memory() - before
    with ops.direct_gradients():
        loss.backward()
    gradients = [parameter.grad for parameter in optimizer._parameter_list]
    factor = CLIP_NORM / max(ops.sum_of_squares(gradients).item() ** 0.5, CLIP_NORM)
    if optimizer.scales_gradients:
        optimizer.gradient_scale = factor
    else:
        for gradient in gradients:
            gradient.scale_(factor)
    optimizer.step()
    del gradients
    optimizer.clear_grad(set_to_zero=False)
    turns.end_step(loss.item(), activations=kept)


if __name__ == "__main__":
    main(Job.from_argument())
