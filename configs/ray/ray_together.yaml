# On-policy distillation on 8 GPUs of 80 GB, which the trainer, the rollouts and the teacher all share.
# Run it with `ppfleetx train -c ray_together --ray`. Each row of data/prompts.jsonl has a "prompt".
Global:
  device: gpu
  global_batch_size: 256
  micro_batch_size: 2

Engine:
  max_steps: 500
  mix_precision: {enable: true, dtype: bfloat16}
  save_load: {output_dir: output/ray_together, save_steps: 20, keep_last: 2}

Model:
  module: DistillModule
  pretrained: Qwen/Qwen3-4B
  use_recompute: true
  sampled_share: 1
  divergence: reverse_kl
  teacher_top_k: 32
  rollout: {engine: vllm, max_new_tokens: 1024, replicas: 8, memory_fraction: 0.3, args: [--max-model-len, 4096]}
  teacher_server:
    pretrained: Qwen/Qwen3-32B
    tensor_parallel_size: 8
    memory_fraction: 0.25
    args: [--max-model-len, 4096]

Distributed:
  sharding: {sharding_degree: 8, sharding_stage: 2}
  ray:
    trainer: {cpus: 4}

Data:
  Train:
    dataset: {name: DistillDataset, path: data/prompts.jsonl, packing: true}

Optimizer:
  name: FusedAdamW
  lr: {learning_rate: 1e-5}
  grad_clip: {clip_norm: 1}
