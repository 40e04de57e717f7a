# Continues distilgpt2's training on Python's language reference.
Global:
  global_batch_size: 4
  micro_batch_size: 2

Engine:
  max_steps: 20
  logging_freq: 5
  save_load: {output_dir: output/gpt/run}

Model:
  module: GPTModule
  pretrained: distilbert/distilgpt2

Data:
  Train:
    dataset: {name: GPTDataset, input_dir: output/gpt/corpus, split: [1], max_seq_len: 128}

Optimizer:
  name: AdamW
  lr: {name: LinearDecayWithWarmup, learning_rate: 2e-4, warmup: 2}
  grad_clip: {clip_norm: 1}
