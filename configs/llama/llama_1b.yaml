# Llama pretraining at the size of Llama 3.2 1B, and the base of the larger sizes.
# It reads ./data/corpus, which `ppfleetx preprocess` writes with a tokenizer of up to 128,256 tokens.
# Ranks beyond those that a recipe's layout needs become data-parallel copies; the global batch stays the same.
Global:
  global_batch_size: 512
  micro_batch_size: 2

Engine:
  max_steps: 150_000
  logging_freq: 10
  eval_freq: 1000
  eval_iters: 10
  mix_precision: {enable: true, dtype: bfloat16}
  save_load: {output_dir: output/llama_1b, save_steps: 1000, keep_last: 3}

Model:
  module: CausalLMModule
  name: Llama
  vocab_size: 128256
  max_position_embeddings: 4096
  hidden_size: 2048
  ffn_hidden_size: 8192
  num_layers: 16
  num_attention_heads: 32
  num_key_value_heads: 8
  tie_word_embeddings: true
  rope_theta: 500_000
  norm_epsilon: 1e-5

Data:
  Train:
    dataset: &corpus {name: GPTDataset, input_dir: data/corpus, split: [98, 1, 1], max_seq_len: 4096}
    loader: {num_workers: 1}
  Eval:
    dataset: *corpus

Optimizer:
  name: FusedAdamW
  weight_decay: 0.1
  beta2: 0.95
  lr: {name: CosineAnnealingWithWarmupDecay, max_lr: 4e-4, min_lr: 4e-5, warmup_rate: 0.01}
  grad_clip: {clip_norm: 1}
