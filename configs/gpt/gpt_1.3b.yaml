# GPT with 1.3B weights, on a multiple of 8 ranks, which share the optimizer's state.
_base_: gpt_124m.yaml

Global:
  global_batch_size: 1024
  micro_batch_size: 4

Engine:
  max_steps: 285_000
  save_load: {output_dir: output/gpt_1.3b}

Model:
  hidden_size: 2048
  num_layers: 24
  num_attention_heads: 16

Optimizer:
  lr: {max_lr: 2e-4, min_lr: 2e-5}

Distributed:
  sharding: {sharding_degree: 8, sharding_stage: 1}
