Global: {global_batch_size: 32}
Engine:
  max_steps: 120
  logging_freq: 20
  eval_freq: 40
  save_load: {output_dir: output/counting/grpo}
Model:
  module: GRPOModule
  pretrained: output/counting/start
  freeze_vision: true
  group_size: 8
  kl_coef: 0
  reward: {function: projects/counting/reward.py:is_right}
  rollout: {max_new_tokens: 2}
Data:
  Train:
    dataset: {name: PromptDataset, path: data/counting/practice.jsonl}
  Eval:
    dataset: {name: PromptDataset, path: data/counting/held_out.jsonl}
Optimizer:
  lr: {learning_rate: 3e-4}
  weight_decay: 0
  grad_clip: {clip_norm: 1.0}
