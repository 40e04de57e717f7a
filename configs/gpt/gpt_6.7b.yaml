# GPT with 6.7B weights, on a multiple of 8 ranks. Each node's share the optimizer's state and the gradients.
_base_: gpt_124m.yaml

Global:
  global_batch_size: 2048
  micro_batch_size: 4

Engine:
  max_steps: 143_000
  save_load: {output_dir: output/gpt_6.7b}

Model:
  hidden_size: 4096
  num_layers: 32
  num_attention_heads: 32
  use_recompute: true

Optimizer:
  lr: {max_lr: 1.2e-4, min_lr: 1.2e-5}

Distributed:
  sharding: {sharding_degree: 8, sharding_stage: 2}
