Global:
  global_batch_size: 64

Engine:
  max_steps: 300
  logging_freq: 50
  eval_freq: 100
  save_load:
    output_dir: output/spirals

Model:
  module: spirals.py:Classifier
  width: 64
  classes: 3

Data:
  Train:
    dataset: {name: "spirals.py:Spirals", size: 2000, arms: 3, seed: 0}
  Eval:
    dataset: {name: "spirals.py:Spirals", size: 500, arms: 3, seed: 1}

Optimizer:
  name: AdamW
  lr: {name: CosineAnnealingWithWarmupDecay, max_lr: 2e-2, warmup_rate: 0.05}
  grad_clip: {clip_norm: 1}
