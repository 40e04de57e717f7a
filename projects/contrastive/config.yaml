Global:
  global_batch_size: 128

Engine:
  max_steps: 600
  logging_freq: 100
  eval_freq: 200
  save_load:
    output_dir: output/contrastive

Model:
  module: contrastive.py:MomentumContrast
  width: 64
  queue: 512
  momentum: 0.95

Data:
  Train:
    dataset: {name: "contrastive.py:Views", size: 16384, seed: 1}
  Eval:
    dataset: {name: "contrastive.py:Views", size: 500, seed: 2}

Optimizer:
  name: Adam
  lr: 0.005
