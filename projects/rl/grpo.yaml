Global: {global_batch_size: 32}
Engine:
  max_steps: 400
  logging_freq: 10
  eval_freq: 100
  save_load: {output_dir: output/sort/grpo}
Model:
  module: GRPOModule
  pretrained: output/sort/start
  group_size: 8
  kl_coef: 0.001
  reward: {function: projects/rl/reward.py:is_sorted}
  rollout: {max_new_tokens: 5, temperature: 1.5}
Data:
  Train:
    dataset: {name: PromptDataset, path: data/sort/practice.jsonl}
  Eval:
    dataset: {name: PromptDataset, path: data/sort/held_out.jsonl}
Optimizer:
  lr: {name: CosineAnnealingWithWarmupDecay, max_lr: 1e-3, min_lr: 1e-4, warmup_rate: 0.05}
  weight_decay: 0
  grad_clip: {clip_norm: 1.0}
