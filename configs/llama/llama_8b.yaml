# Llama with 8B weights, on a multiple of 8 ranks of 80 GB.
_base_: llama_1b.yaml

Global:
  micro_batch_size: 1

Engine:
  save_load: {output_dir: output/llama_8b}

Model:
  hidden_size: 4096
  ffn_hidden_size: 14336
  num_layers: 32
  tie_word_embeddings: false

Distributed:
  sharding: {sharding_degree: 8, sharding_stage: 2}

Optimizer:
  lr: {max_lr: 3e-4, min_lr: 3e-5}
