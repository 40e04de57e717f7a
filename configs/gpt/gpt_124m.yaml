# GPT pretraining, and the base of the larger sizes. Each recipe sees about 300B tokens.
# It reads ./data/corpus, which `ppfleetx preprocess` writes with GPT-2's tokenizer.
# Ranks beyond those that a recipe's layout needs become data-parallel copies; the global batch stays the same.
Global:
  global_batch_size: 512
  micro_batch_size: 8

Engine:
  max_steps: 570_000
  logging_freq: 10
  eval_freq: 1000
  eval_iters: 10
  mix_precision: {enable: true, dtype: bfloat16}
  save_load: {output_dir: output/gpt_124m, save_steps: 1000, keep_last: 3}

Model:
  module: GPTModule
  vocab_size: 50304
  max_position_embeddings: 1024
  hidden_size: 768
  num_layers: 12
  num_attention_heads: 12
  hidden_dropout_prob: 0
  attention_probs_dropout_prob: 0

Data:
  Train:
    dataset: &corpus {name: GPTDataset, input_dir: data/corpus, split: [98, 1, 1], max_seq_len: 1024}
    loader: {num_workers: 1}
  Eval:
    dataset: *corpus

Optimizer:
  name: FusedAdamW
  weight_decay: 0.1
  beta2: 0.95
  lr: {name: CosineAnnealingWithWarmupDecay, max_lr: 6e-4, min_lr: 6e-5, warmup_rate: 0.002}
  grad_clip: {clip_norm: 1}
