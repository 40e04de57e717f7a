# A GPT of 1.1M weights. run.py writes the corpus, and puts its --output folder in place of output/demo.
Global:
  global_batch_size: 16

Engine:
  max_steps: 500
  logging_freq: 50
  eval_freq: 100
  eval_iters: 8
  save_load:
    output_dir: output/demo/run
    save_steps: 100
    keep_last: 2

Model:
  module: GPTModule
  vocab_size: 4096
  max_position_embeddings: 128
  hidden_size: 128
  num_layers: 3
  num_attention_heads: 4
  hidden_dropout_prob: 0
  attention_probs_dropout_prob: 0

Data:
  Train:
    dataset: &corpus {name: GPTDataset, input_dir: output/demo/corpus, split: [95, 5], max_seq_len: 128}
  Eval:
    dataset: *corpus

Optimizer:
  name: FusedAdamW
  beta2: 0.95
  weight_decay: 0.1
  lr: {name: CosineAnnealingWithWarmupDecay, max_lr: 3e-3, min_lr: 1e-4, warmup_rate: 0.1}
  grad_clip: {clip_norm: 1}
