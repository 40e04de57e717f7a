# GPT with 13B weights, on a multiple of 16 ranks: each layer split 4 ways, in 4 stages.
_base_: gpt_124m.yaml

Global:
  global_batch_size: 2048
  micro_batch_size: 2

Engine:
  max_steps: 143_000
  save_load: {output_dir: output/gpt_13b}

Model:
  hidden_size: 5120
  num_layers: 40
  num_attention_heads: 40
  use_recompute: true

Optimizer:
  lr: {max_lr: 1e-4, min_lr: 1e-5}

Distributed:
  mp_degree: 4
  pp_degree: 4
  sequence_parallel: true
