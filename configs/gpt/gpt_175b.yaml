# GPT with 175B weights, on a multiple of 128 ranks: each layer split 8 ways, in 16 interleaved stages.
_base_: gpt_124m.yaml

Global:
  global_batch_size: 3072
  micro_batch_size: 1

Engine:
  max_steps: 95_000
  save_load: {output_dir: output/gpt_175b}

Model:
  hidden_size: 12288
  num_layers: 96
  num_attention_heads: 96
  initializer_range: 0.006
  use_recompute: true

Optimizer:
  lr: {max_lr: 6e-5, min_lr: 6e-6}

Distributed:
  mp_degree: 8
  pp_degree: 16
  virtual_pp_degree: 3
  sequence_parallel: true
