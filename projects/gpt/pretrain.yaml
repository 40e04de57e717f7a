# A GPT of 14M weights, from scratch on Python's documentation.
Global:
  global_batch_size: 16
  micro_batch_size: 4

Engine:
  max_steps: 1300
  logging_freq: 10
  eval_freq: 100
  eval_iters: 8
  mix_precision: {enable: true, dtype: bfloat16}
  save_load:
    output_dir: output/pydoc/run
    save_steps: 50
    keep_last: 2

Model:
  module: GPTModule
  vocab_size: 8192
  max_position_embeddings: 256
  hidden_size: 384
  num_layers: 6
  num_attention_heads: 6
  hidden_dropout_prob: 0
  attention_probs_dropout_prob: 0

Data:
  Train:
    dataset: &corpus {name: GPTDataset, input_dir: output/pydoc/corpus, split: [97, 3], max_seq_len: 256}
  Eval:
    dataset: *corpus

Optimizer:
  name: AdamW
  beta2: 0.95
  weight_decay: 0.1
  lr: {name: CosineAnnealingWithWarmupDecay, max_lr: 1e-3, min_lr: 1e-4, warmup_rate: 0.05}
  grad_clip: {clip_norm: 1}
