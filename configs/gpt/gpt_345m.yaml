# GPT with 345M weights, on any number of ranks that divides 64.
_base_: gpt_124m.yaml

Engine:
  save_load: {output_dir: output/gpt_345m}

Model:
  hidden_size: 1024
  num_layers: 24
  num_attention_heads: 16

Optimizer:
  lr: {max_lr: 3e-4, min_lr: 3e-5}
