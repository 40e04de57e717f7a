Global:
  global_batch_size: 256

Engine:
  max_steps: 1500
  logging_freq: 250
  eval_freq: 500
  ema_decay: 0.99
  save_load:
    output_dir: output/gan

Model:
  module: gan.py:GAN
  width: 64
  rate: 0.003

Data:
  Train:
    dataset: {name: "gan.py:Ring", size: 16384, seed: 0}
  Eval:
    dataset: {name: "gan.py:Ring", size: 1000, seed: 1}
