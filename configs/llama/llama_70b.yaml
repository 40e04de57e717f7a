# Llama with 70B weights, on a multiple of 64 ranks.
_base_: llama_1b.yaml

Global:
  micro_batch_size: 1

Engine:
  save_load: {output_dir: output/llama_70b}

Model:
  hidden_size: 8192
  ffn_hidden_size: 28672
  num_layers: 80
  num_attention_heads: 64
  tie_word_embeddings: false
  use_recompute: true

Distributed:
  mp_degree: 8
  pp_degree: 4
  sequence_parallel: true
  sharding: {sharding_degree: 2, sharding_stage: 1}

Optimizer:
  lr: {max_lr: 1.5e-4, min_lr: 1.5e-5}
