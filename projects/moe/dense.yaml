# A very small ERNIE 4.5, from scratch on Python's documentation.
Global:
  global_batch_size: 16
  micro_batch_size: 16

Engine:
  max_steps: 1500
  logging_freq: 50
  eval_freq: 1500
  eval_iters: 0
  save_load: {output_dir: output/moe/dense}

Model:
  module: CausalLMModule
  name: Ernie4.5
  max_position_embeddings: 128
  rope_theta: 10_000
  hidden_size: 64
  ffn_hidden_size: 256
  num_layers: 3
  num_attention_heads: 2

Data:
  Train:
    dataset: &corpus {name: GPTDataset, input_dir: output/moe/corpus, split: [97, 3], max_seq_len: 128}
  Eval:
    dataset: *corpus

Optimizer:
  name: FusedAdamW
  beta2: 0.95
  weight_decay: 0.1
  lr: {name: CosineAnnealingWithWarmupDecay, max_lr: 4e-3, min_lr: 2e-4, warmup_rate: 0.05}
  grad_clip: {clip_norm: 1}
