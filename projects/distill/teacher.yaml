# The teacher: a small Llama that learns Python's language reference.
Global:
  global_batch_size: 16

Engine:
  max_steps: 700
  logging_freq: 100
  save_load: {output_dir: output/distill/teacher}

Model:
  module: CausalLMModule
  name: Llama
  tokenizer: output/distill/train_tokenizer
  max_position_embeddings: 128
  hidden_size: 96
  num_layers: 3
  num_attention_heads: 4
  tie_word_embeddings: true

Data:
  Train:
    dataset: {name: GPTDataset, input_dir: output/distill/train, split: [1], max_seq_len: 64}
  Eval:
    dataset: {name: GPTDataset, input_dir: output/distill/held_out, split: [0, 1], max_seq_len: 64}

Optimizer:
  name: FusedAdamW
  beta2: 0.95
  weight_decay: 0.1
  lr: {name: CosineAnnealingWithWarmupDecay, max_lr: 4e-3, min_lr: 2e-4, warmup_rate: 0.1}
  grad_clip: {clip_norm: 1}
